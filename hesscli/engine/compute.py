"""How an objective's sums are computed: the arithmetic, the threads, and how the work is split."""

from dataclasses import dataclass

import numpy as np

from hesscli import threads

MAX_ROWS = 4096  # held at once, however narrow the network: by then Python's share of the time is small


@dataclass(frozen=True)
class Compute:
    """Only `dtype` changes a result by more than round-off.

    A budget of values counts array entries for each thread. The budgets, and the multiples of them that the
    drivers take, were tuned by timing `make bench` on two cores of a Zen 3.
    """

    dtype: type[np.floating] = np.float64  # of values, gradients and products; never of the whole matrix
    threads: int | None = None  # None: as many as BLAS may use at the time of each call
    chunk_rows: int = MAX_ROWS  # the most in one chunk
    batch_values: int = 1 << 18  # 2 MB, for one op: enough to hide Python's time, and still in cache
    chunk_values: int = 1 << 20  # 8 MB, for one pass: a core's share of the last cache
    workspace_values: int = 1 << 23  # 64 MB, for all that a task holds: this bounds the memory
    kept_values: int = 1 << 25  # 256 MB of forward passes, in all; their derivatives take as much again
    tile_rows: int = 384  # of a factor that is formed for BLAS: enough for a product to near its peak rate
    always_prune: bool = False  # take out dead units even where that does not pay, so that `check` tests it

    @property
    def workers(self) -> int:
        """The count of threads to use now."""
        return self.threads or threads.count()
