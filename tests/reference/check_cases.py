"""Checks the outputs and gradients of every case of the table against PyTorch in float64.

A case's expression sees its inputs as x, retape's outputs as y (to recover a dropout mask), torch, F, and the helpers
that FAMILY.py in this folder defines for tests/cases/FAMILY.cpp.
"""

import importlib
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
# Their results are random, so tests/ops/ checks them.
WITHOUT_CASES = {"rand", "randn", "rand_like", "randn_like", "randint", "randperm", "bernoulli", "multinomial"}

Tensors = dict[int, torch.Tensor]


def vocabulary() -> dict[str, Any]:
    names: dict[str, Any] = {}
    for path in sorted(ROOT.glob("tests/cases/*.cpp")):
        if (HERE / f"{path.stem}.py").exists():
            names |= vars(importlib.import_module(path.stem))
    return names | {"torch": torch, "F": torch.nn.functional}


def compare(what: str, ours: torch.Tensor, theirs: torch.Tensor) -> None:
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-11, msg=lambda message: f"{what}: {message}")


def check(expression: str, case: dict[str, Tensors], names: dict[str, Any]) -> None:
    assert expression, "it has no PyTorch expression"
    x = [case["x"][i].requires_grad_(i in case["dx"]) for i in range(len(case["x"]))]
    result = eval(expression, names | {"x": x, "y": case["y"]})
    outputs = [result] if isinstance(result, torch.Tensor) else list(result)
    assert len(outputs) == len(case["y"]), f"{len(case['y'])} outputs, but PyTorch gives {len(outputs)}"
    for i, output in enumerate(outputs):
        compare(f"output {i}", case["y"][i], output.detach())
    roots = [i for i, output in enumerate(outputs) if output.requires_grad]
    torch.autograd.backward([outputs[i] for i in roots], [case["dy"][i] for i in roots])
    for i, gradient in case["dx"].items():
        compare(f"gradient {i}", gradient, x[i].grad)


def ops_without_a_case() -> list[str]:
    headers = re.findall(r"<retape/(.*)>", (ROOT / "ops/ops.hpp").read_text())
    declarations = "".join((ROOT / header).read_text() for header in headers)
    cases = "".join(path.read_text() for path in ROOT.glob("tests/cases/*.cpp") if not path.stem.endswith("_test"))
    ops = set(re.findall(r"^(?:Tensor|\w+Result) (\w+)\(", declarations, re.MULTILINE))
    return sorted(op for op in ops - WITHOUT_CASES if not re.search(rf"\b{op}\b", cases))


def main() -> int:
    torch.set_default_dtype(torch.float64)
    cases: dict[str, dict[str, Tensors]] = defaultdict(lambda: defaultdict(dict))
    with tempfile.TemporaryDirectory() as folder:
        dump = Path(folder) / "cases.safetensors"
        subprocess.run([sys.argv[1], dump], check=True)
        with safe_open(dump, "pt") as file:
            expressions, keys = file.metadata(), file.keys()
            for key in keys:
                name, role, index = key.rsplit("/", 2)
                cases[name][role][int(index)] = file.get_tensor(key).clone()

    faults = [f"{op}: no case in tests/cases/ uses it" for op in ops_without_a_case()]
    names = vocabulary()
    for name, expression in sorted(expressions.items()):
        try:
            check(expression, cases[name], names)
        except Exception as error:
            faults.append(f"{name}: {error!r}")
    print(*faults, f"{len(expressions)} cases against PyTorch {torch.__version__}: {len(faults)} faults", sep="\n")
    return int(bool(faults) or not expressions)


if __name__ == "__main__":
    sys.exit(main())
