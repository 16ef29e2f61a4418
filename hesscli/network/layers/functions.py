"""Scalar functions that are not activations: those of normalisation and of bare arithmetic."""

import numpy as np

from hesscli.network.activations import ACTIVATIONS, Line, piecewise_linear, smooth
from hesscli.network.ops.elementwise import Elementwise


def power(exponent: float) -> Elementwise:
    """x^p. Where a coefficient is zero its power is x^0, so that zero times infinity cannot arise."""
    first, second = exponent, exponent * (exponent - 1)
    return smooth(
        "power",
        lambda x: x**exponent,
        lambda x: first * x ** (exponent - 1 if first else 0),
        lambda x: second * x ** (exponent - 2 if second else 0),
    )


def at_least(low: float) -> Elementwise:
    return piecewise_linear("maximum", 0, low, Line(low, 1, closed=True))


def clip(low: float, high: float) -> Elementwise:
    return piecewise_linear("clip", 0, low, Line(low, 1, closed=True), Line(high, 0, high))


SQUARE = smooth("square", np.square, lambda x: 2 * x, lambda x: np.full(x.shape, 2.0))
ABSOLUTE = Elementwise("absolute", lambda x, sign: x * sign, lambda _, sign: sign, find_branch=np.sign)

# By the name of Keras 3's operation.
FUNCTIONS: dict[str, Elementwise] = {
    "Square": SQUARE,
    "Absolute": ABSOLUTE,
    "Sqrt": power(0.5),
    "Rsqrt": power(-0.5),
    "Reciprocal": power(-1.0),
    "Exp": ACTIVATIONS["exponential"],
    "Expm1": smooth("expm1", np.expm1, np.exp, np.exp),
    "Log": smooth("log", np.log, np.reciprocal, lambda x: -(x**-2.0)),
    "Log1p": smooth("log1p", np.log1p, lambda x: 1 / (1 + x), lambda x: -((1 + x) ** -2.0)),
    "Sin": smooth("sin", np.sin, np.cos, lambda x: -np.sin(x)),
    "Cos": smooth("cos", np.cos, lambda x: -np.sin(x), lambda x: -np.cos(x)),
}
