"""Draws of the ops and options that fewer models use, and whose cases in the table cannot be enlarged."""

from typing import Any

import torch
from sweep_draws import Dice, Draw, ids, normal
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

MOST_SCORES = 1 << 26  # the reference stores them


def attention_variant(dice: Dice) -> Draw:
    """Causal, with one more option. What scaled_dot_product_attention lacks is compiled from FlexAttention."""
    dtype, dim = dice.dtype(), dice.one_of(64, 64, 128)
    option = dice.one_of("window", "soft cap", "sinks", "dropout", "narrower values")
    heads, length = dice.one_of(4, 8, 12), dice.size(64, 2048 if dice.on_gpu else 512)
    batch = max(min(dice.elements() // (heads * length * dim), MOST_SCORES // (heads * length**2)), 1)
    window = dice.size(16, length // 2) if option == "window" else 0
    key_dim = dim * 3 // 2 if option == "narrower values" else dim

    def sees(_batch: object, _head: object, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key < (window or length))

    def make() -> list[Tensor]:
        x = [normal(dtype, batch, heads, length, size) for size in (key_dim, key_dim, dim)]
        return [*x, normal(dtype, heads)] if option == "sinks" else x

    positions = torch.arange(length)
    names: dict[str, Any] = {"seen": sees(0, 0, positions[:, None], positions), "flex": flex_attention}
    scores, sdpa = f"(x[0] @ x[1].mT * {dim**-0.5})", "F.scaled_dot_product_attention(*x, "
    expression, compiled = {
        "window": (sdpa + "attn_mask=seen)", "flex(*x, block_mask=blocks)"),
        "soft cap": (
            f"(({scores} / n[1]).tanh() * n[1]).where(seen, -torch.inf).softmax(-1) @ x[2]",
            "flex(*x, lambda score, *_: (score / n[1]).tanh() * n[1], blocks)",
        ),
        "sinks": (
            f"torch.cat([{scores}.where(seen, -torch.inf), x[3].view(-1, 1, 1).expand(*x[0].shape[:3], 1)], -1)"
            ".softmax(-1)[..., :-1] @ x[2]",
            "(lambda y, lse: y * (lse - x[3][:, None]).sigmoid().unsqueeze(-1).to(y.dtype))"
            "(*flex(*x[:3], block_mask=blocks, return_lse=True))",
        ),
        "dropout": (sdpa + "dropout_p=n[2] / 100, is_causal=True)", None),
        "narrower values": (sdpa + "is_causal=True)", None),
    }[option]
    ways = ["eager", "cudnn", "flash", "efficient"] if expression.startswith(sdpa) else ["eager"]
    if compiled and dice.on_gpu:
        names["blocks"] = create_block_mask(sees, None, None, length, length, device=positions.device)
        ways.append("compile")
    numbers = [window, 30 * (option == "soft cap"), 10 * (option == "dropout")]
    label = f"{dtype} {batch},{heads},{length},{dim} {option} {window or ''}"
    return Draw("attention_variant", label, make, expression, numbers, ways, names, compiled, option == "dropout")


def rope(dice: Dice) -> Draw:
    """PyTorch gets its angles from tables that are built once, as models do it."""
    dtype, dim, length = dice.dtype(), dice.one_of(32, 64, 64, 80, 128), dice.one_of(1, *[dice.size(16, 4096)] * 3)
    kv_heads, group, interleaved = dice.one_of(2, 4, 8), dice.one_of(1, 1, 4), dice.random() < 0.3
    batch = max(dice.elements() // (kv_heads * group * length * dim), 1)
    angles = torch.arange(length)[:, None] * 10000 ** (torch.arange(0, dim, 2, dtype=torch.float64) / -dim)
    cos, sin = angles.cos().float(), angles.sin().float()

    def rotate(x: Tensor) -> Tensor:
        a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        turned = [(a * cos - b * sin).to(x.dtype), (a * sin + b * cos).to(x.dtype)]
        return torch.stack(turned, -1).flatten(3) if interleaved else torch.cat(turned, -1)

    def make() -> list[Tensor]:
        return [normal(dtype, batch, heads, length, dim) for heads in (kv_heads * group, kv_heads)]

    label = f"{dtype} {batch},{kv_heads * group}/{kv_heads},{length},{dim}{' interleaved' * interleaved}"
    expression = "rotate(x[0]), rotate(x[1])"
    return Draw("rope", label, make, expression, [int(interleaved)], ["eager", "compile"], {"rotate": rotate})


def other_convolution(dice: Dice) -> Draw:
    """Over signals, transposed, dilated or in groups. The numbers are stride, padding, dilation and groups."""
    op, dtype = dice.one_of("conv1d", "conv1d", "conv_transpose1d", "conv_transpose2d", "conv2d"), dice.dtype()
    channels = dice.one_of(32, 64, 96, 128, 256, 512)
    sides = [dice.size(32, 8192)] if op.endswith("1d") else [dice.one_of(7, 8, 14, 16, 28, 32, 64)] * 2
    batch = min(max(dice.elements() // (4 * channels * sides[0] ** len(sides)), 1), 256)
    if "transpose" in op:
        stride = 2 if op.endswith("2d") else dice.one_of(2, 4, 8)
        taps = stride * dice.one_of(1, 2, 2)
        weight, numbers = [channels, dice.one_of(3, channels // 2, channels)], [stride, (taps - stride) // 2, 1, 1]
        expression = f"F.{op}(*x, n[0], n[1])"
    else:
        groups = dice.one_of(1, 1, channels) if op == "conv1d" else dice.one_of(1, 4, 32)
        taps = 3 if op == "conv2d" else dice.one_of(3, 4, 7, 31) if groups > 1 else dice.one_of(1, 3, 5, 7)
        dilation = 1 if groups > 1 else dice.one_of(2, 4) if op == "conv2d" else dice.one_of(1, 1, 3, 8)
        stride = dice.one_of(1, 1, 2) if dilation == 1 else 1
        weight, numbers = [channels, channels // groups], [stride, taps // 2 * dilation, dilation, groups]
        expression = f"F.{op}(*x, *n)"
    shapes = [[batch, channels, *sides], weight + [taps] * len(sides), [weight["transpose" in op]]]

    def make() -> list[Tensor]:
        return [normal(dtype, *shape, deviation=0.25) for shape in shapes]

    ways = ["eager", "channels_last"][: len(sides)]
    return Draw(op + "_with_bias", f"{dtype} {shapes} {numbers}", make, expression, numbers, ways)


def resampling(dice: Dice) -> Draw:
    dtype, channels = dice.dtype(), dice.one_of(3, 32, 64, 128, 256, 512)
    op, number, expression = dice.one_of(
        ("adaptive_avg_pool2d", dice.one_of(1, 1, 3, 7), "F.adaptive_avg_pool2d(x[0], n[0])"),
        ("adaptive_max_pool2d", dice.one_of(1, 1, 3, 7), "F.adaptive_max_pool2d(x[0], n[0])"),
        ("bilinear2d", dice.one_of(2, 2, 4), "F.interpolate(x[0], scale_factor=n[0], mode='bilinear')"),
        ("max_pool1d", dice.one_of(2, 3, 4), "F.max_pool1d(x[0], n[0])"),
        ("avg_pool1d", dice.one_of(2, 3, 4), "F.avg_pool1d(x[0], n[0])"),
        ("unfold", dice.one_of(4, 16, 32), "x[0].unfold(-1, n[0], n[0] // 2).contiguous()"),
    )
    sides = [dice.one_of(7, 14, 16, 28, 32, 56)] * 2 if op.endswith("2d") else [dice.size(64, 8192)]
    elements = dice.elements() // (number**2 if op == "bilinear2d" else 1)
    shape = [min(max(elements // (channels * sides[0] ** len(sides)), 1), 256), channels, *sides]
    ways = ["eager", "channels_last"][: len(sides)]
    return Draw(op, f"{dtype} {shape} {number}", lambda: [normal(dtype, *shape)], expression, [number], ways)


def einsum(dice: Dice) -> Draw:
    equation = dice.one_of("bihd,bjhd->bhij", "bid,hde->bihe", "bid,bid->bi", "bi,bj->bij", "bihd,bihe->bhde")
    dtype, terms = dice.dtype(), equation.replace("->", ",").split(",")
    sizes = {"b": 1, "h": dice.size(2, 12)} | {letter: dice.size(8, 256) for letter in "ijde"}
    largest = max(torch.Size(sizes[letter] for letter in term).numel() for term in terms)
    sizes["b"] = max(dice.elements() // largest, 1)
    shapes = [[sizes[letter] for letter in term] for term in terms[:2]]

    def make() -> list[Tensor]:
        return [normal(dtype, *shape, deviation=0.25) for shape in shapes]

    label, expression = f"{dtype} {equation} {shapes}", f"torch.einsum('{equation}', x)"
    return Draw("einsum", label, make, expression, list(equation.encode()))


def dropout_or_loss(dice: Dice) -> Draw:
    dtype, ways = dice.dtype(), ["eager", "compile"]
    if dice.random() < 0.3:
        shape = dice.matrix(16, 4096)
        label, expression = f"{dtype} {shape}", "F.dropout(x[0], n[0] / 100)"
        return Draw("dropout", label, lambda: [normal(dtype, *shape)], expression, [10], ways, is_random=True)
    (rows, classes), width = dice.matrix(10, 150_000), dice.size(32, 1024)
    rows = min(rows, dice.largest // width)

    def make() -> list[Tensor]:
        return [normal(dtype, rows, width), normal(dtype, classes, width, deviation=0.05), ids(False, classes, rows)]

    expression = "F.cross_entropy(F.linear(x[0], x[1]), x[2])"
    return Draw("linear_cross_entropy", f"{dtype} {rows},{width} to {classes}", make, expression, [], ways)


RARER_FAMILIES = [attention_variant, rope, other_convolution, resampling, einsum, dropout_or_loss]
