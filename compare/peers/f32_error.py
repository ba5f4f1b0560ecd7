"""Prints the error of f32 attention against float64, retape's beside PyTorch's, on harder inputs than a benchmark's.

Needs a GPU, and retape-compare on the PATH.
"""

import subprocess
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn.attention import SDPBackend, sdpa_kernel

SHAPE = (1, 4, 4096, 64)
RESULTS = ("y", "dq", "dk", "dv")

Tensors = dict[str, torch.Tensor]


def pytorch(inputs: Tensors, dtype: torch.dtype, backend: SDPBackend) -> Tensors:
    q, k, v = (inputs[name].to("cuda", dtype).requires_grad_() for name in "qkv")
    with sdpa_kernel(backend):
        y = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    gradients = torch.autograd.grad(y, (q, k, v), inputs["dy"].to("cuda", dtype))
    return dict(zip(RESULTS, (y.detach(), *gradients), strict=True))


def retape(inputs: Tensors) -> Tensors:
    with tempfile.TemporaryDirectory() as folder:
        given, saved = Path(folder, "in.safetensors"), Path(folder, "out.safetensors")
        save_file(inputs, given)
        command = ["retape-compare", "attention", "--inputs", str(given), "--save", str(saved)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return {name: x.cuda() for name, x in load_file(saved).items()}


def error(actual: torch.Tensor, exact: torch.Tensor) -> str:
    return f"{(actual.double() - exact).norm() / exact.norm():.1e}"


def main() -> None:
    torch.manual_seed(0)
    print("| inputs | V times | " + " | ".join(RESULTS) + " |\n" + "|---" * (2 + len(RESULTS)) + "|")
    for kind, draw in (("normal", torch.randn), ("uniform", torch.rand)):
        for factor in (1, 1e-10, 1e10):
            inputs = {name: draw(SHAPE) for name in ("q", "k", "v", "dy")}
            inputs["v"] *= factor
            exact = pytorch(inputs, torch.float64, SDPBackend.MATH)
            ours, theirs = retape(inputs), pytorch(inputs, torch.float32, SDPBackend.EFFICIENT_ATTENTION)
            cells = (f"{error(ours[name], exact[name])} ({error(theirs[name], exact[name])})" for name in RESULTS)
            print(f"| {kind} | {factor:g} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
