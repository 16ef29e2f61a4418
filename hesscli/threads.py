"""Runs independent pieces of array work on all cores, and gives BLAS its own setting back afterwards."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache
from threading import Lock, get_ident, local
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import LibController, ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

workspace_bytes = 120 << 20  # for each of our threads: with half, products on a CNN took twice as long
_MAX_THREADS = 8  # they share Python's lock between array operations, and each has a workspace
_libraries = ThreadpoolController().select(user_api="blas").lib_controllers
_lock = Lock()  # guards the next two
_holders: set[tuple[int, object]] = set()  # each open `single_threaded_blas`, with its thread
_suspended: dict[LibController, int] = {}  # the caller's own settings, while there are holders
_thread = local()


def count() -> int:
    """Return the threads that the caller now allows BLAS, which has weighed the cores and OMP_NUM_THREADS."""
    with _lock:
        allowed = [_suspended.get(library) or library.num_threads for library in _libraries]
    return min(_MAX_THREADS, max(allowed or [os.cpu_count() or 1]))


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Keep BLAS's own threads, which spin while they wait, from fighting ours for the cores.

    The setting is the whole process's, so the last block to end restores it, on whichever thread that is.
    """
    holder = {(get_ident(), object())}
    try:
        _hold(holder, True)
        yield
    finally:
        _hold(holder, False)


@contextmanager
def _threaded_blas() -> Iterator[None]:
    """Lift the calling thread's own `single_threaded_blas`, for work that is not shared among ours."""
    with _lock:
        own = {holder for holder in _holders if holder[0] == get_ident()}
    try:
        _hold(own, False)
        yield
    finally:
        _hold(own, True)


def _hold(holders: set[tuple[int, object]], is_held: bool) -> None:
    with _lock:
        (_holders.update if is_held else _holders.difference_update)(holders)
        for library in _libraries if is_held and holders else ():
            if library.num_threads > 1:
                _suspended[library] = library.num_threads
                _set_threads(library, 1)
        while _suspended and not _holders:
            _set_threads(*_suspended.popitem())


def _set_threads(library: LibController, threads: int) -> None:
    """Set it from any thread. threadpoolctl 3.8's own method heeds only the first that called it."""
    getattr(library, "_real_set_num_threads", library.set_num_threads)(threads)


def parallel_map(work: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """Return each item's result. Put the longest items first. Nested calls stay on the calling thread."""
    if len(items) < 2 or hasattr(_thread, "workspace_end"):
        return [work(item) for item in items]
    results: list[Any] = [None] * len(items)
    stops = [-1] * threads
    queue = deque([*range(len(items)), *stops])

    def drain() -> None:
        try:
            for index in iter(queue.popleft, -1):
                results[index] = work(items[index])
        finally:
            queue.extendleft(stops)  # after an error, the other threads stop too

    pool = _pool(os.getpid(), threads)
    with single_threaded_blas() if threads > 1 else _threaded_blas():
        try:
            for future in [pool.submit(copy_context().run, drain) for _ in items[:threads]]:
                future.result()
        finally:
            queue.extendleft(stops)  # after Ctrl-C
    return results


def in_order(
    work: Callable[[Item], Result], items: Sequence[Item], threads: int, each: int = 2
) -> Iterator[Result]:
    """Yield each item's result, computing `each` for every thread at a time. Nothing runs between yields."""
    for start in range(0, len(items), each * threads):
        yield from parallel_map(work, items[start : start + each * threads], threads)


def ordered_sum(work: Callable[[Item], Result], items: Sequence[Item], threads: int) -> Result:
    """Return the sum of the items' results, added as they come but in order, so that its bits repeat."""
    if len(items) == 1:
        with _threaded_blas():
            return work(items[0])
    total: Any = None
    lock, waiting, finished = Lock(), deque(range(len(items))), dict[int, Result]()

    def add_result(index: int) -> None:
        nonlocal total
        finished[index] = work(items[index])
        with lock:
            while waiting and waiting[0] in finished:
                total = accumulate(total, finished.pop(waiting.popleft()))

    parallel_map(add_result, range(len(items)), threads)
    return total


def accumulate(total: Any, part: Any) -> Any:
    """Return total + part, in place, for arrays, or tuples or dicts of them. The first total is None."""
    if total is None:
        return part
    if isinstance(total, tuple):
        return tuple(map(accumulate, total, part))
    if isinstance(total, dict):
        return sums_by_key([*total.items(), *part.items()])
    total += part
    return total


def sums_by_key(parts: Iterable[tuple[Item, Result]]) -> dict[Item, Result]:
    """Return the sum of the parts with each key, added in place to the first."""
    totals: dict[Item, Result] = {}
    for key, part in parts:
        totals[key] = accumulate(totals.get(key), part)
    return totals


@cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """Return this process's own pool, since threads do not survive a fork."""
    return ThreadPoolExecutor(threads, "hesscli", initializer=_reserve_workspace)


def _reserve_workspace() -> None:
    """Let this thread's temporaries reuse their memory: a page fault costs more than the page's arithmetic.

    glibc returns the free end of a heap to the system after every pass, but reuses a gap below a live block.
    This leaves one in the heap of a thread that is ours, with blocks too small to be mapped on their own.
    """
    blocks = [np.empty(120 << 10, np.uint8) for _ in range(workspace_bytes // (120 << 10))]
    _thread.workspace_end = blocks[-1:]
