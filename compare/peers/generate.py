#!/usr/bin/env python3
"""Times `retape-llm generate` against transformers' generate: greedy, batch 1, the same dtype, in alternating runs.

Both rates leave out loading and the first token. A MODEL is a folder, or gpt2 or smollm2 for random weights in that
model's configuration. Prints one line of JSON for each model and dtype; a ratio above 1 means that retape is faster.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

PROMPT = "The meaning of life is"
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
RANDOM_MODELS = {
    "gpt2": transformers.GPT2Config(),
    "smollm2": transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_theta=100000.0,
        tie_word_embeddings=True,
    ),
}


class Clock:
    """A streamer that notes when the prompt, and then each token, arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _ids: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def save_random_model(name: str, folder: Path, device: str) -> Path:
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(RANDOM_MODELS[name]).save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def compare(folder: Path, dtype: str, args: argparse.Namespace, scratch: Path) -> dict[str, object]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPES[dtype]).to(args.device)
    model.generation_config.eos_token_id = None

    def run_retape() -> dict[str, Any]:
        command = [args.program, "generate", "--model", folder, "--prompt", PROMPT, "--tokens", str(args.tokens)]
        command += ["--temperature", "0", "--no-stop", "--dtype", dtype, "--device", args.device]
        run = subprocess.run([*command, "--json", scratch / "result.json"], capture_output=True, text=True)
        if run.returncode != 0:
            raise SystemExit(run.stderr)
        return dict(json.loads((scratch / "result.json").read_text()))

    def run_peer(prompt: list[int], tokens: int) -> tuple[list[int], float]:
        ids, clock = torch.tensor([prompt], device=args.device), Clock()
        out = model.generate(ids, max_new_tokens=tokens, do_sample=False, streamer=clock)
        return out[0, len(prompt) :].tolist(), (tokens - 1) / (clock.times[-1] - clock.times[1])

    run_peer([0] * 8, 4)
    ours, theirs = [], []
    for _ in range(args.runs):
        result = run_retape()
        peer_ids, peer_rate = run_peer(result["prompt_ids"], args.tokens)
        ours.append(result["tokens_per_s"])
        theirs.append(peer_rate)
    return {
        "dtype": dtype,
        "device": result["hardware"],
        "tokens_per_s": round(statistics.median(ours), 1),
        "peer_tokens_per_s": round(statistics.median(theirs), 1),
        "ratio": round(statistics.median(ours) / statistics.median(theirs), 2),
        "first_token_s": round(result["first_token_s"], 3),
        "same_tokens": result["ids"] == peer_ids,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--program", default="retape-llm")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=["f32"])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    if args.tokens < 2 or args.runs < 1:
        parser.error("a rate needs at least 2 tokens and 1 run")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            is_random = name in RANDOM_MODELS and not Path(name).is_dir()
            folder = save_random_model(name, Path(scratch), args.device) if is_random else Path(name)
            for dtype in args.dtype:
                print(json.dumps({"model": name, **compare(folder, dtype, args, Path(scratch))}), flush=True)


if __name__ == "__main__":
    main()
