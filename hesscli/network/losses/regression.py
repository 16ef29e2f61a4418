"""Losses of real targets, and the activity penalty."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hesscli.arrays import Array
from hesscli.network.activations import tanh_derivative
from hesscli.network.losses.base import EPSILON, Loss, Pointwise, TimesCurvature, clipped, side_of
from hesscli.network.ops.base import pickled_as_call
from hesscli.network.records import Penalty


def _squared_error(factor: float, summed: bool) -> Pointwise:
    return Pointwise(
        lambda a, y, _: factor * np.square(a - y),
        lambda a, y, _: 2 * factor * (a - y),
        lambda a, y, _: 2 * factor,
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
        lambda a, y, side: clipped(a - y, side, -delta, delta),
        lambda a, y, side: (side == 0).astype(a.dtype),
        lambda a, y: side_of(a - y, -delta, delta),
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
        lambda a, y, above: 2 * gap(a, y, above) * above / (1 + floored(a, above)),
        lambda a, y, above: 2 * (1 - gap(a, y, above)) * above / np.square(1 + floored(a, above)),
        lambda a, y: a >= EPSILON,
    )


def _kl_divergence() -> Pointwise:
    def ratio(a: Array, y: Array, side: Array) -> Array:
        return np.clip(y, EPSILON, 1) / clipped(a, side, EPSILON, 1)

    return Pointwise(
        lambda a, y, side: np.clip(y, EPSILON, 1) * np.log(ratio(a, y, side)),
        lambda a, y, side: (side == 0) * -ratio(a, y, side),
        lambda a, y, side: (side == 0) * ratio(a, y, side) / clipped(a, side, EPSILON, 1),
        lambda a, y: side_of(a, EPSILON, 1),
        summed=True,
        link=lambda y: y / np.maximum(y.sum(0), EPSILON),
    )


@pickled_as_call
def activity_penalty(penalty: Penalty) -> Pointwise:
    """Return l1 |a| + l2 a^2, summed. It ignores its target."""
    return Pointwise(
        lambda a, _, sign: a * (penalty.l1 * sign + penalty.l2 * a),
        lambda a, _, sign: penalty.l1 * sign + 2 * penalty.l2 * a,
        (lambda a, _, sign: 2 * penalty.l2) if penalty.l2 else None,
        lambda a, _: np.sign(a) * bool(penalty.l1),
        summed=True,
    )


@dataclass(frozen=True)
class CosineSimilarity(Loss):
    """-<u, v>, for u = a / max(|a|, epsilon) and v likewise from y. M is indefinite."""

    epsilon: float

    def branch(self, a: Array, y: Array) -> Array:
        return _inner(a, a, y) >= self.epsilon**2

    def value(self, a: Array, y: Array, is_long: Array) -> Array:
        _, u, v = self._directions(a, y, is_long)
        return -(u * v).sum(-y.ndim)

    def gradient(self, a: Array, y: Array, is_long: Array) -> Array:
        length, u, v = self._directions(a, y, is_long)
        return (u * (_inner(u, v, y) * is_long) - v) / length

    def curvature(self, a: Array, y: Array, is_long: Array, weight: Array) -> TimesCurvature:
        """Return t -> weight * M t, where |a|^2 M = u v^T + v u^T + <u, v> (I - 3 u u^T)."""
        length, u, v = self._directions(a, y, is_long)
        cosine, scale = _inner(u, v, y), weight * is_long / length**2
        return lambda t: scale * ((v - 3 * cosine * u) * _inner(u, t, y) + u * _inner(v, t, y) + cosine * t)

    def _directions(self, a: Array, y: Array, is_long: Array) -> tuple[Array, Array, Array]:
        """Return a's length, u and v."""
        length = np.where(is_long, np.sqrt(_inner(a, a, y)), self.epsilon)
        return length, a / length, y / np.maximum(np.sqrt(_inner(y, y, y)), self.epsilon)


def _inner(u: Array, v: Array, y: Array) -> Array:
    """Return the inner product along y's class axis, which is kept with size 1."""
    return (u * v).sum(-y.ndim, keepdims=True)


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
