"""The terms that an objective sums over samples: each output's loss, and the activity penalties."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hesscli.arrays import Array, Shape
from hesscli.network.graph import to_stored
from hesscli.network.losses import Loss, TimesCurvature


@dataclass(frozen=True)
class Term:
    formula: Loss
    node: int
    scale: float  # the loss weight, over the count of terms in all the data if it is a mean
    output: int | None = None  # whose target it reads; None for a penalty
    mask: int | None = None
    smoothing: float = 0.0
    classes: int = 1


@dataclass(frozen=True)
class TermState:
    """A term at one chunk, held on the branches that its prediction is on."""

    term: Term
    prediction: Array  # (K, positions..., N)
    target: Array  # the same shape
    weight: Array  # the scale times the mask; broadcasts against (positions..., N)

    @cached_property
    def branch(self) -> Any:
        return self.term.formula.branch(self.prediction, self.target)

    @cached_property
    def times_curvature(self) -> TimesCurvature | None:
        """t -> M t, or None where M is zero."""
        return self.term.formula.curvature(self.prediction, self.target, self.branch, self.weight)

    def value(self, prediction: Array) -> Array:
        """The chunk's share of the loss, for each entry of any leading axis."""
        terms = self.term.formula.value(prediction, self.target, self.branch) * self.weight
        return terms.sum(axis=tuple(range(1 - self.target.ndim, 0)))

    def gradient(self, prediction: Array) -> Array:
        return self.term.formula.gradient(prediction, self.target, self.branch) * self.weight


def stored_target(rows: Array, shape: Shape) -> Array:
    """Targets or integer labels as (K, positions..., N), for an output stored with `shape`."""
    if rows.size == len(rows) * np.prod(shape):
        return np.ascontiguousarray(to_stored(rows.reshape(len(rows), *shape[1:], shape[0])))
    labels = to_stored(rows.reshape(len(rows), *shape[1:], 1))
    return (np.arange(shape[0]).reshape(-1, *(1,) * len(shape)) == labels).astype(np.float64)
