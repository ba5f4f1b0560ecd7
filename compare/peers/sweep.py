"""Checks and times retape against PyTorch's fastest way, on calls drawn from a seed. Prints the worst first.

cmake --build build --target retape-sweep && python compare/peers/sweep.py --seed 1
"""

import argparse
import contextlib
import ctypes
import json
import math
import random
import statistics
import sys
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import timing
import torch
import torch_runs
import workers
from sweep_draws import COMMON_FAMILIES, FIXED, Dice, Draw, enlarged
from sweep_rarer_draws import RARER_FAMILIES
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Function = Callable[[list[Tensor]], Any]
Sets = list[list[Tensor]]
Timer = Callable[[], dict[str, float]]  # gives the microseconds of each pass
Job = tuple[int, int | dict[str, Any]]  # a seed, and the number of a draw or a case of the table
FAMILIES = COMMON_FAMILIES * 11 + RARER_FAMILIES * 4  # one for each draw of a seed
NAMES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "float64": "f64", "int64": "i64", "int32": "i32"}
NAMES |= {"uint8": "u8", "bool": "bool"}
# Among hundreds of timings, the worst would otherwise be a moment's noise. So both sides of a loss are timed again.
SUSPICIOUS_RATIO, MOST_RETRIALS = 0.7, 2
BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


@dataclass
class Row:
    seed: int
    source: str  # "models" or "table"
    op: str
    label: str
    passes: str
    us: float
    peer: str
    peer_us: float

    @property
    def ratio(self) -> float:
        return self.peer_us / self.us


@dataclass
class Findings:
    rows: list[Row] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


class RetapeError(Exception):
    pass


class Retape:
    """tests/sweep/bridge.cpp."""

    def __init__(self, path: Path) -> None:
        self.entry = ctypes.CDLL(str(path.resolve())).retape_sweep
        self.entry.restype = ctypes.c_char_p

    def ask(self, request: dict[str, Any] | None) -> Any:
        return json.loads(self.entry(b"" if request is None else json.dumps(request, default=describe).encode()))


@cache
def retape_in(library: Path) -> Retape:
    return Retape(library)


def describe(x: Tensor) -> dict[str, Any]:
    dtype = NAMES[str(x.dtype).removeprefix("torch.")]
    layout = {"shape": list(x.shape), "strides": x.stride()}
    return layout | {"address": x.data_ptr(), "dtype": dtype, "differentiable": x.requires_grad}


def function_of(draw: Draw, expression: str | None = None) -> Function:
    names = {"torch": torch, "F": torch.nn.functional, "n": draw.numbers} | draw.names
    function: Function = eval(f"lambda x: ({expression or draw.expression})", names)
    return function


def outputs_of(function: Function, x: list[Tensor]) -> list[Tensor]:
    y = function(x)
    return [y] if isinstance(y, Tensor) else list(y)


def results_of(function: Function, x: list[Tensor], upstream: list[Tensor | None]) -> list[Tensor | None]:
    """The outputs, then the gradients."""
    outputs = outputs_of(function, x)
    roots = [(y, dy.to(y.dtype)) for y, dy in zip(outputs, upstream, strict=False) if dy is not None]
    if not roots:
        return [*outputs]
    sources = [each for each in x if each.requires_grad]
    return [*outputs, *torch.autograd.grad([y for y, _ in roots], sources, [dy for _, dy in roots], allow_unused=True)]


def converted(x: list[Tensor], convert: Callable[[Tensor], Tensor]) -> list[Tensor]:
    return [convert(each.detach()).requires_grad_(each.requires_grad) for each in x]


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x


def in_channels_last(sets: Sets, upstream: list[Tensor | None]) -> tuple[Sets, list[Tensor | None]]:
    return [converted(x, channels_last) for x in sets], [dy if dy is None else channels_last(dy) for dy in upstream]


def error_of(actual: Tensor, expected: Tensor) -> float:
    ours, theirs = actual.double(), expected.detach().double()
    same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    error = float(torch.where(same, 0, ours - theirs).norm() / theirs.nan_to_num(0, 0, 0).norm().clamp(min=1e-3))
    return math.inf if math.isnan(error) else error


def exact_results(function: Function, x: list[Tensor], upstream: list[Tensor | None]) -> list[Tensor]:
    """A slower, second opinion. PyTorch's f32 is not always the more accurate side, as with cuDNN's transforms, and
    f16 cannot hold the gradients of a mean over many rows. So this computes in f64, and rounds gradients as their
    inputs are."""
    wide = converted(x, lambda each: each.double() if each.is_floating_point() else each.clone())
    with timing.untuned():
        results = [torch.zeros(()) if y is None else y.detach() for y in results_of(function, wide, upstream)]
    sources = [each for each in x if each.requires_grad and upstream]
    first = len(results) - len(sources)
    return results[:first] + [y.to(each.dtype) for y, each in zip(results[first:], sources, strict=True)]


def fits(draw: Draw, largest: int) -> bool:
    """Whether PyTorch's expression takes these shapes, and gives results of a sensible size."""
    try:
        with torch.device("meta"):
            return sum(y.numel() for y in outputs_of(function_of(draw), draw.make())) <= 4 * largest
    except Exception:
        return False


def jobs_of(options: argparse.Namespace) -> list[Job]:
    if options.fixed:
        return [(0, i) for i in range(len(FIXED))]
    jobs: list[Job] = []
    for seed in options.seed:
        cases = [] if options.no_table else retape_in(options.library).ask(None)
        random.Random(seed).shuffle(cases)  # so that an interrupted run is a fair sample
        jobs += [(seed, i) for i in range(options.draws)]
        jobs += [(seed, case) for case in cases if options.only in case["name"]]
    return jobs


def draw_of(options: argparse.Namespace, job: Job) -> Draw | None:
    """Each has dice of its own, so that a filter or a new case changes no other."""
    seed, which = job
    on_gpu = options.device == "cuda"
    if isinstance(which, int):
        return FIXED[which] if options.fixed else FAMILIES[which % len(FAMILIES)](Dice(f"{seed} {which}", on_gpu))
    dice = Dice(f"{seed} {which['name']}", on_gpu)
    tries = (enlarged(dice, which) for _ in range(6))
    return next((draw for draw in tries if draw and fits(draw, dice.largest)), None)


def peer_timer(options: argparse.Namespace, draw: Draw, way: str, sets: Sets, upstream: list[Tensor | None]) -> Timer:
    function = function_of(draw)
    if way == "compile":
        torch.compiler.reset()
        function = torch.compile(function_of(draw, draw.compiled), dynamic=False)
    if way == "channels_last":
        sets, upstream = in_channels_last(sets, upstream)

    def time(seeds: list[Tensor | None]) -> float:
        def call(i: int) -> object:
            return results_of(function, sets[i], seeds)

        return timing.microseconds(options.device == "cuda", len(sets), call, options.seconds, "conv" in draw.op)

    def time_passes() -> dict[str, float]:
        with sdpa_kernel(BACKENDS[way]) if way in BACKENDS else contextlib.nullcontext():
            times = {"both": time(upstream)} if upstream else {}
            with torch.no_grad():
                return times | {"fwd": time([])}

    return time_passes


class Side:
    """The fastest time of each pass so far, and the way that gave it."""

    def __init__(self) -> None:
        self.best: dict[str, tuple[float, str]] = {}
        self.timers: dict[str, Timer] = {}

    def time(self, way: str, timer: Timer) -> None:
        self.timers[way] = timer
        for passes, us in timer().items():
            self.best[passes] = min(self.best.get(passes, (math.inf, "")), (us, way))

    def time_again(self) -> None:
        for way in {way for _, way in self.best.values()}:
            self.time(way, self.timers[way])


def compare(options: argparse.Namespace, seed: int, draw: Draw) -> Findings:
    on_gpu, retape = options.device == "cuda", retape_in(options.library)
    name, function, x = f"{draw.op} {draw.label}", function_of(draw), draw.make()
    with timing.untuned():
        outputs = outputs_of(function, x)
    upstream = [torch.randn(y.shape, dtype=y.dtype) if y.requires_grad else None for y in outputs]
    upstream = upstream if any(y.requires_grad for y in outputs) else []
    if on_gpu:
        # What reads back cannot be timed in a graph.
        torch.cuda.set_sync_debug_mode("error")
        try:
            with timing.untuned():
                results_of(function, x, upstream)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    wide = converted(x, lambda each: each.to(torch.float32, copy=True) if each.is_floating_point() else each)
    with timing.untuned():
        expected = [torch.zeros(()) if y is None else y.detach() for y in results_of(function, wide, upstream)]
    actual = [torch.zeros(y.shape, dtype=y.dtype) for y in expected]
    count = min(timing.sets_to_rotate(on_gpu, sum(each.nbytes for each in x)), 16)
    sets = [x, *(draw.make() for _ in range(count - 1))]

    def time_retape(request: dict[str, Any]) -> dict[str, float]:
        with timing.alone(on_gpu):
            reply = retape.ask(request | {"seconds": options.seconds})
        if "error" in reply:
            raise RetapeError(reply["error"])
        return dict(reply["times"])

    # Each side gets the faster layout of images.
    layouts = [(sets, upstream)] + ([in_channels_last(sets, upstream)] if "channels_last" in draw.ways else [])
    found, ours, theirs = Findings(), Side(), Side()
    for layout, (inputs, seeds) in enumerate(layouts):
        if on_gpu:
            torch.cuda.synchronize()
        request = {"op": draw.op, "numbers": draw.numbers, "sets": inputs, "upstream": seeds, "gpu": on_gpu}
        if "error" in (reply := retape.ask(request | {"results": actual})):
            raise RetapeError(reply["error"])
        error = 0 if draw.is_random else max(map(error_of, actual, expected))
        limit = 2e-3 if draw.label.startswith("f32") else 4e-2
        if error > limit:
            error = max(map(error_of, actual, exact_results(function, x, upstream)))
        if error > limit:
            found.faults.append(f"{name}: relative error {error:.2g}")
        ours.time(str(layout), partial(time_retape, request))

    theirs.time("eager", peer_timer(options, draw, "eager", sets, upstream))
    for way in draw.ways[1:]:
        if way == "channels_last" or (on_gpu and not (way == "compile" and options.no_compile)):
            with contextlib.suppress(RuntimeError):  # a backend that does not take these arguments
                theirs.time(way, peer_timer(options, draw, way, sets, upstream))
    for _ in range(MOST_RETRIALS):
        if all(theirs.best[passes][0] >= SUSPICIOUS_RATIO * us for passes, (us, _) in ours.best.items()):
            break
        ours.time_again()
        theirs.time_again()
    source = "table" if draw.numbers is None else "models"
    for passes, (us, _) in ours.best.items():
        peer_us, way = theirs.best[passes]
        found.rows.append(Row(seed, source, draw.op, draw.label, passes, us, way, peer_us))
    return found


def run(options: argparse.Namespace, job: Job) -> Findings:
    draw = draw_of(options, job)
    if draw is None or options.only not in draw.op:
        return Findings()
    torch.manual_seed(job[0])
    try:
        return compare(options, job[0], draw)
    except RetapeError as error:
        # The table's C++ may have sizes written into it that PyTorch's expression does not.
        failure = [f"{draw.op} {draw.label}: {error}"]
        return Findings(skipped=failure) if draw.numbers is None else Findings(faults=failure)
    except (RuntimeError, IndexError, ValueError) as error:
        return Findings(skipped=[f"{draw.op} {draw.label}: PyTorch: {error}"])
    finally:
        torch.cuda.empty_cache()


def set_up(device: str) -> None:
    warnings.simplefilter("ignore")
    torch.set_default_device(device)
    torch_runs.set_up(device == "cuda")


def report(options: argparse.Namespace, found: Findings) -> None:
    print(f"{'ratio':>6} {'retape us':>10} {'PyTorch us':>10}")
    for row in sorted(found.rows, key=lambda row: row.ratio)[: options.rows]:
        print(f"{row.ratio:6.2f} {row.us:10.1f} {row.peer_us:10.1f} {row.passes:4} {row.op} {row.label} ({row.peer})")
    floor = 20 if options.device == "cuda" else 100
    for seed, source in sorted({(row.seed, row.source) for row in found.rows}):
        rows = [row for row in found.rows if (row.seed, row.source) == (seed, source)]
        mean = statistics.geometric_mean(row.ratio for row in rows)
        worst = min((row.ratio for row in rows if row.us >= floor), default=math.nan)
        lost = sum(row.ratio < 1 for row in rows)
        print(f"seed {seed}, {source}: {len(rows)} timings, {lost} lost; geometric mean {mean:.2f}; ", end="")
        print(f"worst of {floor} us or more {worst:.2f}")
    print(*(f"WRONG {fault}" for fault in found.faults), f"{len(found.skipped)} calls skipped", sep="\n")
    if options.json:
        options.json.write_text(json.dumps(asdict(found), indent=1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, nargs="+", default=[1])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--library", type=Path, default=Path("build/lib/libretape-sweep.so"))
    parser.add_argument("--draws", type=int, default=len(FAMILIES), help="calls at the sizes of real models")
    parser.add_argument("--no-table", action="store_true", help="leave out the table's cases")
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, which takes most of the time"
    )
    parser.add_argument("--fixed", action="store_true", help="only a few fixed cases of attention, with no seed")
    parser.add_argument("--workers", type=int, help="processes that prepare calls; only one times at once")
    parser.add_argument("--only", default="", help="only ops whose name contains this")
    parser.add_argument("--seconds", type=float, default=0.02, help="to spend on each timing")
    parser.add_argument("--rows", type=int, default=40, help="how many of the worst to print")
    parser.add_argument("--json", type=Path, help="write every timing, fault and skipped call here")
    options = parser.parse_args()
    if not options.library.exists():
        parser.error(f"{options.library} does not exist; build the target retape-sweep, or give --library")

    count = options.workers or workers.default_count(options.device == "cuda")
    found = Findings()
    try:
        for part in workers.results(partial(run, options), jobs_of(options), count, partial(set_up, options.device)):
            found = Findings(found.rows + part.rows, found.faults + part.faults, found.skipped + part.skipped)
    finally:  # what has been measured is reported, also after Ctrl-C
        report(options, found)
    return int(bool(found.faults))


if __name__ == "__main__":
    sys.exit(main())
