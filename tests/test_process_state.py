"""The library leaves the process as it found it, and may be called from several threads."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import hesscli
from hesscli.engine.compute import Compute
from tests.networks import relative_error
from tests.small_models import stack

SCRIPT = """
import ctypes, gc, json, logging, os, signal, sys
import numpy as np, scipy.linalg, threadpoolctl

def maps_large_arrays():
    "glibc does at first. It stops if it is tuned, or once a larger array has been freed."
    if not hasattr(libc := ctypes.CDLL(None), "mallinfo2"):
        return None
    class Counts(ctypes.Structure):
        _fields_ = [("fields", ctypes.c_size_t * 10)]
    libc.mallinfo2.restype = Counts
    before = libc.mallinfo2().fields[4]
    kept.append(np.empty(20 << 20, np.uint8))
    return libc.mallinfo2().fields[4] - before >= 20 << 20

def state():
    return {
        "allocator": maps_large_arrays(),
        "signals": [repr(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM)],
        "blas": sorted(library["num_threads"] for library in threadpoolctl.threadpool_info()),
        "environment": dict(os.environ),
        "gc": [gc.isenabled(), gc.get_freeze_count(), gc.get_threshold()],
        "numpy": np.geterr(),
        "logging": [logging.getLogger(name).disabled for name in ("", "distributed.client")],
    }

def save(stream, matrix, save=np.save):
    states.append(state())
    save(stream, matrix)

kept = []
threadpoolctl.threadpool_limits(2)
states, np.save = [state()], save
import hesscli
rng = np.random.default_rng(0)
problem = hesscli.load(sys.argv[1], data=(rng.normal(size=(5000, 4)), rng.integers(3, size=5000)))
hesscli.exact(problem, save=sys.argv[2])
hesscli.spectrum(problem)
hesscli.check(sys.argv[1])
print(json.dumps([*states, state()]))
"""


def test_calls_change_no_setting_of_a_fresh_process_even_while_saving(tmp_path):
    model = Path(__file__).parent.parent / "sample_models" / "model.h5"
    words = [sys.executable, "-c", SCRIPT, model, tmp_path / "H.npy"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    before, saving, after = json.loads(done.stdout)
    assert saving == before
    assert after == before


def problem_of_several_chunks(seed=0):
    rng = np.random.default_rng(seed)
    return hesscli.load(stack((6, 12, 3)), data=(rng.normal(size=(3000, 6)), rng.integers(3, size=3000)))


def results(problem):
    products = hesscli.hessian_operator(problem) @ np.ones(problem.layout.size)
    return hesscli.exact(problem).hessian, products, hesscli.spectrum(problem).top.values[:1]


@pytest.mark.parametrize("seeds", [(0, 0, 0), (0, 1, 2)], ids=["shared", "separate"])
def test_concurrent_calls_give_the_serial_results_and_restore_blas(seeds):
    expected = {seed: results(problem_of_several_chunks(seed)) for seed in set(seeds)}
    with threadpool_limits(2), ThreadPoolExecutor(3) as callers:
        before = threadpool_info()
        for _ in range(3):
            problems = {seed: problem_of_several_chunks(seed) for seed in set(seeds)}
            for seed, found in zip(seeds, callers.map(results, map(problems.get, seeds)), strict=True):
                assert max(map(relative_error, found, expected[seed])) < 1e-12
            assert threadpool_info() == before


def test_a_limit_of_one_thread_is_honoured_after_a_call_on_more():
    objective, seen = problem_of_several_chunks().objective(), []
    objective = replace(objective, compute=Compute(chunk_rows=10))
    for limit in (2, 1):
        seen.clear()
        with threadpool_limits(limit):
            assert objective.compute.workers == limit
            objective.sum(lambda chunk: seen.append(threading.current_thread()) or 0, "Threads")
    assert (len(seen), len(set(seen))) == (300, 1)
