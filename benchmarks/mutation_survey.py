"""Loads and evaluates thousands of damaged files, each in a process with capped memory and time.

    python -m benchmarks.mutation_survey --files 5000
    python -m benchmarks.mutation_survey --files 2000 --torch

It exits 1 if any gives a traceback, a warning, a hang, a crash or a large allocation.
`--first SEED --files 1` repeats one.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import click
import psutil

from tests.loaders.mutations import is_refused, mutant, sound_samples, torch_samples

SPARE_MEMORY = 2 * 2**30
LARGE_ALLOCATION = 2**29  # the sound files take a few MiB
CPU_SECONDS = 10
WALL_SECONDS = 120
OUTCOMES = {
    0: "read",
    1: "TRACEBACK",
    2: "refused",
    3: "MEMORY",
    None: "HANG",
    -24: "HANG",
}  # -24: out of CPU


def attempt(arguments: dict[str, Any]) -> None:
    memory = psutil.Process().memory_info().vms + SPARE_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS + 1))
    warnings.simplefilter("error", RuntimeWarning)
    start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    is_read = not is_refused(arguments)
    grown = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - start)
    sys.exit(3 if grown > LARGE_ALLOCATION else 0 if is_read else 2)


def outcome_of(arguments: dict[str, Any]) -> str:
    process = multiprocessing.get_context("fork").Process(target=attempt, args=(arguments,))
    process.start()
    process.join(WALL_SECONDS)
    outcome = OUTCOMES.get(process.exitcode, "CRASH")
    process.kill()
    return outcome


@click.command(help=__doc__)
@click.option("--files", default=5000, show_default=True)
@click.option("--first", default=0, show_default=True, help="The first seed.")
@click.option("--torch", is_flag=True, help="Damage PyTorch's programs and checkpoints, not the other files.")
def main(files: int, first: int, torch: bool) -> None:
    counts: Counter[tuple[str, str]] = Counter()
    slowest = 0.0
    with tempfile.TemporaryDirectory() as sound, tempfile.TemporaryDirectory() as damaged:
        samples = (torch_samples if torch else sound_samples)(Path(sound))
        for sample in samples[-3:]:  # so that each process finds the lazy imports done
            is_refused(sample.options | sample.files)
        for seed in range(first, first + files):
            arguments, kind = mutant(samples, seed, Path(damaged))
            start = time.perf_counter()
            outcome = outcome_of(arguments)
            slowest = max(slowest, time.perf_counter() - start)
            counts[kind, outcome] += 1
            if outcome.isupper():
                print(f"seed {seed}: {outcome} after damage to {kind}", flush=True)
    for (kind, outcome), count in sorted(counts.items()):
        print(f"{kind:<12}{outcome:<10}{count:>6}")
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024
    print(f"slowest file {slowest:.1f} s; peak memory {peak} MiB")
    sys.exit(any(outcome.isupper() for _, outcome in counts))


if __name__ == "__main__":
    main()
