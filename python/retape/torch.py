"""retape's kernels with the signatures and meaning of torch.nn.functional's, backward included.

They take f32, f16 and bf16, and on the CPU f64. What they do not support raises NotImplementedError.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from retape import _operators as operators
from retape._kernels import last_kernel, max_head_size  # type: ignore[import-not-found]

__all__ = ["cross_entropy", "last_kernel", "layer_norm", "rms_norm", "scaled_dot_product_attention", "softmax"]


def _check(op: str, x: Tensor, *others: Tensor | None) -> None:
    if x.device.type not in ("cpu", "cuda") or x.layout != torch.strided or x.is_nested:
        raise NotImplementedError(f"{op}: takes dense tensors on the CPU or a GPU, not {x.layout} on {x.device}")
    if x.dtype not in operators.DTYPES or (x.dtype == torch.float64 and x.is_cuda):
        raise NotImplementedError(f"{op}: has no kernel for {x.dtype} on {x.device}")
    for other in others:
        if other is not None and other.device != x.device:
            raise ValueError(f"{op}: the tensors are on both {x.device} and {other.device}")


def _autocast(x: Tensor, dtype: torch.dtype) -> Tensor:
    applies = torch.is_autocast_enabled(x.device.type) and x.is_floating_point() and x.dtype != torch.float64
    return x.to(dtype) if applies else x


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    if dim is None:
        raise NotImplementedError("softmax: pass dim; PyTorch has deprecated leaving it out")
    x = input.to(dtype) if dtype is not None else _autocast(input, torch.float32) if input.is_cuda else input
    _check("softmax", x)
    return operators.softmax(torch.atleast_1d(x).transpose(dim, -1)).transpose(dim, -1).reshape(x.shape)


def _norm(op: str, x: Tensor, shape: Sequence[int], affine: list[Tensor | None], eps: float | None) -> Tensor:
    if x.is_cuda:
        x = _autocast(x, torch.float32)
        affine = [None if part is None else _autocast(part, torch.float32) for part in affine]
    _check(op, x, *affine)
    if not shape or tuple(x.shape[-len(shape) :]) != tuple(shape):
        raise ValueError(f"{op}: the input {list(x.shape)} does not end in normalized_shape {list(shape)}")
    for part in affine:
        if part is not None and tuple(part.shape) != tuple(shape):
            raise ValueError(f"{op}: a weight or bias is {list(part.shape)}, not normalized_shape {list(shape)}")
        if part is not None and part.dtype not in (x.dtype, operators.accumulator(x)):
            raise NotImplementedError(f"{op}: the input is {x.dtype}, but a weight or bias is {part.dtype}")
    eps = torch.finfo(operators.accumulator(x)).eps if eps is None else eps
    weight, bias = (None if part is None else part.flatten() for part in affine)
    return operators.norm(x.flatten(-len(shape)), weight, bias, eps, op == "layer_norm")[0].view(x.shape)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return _norm("layer_norm", input, normalized_shape, [weight, bias], eps)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    return _norm("rms_norm", input, normalized_shape, [weight, None], eps)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    _check("cross_entropy", input, target, weight)
    if size_average is not None or reduce is not None:
        raise NotImplementedError("cross_entropy: size_average and reduce are deprecated; pass reduction")
    if target.dtype not in (torch.int64, torch.uint8):
        raise NotImplementedError(f"cross_entropy: the target must hold class indices in int64, not {target.dtype}")
    if weight is not None and (label_smoothing > 0 or weight.requires_grad):
        raise NotImplementedError("cross_entropy: class weights cannot have a gradient or go with label_smoothing")
    if reduction not in ("none", "sum", "mean") or not 0 <= label_smoothing <= 1:
        raise ValueError(f"cross_entropy: reduction {reduction!r} or label_smoothing {label_smoothing} is not valid")
    logits = input.movedim(1, -1) if input.dim() > 1 else input
    if logits.dim() == 0 or logits.shape[-1] == 0 or logits.shape[:-1] != target.shape:
        raise ValueError(f"cross_entropy: the input {list(input.shape)} does not fit the target {list(target.shape)}")
    if weight is not None and weight.shape != logits.shape[-1:]:
        raise ValueError(f"cross_entropy: the weight is {list(weight.shape)}, for {logits.shape[-1]} classes")

    classes, rows = target.flatten().long(), logits.reshape(-1, logits.shape[-1])
    is_plain_total = weight is None and reduction != "none"
    # torch.compile would copy the early gradient before backward could write to it.
    early = is_plain_total and rows.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling()
    mean = is_plain_total and reduction == "mean"
    losses, factor, _ = operators.cross_entropy(rows, classes, ignore_index, label_smoothing, mean, early)
    if weight is not None:
        counts = classes != ignore_index
        shares = weight[classes * counts].to(losses.dtype) * counts
        losses = losses * shares
    loss = losses.view(target.shape) if reduction == "none" else losses.sum()
    if mean:
        loss = loss.addcdiv(factor[0], factor[0], value=0)  # adds 0, or NaN if no row counts, as PyTorch gives
    elif reduction == "mean":
        loss = loss / shares.sum()
    return loss if torch.is_autocast_enabled(input.device.type) else loss.to(input.dtype)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    op = "scaled_dot_product_attention"
    narrow = torch.get_autocast_dtype(query.device.type)
    q, k, v = (_autocast(x, narrow) for x in (query, key, value))
    mask = attn_mask if attn_mask is None or attn_mask.dtype == torch.float32 else _autocast(attn_mask, narrow)
    _check(op, q, k, v, mask)
    if k.dtype != q.dtype or v.dtype != q.dtype:
        raise ValueError(f"{op}: query, key and value are {q.dtype}, {k.dtype} and {v.dtype}")
    if mask is not None and (is_causal or mask.dtype not in (torch.bool, torch.float32, q.dtype)):
        raise ValueError(f"{op}: attn_mask must be bool, float32 or {q.dtype}, and cannot go with is_causal")
    if min(q.dim(), k.dim(), v.dim()) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(f"{op}: query {list(q.shape)}, key {list(k.shape)} and value {list(v.shape)} do not fit")
    if not (0 < q.shape[-1] <= max_head_size and v.shape[-1] <= max_head_size):
        raise NotImplementedError(f"{op}: head sizes go from 1 to {max_head_size}, not {q.shape[-1]} and {v.shape[-1]}")
    if not 0 <= dropout_p <= 1 or not (scale is None or -math.inf < scale < math.inf):
        raise ValueError(f"{op}: dropout_p {dropout_p} or scale {scale} is not valid")

    # The kernels take [batch, heads, length, dim]. Expanding the axes that broadcast copies nothing.
    rank = max(q.dim(), k.dim(), v.dim())
    q, k, v = (x[(None,) * (max(rank, 4) - x.dim())] for x in (q, k, v))
    kv_heads = max(k.shape[-3], v.shape[-3])
    heads = kv_heads if q.shape[-3] == 1 else q.shape[-3]
    if kv_heads not in (1, heads) and not (enable_gqa and kv_heads > 0 and heads % kv_heads == 0):
        raise ValueError(f"{op}: {heads} query heads do not fit {kv_heads} key and value heads, or need enable_gqa")
    outer = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    q, k, v = (x.expand(*outer, n, -1, -1).flatten(0, -4) for x, n in ((q, heads), (k, kv_heads), (v, kv_heads)))
    batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
    if mask is not None:
        mask.expand(*outer, heads, queries, keys)  # raises if it does not broadcast
        if mask.dim() > 3 and len(outer) > 1:
            mask = mask.expand(*outer, -1, -1, -1).flatten(0, -4)

    words = None
    if dropout_p > 0:
        words = torch.randint(-(2**31), 2**31, (batch * heads * (queries + keys),), device=q.device).int() | 1
    scale = 1 / math.sqrt(q.shape[3]) if scale is None else scale
    out = operators.attention(q, k, v, mask, words, scale, is_causal, dropout_p)[0]
    return out.view((*outer, *out.shape[1:])[-rank:])
