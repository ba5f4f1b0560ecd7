"""The timing method of compare/timing.cpp, for PyTorch."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator

import torch
import workers

ROTATED_BYTES = 200_000_000
MOST_SETS = 128
SAMPLE_SECONDS = 1e-3
MOST_CALLS = 256
LONG_SAMPLE_SECONDS = 5e-3
SLOW_CALL_SECONDS = 0.02  # on a GPU such a call varies little, and the better of two will do
FEWEST_SAMPLES = 5
PROMPT_SECONDS = 2e-4
PROMPT_PROBES = 3
MOST_PROBES = 200


@contextlib.contextmanager
def alone(on_gpu: bool) -> Iterator[None]:
    """Stops the other workers, and waits for what they have queued: until a few tiny kernels in a row end at once."""
    with workers.alone():
        prompt = 0
        for _ in range(MOST_PROBES if on_gpu else 0):
            began = time.perf_counter()
            torch.cuda._sleep(1)
            torch.cuda.synchronize()
            prompt = prompt + 1 if time.perf_counter() - began < PROMPT_SECONDS else 0
            if prompt == PROMPT_PROBES:
                break
            time.sleep(PROMPT_SECONDS)  # lets the GPU turn to another process
        yield


def untuned() -> contextlib.AbstractContextManager[None]:
    """cuDNN tunes a convolution once for each value of these flags, so this leaves the tuning to a later call."""
    flags: contextlib.AbstractContextManager[None] = torch.backends.cudnn.flags(
        enabled=True, benchmark=False, deterministic=True, allow_tf32=False
    )
    return flags


def sets_to_rotate(on_gpu: bool, size: int) -> int:
    return min(math.ceil(ROTATED_BYTES / max(size, 1)), MOST_SETS) if on_gpu else 1


def seconds_of(on_gpu: bool, work: Callable[[], object]) -> float:
    if not on_gpu:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) * 1e-3


def repeated(on_gpu: bool, sets: int, calls: int, call: Callable[[int], object]) -> Callable[[], object]:
    def step() -> None:
        for i in range(calls):
            call(i % sets)

    if not on_gpu:
        return step
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()  # torch.cuda.graph would also empty the allocator's cache, which takes longer than the timing
    try:
        step()
    finally:
        graph.capture_end()
    graph.replay()
    replay: Callable[[], object] = graph.replay
    return replay


def microseconds(on_gpu: bool, sets: int, call: Callable[[int], object], seconds: float, tunes: bool) -> float:
    """The median time of `call`, which is given the number of an input set. On a GPU the stream must not be the
    default one, which cannot be captured. With `tunes`, the first call times cuDNN's algorithms."""
    if tunes and on_gpu:
        with untuned():
            call(0)  # loads what it can beforehand
        with alone(on_gpu):
            call(0)
    for i in range(3):
        call(i % sets)
    # Python's overhead would inflate this estimate, so on a GPU it comes from a graph too.
    step = repeated(on_gpu, sets, 1, call)
    with alone(on_gpu):
        one_call = max(min(seconds_of(on_gpu, step) for _ in range(2)), 1e-9)
    if on_gpu and one_call > SLOW_CALL_SECONDS:
        return one_call * 1e6
    # A long call's graph need not go through all the sets: the cache could only help the peer, and by very little.
    calls = 1 if one_call > SAMPLE_SECONDS else sets * math.ceil(min(SAMPLE_SECONDS / one_call, MOST_CALLS) / sets)
    step = repeated(on_gpu, sets, calls, call)
    samples: list[float] = []
    spent = 0.0
    with alone(on_gpu):
        while len(samples) < FEWEST_SAMPLES or spent < seconds:
            # An untimed replay keeps the GPU busy while the timed one is being launched.
            lead_in = on_gpu and (not samples or samples[-1] < LONG_SAMPLE_SECONDS)
            if lead_in:
                step()
            samples.append(seconds_of(on_gpu, step))
            spent += samples[-1] * (2 if lead_in else 1)
    return statistics.median(samples) / calls * 1e6
