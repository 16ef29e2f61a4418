"""Cross-entropies: from the logits, or from probabilities that are clipped as by Keras."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hesscli.arrays import Array
from hesscli.network.activations import sigmoid, sigmoid_derivative, softplus
from hesscli.network.losses.base import (
    EPSILON,
    Loss,
    Pointwise,
    Rule,
    TimesCurvature,
    channel_identity,
    clipped,
    finite_log,
    side_of,
)
from hesscli.network.ops.base import pickled_as_call
from hesscli.network.ops.selection import weighted_sum
from hesscli.network.ops.softmax import Distribution, log_softmax, softmax


class SoftmaxCrossEntropy(Loss):
    """-sum_k y_k log softmax(a)_k, with M = sum(y) (diag p - p p^T)."""

    noise = "categorical"
    is_of_softmax = True

    def best_prediction(self, a: Array, y: Array) -> Array:
        return finite_log(y)

    def value(self, a: Array, y: Array, branch: Any) -> Array:
        return -weighted_sum(log_softmax(a, -y.ndim), y, -y.ndim)

    def gradient(self, a: Array, y: Array, branch: Any) -> Array:
        return Distribution.of(a, -y.ndim).excess_over(y)

    def curvature(self, a: Array, y: Array, branch: Any, weight: Array) -> TimesCurvature:
        distribution = Distribution.of(a, -y.ndim)
        weighted = distribution.p * (weight * y.sum(0))
        return lambda t: distribution.centred(t) * weighted

    def curvature_root(self, a: Array, y: Array, branch: Any, weight: Array) -> tuple[Array, Array]:
        roots = self.times_root(a, y, branch, np.abs(weight))(channel_identity(a))
        return roots, np.sign(weight * np.abs(roots).max(1))

    def times_root(self, a: Array, y: Array, branch: Any, weight: Array) -> TimesCurvature:
        """Return t -> L t, for the Cholesky factor L of diag p - p p^T, which subtracts nothing.

        With q_r = sum of p_k over k > r, column r is sqrt(p_r q_r / (p_r + q_r)) (e_r - p_{k > r} / q_r). The
        last is zero.
        """
        p, q, tiny = softmax(a, -y.ndim), np.zeros_like(a), np.finfo(a.dtype).tiny
        q[:-1] = p[:0:-1].cumsum(0)[::-1]
        lengths = np.sqrt(np.maximum(weight * y.sum(0), 0) * p * (q / np.maximum(p + q, tiny)))

        def times_root(t: Array) -> Array:
            product = t * lengths
            product[:, 1:] -= p[1:] * (product / np.maximum(q, tiny))[:, :-1].cumsum(1)
            return product

        return times_root


@dataclass(frozen=True)
class ClippedCrossEntropy(Loss):
    """Cross-entropy of outputs that are not a softmax: -sum_k y_k log(a_k / sum a), clipped as by Keras.

    For one-hot targets Keras divides by the sum and then clips; for integer labels it clips first.
    Either way it is -sum_k w_k log c_k + (sum w) log(sum c) + constant, for some c and w.
    """

    clip_first: bool
    noise = "categorical"

    def branch(self, a: Array, y: Array) -> Array:
        return side_of(a if self.clip_first else a / a.sum(-y.ndim, keepdims=True), EPSILON, 1 - EPSILON)

    def value(self, a: Array, y: Array, branch: Any) -> Array:
        if self.clip_first:
            a = clipped(a, branch, EPSILON, 1 - EPSILON)
        share = a / a.sum(-y.ndim, keepdims=True)
        if not self.clip_first:
            share = clipped(share, branch, EPSILON, 1 - EPSILON)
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
        inside, c = branch == 0, clipped(a, branch, EPSILON, 1 - EPSILON)
        if self.clip_first:
            return inside, y, c, c.sum(-y.ndim, keepdims=True)
        return np.ones_like(y), y * inside, c, a.sum(-y.ndim, keepdims=True)


@pickled_as_call
def sigmoid_cross_entropy() -> Pointwise:
    return Pointwise(
        lambda a, y, _: y * softplus(-a) + (1 - y) * softplus(a),
        lambda a, y, _: (1 - y) * sigmoid(a) - y * sigmoid(-a),  # p - y, without the cancellation
        lambda a, y, _: sigmoid_derivative(a),
        link=lambda y: finite_log(y) - finite_log(1 - y),
        noise="bernoulli",
    )


@pickled_as_call
def clipped_binary_cross_entropy(guard: float, margin: float = EPSILON) -> Pointwise:
    """Return -y log(p + guard) - (1 - y) log(1 - p + guard), for p clipped to [1e-7, 1 - margin].

    TensorFlow's graphs add the second guard to the 1 beforehand, which rounds it to the margin.
    """
    top, upper_guard = 1 - margin, margin if guard else 0.0

    def rule(formula: Callable[[Array, Array, Array], Array], flat_when_clipped: bool) -> Rule:
        def apply(a: Array, y: Array, side: Array) -> Array:
            p = clipped(a, side, EPSILON, top)
            result = formula(y, p + guard, 1 - p + upper_guard)
            return result * (side == 0) if flat_when_clipped else result

        return apply

    return Pointwise(
        rule(lambda y, p, q: -y * np.log(p) - (1 - y) * np.log(q), False),
        rule(lambda y, p, q: (1 - y) / q - y / p, True),
        rule(lambda y, p, q: (1 - y) / q**2 + y / p**2, True),
        lambda a, y: side_of(a, EPSILON, top),
        noise="bernoulli",
    )
