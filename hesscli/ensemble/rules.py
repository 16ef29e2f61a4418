"""The mean and variance of h(y) for a Gaussian y, by two approximate rules, each with its reverse pass."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from hesscli.arrays import Array
from hesscli.network.ops.elementwise import Elementwise

RuleName = Literal["gauss-hermite", "taylor"]
# From dC/dm(z) and dC/dv(z) to dC/dm(y) and dC/dv(y).
Reverse = Callable[[Array, Array], tuple[Array, Array]]
Rule = Callable[[Elementwise, Array, Array], tuple[Array, Array, Reverse]]


def gauss_hermite(function: Elementwise, mean: Array, variance: Array) -> tuple[Array, Array, Reverse]:
    """Quadrature at m and m +- sqrt(3 v), with weights 2/3, 1/6 and 1/6.

    The outer values are measured from the middle one, so that a small variance keeps its digits.
    """
    reach = np.sqrt(3 * variance)
    points = [(y, function.piece([y])) for y in (mean, mean + reach, mean - reach)]
    middle, above, below = (function.value(*point) for point in points)
    above, below = above - middle, below - middle
    shift = (above + below) / 6

    def reverse(to_mean: Array, to_variance: Array) -> tuple[Array, Array]:
        # A point of weight w and value h adds w (dC/dm(z) + 2 (h - m(z)) dC/dv(z)) h' to its own cotangent.
        slope, slope_above, slope_below = (function.slope(*point) for point in points)
        spread = to_variance / 3
        common = to_mean / 6 - spread * shift
        upper, lower = (common + spread * above) * slope_above, (common + spread * below) * slope_below
        return 4 * common * slope + upper + lower, ratio(1.5 * (upper - lower), reach)

    return middle + shift, (above * above + below * below) / 6 - shift * shift, reverse


def taylor(tanh: Elementwise, mean: Array, variance: Array) -> tuple[Array, Array, Reverse]:
    """m(z) = h + h'' v / 2 and v(z) = h'^2 v. Its reverse pass needs h''', so it is for tanh alone."""
    assert tanh.bend is not None
    value, slope, bend = tanh.value(mean, None), tanh.slope(mean, None), tanh.bend(mean, None)

    def reverse(to_mean: Array, to_variance: Array) -> tuple[Array, Array]:
        half_third = -(slope * slope + value * bend)  # h''' / 2, from h'' = -2 h h'
        return (
            to_mean * (slope + half_third * variance) + to_variance * 2 * slope * bend * variance,
            to_mean * bend / 2 + to_variance * slope * slope,
        )

    return value + bend * variance / 2, slope * slope * variance, reverse


def ratio(top: Array, bottom: Array) -> Array:
    """top / bottom, and 0 where bottom is 0: a value that has no variance passes none on."""
    if bottom.all():
        return top / bottom
    return np.divide(top, bottom, out=np.zeros(top.shape), where=bottom != 0)


RULES: dict[str, Rule] = {"gauss-hermite": gauss_hermite, "taylor": taylor}
