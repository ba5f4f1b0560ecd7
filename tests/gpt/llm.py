"""retape-llm on tiny random models, without PyTorch. RETAPE_LLM names the program."""

import json
import math
import os
import random
import struct
import unittest

from harness import ProgramCase

PROGRAM = os.environ["RETAPE_LLM"]
LETTERS = "abcdefgh"
WIDTH = 16
Shapes = dict[str, tuple[int, ...]]


def gpt2() -> tuple[dict[str, object], Shapes]:
    shapes: Shapes = {"wte.weight": (len(LETTERS), WIDTH), "wpe.weight": (64, WIDTH)}
    for norm in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        shapes |= {f"{norm}.weight": (WIDTH,), f"{norm}.bias": (WIDTH,)}
    for layer, widths in {"attn.c_attn": 3, "attn.c_proj": 1, "mlp.c_fc": 1, "mlp.c_proj": 1}.items():
        shapes |= {f"h.0.{layer}.weight": (WIDTH, widths * WIDTH), f"h.0.{layer}.bias": (widths * WIDTH,)}
    return {"model_type": "gpt2", "n_inner": WIDTH}, shapes


def llama() -> tuple[dict[str, object], Shapes]:
    shapes: Shapes = {"embed_tokens.weight": (len(LETTERS), WIDTH)}
    for norm in ("layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"):
        shapes[f"{norm}.weight"] = (WIDTH,)
    for layer in ("self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"):
        shapes[f"layers.0.{layer}_proj.weight"] = (WIDTH // 2 if layer[-2:] in (".k", ".v") else WIDTH, WIDTH)
    return {"model_type": "llama", "intermediate_size": WIDTH, "num_key_value_heads": 1}, shapes


def command(options: str) -> list[str]:
    return [PROGRAM, *options.split()]


class Llm(ProgramCase):
    def save_model(self, config: dict[str, object], shapes: Shapes, damaged: str = "") -> None:
        """The last weight of the tensor that `damaged` names is NaN."""
        draws, header, data = random.Random(1), {}, b""
        for name, shape in (shapes | {"lm_head.weight": (len(LETTERS), WIDTH)}).items():
            mean = 1 if len(shape) == 1 and name.endswith("weight") else 0
            values = [draws.gauss(mean, 0.3) for _ in range(math.prod(shape))]
            if name == damaged:
                values[-1] = math.nan
            header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + 4 * len(values)]}
            data += struct.pack(f"<{len(values)}f", *values)
        text = json.dumps(header).encode()
        (self.folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
        sizes = {"vocab_size": len(LETTERS), "hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
        sizes |= {"max_position_embeddings": 64, "tie_word_embeddings": False}
        (self.folder / "config.json").write_text(json.dumps(config | sizes))
        tokenizer = {
            "model": {"vocab": {letter: i for i, letter in enumerate(LETTERS)}, "merges": []},
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
        }
        (self.folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    def test_a_tuned_model_continues_its_text_in_every_dtype(self) -> None:
        (self.folder / "text").write_text(LETTERS * 60)
        tuning = "finetune --model . --text text --out tuned --overwrite --steps 200 --lr 0.02 --batch-size 4"
        for model in (gpt2, llama):
            for lora in ("", "--lora 8"):
                with self.subTest(model=model.__name__, lora=lora):
                    self.save_model(*model())
                    losses = self.result(command(f"{tuning} --context 24 {lora}"))
                    self.assertLess(losses["val_loss"], losses["val_loss_before"] / 2)
                    for dtype in ("f32", "f16", "bf16"):
                        options = f"--prompt abc --tokens 13 --temperature 0 --dtype {dtype}"
                        ids = self.result(command(f"generate --model tuned {options}"))["ids"]
                        self.assertEqual("".join(LETTERS[i] for i in ids), "defghabcdefgh")

    def test_one_logit_that_is_nan_is_noticed(self) -> None:
        self.save_model(*llama(), damaged="lm_head.weight")
        self.refuse(command("generate --model . --prompt abc"), "not finite")

    def test_no_output_is_lost_or_replaces_a_model(self) -> None:
        self.save_model(*llama())
        (self.folder / "text").write_text(LETTERS * 60)
        self.refuse(command("generate --model . --prompt abc --logits model.safetensors"), "would be overwritten")
        for path in ("text", "config.json", "tuned/config.json"):
            self.refuse(command(f"finetune --model . --text text --out tuned --json {path}"), "would be overwritten")
        with open("/dev/full", "wb") as full:
            self.refuse(command("generate --model . --prompt abc"), "cannot write to the standard output", stdout=full)

    def test_no_output_replaces_a_shard_or_its_index(self) -> None:
        config, shapes = llama()
        self.save_model(config, shapes)
        shard, index = "model-00001-of-00001.safetensors", "model.safetensors.index.json"
        (self.folder / "model.safetensors").rename(self.folder / shard)
        (self.folder / index).write_text(json.dumps({"weight_map": dict.fromkeys([*shapes, "lm_head.weight"], shard)}))
        for path in (shard, index):
            self.refuse(command(f"generate --model . --prompt abc --json {path}"), "would be overwritten")
        self.assertEqual(len(self.result(command("generate --model . --prompt abc --tokens 3"))["ids"]), 3)


if __name__ == "__main__":
    unittest.main()
