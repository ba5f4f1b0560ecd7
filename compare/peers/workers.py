"""Runs jobs in parallel processes that share a GPU. Compiling and planning take far longer than timing, so they
overlap, and a worker stops the others for as long as it times."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")
MOST_BY_DEFAULT = 14

_process_ids: Any = None  # shared by the workers; its lock is the right to time


def default_count(on_gpu: bool) -> int:
    return min(os.cpu_count() or 1, MOST_BY_DEFAULT) if on_gpu else 1


def _send(process_ids: Iterable[int], number: signal.Signals) -> None:
    for process_id in set(process_ids) - {0, os.getpid()}:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process_id, number)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    if _process_ids is None:
        yield
        return
    with _process_ids.get_lock():
        _send(_process_ids[:], signal.SIGSTOP)
        try:
            yield
        finally:
            _send(_process_ids[:], signal.SIGCONT)


def _start(process_ids: Any, set_up: Callable[[], None]) -> None:
    global _process_ids
    _process_ids = process_ids
    with process_ids.get_lock():
        process_ids[process_ids[:].index(0)] = os.getpid()
    set_up()


def results(
    work: Callable[[Job], Result], jobs: Iterable[Job], count: int, set_up: Callable[[], None]
) -> Iterator[Result]:
    """In the order in which they end. Each process calls `set_up` first."""
    if count < 2:
        set_up()
        yield from map(work, jobs)
        return
    context = multiprocessing.get_context("spawn")
    process_ids: Any = context.Array("i", count)
    pool = ProcessPoolExecutor(count, context, _start, (process_ids, set_up))
    try:
        for future in as_completed([pool.submit(work, job) for job in jobs]):
            yield future.result()
    finally:
        _send(process_ids.get_obj()[:], signal.SIGKILL)  # a worker that died while timing left the others stopped
        pool.shutdown(cancel_futures=True)
