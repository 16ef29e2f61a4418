"""The mean and variance of h(y) for a Gaussian y, by two approximate rules, each with its reverse pass."""

from collections.abc import Callable
from functools import cache
from math import pi, sqrt
from typing import Literal

import numpy as np

from hesscli.arrays import Array
from hesscli.network.activations import RELU, SIGMOID, TANH
from hesscli.network.ops.base import Elementwise

RuleName = Literal["gauss-hermite", "taylor"]
# From dC/dm(z) and dC/dv(z) to dC/dm(y) and dC/dv(y).
Reverse = Callable[[Array, Array], tuple[Array, Array]]
Rule = Callable[[Elementwise, Array, Array], tuple[Array, Array, Reverse]]

_MINUS_ONE = np.array(-1.0)
_TINY = 1e-150
_FLAT_BEYOND = 8.0  # standard deviations, past which the other side of a kink holds less than round-off


def gauss_hermite(function: Elementwise, mean: Array, variance: Array) -> tuple[Array, Array, Reverse]:
    """Return m(z) and v(z) by quadrature, both (channels, rows), and their reverse pass.

    Three points, at m and m +- sqrt(3 v), serve the bounded tanh and sigmoid. They cannot see a tail that
    grows, and learning would hide units just beyond their reach. So a rectifier gets its exact moments, and
    any other function seven points.
    """
    if function is RELU or function.name == "leaky_relu":
        return _rectifier(-float(function.value(_MINUS_ONE, function.branch([_MINUS_ONE]))), mean, variance)
    nodes, weights = _quadrature(3 if function in (TANH, SIGMOID) else 7)
    std = np.sqrt(variance)
    points = mean + std * nodes[:, None, None]
    branch = function.branch([points])
    values = function.value(points, branch)
    middle = values[len(nodes) // 2]
    deviations = values - middle  # first from the middle value, so that a small variance keeps its digits
    shift = _weighted(weights, deviations)
    deviations -= shift

    def reverse(to_mean: Array, to_variance: Array) -> tuple[Array, Array]:
        to_points = (to_mean + 2 * to_variance * deviations) * function.derivative(points, branch)
        return _weighted(weights, to_points), ratio(_weighted(weights * nodes / 2, to_points), std)

    return middle + shift, _weighted(weights, deviations * deviations), reverse


def _rectifier(leak: float, mean: Array, variance: Array) -> tuple[Array, Array, Reverse]:
    """Return the exact moments of h(y) = leak y + (1 - leak) r, for r = max(y, 0), and their reverse pass.

    With t = m / std, and P and p the normal cdf and pdf:
    m(r) = std (p + t P),   v(r) = v [P - (p + t P)(p - t (1 - P))],   cov(y, r) = v P.
    """
    from scipy.special import ndtr

    std = np.sqrt(variance)
    t = np.clip(mean / np.maximum(std, _TINY), -_FLAT_BEYOND, _FLAT_BEYOND)
    on, density = ndtr(t), np.exp(-t * t / 2) / sqrt(2 * pi)
    above, below = density + t * on, density - t * (1 - on)  # the means of max(y, 0) and max(-y, 0), over std
    rest = 1 - leak
    gain = leak**2 + rest * (1 + leak) * on - rest**2 * above * below

    def reverse(to_mean: Array, to_variance: Array) -> tuple[Array, Array]:
        gain_slope = 2 * rest * (leak * density + rest * (1 - on) * above)  # d gain / dt
        return (
            to_mean * (leak + rest * on) + to_variance * std * gain_slope,
            ratio(to_mean * density, std) * (rest / 2) + to_variance * (gain - t * gain_slope / 2),
        )

    # The mean of max(y, 0) is max(m, 0) plus a tail's share, which holds beyond the clipping of t as well.
    rectified = np.maximum(mean, 0) + std * np.minimum(above, below)
    return leak * mean + rest * rectified, variance * gain, reverse


def taylor(tanh: Elementwise, mean: Array, variance: Array) -> tuple[Array, Array, Reverse]:
    """Return m(z) = h + h'' v / 2, v(z) = h'^2 v, and a reverse pass whose h''' holds for tanh alone."""
    assert tanh.second_derivative is not None
    value, slope = tanh.value(mean, None), tanh.derivative(mean, None)
    second = tanh.second_derivative(mean, None)

    def reverse(to_mean: Array, to_variance: Array) -> tuple[Array, Array]:
        half_third = -(slope * slope + value * second)  # h''' / 2, from h'' = -2 h h'
        return (
            to_mean * (slope + half_third * variance) + to_variance * 2 * slope * second * variance,
            to_mean * second / 2 + to_variance * slope * slope,
        )

    return value + second * variance / 2, slope * slope * variance, reverse


def ratio(top: Array, bottom: Array) -> Array:
    """Return top / bottom, and 0 where bottom is 0: a value that has no variance passes none on."""
    if bottom.all():
        return top / bottom
    return np.divide(top, bottom, out=np.zeros(top.shape), where=bottom != 0)


@cache
def _quadrature(count: int) -> tuple[Array, Array]:
    """Return nodes and weights, (count,) each, for the standard normal distribution."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return nodes, weights / weights.sum()


def _weighted(weights: Array, values: Array) -> Array:
    return (weights @ values.reshape(len(values), -1)).reshape(values.shape[1:])


DEFAULT_RULE: RuleName = "gauss-hermite"
RULES: dict[str, Rule] = {"gauss-hermite": gauss_hermite, "taylor": taylor}
