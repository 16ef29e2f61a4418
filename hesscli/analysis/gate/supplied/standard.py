"""A supplied matrix or gradient against a reference, entry by entry, with each block at its own scale."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from hesscli.analysis.gate.blocks import BARS_TO_BE_WRONG, NEGLIGIBLE, Blocks, Status, floor_under
from hesscli.analysis.gate.outcomes import nan_as_inf
from hesscli.arrays import Array, Indices, tiles
from hesscli.loaders.matrices import Precision

_STRIP_VALUES = 1 << 18
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
# In a block that keeps some digits, round-off is at most so many epsilons of its terms, or of its values.
# In float32 both are well below a 0.1% fault.
_OF_TERMS, _OF_VALUES = 20, 2000


@dataclass(frozen=True)
class Standard:
    """What agreement means. The arrays have an entry for each block."""

    starts: Indices
    tolerance: float
    precision: Precision
    doubts: Array  # how far the reference itself may be from the truth
    round_off: Array  # what a right computation in the supplied numbers' arithmetic may lose

    def judge(self, pairs: Iterable[tuple[Array, Array]], factor: float = 1.0) -> Blocks:
        """From the `strips` of (supplied, reference), where the reference may be `factor` times ours."""
        by_row = [
            [np.maximum.reduceat(np.abs(x), self.starts, -1) for x in (supplied - reference, reference)]
            for supplied, reference in pairs
        ]
        miss, scale = nan_as_inf(np.concatenate(by_row, axis=1))
        if miss.ndim == 2:
            miss, scale = (np.maximum.reduceat(x, self.starts, 0) for x in (miss, scale))
        allowed = self.tolerance * scale
        uncertain = BARS_TO_BE_WRONG * abs(factor) * self.doubts + 2 * self.precision.resolution(scale)
        least = np.maximum(abs(factor) * self.round_off, floor_under(scale.max()))
        wrong = miss > np.maximum(allowed + uncertain, least)
        conditions = [wrong | np.isinf(miss), (miss == 0) & (scale == 0), miss <= allowed]
        statuses = np.select(conditions, [Status.WRONG, Status.ZERO, Status.CONFIRMED], Status.UNRESOLVED)
        errors = np.where(miss == 0, 0, miss / np.where(scale > 0, scale, miss))
        return Blocks(_from_both_sides(statuses), nan_as_inf(errors))


def matrix_round_off(exact: Array, starts: Indices, epsilon: float) -> Array:
    """What a right computation of each block may lose, in arithmetic of this precision.

    The terms summed in block (i, j) are of size sqrt(c_i c_j), where c is a tensor's own curvature, however
    far they cancel. Saturation shrinks c but not the error of 1 - tanh^2, so the loss may be as if c were
    the last tensor's. One size for the whole matrix would let unscaled inputs excuse any fault.
    """
    by_row = np.concatenate([np.maximum.reduceat(np.abs(exact[part]), starts, 1) for part in strips(exact)])
    scales = np.maximum.reduceat(by_row, starts, 0)
    own = np.sqrt(scales.diagonal())
    unsaturated = np.maximum(own, own[-1])
    terms, most = np.outer(own, own), np.outer(unsaturated, unsaturated)
    return np.select(
        [
            scales <= NEGLIGIBLE * most,  # zero, so --tol allows it nothing: let it have float32's noise
            scales <= epsilon * most,  # it may be lost altogether
        ],
        [max(epsilon, _FLOAT32_EPSILON) * most, epsilon * most],
        epsilon * np.minimum(most, np.maximum(_OF_TERMS * terms, _OF_VALUES * scales)),
    )


def strips(values: Array) -> list[slice]:
    """A matrix is taken some rows at a time, so that no temporary is as large as it is."""
    return tiles(0, len(values), len(values) if values.ndim == 1 else _STRIP_VALUES // len(values))


def _from_both_sides(statuses: Array) -> Array:
    """Both triangles must agree: either one makes a block wrong, or leaves it unresolved."""
    wrong = np.maximum(statuses, statuses.T) == Status.WRONG
    return np.where(wrong, Status.WRONG, np.minimum(statuses, statuses.T))
