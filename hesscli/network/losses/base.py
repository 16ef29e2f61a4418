"""What every loss supplies, the family of pointwise losses, and the clipping that several share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from hesscli.arrays import Array, matching
from hesscli.network.ops.base import PickledAsCall

Rule = Callable[[Array, Array, Any], Array]
TimesCurvature = Callable[[Array], Array]
Noise = Literal[
    "gaussian", "bernoulli", "categorical", "predicted"
]  # the last: Gaussian, of a predicted size

EPSILON = 1e-7  # Keras's


class Loss(ABC):
    noise: Noise | None = None  # the targets' distribution, if the loss is minus its log, up to scale
    summed = True  # over the K channels; otherwise averaged
    is_of_softmax = False  # whether a is logits, so that adding a constant to all K changes nothing
    values_per_target = 1  # a has this many times y's channels

    def branch(self, a: Array, y: Array) -> Array | None:
        """Return which smooth branch each entry is on; None for a smooth loss."""
        return None

    def best_prediction(self, a: Array, y: Array) -> Array:
        """Return what a would be in a perfect fit. The loss there is its floor, such as y's entropy."""
        return y

    @abstractmethod
    def value(self, a: Array, y: Array, branch: Any) -> Array:
        """Return the terms: (..., positions..., N)."""

    @abstractmethod
    def gradient(self, a: Array, y: Array, branch: Any) -> Array: ...

    @abstractmethod
    def curvature(self, a: Array, y: Array, branch: Any, weight: Array) -> TimesCurvature | None:
        """Return t -> weight * M t, or None where M is zero."""

    def curvature_root(self, a: Array, y: Array, branch: Any, weight: Array) -> tuple[Array, Array]:
        """Return vectors l (K, K, positions..., N) and signs s (K, positions..., N), where M is not None.

        At each position of each sample, weight * M = sum_r s_r l_r l_r^T. These come from M's eigenvectors.
        """
        times_curvature = self.curvature(a, y, branch, weight)
        assert times_curvature is not None
        values, vectors = np.linalg.eigh(times_curvature(channel_identity(a) * np.ones_like(a)).T)
        values, vectors = values.T, vectors.T
        values[np.abs(values) <= len(a) * np.finfo(a.dtype).eps * np.abs(values).max(0)] = 0
        return vectors * np.sqrt(np.abs(values))[:, None], np.sign(values)

    def times_root(self, a: Array, y: Array, branch: Any, weight: Array) -> TimesCurvature:
        """Return t -> sum_r t_r l_r over the positive signs, for t of (T, K, positions..., N)."""
        roots, signs = self.curvature_root(a, y, branch, weight)
        return lambda t: np.einsum("rk...,tr...->tk...", roots, t * (signs > 0))


def channel_identity(a: Array) -> Array:
    """Return the identity over the channels of a, as (K, K, 1, ...)."""
    return matching(np.eye(len(a)), a).reshape(len(a), len(a), *(1,) * (a.ndim - 1))


@dataclass(frozen=True)
class Pointwise(Loss, PickledAsCall):
    """The mean or sum over K of f(a_k, y_k), stated as f, f' and f'' of (a, y, branch). M is diagonal."""

    each: Rule
    derivative: Rule
    second_derivative: Callable[[Array, Array, Any], Array | float] | None = None
    find_branch: Callable[[Array, Array], Array] | None = None
    summed: bool = False
    link: Callable[[Array], Array] | None = None  # the best prediction, where that is not y itself
    noise: Noise | None = None

    def best_prediction(self, a: Array, y: Array) -> Array:
        return y if self.link is None else self.link(y)

    def branch(self, a: Array, y: Array) -> Array | None:
        return None if self.find_branch is None else self.find_branch(a, y)

    def value(self, a: Array, y: Array, branch: Any) -> Array:
        return self.each(a, y, branch).sum(-y.ndim) * self._share(y)

    def gradient(self, a: Array, y: Array, branch: Any) -> Array:
        return np.broadcast_to(self.derivative(a, y, branch), a.shape) * self._share(y)

    def curvature(self, a: Array, y: Array, branch: Any, weight: Array) -> TimesCurvature | None:
        if self.second_derivative is None:
            return None
        diagonal = self.second_derivative(a, y, branch) * (weight * self._share(y))
        return lambda t: t * diagonal

    def curvature_root(self, a: Array, y: Array, branch: Any, weight: Array) -> tuple[Array, Array]:
        assert self.second_derivative is not None
        diagonal = self.second_derivative(a, y, branch) * np.broadcast_to(weight * self._share(y), a.shape)
        return channel_identity(a) * np.sqrt(np.abs(diagonal)), np.sign(diagonal)

    def times_root(self, a: Array, y: Array, branch: Any, weight: Array) -> TimesCurvature:
        times_curvature = self.curvature(a, y, branch, weight)
        assert times_curvature is not None
        lengths = np.sqrt(times_curvature(np.ones_like(a)).clip(min=0))
        return lambda t: t * lengths

    def _share(self, y: Array) -> float:
        return 1 if self.summed else 1 / len(y)


def finite_log(x: Array) -> Array:
    return np.log(np.maximum(x, np.finfo(x.dtype).tiny))


def side_of(x: Array, low: float, high: float) -> Array:
    """Return -1 below the range, 1 above it, and 0 within."""
    return (x > high).astype(np.int8) - (x < low)


def clipped(x: Array, side: Array, low: float, high: float) -> Array:
    """Return x, or the end of the range on its `side`."""
    return np.where(side < 0, low, np.where(side > 0, high, x))
