"""`prune` as a whole process that writes its file, and what it leaves beside pruning by magnitude."""

import resource
import time

from benchmarks import cases
from benchmarks.harness import Row, hesscli, scratch
from benchmarks.spectrum import trained


def cpu_seconds():
    """Of all the child processes that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def pruned(case, sparsity):
    path, start, cpu = case.path, time.perf_counter(), cpu_seconds()
    report = hesscli("prune", path, "--sparsity", sparsity, "-o", scratch("pruned.h5"))
    seconds, cpu = time.perf_counter() - start, cpu_seconds() - cpu
    if not report["loss_after"] < report["magnitude_loss"]:
        raise AssertionError(f"pruning by magnitude was as good on {case.title}")
    before, after, magnitude = (report[key] for key in ("loss_before", "loss_after", "magnitude_loss"))
    note = f"{cpu:.1f} CPU s; loss {before:.3g} to {after:.3g}, by magnitude {magnitude:.3g}"
    return Row("Pruning, whole process", f"{case.title}, to {sparsity:.0%}", seconds, note=note)


def rows():
    yield pruned(trained(cases.dense((784, 128, 10), 5000, "relu")), 0.95)
    yield pruned(trained(cases.cnn(side=28, filters=(8, 16), rows=500)), 0.9)
