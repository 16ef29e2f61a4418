"""A supplied matrix or gradient against a reference, entry by entry, with each block at its own scale.

Entry (i, j) is divided by s_i s_j, the sizes of the inputs of its weights, so that no column hides another.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from hesscli.analysis.gate.blocks import BARS_TO_BE_WRONG, Blocks, Status
from hesscli.analysis.gate.outcomes import nan_as_inf
from hesscli.arrays import Array, Indices, tiles
from hesscli.loaders.matrices import Precision

_STRIP_VALUES = 1 << 18


@dataclass(frozen=True)
class Misses:
    """The largest of each in every block, in scaled units: (T, T), or (T,) for a gradient."""

    miss: Array
    unexplained: Array  # the part of a miss that the digits stored cannot account for
    largest: Array  # of the reference


@dataclass(frozen=True)
class Standard:
    """What agreement means. `doubts` and `round_off` have an entry for each block, in scaled units."""

    starts: Indices
    scales: Array  # s, (W,)
    tolerance: float
    precision: Precision
    doubts: Array | float = 0.0  # how far the reference itself may be from the truth
    round_off: Array | float = 0.0  # what a right computation in the supplied numbers' arithmetic may lose

    def units(self, rows: slice, ndim: int) -> Array:
        """Return what some rows of a matrix, or entries of a gradient, are divided by."""
        return self.scales[rows] if ndim == 1 else np.outer(self.scales[rows], self.scales)

    def measure(self, strips: Iterable[tuple[slice, Array, Array]]) -> Misses:
        """Return the misses over (some rows, their supplied values, the reference's), given in order."""
        by_row = []
        for rows, supplied, reference in strips:
            miss, units = np.abs(supplied - reference), self.units(rows, supplied.ndim)
            parts = miss, miss - 2 * self.precision.absolute, np.abs(reference)
            by_row.append([np.maximum.reduceat(np.divide(x, units, out=x), self.starts, -1) for x in parts])
        found = nan_as_inf(np.concatenate(by_row, axis=1))
        miss, unexplained, largest = np.maximum.reduceat(found, self.starts, 1) if found.ndim == 3 else found
        return Misses(miss, unexplained - 2 * self.precision.relative * largest, largest)

    def judge(self, found: Misses, factor: float = 1.0) -> Blocks:
        """Return each block's status, where the reference may be `factor` times ours."""
        miss, largest = found.miss, found.largest
        allowed = self.tolerance * largest
        excused = np.maximum(
            allowed + BARS_TO_BE_WRONG * abs(factor) * self.doubts, abs(factor) * self.round_off
        )
        wrong = (found.unexplained > excused) | np.isinf(miss)
        conditions = [wrong, (miss == 0) & (largest == 0), miss <= allowed]
        statuses = np.select(conditions, [Status.WRONG, Status.ZERO, Status.CONFIRMED], Status.UNRESOLVED)
        errors = np.where(miss == 0, 0, miss / np.where(largest > 0, largest, miss))
        return Blocks(_from_both_sides(statuses), nan_as_inf(errors))


def strips(values: Array) -> list[slice]:
    """A matrix is taken some rows at a time, so that no temporary is as large as it is."""
    return tiles(0, len(values), len(values) if values.ndim == 1 else _STRIP_VALUES // len(values))


def _from_both_sides(statuses: Array) -> Array:
    """Both triangles must agree: either one makes a block wrong, or leaves it unresolved."""
    wrong = np.maximum(statuses, statuses.T) == Status.WRONG
    return np.where(wrong, Status.WRONG, np.minimum(statuses, statuses.T))
