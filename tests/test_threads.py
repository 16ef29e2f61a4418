"""Parallel work keeps its order, and always gives BLAS's setting back."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from hesscli import threads


def numpy_blas_threads():
    return min(library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas")


@pytest.fixture(autouse=True)
def three_blas_threads():
    with threadpool_limits(3):
        if not threadpool_info():
            pytest.skip("this BLAS has no setting for its threads")
        yield
        assert numpy_blas_threads() == 3


def test_the_count_is_read_at_each_call():
    assert threads.count() == 3
    with threadpool_limits(1):
        assert threads.count() == 1
    with threadpool_limits(20):
        assert threads.count() == 8


def test_limits_that_overlap_end_with_the_last_and_hide_no_cores():
    with ExitStack() as first, ExitStack() as second:
        first.enter_context(threads.single_threaded_blas())
        second.enter_context(threads.single_threaded_blas())
        first.close()
        assert (numpy_blas_threads(), threads.count()) == (1, 3)


def test_the_setting_is_held_and_restored_from_any_thread():
    with ThreadPoolExecutor(1) as other_caller, ExitStack() as stack:
        with threads.single_threaded_blas():
            other_caller.submit(stack.enter_context, threads.single_threaded_blas()).result()
        other_caller.submit(stack.close).result()
        assert numpy_blas_threads() == 3
        other_caller.submit(stack.enter_context, threads.single_threaded_blas()).result()
        assert numpy_blas_threads() == 1


def test_items_run_at_once_with_blas_on_one_thread_and_nested_ones_stay_put():
    together = threading.Barrier(3)

    def work(item):
        together.wait(timeout=30)
        nested = threads.parallel_map(lambda _: threading.get_ident(), range(4), 3)
        return item, numpy_blas_threads(), set(nested) == {threading.get_ident()}

    assert threads.parallel_map(work, range(6), 3) == [(item, 1, True) for item in range(6)]


@pytest.mark.parametrize(("items", "count"), [(1, 3), (4, 1)])
def test_work_on_one_thread_has_blas_threads_unless_another_caller_holds_them(items, count):
    def least_blas_threads():
        return threads.ordered_sum(lambda _: np.array([numpy_blas_threads()]), range(items), count)[0] / items

    with threads.single_threaded_blas(), ThreadPoolExecutor(1) as other_caller:
        assert (least_blas_threads(), numpy_blas_threads()) == (3, 1)
        assert other_caller.submit(least_blas_threads).result() == 1


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_reaches_the_caller(error):
    def work(item):
        if item == 5:
            raise error

    with pytest.raises(error):
        threads.parallel_map(work, range(50), 3)


def test_an_abandoned_generator_holds_nothing():
    started = []
    results = threads.in_order(lambda item: started.append(item) or item, range(100), 2)
    assert [next(results) for _ in range(5)] == list(range(5))
    assert (numpy_blas_threads(), len(started)) == (3, 8)


def test_a_sum_is_in_order_although_its_first_term_comes_last():
    terms, last_is_done = [1.0, 1e16, -1e16], threading.Event()

    def work(index):
        if index == 0:
            assert last_is_done.wait(timeout=30)
        if index == 2:
            last_is_done.set()
        return np.array([terms[index]]), np.ones(2)

    rounded, counts = threads.ordered_sum(work, range(3), 2)
    assert (rounded.tolist(), counts.tolist()) == ([0.0], [3.0, 3.0])
