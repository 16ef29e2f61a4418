"""Records of what an eigensolver found."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array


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
        """The same pairs, as those of -H."""
        return replace(self, values=-self.values)

    def merged(self, other: "Eigenpairs") -> "Eigenpairs":
        """Both sets, in descending order."""
        both = Eigenpairs(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))
        return both[np.argsort(-both.values, kind="stable")]


class Bounds(NamedTuple):
    """What is established of a number: it lies from `low` to `high`."""

    low: float
    high: float

    def __neg__(self) -> "Bounds":
        return Bounds(-self.high, -self.low)


class Extremes(NamedTuple):
    top: Eigenpairs  # descending
    bottom: Eigenpairs  # ascending
    largest: Bounds
    smallest: Bounds
    # Every Ritz value, ascending. H has at least as many eigenvalues above, or below, any level.
    ritz_values: Array
    ritz_residuals: Array
    leading: Eigenpairs  # `top` and the next few, converged or not: a rough low-rank part of H

    @property
    def converged(self) -> bool:
        return bool(self.top.converged.all() and self.bottom.converged.all())


def zero_tolerance(size: int, norm: float) -> float:
    """The usual bound on an eigenvalue's round-off, raised to cover the sums that made the matrix."""
    return max(size * float(np.finfo(float).eps), 1e-12) * norm
