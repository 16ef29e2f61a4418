"""How an objective's sums are computed: the arithmetic, the threads, and how the work is split."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hesscli import memory, threads
from hesscli.arrays import Array

MAX_ROWS = 4096  # held at once, however narrow the network: by then Python's share of the time is small
_LEAST_MEMORY = 256 << 20  # that any machine has, so that a small run need not import what measures it


@dataclass(frozen=True)
class Compute:
    """Only `dtype` changes a result by more than round-off.

    A budget of values counts array entries for each thread. The budgets, and the multiples of them that the
    drivers take, were tuned by timing `make bench` on two cores of a Zen 3.
    """

    dtype: type[np.floating] = np.float64  # of products; everything else is in float64
    threads: int | None = None  # None: as many as BLAS may use at the time of each call
    chunk_rows: int = MAX_ROWS  # the most in one chunk
    batch_values: int = 1 << 18  # 2 MB, for one op: enough to hide Python's time, and still in cache
    chunk_values: int = 1 << 20  # 8 MB, for one pass: a core's share of the last cache
    workspace_values: int = 1 << 23  # 64 MB, for all that a task holds: this bounds the memory
    kept_share: float = 0.25  # of the memory, for all the forward passes that the process keeps
    tile_rows: int = 384  # of a factor that is formed for BLAS: enough for a product to near its peak rate
    always_prune: bool = False  # take out dead units even where that does not pay, so that `check` tests it

    @property
    def workers(self) -> int:
        """The count of threads to use now."""
        return self.threads or threads.count()

    def can_keep(self, size: float) -> bool:
        """Return whether so many bytes of forward passes, in the whole process, are within their share."""
        return size <= self.kept_share * _LEAST_MEMORY or size <= self.kept_share * self._memory

    @cached_property
    def _memory(self) -> int:
        return memory.total_bytes()

    def for_products(self) -> "Compute":
        """Return the budgets of passes that hold few values at once, where the size of each op decides."""
        return replace(self, batch_values=self.batch_values // 2, workspace_values=4 * self.workspace_values)

    def converted(self, array: Array) -> Array:
        """Return an array of floats in this dtype, and any other as it is."""
        return array.astype(self.dtype, copy=False) if array.dtype.kind == "f" else array
