"""Runs one case on one peer."""

import contextlib
import gc
from typing import Any

import timing
import torch
import torch._dynamo
import torch._inductor.config
import torch_ops
from op_cases import COMPILED_PEERS, CONVOLUTIONS, Case
from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch_ops import Function

LARGEST_CHECKED = 1 << 25  # scores in one group of heads


def set_up(on_gpu: bool) -> None:
    torch._inductor.config.compile_threads = 1
    # Inductor's choice among a kernel's configurations is a timing too.
    tune: Any = CachingAutotuner.benchmark_all_configs
    CachingAutotuner.benchmark_all_configs = timing.alone(on_gpu)(tune)  # type: ignore[method-assign]
    torch._inductor.config.autotune_local_cache = False
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    gc.freeze()  # a graph capture may collect garbage, and need not walk all that the imports made
    if on_gpu:
        torch.cuda.set_stream(torch.cuda.Stream())


def prepare(case: Case, peer: str) -> Function:
    function = torch_ops.function(case, peer)
    if peer not in COMPILED_PEERS:
        return function
    # With a fresh start and a whole graph, nothing can fall back to eager mode unnoticed.
    torch._dynamo.reset()
    compiled: Function = torch.compile(function, dynamic=False, fullgraph=True)
    return compiled


def draw(case: Case, backward: bool) -> list[Tensor]:
    return [x.requires_grad_(backward and x.is_floating_point()) for x in torch_ops.draw(case)]


def forward(function: Function, inputs: list[Tensor]) -> list[Tensor]:
    result = function(*inputs)
    return list(result) if isinstance(result, tuple) else [result]


def upstream_for(outputs: list[Tensor]) -> list[Tensor]:
    """A loss is timed with a gradient of one, as in training."""
    return [torch.randn(y.shape, dtype=y.dtype, device=y.device) if y.dim() else torch.ones_like(y) for y in outputs]


def evaluate(function: Function, inputs: list[Tensor], upstream: list[Tensor]) -> list[Tensor]:
    """The outputs and, given their gradients, those of the inputs."""
    with torch.set_grad_enabled(bool(upstream)):
        outputs = forward(function, inputs)
    if not upstream:
        return outputs
    return [*outputs, *torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], upstream)]


def operands(case: Case, function: Function, backward: bool) -> tuple[list[Tensor], list[Tensor]]:
    inputs = draw(case, backward)
    return inputs, upstream_for(forward(function, inputs)) if backward else []


def attention_error(case: Case, function: Function, inputs: list[Tensor], upstream: list[Tensor]) -> float | None:
    """The worst error against float64, on the first KV head of the first batch item."""
    q, k = inputs[:2]
    group = q.shape[1] // k.shape[1]
    if case.settings.get("dropout") or group * q.shape[2] * k.shape[2] > LARGEST_CHECKED:
        return None

    def part(x: Tensor) -> Tensor:
        return x.detach()[:1, : x.shape[1] // k.shape[1]].double().requires_grad_(x.requires_grad)

    actual = evaluate(function, inputs, upstream)
    expected = evaluate(torch_ops.function(case, "eager"), list(map(part, inputs)), list(map(part, upstream)))
    errors = [(part(a) - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)]
    return float(torch.stack(errors).max().detach())


def measure(case: Case, peer: str, backward: bool, seconds: float) -> dict[str, float]:
    function = prepare(case, peer)
    with timing.untuned() if case.op in CONVOLUTIONS else contextlib.nullcontext():
        inputs, upstream = operands(case, function, backward)
    count = timing.sets_to_rotate(case.on_gpu, sum(x.nbytes for x in inputs + upstream))
    sets = [(inputs, upstream)] + [(draw(case, backward), [dy.clone() for dy in upstream]) for _ in range(count - 1)]
    result = {}
    if case.op == "attention" and (case.dtype == "f32" or peer == "flex"):
        error = attention_error(case, function, inputs, upstream)
        if error is not None:
            result["error"] = error
    tunes = case.op in CONVOLUTIONS
    result["us"] = timing.microseconds(case.on_gpu, count, lambda i: evaluate(function, *sets[i]), seconds, tunes)
    return result


def attempt(job: tuple[str, Case, str, bool, float]) -> tuple[str, dict[str, float] | str]:
    """The job's name, with its timing or why there is none."""
    try:
        return job[0], measure(*job[1:])
    except Exception as error:
        return job[0], f"{error!r:.300}"
    finally:
        torch.cuda.empty_cache()
