"""What the suites share: timers, fresh processes, and the rows of the table.

A suite is a module with `rows() -> Iterator[Row]`, listed in `__main__.SUITES`.
"""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from statistics import median

import numpy as np

ROOT = Path(__file__).parent.parent
HESSCLI = str(Path(sys.executable).with_name("hesscli"))
# A child's peak memory starts from its parent's, so a small process stands in between.
_PRINT_PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


@dataclass(frozen=True)
class Row:
    work: str  # rows with the same work are judged together, by their geometric mean
    case: str
    ours: float  # seconds
    peers: dict[str, float] = field(default_factory=dict)  # seconds, each at its best settings
    target: float | None = None  # for the ratio of the fastest peer's time to ours
    error: float | None = None  # relative difference between our result and the peers'
    note: str = ""

    @property
    def ratio(self) -> float | None:
        return min(self.peers.values()) / self.ours if self.peers else None


@cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="hesscli-bench-")


def scratch(name: str) -> Path:
    """A path in a folder that is removed at exit."""
    return Path(_scratch().name) / name


def best_time(work, repeats=3):
    """The least of several times in this process, and the last result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


@cache
def matrix_product_rate() -> float:
    """GFLOP/s of a large float64 product on all cores: the most that any NumPy code can reach."""
    square = np.random.default_rng(0).random((2500, 2500))
    other, out = square.copy(), np.empty_like(square)
    return 2 * 2500**3 / best_time(lambda: np.matmul(square, other, out=out), repeats=5)[0] / 1e9


def process_time(*words, repeats=5):
    """The median time of a whole process, and what it printed last."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        done = subprocess.run([*map(str, words)], capture_output=True, text=True, cwd=ROOT, check=False)
        times.append(time.perf_counter() - start)
        if done.returncode:
            raise RuntimeError(f"{words} exited {done.returncode}: {done.stderr[-2000:]}")
    return median(times), done.stdout


def hesscli(*words):
    """The JSON report of one fresh process."""
    return json.loads(process_time(HESSCLI, *words, "--json", repeats=1)[1])


def measured(*words):
    """The JSON report of one fresh process, its peak memory in bytes, and its seconds."""
    seconds, printed = process_time(sys.executable, "-c", _PRINT_PEAK, HESSCLI, *words, "--json", repeats=1)
    report, _, peak = printed.rstrip().rpartition("\n")
    return json.loads(report), int(peak) * (1 if sys.platform == "darwin" else 1024), seconds


def agreement(found, expected, tolerance):
    """The relative difference, which must be within the tolerance for a time to count."""
    error = float(np.abs(np.asarray(found) - np.asarray(expected)).max() / np.abs(expected).max())
    if not error <= tolerance:
        raise AssertionError(f"the results differ by {error:.1e}")
    return error
