"""The kernels as operators in torch.ops.retape, each with its shapes for torch.compile and its backward.

The kernels trust their arguments, so these operators take only what retape.torch has checked and reshaped.
An operator cannot return None: a result that is absent is an empty tensor.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from retape._kernels import Call  # type: ignore[import-not-found]

DTYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16", torch.float64: "f64"}
ALL_DTYPES = {**DTYPES, torch.int64: "i64", torch.int32: "i32", torch.bool: "bool"}
GPU = "hip" if torch.version.hip else "cuda"


@contextmanager
def kernels(x: Tensor) -> Iterator[Any]:
    def allocate(size: int) -> Tensor:
        return x.new_empty(size, dtype=torch.uint8)

    if x.is_cpu:
        yield Call("cpu", 0, allocate, ALL_DTYPES)
        return
    with torch.cuda.device(x.device):
        yield Call(f"{GPU}:{x.device.index}", torch.cuda.current_stream().cuda_stream, allocate, ALL_DTYPES)


def accumulator(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def rows(x: Tensor) -> Tensor:
    """x as [rows, width] with a unit last stride, copied only if its strides do not allow that."""
    x = x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 and x.stride(0) >= x.shape[1] else x.clone(memory_format=torch.contiguous_format)


def dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def present(x: Tensor) -> Tensor | None:
    return x if x.numel() else None


def like(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("retape::softmax", mutates_args=())
def softmax(x: Tensor) -> Tensor:
    y = like(x)
    if y.numel():
        with kernels(x) as call:
            call.softmax(rows(y), rows(x))
    return y


@torch.library.custom_op("retape::softmax_backward", mutates_args=())
def softmax_backward(dy: Tensor, y: Tensor) -> Tensor:
    dx = like(dy)
    if dx.numel():
        with kernels(y) as call:
            call.softmax_backward(rows(dx), rows(dy), rows(y))
    return dx


softmax.register_fake(like)
softmax_backward.register_fake(like)
softmax.register_autograd(
    lambda ctx, dy: softmax_backward(dy, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)


def norm_results(x: Tensor, _weight: object, _bias: object, _eps: float, centered: bool) -> list[Tensor]:
    rstd = x.new_empty(x.shape[:-1], dtype=accumulator(x))
    return [like(x), like(rstd) if centered else rstd.new_empty(0), rstd]


@torch.library.custom_op("retape::norm", mutates_args=())
def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centered: bool) -> list[Tensor]:
    y, mean, rstd = norm_results(x, weight, bias, eps, centered)
    if y.numel():
        with kernels(x) as call:
            call.norm((rows(x), dense(weight), dense(bias), present(mean.view(-1)), rstd.view(-1)), eps, rows(y))
    else:
        mean.zero_(), rstd.zero_()
    return [y, mean, rstd]


def norm_gradients(_dy: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, *_: Tensor) -> list[Tensor]:
    return [x.new_empty(0) if source is None else like(source) for source in (x, weight, bias)]


@torch.library.custom_op("retape::norm_backward", mutates_args=())
def norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, rstd: Tensor
) -> list[Tensor]:
    dx, dweight, dbias = norm_gradients(dy, x, weight, bias)
    if not dx.numel():
        return [dx, dweight.zero_(), dbias.zero_()]
    with kernels(x) as call:
        tensors = (rows(x), dense(weight), None, present(mean.reshape(-1)), rstd.reshape(-1))
        call.norm_backward(tensors, (rows(dy), rows(dx), present(dweight), present(dbias)))
    return [dx, dweight, dbias]


def save_norm(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:3], *output[1:])


def differentiate_norm(ctx: Any, upstream: list[Tensor]) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    gradients = norm_backward(upstream[0], *saved)
    return *(None if source is None else d for source, d in zip(saved[:3], gradients, strict=True)), None, None


norm.register_fake(norm_results)
norm_backward.register_fake(norm_gradients)
norm.register_autograd(differentiate_norm, setup_context=save_norm)


def loss_results(
    logits: Tensor, _target: Tensor, _ignore: int, _smoothing: float, mean: bool, early: bool
) -> list[Tensor]:
    losses = logits.new_empty(logits.shape[0], dtype=accumulator(logits))
    return [losses, losses.new_empty(int(mean)), like(logits) if early else logits.new_empty(0)]


@torch.library.custom_op("retape::cross_entropy", mutates_args=())
def cross_entropy(
    logits: Tensor, target: Tensor, ignore_index: int, smoothing: float, mean: bool, early: bool
) -> list[Tensor]:
    """One loss for each row of logits [rows, classes]. With `mean`, the losses are multiplied by the second result: 1
    over the number of rows that count, or 0. With `early`, the third is their sum's gradient, from the same pass."""
    losses, factor, dlogits = results = loss_results(logits, target, ignore_index, smoothing, mean, early)
    if not losses.numel():
        return [result.zero_() for result in results]
    logits = rows(logits)
    if not logits.is_cpu:
        # retape reports a bad target when it next waits for the GPU, which here it never does. PyTorch's lookup fails
        # the way its users expect. Its result is dropped, so it gets a contiguous view, which it need not copy.
        dense = logits.as_strided(logits.shape, (logits.shape[1], 1))
        torch.nn.functional.nll_loss(dense, target, ignore_index=ignore_index, reduction="none")
    with kernels(logits) as call:
        if mean:
            call.mean_factor(factor, target.contiguous(), ignore_index)
        tensors = (logits, target.contiguous(), losses, present(dlogits), None, present(factor))
        call.cross_entropy(tensors, ignore_index, smoothing, False)
    return results


@torch.library.custom_op("retape::cross_entropy_backward", mutates_args=("dlogits",))
def cross_entropy_backward(
    dlogits: Tensor, saved: list[Tensor], upstream: Tensor, ignore_index: int, smoothing: float, early: bool
) -> None:
    """With `early`, dlogits is forward's, and the kernel leaves it alone if the upstream gradient is 1."""
    logits, target, factor = saved
    if dlogits.numel():
        with kernels(logits) as call:
            tensors = (rows(logits), target.contiguous(), None, dlogits, upstream, present(factor))
            call.cross_entropy(tensors, ignore_index, smoothing, early)


def save_cross_entropy(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:2], output[1])
    ctx.options, ctx.early_gradient = inputs[2:4], output[2].detach() if inputs[5] else None


def differentiate_cross_entropy(ctx: Any, upstream: list[Tensor]) -> tuple[Tensor | None, ...]:
    # The gradient that forward computed is returned to autograd, which may overwrite it. So ctx forgets it, and a
    # second backward pass computes the gradient again.
    saved, dlogits, ctx.early_gradient = list(ctx.saved_tensors), ctx.early_gradient, None
    early = dlogits is not None and upstream[0].stride() == (0,)
    dlogits = like(saved[0]) if dlogits is None else dlogits
    cross_entropy_backward(dlogits, saved, upstream[0], *ctx.options, early)
    return dlogits, None, None, None, None, None


cross_entropy.register_fake(loss_results)
cross_entropy.register_autograd(differentiate_cross_entropy, setup_context=save_cross_entropy)


def in_order_of(x: Tensor, width: int) -> Tensor:
    """Like x [batch, heads, length, dim], which is often a transposed view, so that transposing back copies nothing."""
    batch, heads, length, _ = x.shape
    if x.stride(1) < x.stride(2):
        return x.new_empty_strided((batch, heads, length, width), (length * heads * width, width, heads * width, 1))
    return x.new_empty(batch, heads, length, width)


def dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()


def attention_tensors(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, words: Tensor | None, out: Tensor, lse: Tensor, shift: Tensor
) -> tuple[Tensor | None, ...]:
    scores = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])
    bias_and_mask = (scores, None) if shift.numel() else (None, scores)
    return *map(dense_rows, (q, k, v, out)), *bias_and_mask, lse.contiguous(), present(shift.contiguous()), dense(words)


def attention_results(q: Tensor, _k: Tensor, v: Tensor, mask: Tensor | None, *_: object) -> list[Tensor]:
    lse = q.new_empty(q.shape[:3], dtype=accumulator(q))
    is_bias = mask is not None and mask.dtype != torch.bool
    return [in_order_of(q, v.shape[3]), lse, like(lse) if is_bias else lse.new_empty(0)]


@torch.library.custom_op("retape::attention", mutates_args=())
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, words: Tensor | None, scale: float, causal: bool, p: float
) -> list[Tensor]:
    """`words` holds an odd random int32 for each query and then for each key, if the dropout rate p is not 0."""
    results = attention_results(q, k, v, mask)
    if not (q.numel() and v.numel()):
        return [result.zero_() for result in results]
    with kernels(q) as call:
        call.attention(attention_tensors(q, k, v, mask, words, *results), scale, causal, p)
    return results


def attention_gradients(_dout: Tensor, saved: list[Any], with_bias: bool, *_: object) -> list[Tensor]:
    q, k, v, mask = saved[:4]
    dbias = q.new_zeros(mask.shape if with_bias else 0, dtype=accumulator(q))
    return [*(in_order_of(x, x.shape[3]) for x in (q, k, v)), dbias]


@torch.library.custom_op("retape::attention_backward", mutates_args=())
def attention_backward(
    dout: Tensor, saved: list[Tensor | None], with_bias: bool, scale: float, causal: bool, p: float
) -> list[Tensor]:
    dq, dk, dv, dbias = attention_gradients(dout, saved, with_bias)
    if not (dq.numel() and dv.numel()):
        return [dq.zero_(), dk.zero_(), dv.zero_(), dbias]
    sums = dbias.expand(*dq.shape[:3], dk.shape[2]) if with_bias else None
    with kernels(dout) as call:
        gradients = (dense_rows(dout), dq, dk, dv, sums)
        deterministic = torch.are_deterministic_algorithms_enabled()
        call.attention_backward(attention_tensors(*saved), scale, causal, p, gradients, deterministic)  # type: ignore[arg-type]
    return [dq, dk, dv, dbias]


def save_attention(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.options = inputs[5:]


def differentiate_attention(ctx: Any, upstream: list[Tensor]) -> tuple[Tensor | None, ...]:
    saved, with_bias = list(ctx.saved_tensors), ctx.needs_input_grad[3]
    dq, dk, dv, dbias = attention_backward(upstream[0], saved, with_bias, *ctx.options)
    return dq, dk, dv, dbias.to(saved[3].dtype) if with_bias else None, None, None, None, None


attention.register_fake(attention_results)
attention_backward.register_fake(attention_gradients)
attention.register_autograd(differentiate_attention, setup_context=save_attention)
