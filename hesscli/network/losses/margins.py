"""Losses of a classifier's margin. On the hinge itself they take its sloping side, as TensorFlow does."""

from typing import Any

import numpy as np

from hesscli.arrays import Array
from hesscli.network.losses.base import Loss, Pointwise
from hesscli.network.ops.base import pickled_as_call


class Hinge(Pointwise):
    """A loss whose targets may be -1 and 1."""


@pickled_as_call
def hinge(squared: bool, converts_labels: bool) -> Hinge:
    """Return max(1 - s a, 0) or its square. The sign s is y, with -1 for a label 0 if `converts_labels`."""

    def sign(y: Array) -> Array:
        return np.where(y == 0, -1, y) if converts_labels else y

    def shortfall(a: Array, y: Array, is_short: Array) -> Array:
        return (1 - sign(y) * a) * is_short

    def find_branch(a: Array, y: Array) -> Array:
        return sign(y) * a <= 1

    def link(y: Array) -> Array:
        return 1 / np.where(y == 0, -1, y)

    if not squared:
        return Hinge(shortfall, lambda _, y, is_short: -sign(y) * is_short, None, find_branch, link=link)
    return Hinge(
        lambda a, y, is_short: np.square(shortfall(a, y, is_short)),
        lambda a, y, is_short: -2 * sign(y) * shortfall(a, y, is_short),
        lambda _, y, is_short: 2 * np.square(sign(y)) * is_short,
        find_branch,
        link=link,
    )


class CategoricalHinge(Loss):
    """max(1 + max_k (1 - y_k) a_k - <y, a>, 0), which is linear once the rival classes are known."""

    def branch(self, a: Array, y: Array) -> Array:
        """Return the rivals' equal shares, which are all 0 where the margin is met."""
        rivals = (1 - y) * a
        best = rivals.max(-y.ndim, keepdims=True)
        leaders = (rivals == best).astype(a.dtype)
        is_short = best - (y * a).sum(-y.ndim, keepdims=True) + 1 >= 0
        return is_short * leaders / leaders.sum(-y.ndim, keepdims=True)

    def value(self, a: Array, y: Array, shares: Array) -> Array:
        return (self.gradient(a, y, shares) * a + shares).sum(-y.ndim)

    def gradient(self, a: Array, y: Array, shares: Array) -> Array:
        return np.broadcast_to(shares * (1 - y) - shares.sum(0) * y, a.shape)

    def curvature(self, a: Array, y: Array, branch: Any, weight: Array) -> None:
        return None
