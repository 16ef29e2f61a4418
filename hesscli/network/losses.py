"""Losses, apart from the graph: each supplies its value, its gradient and its own curvature M.

Predictions a are (..., K, positions..., N) and targets y are (K, positions..., N), so the class axis is
-y.ndim. A loss has one term for each position of each sample; the objective weighs and sums the terms.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from hesscli.arrays import Array
from hesscli.network.activations import sigmoid, sigmoid_derivative, softplus, tanh_derivative
from hesscli.network.ops.base import PickledAsCall, pickled_as_call
from hesscli.network.ops.selection import weighted_sum
from hesscli.network.ops.softmax import Distribution, log_softmax, softmax
from hesscli.network.records import Penalty

Rule = Callable[[Array, Array, Any], Array]
TimesCurvature = Callable[[Array], Array]
Noise = Literal["gaussian", "bernoulli", "categorical"]


class Loss(ABC):
    noise: Noise | None = None  # the targets' distribution, if the loss is minus its log, up to scale
    summed = True  # over the K channels; otherwise averaged

    def branch(self, a: Array, y: Array) -> Array | None:
        """Return which smooth branch each entry is on; None for a smooth loss."""
        return None

    def best_prediction(self, y: Array) -> Array:
        """Return the a that fits y perfectly. The loss there is a constant, such as the targets' entropy."""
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
        values, vectors = np.linalg.eigh(times_curvature(_identity(a) * np.ones(a.shape)).T)
        values, vectors = values.T, vectors.T
        values[np.abs(values) <= len(a) * np.finfo(float).eps * np.abs(values).max(0)] = 0
        return vectors * np.sqrt(np.abs(values))[:, None], np.sign(values)


def _identity(a: Array) -> Array:
    """Return the identity over the channels of a, as (K, K, 1, ...)."""
    return np.eye(len(a)).reshape(len(a), len(a), *(1,) * (a.ndim - 1))


@dataclass(frozen=True)
class Pointwise(Loss, PickledAsCall):
    """The mean or sum over K of f(a_k, y_k), stated as f, f' and f'' of (a, y, branch). M is diagonal."""

    each: Rule
    derivative: Rule
    second_derivative: Rule | None = None
    find_branch: Callable[[Array, Array], Array] | None = None
    summed: bool = False
    link: Callable[[Array], Array] | None = None  # the best prediction, where that is not y itself
    noise: Noise | None = None

    def best_prediction(self, y: Array) -> Array:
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
        return _identity(a) * np.sqrt(np.abs(diagonal)), np.sign(diagonal)

    def _share(self, y: Array) -> float:
        return 1 if self.summed else 1 / len(y)


class SoftmaxCrossEntropy(Loss):
    """-sum_k y_k log softmax(a)_k, with M = sum(y) (diag p - p p^T)."""

    noise = "categorical"

    def best_prediction(self, y: Array) -> Array:
        return _log(y)

    def value(self, a: Array, y: Array, branch: Any) -> Array:
        return -weighted_sum(log_softmax(a, -y.ndim), y, -y.ndim)

    def gradient(self, a: Array, y: Array, branch: Any) -> Array:
        return Distribution.of(a, -y.ndim).excess_over(y)

    def curvature(self, a: Array, y: Array, branch: Any, weight: Array) -> TimesCurvature:
        distribution = Distribution.of(a, -y.ndim)
        weighted = distribution.p * (weight * y.sum(0))
        return lambda t: distribution.centred(t) * weighted

    def curvature_root(self, a: Array, y: Array, branch: Any, weight: Array) -> tuple[Array, Array]:
        """Return the Cholesky factor of diag p - p p^T, which subtracts nothing. Its last column is zero.

        With q_r = sum of p_k over k > r, column r is sqrt(p_r q_r / (p_r + q_r)) (e_r - p_{k > r} / q_r).
        """
        p, scale, identity = softmax(a, -y.ndim), weight * y.sum(0), _identity(a)
        later = (identity.cumsum(1) - identity) * p
        q, tiny = later.sum(1), np.finfo(float).tiny
        lengths = np.sqrt(np.abs(scale) * p * (q / np.maximum(p + q, tiny)))
        return lengths[:, None] * (identity - later / np.maximum(q, tiny)[:, None]), np.sign(scale * lengths)


EPSILON = 1e-7  # Keras's


def _log(x: Array) -> Array:
    return np.log(np.maximum(x, np.finfo(float).tiny))


def _side(x: Array, low: float, high: float) -> Array:
    """Return -1 below the range, 1 above it, and 0 within."""
    return (x > high).astype(np.int8) - (x < low)


def _clipped(x: Array, side: Array, low: float, high: float) -> Array:
    return np.where(side == 0, x, np.where(side < 0, low, high))


@dataclass(frozen=True)
class ClippedCrossEntropy(Loss):
    """Cross-entropy of outputs that are not a softmax: -sum_k y_k log(a_k / sum a), clipped as by Keras.

    For one-hot targets Keras divides by the sum and then clips; for integer labels it clips first.
    Either way it is -sum_k w_k log c_k + (sum w) log(sum c) + constant, for some c and w.
    """

    clip_first: bool
    noise = "categorical"

    def branch(self, a: Array, y: Array) -> Array:
        return _side(a if self.clip_first else a / a.sum(-y.ndim, keepdims=True), EPSILON, 1 - EPSILON)

    def value(self, a: Array, y: Array, branch: Any) -> Array:
        if self.clip_first:
            a = _clipped(a, branch, EPSILON, 1 - EPSILON)
        share = a / a.sum(-y.ndim, keepdims=True)
        if not self.clip_first:
            share = _clipped(share, branch, EPSILON, 1 - EPSILON)
        return -(y * np.log(share)).sum(-y.ndim)

    def gradient(self, a: Array, y: Array, branch: Any) -> Array:
        moves, w, c, total = self._parts(a, y, branch)
        return moves * (w.sum(0) / total - w / c)

    def curvature(self, a: Array, y: Array, branch: Any, weight: Array) -> TimesCurvature:
        moves, w, c, total = self._parts(a, y, branch)
        diagonal, common = weight * moves * w / c**2, weight * moves * w.sum(0) / total**2
        return lambda t: diagonal * t - common * (moves * t).sum(-y.ndim, keepdims=True)

    def _parts(self, a: Array, y: Array, branch: Array) -> tuple[Array, Array, Array, Array]:
        """Return dc/da, w, c and sum c."""
        inside, c = branch == 0, _clipped(a, branch, EPSILON, 1 - EPSILON)
        if self.clip_first:
            return inside, y, c, c.sum(-y.ndim, keepdims=True)
        return np.ones(y.shape), y * inside, c, a.sum(-y.ndim, keepdims=True)


def _squared_error(factor: float, summed: bool) -> Pointwise:
    return Pointwise(
        lambda a, y, _: factor * np.square(a - y),
        lambda a, y, _: 2 * factor * (a - y),
        lambda a, y, _: np.array([2 * factor]),
        summed=summed,
        noise="gaussian",
    )


def _absolute_error(scale: Callable[[Array], Array | float]) -> Pointwise:
    return Pointwise(
        lambda a, y, sign: (a - y) * (sign * scale(y)),
        lambda a, y, sign: sign * scale(y),
        find_branch=lambda a, y: np.sign(a - y),
    )


@pickled_as_call
def huber(delta: float) -> Pointwise:
    return Pointwise(
        lambda a, y, side: np.where(side == 0, np.square(a - y) / 2, delta * (side * (a - y) - delta / 2)),
        lambda a, y, side: _clipped(a - y, side, -delta, delta),
        lambda a, y, side: (side == 0).astype(np.float64),
        lambda a, y: _side(a - y, -delta, delta),
    )


def _log_cosh(error: Array) -> Array:
    """Return log cosh e as log1p(2 sinh^2(e/2)), which keeps its digits near 0. Past 20 it is a line."""
    curved = np.minimum(np.abs(error), 20)
    return np.log1p(2 * np.square(np.sinh(curved / 2))) + (np.abs(error) - curved)


def _squared_log_error() -> Pointwise:
    def floored(a: Array, above: Array) -> Array:
        return np.where(above, a, EPSILON)

    def gap(a: Array, y: Array, above: Array) -> Array:
        return np.log1p(floored(a, above)) - np.log1p(np.maximum(y, EPSILON))

    return Pointwise(
        lambda a, y, above: np.square(gap(a, y, above)),
        lambda a, y, above: above * 2 * gap(a, y, above) / (1 + floored(a, above)),
        lambda a, y, above: above * 2 * (1 - gap(a, y, above)) / np.square(1 + floored(a, above)),
        lambda a, y: a >= EPSILON,
    )


def _kl_divergence() -> Pointwise:
    def ratio(a: Array, y: Array, side: Array) -> Array:
        return np.clip(y, EPSILON, 1) / _clipped(a, side, EPSILON, 1)

    return Pointwise(
        lambda a, y, side: np.clip(y, EPSILON, 1) * np.log(ratio(a, y, side)),
        lambda a, y, side: (side == 0) * -ratio(a, y, side),
        lambda a, y, side: (side == 0) * ratio(a, y, side) / _clipped(a, side, EPSILON, 1),
        lambda a, y: _side(a, EPSILON, 1),
        summed=True,
        link=lambda y: y / np.maximum(y.sum(0), EPSILON),
    )


@pickled_as_call
def clipped_binary_cross_entropy(guard: float) -> Pointwise:
    """Return -y log(p + guard) - (1 - y) log(1 - p + guard), for p clipped."""

    def rule(formula: Callable[[Array, Array, Array], Array], flat_when_clipped: bool) -> Rule:
        def apply(a: Array, y: Array, side: Array) -> Array:
            p = _clipped(a, side, EPSILON, 1 - EPSILON)
            result = formula(y, p + guard, 1 - p + guard)
            return result * (side == 0) if flat_when_clipped else result

        return apply

    return Pointwise(
        rule(lambda y, p, q: -y * np.log(p) - (1 - y) * np.log(q), False),
        rule(lambda y, p, q: (1 - y) / q - y / p, True),
        rule(lambda y, p, q: (1 - y) / q**2 + y / p**2, True),
        lambda a, y: _side(a, EPSILON, 1 - EPSILON),
        noise="bernoulli",
    )


@pickled_as_call
def activity_penalty(penalty: Penalty) -> Pointwise:
    """Return l1 |a| + l2 a^2, summed. It ignores its target."""
    return Pointwise(
        lambda a, _, sign: a * (penalty.l1 * sign + penalty.l2 * a),
        lambda a, _, sign: penalty.l1 * sign + 2 * penalty.l2 * a,
        (lambda a, _, sign: np.array([2 * penalty.l2])) if penalty.l2 else None,
        lambda a, _: np.sign(a) * bool(penalty.l1),
        summed=True,
    )


@pickled_as_call
def sigmoid_cross_entropy() -> Pointwise:
    return Pointwise(
        lambda a, y, _: y * softplus(-a) + (1 - y) * softplus(a),
        lambda a, y, _: (1 - y) * sigmoid(a) - y * sigmoid(-a),  # p - y, without the cancellation
        lambda a, y, _: sigmoid_derivative(a),
        link=lambda y: _log(y) - _log(1 - y),
        noise="bernoulli",
    )


@pickled_as_call
def without_options(name: str) -> Loss:
    return WITHOUT_OPTIONS[name]


WITHOUT_OPTIONS: dict[str, Loss] = {
    "mse": _squared_error(1.0, summed=False),
    "sse": _squared_error(0.5, summed=True),
    "mae": _absolute_error(lambda y: 1.0),
    "mape": _absolute_error(lambda y: 100 / np.maximum(np.abs(y), EPSILON)),
    "msle": _squared_log_error(),
    "log_cosh": Pointwise(
        lambda a, y, _: _log_cosh(a - y),
        lambda a, y, _: np.tanh(a - y),
        lambda a, y, _: tanh_derivative(a - y),
    ),
    "poisson": Pointwise(
        lambda a, y, _: a - y * np.log(a + EPSILON),
        lambda a, y, _: (a + EPSILON - y) / (a + EPSILON),
        lambda a, y, _: y / np.square(a + EPSILON),
        link=lambda y: np.maximum(y, 0),
    ),
    "kl_divergence": _kl_divergence(),
}
