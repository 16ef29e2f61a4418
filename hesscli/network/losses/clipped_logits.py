"""Cross-entropies that clip a final softmax or sigmoid as Keras does, stated in the logits beneath it.

Keras clips where it cannot see the logits, as after TimeDistributed. The loss is then that of the clipped
probabilities, but stated this way its Gauss-Newton matrix is still the Fisher matrix.
"""

from dataclasses import dataclass, replace
from math import log, log1p
from typing import Any

import numpy as np

from hesscli.arrays import Array
from hesscli.network.activations import sigmoid
from hesscli.network.losses.base import EPSILON, Pointwise, TimesCurvature, clipped, side_of
from hesscli.network.losses.cross_entropy import (
    SoftmaxCrossEntropy,
    sigmoid_cross_entropy,
)
from hesscli.network.ops.base import pickled_as_call
from hesscli.network.ops.softmax import Distribution, log_softmax, softmax


@dataclass(frozen=True)
class ClippedSoftmaxCrossEntropy(SoftmaxCrossEntropy):
    """-sum_k y_k log c_k, for c = clip(softmax a). If it `renormalises`, plus (sum y) log S, for S = sum c.

    A clipped class is a constant, so the first term is the plain loss without that class's target. With o = 1
    for the clipped classes and J = diag p - p p^T, S has the gradient -J o, which is below 1e-7 K.
    """

    renormalises: bool

    def branch(self, a: Array, y: Array) -> Array:
        return side_of(softmax(a, -y.ndim), EPSILON, 1 - EPSILON)

    def value(self, a: Array, y: Array, branch: Any) -> Array:
        logs = clipped(log_softmax(a, -y.ndim), branch, log(EPSILON), log1p(-EPSILON))
        terms = -(y * logs).sum(-y.ndim)
        return terms + y.sum(0) * np.log(np.exp(logs).sum(-y.ndim)) if self.renormalises else terms

    def gradient(self, a: Array, y: Array, branch: Any) -> Array:
        distribution = Distribution.of(a, -y.ndim)
        gradient = distribution.excess_over(y * (branch == 0))
        if not (self.renormalises and branch.any()):
            return gradient
        return gradient - y.sum(0) * distribution.p * _centred_share(distribution, branch)

    def curvature(self, a: Array, y: Array, branch: Any, weight: Array) -> TimesCurvature:
        plain = super().curvature(a, y * (branch == 0), None, weight)
        if not (self.renormalises and branch.any()):
            return plain
        distribution, scale = Distribution.of(a, -y.ndim), weight * y.sum(0)
        u = _centred_share(distribution, branch)
        r = distribution.p * u  # minus the gradient of log S

        def times_curvature(t: Array) -> Array:
            of_total = distribution.jacobian_times(u * distribution.centred(t))
            return plain(t) - scale * (of_total + r * (r * t).sum(-y.ndim, keepdims=True))

        return times_curvature

    def times_root(self, a: Array, y: Array, branch: Any, weight: Array) -> TimesCurvature:
        """Return the root of the first term. That of log S is below 1e-7 K, and would cost K^3 a position."""
        return super().times_root(a, y * (branch == 0), None, weight)


def _centred_share(distribution: Distribution, branch: Array) -> Array:
    """Return (o - <p, o>) / S, in the shape of p."""
    p = distribution.p
    total = clipped(p, branch, EPSILON, 1 - EPSILON).sum(distribution.axis, keepdims=True)
    return distribution.centred((branch != 0) * np.ones_like(p)) / total


@pickled_as_call
def clipped_sigmoid_cross_entropy(guard: float, margin: float = EPSILON) -> Pointwise:
    """Return `clipped_binary_cross_entropy` of p = sigmoid(a): -y log(p + g) - (1 - y) log(q + h).

    q is sigmoid(-a), since 1 - p would lose the digits of a sure answer.
    """
    g, h = guard, margin if guard else 0.0

    def shares(a: Array, side: Array) -> tuple[Array, Array]:
        return clipped(sigmoid(a), side, EPSILON, 1 - margin), clipped(sigmoid(-a), side, 1 - EPSILON, margin)

    def each(a: Array, y: Array, side: Array) -> Array:
        p, q = shares(a, side)
        return -y * np.log(p + g) - (1 - y) * np.log(q + h)

    def derivative(a: Array, y: Array, side: Array) -> Array:
        p, q = shares(a, side)
        return (side == 0) * p * q * ((1 - y) / (q + h) - y / (p + g))

    def second_derivative(a: Array, y: Array, side: Array) -> Array:
        p, q = shares(a, side)
        of_zeros, of_ones = (q - p * h / (q + h)) / (q + h), (p - q * g / (p + g)) / (p + g)
        return (side == 0) * p * q * ((1 - y) * of_zeros + y * of_ones)

    low, high = log(EPSILON / (1 - EPSILON)), log((1 - margin) / margin)
    return replace(
        sigmoid_cross_entropy(),
        each=each,
        derivative=derivative,
        second_derivative=second_derivative,
        find_branch=lambda a, y: side_of(a, low, high),
    )
