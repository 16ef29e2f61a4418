"""Focal losses (Lin and others, 2017): cross-entropies that discount easy rows. M may be indefinite."""

from dataclasses import dataclass

import numpy as np

from hesscli.arrays import Array
from hesscli.network.activations import sigmoid, sigmoid_derivative
from hesscli.network.losses.base import EPSILON, Loss, Pointwise, TimesCurvature, clipped, finite_log, side_of
from hesscli.network.ops.base import pickled_as_call
from hesscli.network.ops.softmax import Distribution, log_softmax

# The best prediction of a soft target has no closed form. Near it the loss errs by the square of its error.
_SEARCH_STEPS = 30
_SATURATED = 16.0  # the logit of 1 - 1e-7, where Keras clips


def _powers(x: Array, gamma: float) -> tuple[Array, Array, Array]:
    """Return x^gamma and its two derivatives. x is kept just off zero, so that they are finite."""
    least = float(np.finfo(x.dtype).tiny) ** 0.4
    x = np.where(np.abs(x) < least, least, x)
    value = x**gamma
    return value, gamma * value / x, gamma * (gamma - 1) * value / x / x


def _is_hard(y: Array) -> bool:
    return bool(((y == 0) | (y == 1)).all())


@pickled_as_call
def binary_focal(b: Pointwise, from_logits: bool, gamma: float, alpha: float | None) -> Pointwise:
    """Return f b, for the cross-entropy b, and f = c m^gamma with m = y (1 - p) + (1 - y) p.

    c is 1, or with `alpha` it is y alpha + (1 - y)(1 - alpha).
    """

    def discount(a: Array, y: Array) -> list[Array]:
        """Return f, f' and f''."""
        p, q = (sigmoid(a), sigmoid(-a)) if from_logits else (a, 1 - a)
        slope = (1 - 2 * y) * (sigmoid_derivative(a) if from_logits else 1)  # m'
        bend = slope * (q - p) if from_logits else 0  # m''
        f, first, second = _powers(y * q + (1 - y) * p, gamma)
        c = 1 if alpha is None else y * alpha + (1 - y) * (1 - alpha)
        return [c * f, c * first * slope, c * (second * slope * slope + first * bend)]

    def derivative(a: Array, y: Array, side: Array) -> Array:
        f, first, _ = discount(a, y)
        return f * b.derivative(a, y, side) + first * b.each(a, y, side)

    def second_derivative(a: Array, y: Array, side: Array) -> Array:
        assert b.second_derivative is not None
        f, first, second = discount(a, y)
        of_b = f * b.second_derivative(a, y, side) + 2 * first * b.derivative(a, y, side)
        return of_b + second * b.each(a, y, side)

    def link(y: Array) -> Array:
        """Return the best prediction, for soft targets by bisection on the slope."""
        if _is_hard(y):
            return b.best_prediction(y, y)
        a, side = np.full_like(y, 0 if from_logits else 0.5), np.zeros_like(y, np.int8)
        for step in range(1, _SEARCH_STEPS):
            a = a - np.sign(derivative(a, y, side)) * ((_SATURATED if from_logits else 0.5) / 2**step)
        return a

    return Pointwise(
        lambda a, y, side: discount(a, y)[0] * b.each(a, y, side),
        derivative,
        second_derivative,
        b.find_branch,
        link=link,
    )


@dataclass(frozen=True)
class CategoricalFocal(Loss):
    """sum_k f(p_k), for f = -alpha_k y_k (1 - p)^gamma log p with p clipped: softmax(a), or a / sum a."""

    gamma: float
    alpha: tuple[float, ...]  # one for all the classes, or one for each
    is_of_softmax: bool

    def best_prediction(self, a: Array, y: Array) -> Array:
        """Return it from damped steps towards p proportional to -p f'(p), where all the slopes are equal."""
        logs = finite_log(y)
        for _ in range(0 if _is_hard(y) else _SEARCH_STEPS):
            p = np.clip(np.exp(logs), EPSILON, 1 - EPSILON)
            first, _ = self._derivatives(p, y, np.zeros_like(y, np.int8))
            logs = log_softmax((self.gamma * logs + finite_log(-p * first)) / (1 + self.gamma), -y.ndim)
        return logs if self.is_of_softmax else np.exp(logs)

    def branch(self, a: Array, y: Array) -> Array:
        """Return the side of the clip, for the classes that have a term."""
        return side_of(self._probabilities(a, y), EPSILON, 1 - EPSILON) * (y != 0)

    def value(self, a: Array, y: Array, side: Array) -> Array:
        p = self._clipped(self._probabilities(a, y), y, side)
        return -(self._coefficients(y) * _powers(1 - p, self.gamma)[0] * np.log(p)).sum(-y.ndim)

    def gradient(self, a: Array, y: Array, side: Array) -> Array:
        p = self._probabilities(a, y)
        first, _ = self._derivatives(p, y, side)
        if self.is_of_softmax:
            return Distribution.of(a, -y.ndim).jacobian_times(first)
        return (first - (first * p).sum(-y.ndim, keepdims=True)) / a.sum(-y.ndim, keepdims=True)

    def curvature(self, a: Array, y: Array, side: Array, weight: Array) -> TimesCurvature:
        """Return t -> weight * M t, where M = J^T diag(f'') J + sum_k f'_k (the Hessian of p_k)."""
        p, axis = self._probabilities(a, y), -y.ndim
        first, second = (weight * x for x in self._derivatives(p, y, side))
        if self.is_of_softmax:
            distribution = Distribution.of(a, axis)
            diagonal = second * p + distribution.centred(first)
            return lambda t: distribution.jacobian_times(diagonal * distribution.centred(t))
        total, gradient = a.sum(0), weight * self.gradient(a, y, side)

        def times_curvature(t: Array) -> Array:
            along = t.sum(axis, keepdims=True)
            pulled = second * (t - p * along) / total
            return (pulled - (pulled * p + gradient * t).sum(axis, keepdims=True) - gradient * along) / total

        return times_curvature

    def _probabilities(self, a: Array, y: Array) -> Array:
        return np.exp(log_softmax(a, -y.ndim)) if self.is_of_softmax else a / a.sum(-y.ndim, keepdims=True)

    def _clipped(self, p: Array, y: Array, side: Array) -> Array:
        """Return p clipped, with any number whose log is finite for the classes that have no term."""
        return np.where(y == 0, 0.5, clipped(p, side, EPSILON, 1 - EPSILON))

    def _coefficients(self, y: Array) -> Array:
        return y * np.asarray(self.alpha, y.dtype, like=y).reshape(-1, *(1,) * (y.ndim - 1))

    def _derivatives(self, p: Array, y: Array, side: Array) -> tuple[Array, Array]:
        """Return f' and f''."""
        p, c = self._clipped(p, y, side), self._coefficients(y) * (side == 0)
        (f, first, second), log = _powers(1 - p, self.gamma), np.log(p)
        return c * (first * log - f / p), c * ((f / p + 2 * first) / p - second * log)
