"""The calls that sweep.py makes: ops at sizes that real models use, and the table's cases at larger sizes."""

import math
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# Their sizes are not free, the table's expression is only a reference and does other work, or PyTorch leaves the
# result open.
NOT_ENLARGED = re.compile(
    r"conv|pool|fold|attention|rope|matmul|linear|einsum|lstm|gru|rnn|dropout|empty|\bno |with repeats|channels last",
    re.I,
)


@dataclass
class Draw:
    op: str
    label: str
    make: Callable[[], list[Tensor]]  # the inputs; those that take a gradient require one
    expression: str  # PyTorch's, in the inputs x and the numbers n
    numbers: list[int] | None = None  # None for a case of the table
    ways: list[str] = field(default_factory=lambda: ["eager"])  # to run the expression; the fastest counts
    names: dict[str, Any] = field(default_factory=dict)  # more that the expression may use
    compiled: str | None = None  # what torch.compile gets instead of the expression
    is_random: bool = False  # the two sides draw other numbers, so only the tests check the results


class Dice(random.Random):
    def __init__(self, seed: str, on_gpu: bool) -> None:
        super().__init__(seed)
        self.on_gpu = on_gpu
        self.largest = 1 << (25 if on_gpu else 21)  # about the most elements that an input has

    def size(self, low: float, high: float) -> int:
        """Log-uniform; half of the time rounded to a power of two or three times one."""
        size = math.exp(self.uniform(math.log(low), math.log(max(high, low))))
        step = 1 << max(int(math.log2(size)) - 1, 0) if self.random() < 0.5 else 1
        return max(round(size / step) * step, 1)

    def elements(self) -> int:
        return self.size(self.largest / 512, self.largest)

    def one_of(self, *choices: T) -> T:
        return self.choice(choices)

    def dtype(self) -> str:
        return self.one_of("bf16", "bf16", "f32", "f16") if self.on_gpu else "f32"

    def matrix(self, narrowest: int, widest: int) -> tuple[int, int]:
        width = self.size(narrowest, min(widest, self.largest))
        return max(self.elements() // width, 1), width


def normal(dtype: str, *shape: int, deviation: float = 1) -> Tensor:
    return (torch.randn(shape) * deviation).to(FLOATS[dtype]).requires_grad_()


def distinct(shape: Sequence[int]) -> Tensor:
    """Up to 2^24 values in [-2, 2], with no ties and no zero."""
    count = math.prod(shape)
    return ((torch.randperm(count) - count // 2 + 0.5) / 2 ** max(count.bit_length() - 2, 0)).reshape(tuple(shape))


def ids(skewed: bool, limit: int, *shape: int) -> Tensor:
    """Skewed ones follow Zipf's law, as words and the hubs of a graph do."""
    return (limit ** torch.rand(shape)).long().clamp(1, limit) - 1 if skewed else torch.randint(limit, shape)


def attention(dice: Dice) -> Draw:
    dtype, dim = dice.dtype(), dice.one_of(32, 64, 64, 64, 80, 96, 128, 128, 256)
    kv_heads, group = dice.one_of(2, 4, 8, 12), dice.one_of(1, 1, 1, 2, 4)
    keys = dice.size(32, 4096 if dice.on_gpu else 512)
    queries = dice.one_of(keys, keys, keys, keys, 1, dice.size(16, 1024))
    heads = kv_heads * group
    batch = max(dice.elements() // (heads * max(keys, queries) * dim), 1)
    option = dice.one_of("", "causal" if queries == keys else "", "padding", "mask", "bias", "learned bias")
    return attention_of(dtype, (batch, heads, queries, dim), kv_heads, keys, option)


def attention_of(dtype: str, shape: tuple[int, int, int, int], kv_heads: int, keys: int, option: str) -> Draw:
    batch, heads, queries, dim = shape

    def make() -> list[Tensor]:
        x = [normal(dtype, batch, heads, queries, dim), *(normal(dtype, batch, kv_heads, keys, dim) for _ in "kv")]
        if option == "padding":
            x.append(torch.arange(keys) < torch.randint(keys // 2, keys + 1, (batch, 1, 1, 1)))
        elif option == "mask":
            x.append(torch.rand(batch, 1, queries, keys) < 0.8)
        elif option.endswith("bias"):
            x.append(normal(dtype, 1, heads, queries, keys).requires_grad_(option != "bias"))
        return x

    label = f"{dtype} {batch},{heads}/{kv_heads},{queries}x{keys},{dim} {option}"
    expression = f"F.scaled_dot_product_attention(*x, is_causal=bool(n[0]), enable_gqa={heads > kv_heads})"
    return Draw(
        "attention", label, make, expression, [int(option == "causal")], ["eager", "cudnn", "flash", "efficient"]
    )


def row_op(dice: Dice) -> Draw:
    op, dtype = dice.one_of("softmax", "rms_norm", "layer_norm", "cross_entropy"), dice.dtype()
    rows, width = dice.matrix(3, 150_000) if op in ("softmax", "cross_entropy") else dice.matrix(8, 16_384)
    axis = dice.one_of(-1, -1, -1, 0) if op == "softmax" else -1
    expression, vectors = {
        "softmax": ("x[0].softmax(n[0])", 0),
        "rms_norm": ("F.rms_norm(x[0], x[1].shape, x[1], 1e-6)", 1),
        "layer_norm": ("F.layer_norm(x[0], x[1].shape, x[1], x[2])", 2),
        "cross_entropy": ("F.cross_entropy(*x)", 0),
    }[op]

    def make() -> list[Tensor]:
        targets = [ids(False, width, rows)] if op == "cross_entropy" else []
        return [normal(dtype, rows, width), *(normal(dtype, width) for _ in range(vectors)), *targets]

    return Draw(op, f"{dtype} {rows},{width} axis {axis}", make, expression, [axis], ["eager", "compile"])


def product(dice: Dice) -> Draw:
    dtype, most = dice.dtype(), math.isqrt(dice.largest)
    if dice.random() < 0.3:
        m, n, k = (dice.size(4, most / 8) for _ in range(3))
        batch = max(dice.elements() // max(m * k, k * n, m * n), 1)
        shapes, op, expression = [[batch, m, k], [batch, k, n]], "matmul", "x[0] @ x[1]"
    else:
        n, k = dice.size(2, most), dice.size(16, most)
        rows = dice.one_of(dice.size(1, 64), max(dice.elements() // max(n, k), 1))
        shapes, op, expression = [[rows, k], [n, k], [n]], "linear", "F.linear(*x)"
    return Draw(op, f"{dtype} {shapes}", lambda: [normal(dtype, *s, deviation=0.25) for s in shapes], expression, [])


def image_op(dice: Dice) -> Draw:
    op, dtype = dice.one_of("conv2d", "conv2d", "conv2d", "max_pool2d", "avg_pool2d", "batch_norm"), dice.dtype()
    channels, side = dice.one_of(3, 16, 32, 64, 96, 128, 256, 512), dice.one_of(7, 14, 16, 28, 32, 56, 112)
    batch = min(max(dice.elements() // (channels * side * side), 1), 256)
    window, stride = dice.one_of(1, 3, 3, 3, 5, 7), dice.one_of(1, 1, 2)
    groups = dice.one_of(1, 1, 1, channels)
    shapes, numbers, expression = [[batch, channels, side, side]], [3, 2, 1], f"F.{op}(x[0], *n)"
    if op == "conv2d":
        outputs = channels if groups > 1 else max(channels * dice.one_of(1, 2), 32)
        window = min(window, 3) if groups == 1 and channels > 32 else window
        shapes.append([outputs, channels // groups, window, window])
        numbers, expression = [stride, window // 2, groups], "F.conv2d(*x, None, n[0], n[1], 1, n[2])"
    elif op == "batch_norm":
        numbers, expression = [], "F.batch_norm(x[0], x[3].clone(), x[4].clone(), x[1], x[2], True)"

    def make() -> list[Tensor]:
        x = [normal(dtype, *shape, deviation=0.25) for shape in shapes]
        if op == "batch_norm":
            x += [normal("f32", channels), normal("f32", channels), torch.zeros(channels), torch.ones(channels)]
        return x

    return Draw(op, f"{dtype} {shapes} {numbers}", make, expression, numbers, ["eager", "channels_last"])


def group_norm(dice: Dice) -> Draw:
    """With the SiLU that follows it in a U-Net, in either order of memory."""
    dtype, last = dice.dtype(), dice.random() < 0.5
    channels, side = dice.one_of(32, 64, 128, 192, 256, 512), dice.one_of(7, 8, 14, 16, 28, 32, 64)
    batch, groups = min(max(dice.elements() // (channels * side * side), 1), 256), dice.one_of(8, 16, 32)
    shape = [batch, side, side, channels] if last else [batch, channels, side, side]
    before, after = (".permute(0, 3, 1, 2)", ".permute(0, 2, 3, 1)") if last else ("", "")

    def make() -> list[Tensor]:
        return [normal(dtype, *shape), normal(dtype, channels), normal(dtype, channels)]

    op, expression = "group_norm_silu" + "_last" * last, f"F.silu(F.group_norm(x[0]{before}, n[0], x[1], x[2])){after}"
    return Draw(op, f"{dtype} {shape} {groups} groups", make, expression, [groups], ["eager", "compile"])


def indexing(dice: Dice) -> Draw:
    op, skewed = dice.one_of("embedding", "gather", "scatter_add", "scatter_add"), dice.random() < 0.5
    (count, width), axis = dice.matrix(1, 2048), 1 if op == "gather" else 0
    entries = dice.size(2, max(dice.largest // (count if op == "gather" else width), 2))

    def make() -> list[Tensor]:
        if op == "gather":
            return [normal("f32", count, entries), ids(skewed, entries, count, width)]
        table, index = normal("f32", entries, width), ids(skewed, entries, count)
        if op == "embedding":
            return [index, table]
        return [table, index.unsqueeze(1).expand(count, width), normal("f32", count, width)]

    expression = "F.embedding(*x)" if op == "embedding" else f"x[0].{op}(n[0], *x[1:])"
    return Draw(op, f"f32 {count},{width} of {entries}{' skewed' * skewed}", make, expression, [axis])


def along_an_axis(dice: Dice) -> Draw:
    op = dice.one_of("topk", "topk", "cumsum", "sum")
    rows, width = dice.matrix(4, 1 << 22)
    if op == "topk":
        rows = min(rows, (1 << 23) // width)
        k = min(dice.one_of(width, dice.size(1, 64), dice.size(1, width)), width)
        expression = "x[0].sort(descending=True).values" if k == width else "x[0].topk(n[0]).values"
        return Draw(
            op, f"f32 {rows},{width} k {k}", lambda: [distinct([rows, width]).requires_grad_()], expression, [k]
        )
    dtype, axis = dice.dtype(), dice.one_of(0, 1)
    return Draw(
        op, f"{dtype} {rows},{width} axis {axis}", lambda: [normal(dtype, rows, width)], f"x[0].{op}(n[0])", [axis]
    )


COMMON_FAMILIES = [attention, attention, row_op, row_op, product, image_op, group_norm, indexing, along_an_axis]
# The cases that docs/performance.md gives beside the grid of retape-compare.
FIXED = [
    attention_of("bf16", (32, 12, 512, 64), 12, 512, "padding"),
    attention_of("bf16", (16, 12, 512, 64), 12, 512, "mask"),
    attention_of("bf16", (16, 12, 512, 64), 12, 512, "bias"),
    attention_of("bf16", (16, 12, 512, 64), 12, 512, "learned bias"),
    attention_of("bf16", (4, 8, 2048, 256), 4, 2048, "causal"),
    attention_of("bf16", (1, 32, 1, 128), 8, 8192, ""),
    attention_of("bf16", (32, 32, 1, 128), 8, 8192, ""),
]


def is_distinct(example: dict[str, Any]) -> bool:
    """Whether the table drew the input with distinct(), to avoid ties."""
    return example["dtype"] == "f64" and all((value * 128) % 2 == 1 for value in example["values"])


def like(example: dict[str, Any], shape: list[int], dtype: str) -> Tensor:
    """Values in the range of one of the table's inputs."""
    values = torch.tensor(example["values"], dtype=torch.float64, device="cpu")
    low, high = float(values.min()), float(values.max())
    if example["literal"]:
        x = values.reshape(shape).to(torch.get_default_device())
    elif example["dtype"] == "bool":
        x = torch.rand(shape) < float(values.mean())
    elif example["dtype"] != "f64":
        x = torch.randint(int(low), int(high) + 1, shape)
    else:
        x = distinct(shape) if is_distinct(example) else low + torch.rand(shape) * (high - low)
    if example["dtype"] != "f64":
        return x.to(torch.bool if example["dtype"] == "bool" else torch.int64)
    return x.to(FLOATS["f32" if example["wide"] else dtype]).requires_grad_(example["differentiable"])


def enlarged(dice: Dice, case: dict[str, Any]) -> Draw | None:
    """Replaces some of a case's sizes, each alike in all inputs. The expression may not accept the result."""
    inputs = case["inputs"]
    sizes = {size for x in inputs for size in x["shape"]}
    fixed = {1} | {size for x in inputs if x["literal"] for size in x["shape"]}
    if NOT_ENLARGED.search(case["name"]) or re.search(r"\by\b", case["torch"]) or 0 in sizes or sizes <= fixed:
        return None
    if any(None in x["values"] for x in inputs):  # JSON has no infinity or NaN
        return None
    grown = dice.sample(sorted(sizes - fixed), dice.randint(1, min(len(sizes - fixed), 3)))
    shares = {size: dice.random() + 0.05 for size in grown}
    spent = max(sum(shares.get(size, 0) for size in x["shape"]) for x in inputs)
    room = dice.elements() / 4 / max(math.prod(x["shape"]) for x in inputs)
    targets = {size: size * max(room, 1) ** (share / spent) for size, share in shares.items()}
    new = {size: max(dice.size(target, target), size) for size, target in targets.items()}
    shapes = [[new.get(size, size) for size in x["shape"]] for x in inputs]
    dtype = "f32" if any(map(is_distinct, inputs)) or not dice.on_gpu else dice.one_of("f32", "bf16")

    def make() -> list[Tensor]:
        return [like(x, shape, dtype) for x, shape in zip(inputs, shapes, strict=True)]

    return Draw(case["name"], f"{dtype} {shapes}", make, case["torch"])
