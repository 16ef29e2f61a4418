"""The formulas of torch's losses that Keras lacks. Weights are by channel: one for all, or one for each."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hesscli.arrays import Array
from hesscli.network.activations import sigmoid, sigmoid_derivative, softplus
from hesscli.network.losses.base import Pointwise, TimesCurvature, finite_log
from hesscli.network.losses.cross_entropy import SoftmaxCrossEntropy
from hesscli.network.ops.base import pickled_as_call

Weights = tuple[float, ...]
_LEAST_LOG = -100.0  # where BCELoss clamps each logarithm


def _times(weights: Weights, y: Array) -> Array:
    return y * np.asarray(weights, y.dtype, like=y).reshape(-1, *(1,) * (y.ndim - 1))


@dataclass(frozen=True)
class WeightedCrossEntropy(SoftmaxCrossEntropy):
    """-sum_k w_k y_k log softmax(a)_k."""

    weights: Weights

    def best_prediction(self, a: Array, y: Array) -> Array:
        return super().best_prediction(a, _times(self.weights, y))

    def value(self, a: Array, y: Array, branch: Any) -> Array:
        return super().value(a, _times(self.weights, y), branch)

    def gradient(self, a: Array, y: Array, branch: Any) -> Array:
        return super().gradient(a, _times(self.weights, y), branch)

    def curvature(self, a: Array, y: Array, branch: Any, weight: Array) -> TimesCurvature:
        return super().curvature(a, _times(self.weights, y), branch, weight)

    def curvature_root(self, a: Array, y: Array, branch: Any, weight: Array) -> tuple[Array, Array]:
        return super().curvature_root(a, _times(self.weights, y), branch, weight)


class SoftmaxDivergence(SoftmaxCrossEntropy):
    """sum_k y_k (log y_k - log softmax(a)_k)."""

    def value(self, a: Array, y: Array, branch: Any) -> Array:
        return super().value(a, y, branch) + (y * finite_log(y)).sum(0)


@pickled_as_call
def of_log_probabilities(weights: Weights, with_entropy: bool) -> Pointwise:
    """Return -sum_k w_k y_k a_k, plus sum_k y_k log y_k for a divergence. It is linear in a."""
    return Pointwise(
        lambda a, y, _: with_entropy * y * finite_log(y) - _times(weights, y) * a,
        lambda a, y, _: -_times(weights, y),
        summed=True,
        link=finite_log,
    )


@pickled_as_call
def weighted_sigmoid_cross_entropy(weights: Weights, positive: Weights) -> Pointwise:
    """Return u softplus(-a) + v softplus(a), with u = w p y and v = w (1 - y) for the `positive` weight p."""

    def u(y: Array) -> Array:
        return _times(weights, _times(positive, y))

    def v(y: Array) -> Array:
        return _times(weights, 1 - y)

    return Pointwise(
        lambda a, y, _: u(y) * softplus(-a) + v(y) * softplus(a),
        lambda a, y, _: v(y) * sigmoid(a) - u(y) * sigmoid(-a),
        lambda a, y, _: (u(y) + v(y)) * sigmoid_derivative(a),
        link=lambda y: finite_log(u(y)) - finite_log(v(y)),
        noise="bernoulli",
    )


@pickled_as_call
def clamped_binary_cross_entropy(weights: Weights) -> Pointwise:
    """Return -w (y log a + (1 - y) log(1 - a)), each logarithm at least -100; NaN outside [0, 1]."""

    def log(p: Array) -> Array:
        return np.where(p == 0, _LEAST_LOG, np.maximum(np.log(np.where(p == 0, 1, p)), _LEAST_LOG))

    def inverse(p: Array) -> Array:  # the derivative of that
        return 1 / np.where(log(p) > _LEAST_LOG, p, np.inf)

    return Pointwise(
        lambda a, y, _: -_times(weights, y) * log(a) - _times(weights, 1 - y) * log(1 - a),
        lambda a, y, _: _times(weights, 1 - y) * inverse(1 - a) - _times(weights, y) * inverse(a),
        lambda a, y, _: _times(weights, 1 - y) * inverse(1 - a) ** 2 + _times(weights, y) * inverse(a) ** 2,
        noise="bernoulli",
    )


@pickled_as_call
def poisson_of_log_rate() -> Pointwise:
    return Pointwise(
        lambda a, y, _: np.exp(a) - y * a,
        lambda a, y, _: np.exp(a) - y,
        lambda a, y, _: np.exp(a),
        link=finite_log,
    )
