"""Records of what an eigensolver found."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array, short_repr

DIGITS = 1e-4  # the relative error at which the four digits that reports print are true


@short_repr
@dataclass(frozen=True, eq=False)
class Eigenpairs:
    """From one end of the spectrum inwards."""

    values: Array  # (K,)
    vectors: Array  # (K, W), orthonormal
    residuals: Array  # (K,): |H x - value x|. An eigenvalue lies within this of the value.
    converged: Array  # (K,) of bool

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, chosen: slice | Array) -> "Eigenpairs":
        return Eigenpairs(*(field[chosen] for field in vars(self).values()))

    def __neg__(self) -> "Eigenpairs":
        """Return the same pairs, as those of -H."""
        return replace(self, values=-self.values)

    def merged(self, other: "Eigenpairs") -> "Eigenpairs":
        """Return both sets, in descending order."""
        both = Eigenpairs(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))
        return both[np.argsort(-both.values, kind="stable")]


class Bounds(NamedTuple):
    """What is established of a number: it lies from `low` to `high`."""

    low: float
    high: float

    def __neg__(self) -> "Bounds":
        return Bounds(-self.high, -self.low)


class Signs(NamedTuple):
    """How many eigenvalues have each sign: at least so many, unless `exact`."""

    negative: int
    zero: int
    positive: int
    exact: bool


class Extremes(NamedTuple):
    """What is established of a spectrum."""

    top: Eigenpairs  # descending
    bottom: Eigenpairs  # ascending
    leading: Eigenpairs  # `top` and the next few, converged or not: a rough low-rank part of H
    largest: Bounds
    smallest: Bounds
    signs: Signs
    zero_tolerance: float  # an eigenvalue of at most this magnitude is round-off
    nearest_zero: Bounds  # the least magnitude among the others
    eigenvalues: Array | None = None  # all of them, ascending

    @property
    def converged(self) -> bool:
        return bool(self.top.converged.all() and self.bottom.converged.all())

    @property
    def norm(self) -> Bounds:
        """The largest magnitude."""
        return Bounds(*map(max, self.largest, -self.smallest))

    @property
    def condition(self) -> Bounds | None:
        """The largest over the least magnitude among the non-zero eigenvalues; None if all are zero."""
        (low, high), nearest = self.norm, self.nearest_zero
        if high <= self.zero_tolerance:
            return None
        return Bounds(max(low / nearest.high, 1.0), high / nearest.low if nearest.low else np.inf)


def zero_tolerance(size: int, norm: float) -> float:
    """Return the usual bound on an eigenvalue's round-off, raised to cover the sums that made the matrix."""
    return max(size * float(np.finfo(float).eps), 1e-12) * norm


def are_far_apart(scales: Array) -> bool:
    """Return whether rows of these scales can hide one another's eigenvalues in round-off.

    By Ostrowski's theorem, scaling moves an eigenvalue by at most the square of their ratio. Within 100,
    what counts as zero is thus below 1e-8 of the norm in any units.
    """
    return bool(scales.max() > 100 * scales.min())
