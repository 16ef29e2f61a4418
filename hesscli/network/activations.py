"""Scalar functions, each as f, f' and f'' of (x, branch).

No derivative subtracts nearly equal numbers (1 - tanh^2, s(1 - s)), so a saturated unit keeps its digits.
At a kink the derivative is the one that TensorFlow gives.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import pi, sqrt
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array
from hesscli.network.ops.base import Elementwise, Rule, pickled_as_call, sum_present

Function = Callable[[Array], Array]

_FLAT_BEYOND = 40.0  # the normal density has underflowed there


def _below_overflow(x: Array) -> Array:
    """Return x, capped a little below where its exponential would overflow."""
    return np.minimum(x, 80.0 if x.dtype == np.float32 else 700.0)


def _by_branch(values: Sequence[float], branch: Array, x: Array) -> Array:
    """Return values[branch] in x's dtype, or as Booleans. A few comparisons are quicker than a gather."""
    terms = [
        branch == index if value == 1 else (branch == index) * x.dtype.type(value)
        for index, value in enumerate(values)
        if value
    ]
    return sum_present(terms) if terms else np.zeros_like(branch, bool)


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(_below_overflow(-x)))


def sigmoid_derivative(x: Array) -> Array:
    decay = np.exp(-np.abs(x))
    return decay / np.square(1 + decay)


def softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def tanh_derivative(x: Array) -> Array:
    return 4 * sigmoid_derivative(2 * x)


def _sigmoid_second_derivative(x: Array) -> Array:
    return -np.tanh(x / 2) * sigmoid_derivative(x)


def _tanh_second_derivative(x: Array) -> Array:
    return -2 * np.tanh(x) * tanh_derivative(x)


def smooth(name: str, value: Function, derivative: Function, second_derivative: Function) -> Elementwise:
    return Elementwise(
        name, lambda x, _: value(x), lambda x, _: derivative(x), lambda x, _: second_derivative(x)
    )


class Line(NamedTuple):
    """slope * x + offset, for x above `start`; if `closed`, at `start` too."""

    start: float
    slope: float
    offset: float = 0.0
    closed: bool = False


@pickled_as_call
def piecewise_linear(name: str, slope: float, offset: float, *lines: Line) -> Elementwise:
    """Return the function made of a leftmost line, then the others in order of their starts."""
    slopes, offsets = [slope, *(line.slope for line in lines)], [offset, *(line.offset for line in lines)]

    def find_branch(x: Array) -> Array:
        branch = np.zeros_like(x, np.int8)
        for line in lines:
            branch += x >= line.start if line.closed else x > line.start
        return branch

    return Elementwise(
        name,
        lambda x, branch: x * _by_branch(slopes, branch, x) + _by_branch(offsets, branch, x),
        lambda x, branch: _by_branch(slopes, branch, x),
        find_branch=find_branch,
    )


def leaky_relu(slope: float) -> Elementwise:
    return piecewise_linear("leaky_relu", slope, 0, Line(0, 1))


def elu(alpha: float, curved_at_zero: bool = True) -> Elementwise:
    """Return the exponential linear unit. At 0 it has the slope of its left side."""
    return _exponential_linear("elu", alpha, at_zero=None if curved_at_zero else alpha, above=1.0)


@pickled_as_call
def power(exponent: float) -> Elementwise:
    """Return x^p. Where a coefficient is zero its power is x^0, so that zero times infinity cannot arise."""
    first, second = exponent, exponent * (exponent - 1)
    return smooth(
        "power",
        lambda x: x**exponent,
        lambda x: first * x ** (exponent - 1 if first else 0),
        lambda x: second * x ** (exponent - 2 if second else 0),
    )


@pickled_as_call
def root(degree: float) -> Elementwise:
    """Return x^(1 / degree), as a norm takes it. At 0 it is held flat, which is torch's subgradient."""
    plain = power(1 / degree)

    def where_positive(rule: Rule | None) -> Rule:
        assert rule is not None
        return lambda x, positive: rule(np.where(positive, x, 1), None) * positive

    rules = map(where_positive, (plain.value, plain.derivative, plain.second_derivative))
    return Elementwise("root", next(rules), next(rules), next(rules), lambda x: x > 0)


@pickled_as_call
def softplus_below(threshold: float) -> Elementwise:
    """Return torch's softplus, which is x itself above a threshold."""
    return Elementwise(
        "softplus",
        lambda x, above: np.where(above, x, softplus(x)),
        lambda x, above: np.where(above, 1, sigmoid(x)),
        lambda x, above: sigmoid_derivative(x) * ~above,
        lambda x: x > threshold,
    )


@pickled_as_call
def _exponential_linear(name: str, below: float, at_zero: float | None, above: float) -> Elementwise:
    """Return below * (e^x - 1) for x < 0, and above * x for x > 0. At 0, a line of its own or the curve."""
    curve, slopes = [below], [0, at_zero or 0, above]  # by branch: the curve, zero, and the line

    def second_derivative(x: Array, branch: Array) -> Array:
        return np.exp(_below_overflow(x)) * _by_branch(curve, branch, x)

    def value(x: Array, branch: Array) -> Array:
        return np.expm1(_below_overflow(x)) * _by_branch(curve, branch, x) + x * _by_branch(slopes, branch, x)

    return Elementwise(
        name,
        value,
        lambda x, branch: second_derivative(x, branch) + _by_branch(slopes, branch, x),
        second_derivative,
        lambda x: (x > 0).astype(np.int8) + (x > 0 if at_zero is None else x >= 0),
    )


def _times_x(name: str, gate: Elementwise) -> Elementwise:
    """Return f = x g, so f' = g + x g' and f'' = 2 g' + x g''."""

    def second_derivative(x: Array, branch: Array) -> Array:
        return x.dtype.type(2) * gate.derivative(x, branch) + (
            0 if gate.second_derivative is None else x * gate.second_derivative(x, branch)
        )

    return Elementwise(
        name,
        lambda x, branch: x * gate.value(x, branch),
        lambda x, branch: gate.value(x, branch) + x * gate.derivative(x, branch),
        second_derivative,
        gate.find_branch,
    )


def _normal_cdf(x: Array) -> Array:
    from scipy.special import ndtr  # slow to import, and only gelu needs it

    return ndtr(x)


def _normal_density(x: Array) -> Array:
    return np.exp(-np.square(np.minimum(np.abs(x), _FLAT_BEYOND)) / 2) / sqrt(2 * pi)


def _erf(x: Array) -> Array:
    return 2 * _normal_cdf(sqrt(2) * x) - 1


def _erf_derivative(x: Array) -> Array:
    return sqrt(8) * _normal_density(sqrt(2) * x)


def _sigmoid_of_cubic(linear: float, cubic: float) -> Elementwise:
    """Return sigmoid(u), with u = linear * x + cubic * x^3."""

    def inner(x: Array) -> tuple[Array, Array, Array]:
        x = np.clip(x, -_FLAT_BEYOND, _FLAT_BEYOND)
        return x * (linear + cubic * x * x), linear + 3 * cubic * x * x, 6 * cubic * x

    def derivative(x: Array) -> Array:
        u, u_derivative, _ = inner(x)
        return sigmoid_derivative(u) * u_derivative

    def second_derivative(x: Array) -> Array:
        u, u_derivative, u_second_derivative = inner(x)
        return (
            _sigmoid_second_derivative(u) * np.square(u_derivative)
            + sigmoid_derivative(u) * u_second_derivative
        )

    return smooth("sigmoid of a cubic", lambda x: sigmoid(inner(x)[0]), derivative, second_derivative)


def _mish_gate_second_derivative(x: Array) -> Array:
    soft = softplus(x)
    return tanh_derivative(soft) * (sigmoid_derivative(x) - 2 * np.tanh(soft) * np.square(sigmoid(x)))


def _squareplus(x: Array) -> Array:
    """Return (x + sqrt(x^2 + 4)) / 2. Its value at -x is the reciprocal, which cancels nothing."""
    positive = (np.abs(x) + np.hypot(x, 2)) / 2
    return np.where(x > 0, positive, 1 / positive)


def _exp(x: Array) -> Array:
    with np.errstate(over="ignore"):  # an infinite result is refused where it would be reported
        return np.exp(x)


_BY_NAME: dict[str, Elementwise] = {}


@pickled_as_call
def _named(name: str) -> Elementwise:
    return _BY_NAME[name]


def _table(*functions: Elementwise) -> dict[str, Elementwise]:
    """Return the functions by name, each of which now pickles as that name."""
    _BY_NAME.update((function.name, function) for function in functions)
    return {function.name: _named(function.name) for function in functions}


SQUARE = smooth("square", np.square, lambda x: 2 * x, lambda x: np.full_like(x, 2))
TANH = smooth("tanh", np.tanh, tanh_derivative, _tanh_second_derivative)
SIGMOID = smooth("sigmoid", sigmoid, sigmoid_derivative, _sigmoid_second_derivative)
ONE_MINUS_SIGMOID = smooth(
    "1 - sigmoid",
    lambda x: sigmoid(-x),
    lambda x: -sigmoid_derivative(x),
    lambda x: -_sigmoid_second_derivative(x),
)
RELU = Elementwise("relu", lambda x, on: x * on, lambda _, on: on, find_branch=lambda x: x > 0)
NEGATIVE_PART = piecewise_linear("min(x, 0)", 1, 0, Line(0, 0, closed=True))
HARD_SIGMOID = piecewise_linear("hard_sigmoid", 0, 0, Line(-3, 1 / 6, 0.5), Line(3, 0, 1, closed=True))


SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772  # Klambauer and others, 2017
_NORMAL_CDF = smooth("normal cdf", _normal_cdf, _normal_density, lambda x: -x * _normal_density(x))
_MISH_GATE = smooth(
    "tanh of softplus",
    lambda x: np.tanh(softplus(x)),
    lambda x: tanh_derivative(softplus(x)) * sigmoid(x),
    _mish_gate_second_derivative,
)

# By Keras's name. An entry here is all that a new activation needs.
ACTIVATIONS = _table(
    TANH,
    SIGMOID,
    RELU,
    HARD_SIGMOID,
    leaky_relu(0.2),
    elu(1.0),
    replace(elu(1.0), name="celu"),
    _exponential_linear("selu", SELU_SCALE * SELU_ALPHA, at_zero=SELU_SCALE, above=SELU_SCALE),
    _times_x("gelu", _NORMAL_CDF),
    _times_x("mish", _MISH_GATE),
    _times_x("silu", SIGMOID),
    _times_x("swish", SIGMOID),
    _times_x("hard_silu", HARD_SIGMOID),
    _times_x("hard_swish", HARD_SIGMOID),
    smooth("exponential", _exp, _exp, _exp),
    smooth("sin", np.sin, np.cos, lambda x: -np.sin(x)),
    smooth("softplus", softplus, sigmoid, sigmoid_derivative),
    smooth("log_sigmoid", lambda x: -softplus(-x), lambda x: sigmoid(-x), lambda x: -sigmoid_derivative(x)),
    smooth(
        "tanh_shrink",
        lambda x: x - np.tanh(x),
        lambda x: np.tanh(x) ** 2,
        lambda x: -_tanh_second_derivative(x),
    ),
    smooth(
        "squareplus",
        _squareplus,
        lambda x: _squareplus(x) / np.hypot(x, 2),
        lambda x: 2 * np.hypot(x, 2) ** -3,
    ),
    piecewise_linear("relu6", 0, 0, Line(0, 1), Line(6, 0, 6, closed=True)),
    piecewise_linear("hard_tanh", 0, -1, Line(-1, 1, closed=True), Line(1, 0, 1)),
    piecewise_linear("hard_shrink", 1, 0, Line(-0.5, 0, closed=True), Line(0.5, 1)),
    piecewise_linear("soft_shrink", 1, 0.5, Line(-0.5, 0, closed=True), Line(0.5, 1, -0.5)),
    piecewise_linear("sparse_sigmoid", 0, 0, Line(-1, 0.5, 0.5), Line(1, 0, 1, closed=True)),
    Elementwise(
        "softsign",
        lambda x, sign: x / (1 + sign * x),
        lambda x, sign: (1 + sign * x) ** -2,
        lambda x, sign: -2 * sign * (1 + sign * x) ** -3,
        np.sign,
    ),
    Elementwise(
        "sparse_plus",
        lambda x, branch: np.square((x + 1) * (branch == 1)) / 4 + x * (branch == 2),
        lambda x, branch: (x + 1) * (branch == 1) / 2 + (branch == 2),
        lambda x, branch: _by_branch([0, 0.5], branch, x),
        lambda x: (x > -1).astype(np.int8) + (x >= 1),
    ),
)

# Those of normalisation, of gates and of bare arithmetic.
FUNCTIONS = _table(
    SQUARE,
    ONE_MINUS_SIGMOID,
    _times_x("approximate gelu", _sigmoid_of_cubic(sqrt(8 / pi), sqrt(8 / pi) * 0.044715)),
    Elementwise("absolute", lambda x, sign: x * sign, lambda _, sign: sign, find_branch=np.sign),
    smooth("expm1", np.expm1, np.exp, np.exp),
    smooth("log", np.log, np.reciprocal, lambda x: -(x**-2.0)),
    smooth("log1p", np.log1p, lambda x: 1 / (1 + x), lambda x: -((1 + x) ** -2.0)),
    smooth("atan", np.arctan, lambda x: 1 / (1 + x * x), lambda x: -2 * x / np.square(1 + x * x)),
    smooth("erf", _erf, _erf_derivative, lambda x: -2 * x * _erf_derivative(x)),
    smooth("cos", np.cos, lambda x: -np.sin(x), lambda x: -np.cos(x)),
)
