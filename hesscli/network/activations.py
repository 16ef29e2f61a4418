"""Scalar functions, each as f, f' and f'' of (x, piece).

No derivative subtracts nearly equal numbers (1 - tanh^2, s(1 - s)), so a saturated unit keeps its digits.
At a kink the derivative is the one that Keras gives on TensorFlow.
"""

import numpy as np

from hesscli.arrays import Array
from hesscli.network.ops.elementwise import Elementwise

_LARGEST_EXPONENT = 709.0  # exp overflows just above


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(np.minimum(-x, _LARGEST_EXPONENT)))


def sigmoid_slope(x: Array) -> Array:
    decay = np.exp(-np.abs(x))
    return decay / np.square(1 + decay)


def softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def tanh_slope(x: Array) -> Array:
    return 4 * sigmoid_slope(2 * x)


TANH = Elementwise(
    "tanh",
    lambda x, _: np.tanh(x),
    lambda x, _: tanh_slope(x),
    lambda x, _: -2 * np.tanh(x) * tanh_slope(x),
)
SIGMOID = Elementwise(
    "sigmoid",
    lambda x, _: sigmoid(x),
    lambda x, _: sigmoid_slope(x),
    lambda x, _: -np.tanh(x / 2) * sigmoid_slope(x),
)
RELU = Elementwise(
    "relu", lambda x, on: x * on, lambda _, on: on.astype(np.float64), find_piece=lambda x: x > 0
)

ACTIVATIONS: dict[str, Elementwise] = {function.name: function for function in (TANH, SIGMOID, RELU)}
