"""Records of what an eigensolver found."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array, short_repr, tiles
from hesscli.linalg.quadrature import COLUMNS_AT_ONCE

DIGITS = 1e-4  # the relative error at which the four digits that reports print are true


@short_repr
@dataclass(frozen=True, eq=False)
class Eigenpairs:
    """From one end of the spectrum inwards."""

    values: Array  # (K,)
    vectors: Array  # (K, W), orthonormal
    residuals: Array  # (K,): |H x - value x|. An eigenvalue lies within this of the value.
    converged: Array  # (K,) of bool
    errors: Array  # (K,): a bound on each value's error, which is the residual unless a gap makes it less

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


class LowRank(NamedTuple):
    """L = basis^T core basis: as much of H as was found, and exactly H between the rows of `basis`."""

    core: Array  # (K, K), symmetric
    basis: Array  # (K, W), orthonormal

    def matmat(self, directions: Array) -> Array:
        return directions @ self.basis.T @ self.core @ self.basis

    def diagonal(self) -> Array:
        parts = (self.basis[:, span] for span in tiles(0, self.basis.shape[1], COLUMNS_AT_ONCE))
        return np.concatenate([np.einsum("kw,kw->w", self.core @ part, part) for part in parts])

    def top_direction(self, span: slice) -> Array:
        """Return the top eigenvector of a diagonal block, at any length; zeros if L has no such block."""
        part, core = self.basis[:, span], self.core / (np.abs(self.core).max(initial=0) or 1.0)
        if not len(part):
            return np.zeros(part.shape[1])
        # With R R^T = part part^T, the block has the non-zero eigenvalues of R^T core R.
        squares, axes = np.linalg.eigh(part @ part.T)
        root = axes * np.sqrt(squares.clip(min=0))
        return core @ root @ np.linalg.eigh(root.T @ core @ root).eigenvectors[:, -1] @ part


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
    low_rank: LowRank  # from every pair that was found, converged or not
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
