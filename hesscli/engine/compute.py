"""How an objective's sums are computed: the arithmetic, the threads, and how the work is split."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hesscli import memory, threads
from hesscli.arrays import Array
from hesscli.engine import gpu
from hesscli.engine.gpu import Device
from hesscli.errors import LimitError

MAX_ROWS = 4096  # held at once, however narrow the network: by then Python's share of the time is small
_LEAST_MEMORY = 256 << 20  # that any machine has, so that a small run need not import what measures it
_PASS_BYTES = 32  # for each value, at the peak of a product in float64: 18 on ResNet-18, and 34 in attention
_WORKING_SHARE, _LEAST_WORKING_BYTES = 0.25, 500 << 20  # for the passes that all the threads are running
_USABLE_SHARE = 0.9  # of the memory
_VECTORS = 60  # as long as the weights, at the peak of a default search, with the engine's own matrices


@dataclass(frozen=True)
class Compute:
    """Only `dtype` changes a result by more than round-off.

    A budget of values counts array entries for each thread. The budgets, and the multiples of them that the
    drivers take, were tuned by timing `make bench` on two cores of a Zen 3.
    """

    dtype: type[np.floating] = np.float64  # of products; everything else is in float64
    device: Device = "cpu"  # of the gradient and the products; everything else is on the CPU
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

    def workers_for(self, values: int) -> int:
        """Return the count of threads that may each run a pass of so many values. One has BLAS's threads."""
        size, workers = _PASS_BYTES * values, self.workers
        if workers == 1 or workers * size <= _LEAST_WORKING_BYTES:
            return workers
        return max(1, min(workers, int(max(_WORKING_SHARE * self._memory, _LEAST_WORKING_BYTES) / size)))

    def require_room_for_row(self, values: int) -> None:
        """Refuse a row of so many values if even the leanest gradient pass on it could not fit in memory."""
        size = _PASS_BYTES / 2 * values
        if size > _LEAST_WORKING_BYTES and size > _USABLE_SHARE * self._memory:
            raise LimitError(
                f"one row takes at least {size / 1e9:,.1f} GB, of {self._memory / 1e9:,.1f} GB of memory;"
                " use shorter sequences or smaller images"
            )

    def can_keep(self, size: float, weights: int = 0) -> bool:
        """Return whether so many bytes of forward passes, in the whole process, are within their share.

        Less is kept where a search's vectors, of so many `weights` each, need the room.
        """
        if size <= self.kept_share * _LEAST_MEMORY:
            return True
        vectors = 8 * _VECTORS * weights if self.device == "cpu" else 0  # they stay on the host
        return size <= min(self.kept_share * self._memory, _USABLE_SHARE * self._memory - vectors)

    @cached_property
    def _memory(self) -> int:
        return memory.total_bytes() if self.device == "cpu" else gpu.available_bytes()

    def for_products(self) -> "Compute":
        """Return the budgets of passes that hold few values at once, where the size of each op decides."""
        if self.device == "cpu":
            return replace(self, workspace_values=4 * self.workspace_values)
        # A launch costs as much as millions of values, so one pass takes the whole working share.
        values = int(_WORKING_SHARE * self._memory / _PASS_BYTES)
        return replace(self, threads=1, batch_values=values, workspace_values=values)

    def converted(self, array: Array) -> Array:
        """Return an array on the device: in this dtype if it holds floats, and otherwise in its own."""
        dtype = self.dtype if array.dtype.kind == "f" else array.dtype
        return (np if self.device == "cpu" else gpu.cupy()).asarray(array, dtype)
