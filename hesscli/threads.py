"""Runs independent pieces of array work on all cores."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from contextvars import copy_context
from functools import cache
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

_HEAP_BYTES = 30 << 20
_HUGE_PAGE = 2 << 20
_blas = ThreadpoolController().select(user_api="blas")
_thread = threading.local()

# BLAS has already weighed the cores, the affinity mask and OMP_NUM_THREADS. Our threads share Python's lock
# between array operations, and each has a workspace, so there are at most eight.
COUNT: int = min(8, max((library["num_threads"] for library in _blas.info()), default=os.cpu_count() or 1))


def single_threaded_blas() -> AbstractContextManager[object]:
    """Keep BLAS's own threads, which spin while they wait, from fighting ours for the cores."""
    return _blas.limit(limits=1)


def in_order(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`map` on threads. Few results wait at a time, and nested calls stay on the calling thread."""
    if len(items) < 2 or COUNT < 2 or getattr(_thread, "is_worker", False):
        yield from map(work, items)
        return
    waiting: deque[Future[Result]] = deque()
    with single_threaded_blas():
        try:
            for item in items:
                waiting.append(_pool(os.getpid()).submit(copy_context().run, work, item))
                if len(waiting) > 2 * COUNT:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            for future in waiting:
                future.cancel()


def for_each(work: Callable[[Item], object], items: Sequence[Item]) -> None:
    """Run work whose items write to separate places. Put the longest items first."""
    queue = deque(items)

    def drain() -> None:
        try:
            while (item := _next_of(queue)) is not None:
                work(item[0])
        finally:
            queue.clear()  # after an error or Ctrl-C, the other threads stop too

    if len(items) < 2 or COUNT < 2 or getattr(_thread, "is_worker", False):
        drain()
        return
    with single_threaded_blas():
        others = [_pool(os.getpid()).submit(copy_context().run, drain) for _ in items[1:COUNT]]
        _thread.is_worker = True
        try:
            drain()
        finally:
            _thread.is_worker = False
        for future in others:
            future.result()


def _next_of(queue: deque[Item]) -> tuple[Item] | None:
    try:
        return (queue.popleft(),)
    except IndexError:
        return None


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(COUNT, "hesscli", initializer=_start_worker)


def _start_worker() -> None:
    _thread.is_worker = True
    _reserve_heap()


def _reserve_heap() -> None:
    """Make this thread's temporaries reuse huge pages: a page fault costs more than the page's arithmetic.

    glibc maps every large array afresh until it has seen a larger one freed, and then keeps twice that
    size (at most 64 MiB) in its heap. NumPy asks for huge pages under any large array, and the request
    outlives it. These arrays are never touched, so under any other allocator they cost nothing.
    """
    np.empty(_HEAP_BYTES, np.uint8)
    _thread.filler = np.empty(_HUGE_PAGE, np.uint8)  # the start of a thread's heap is never on a huge page
    _ = [np.empty(_HEAP_BYTES - (1 << 20), np.uint8) for _ in range(2)]


_reserve_heap()
