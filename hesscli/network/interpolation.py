"""Filters for resizing: the weight of an input pixel, by its distance from the point that is sampled."""

from collections.abc import Callable
from functools import partial

import numpy as np

from hesscli.arrays import Array


def cubic(d: Array, a: float) -> Array:
    """Return Keys's cubic. TensorFlow and Pillow take a = -0.5, and torch -0.75."""
    return np.where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4) * (d < 2))


FILTERS: dict[str, Callable[[Array], Array]] = {
    "bilinear": lambda d: np.maximum(1 - d, 0),
    "bicubic": partial(cubic, a=-0.5),
    "lanczos3": lambda d: np.sinc(d) * np.sinc(d / 3) * (d < 3),
    "lanczos5": lambda d: np.sinc(d) * np.sinc(d / 5) * (d < 5),
}


def normalized_filter(name: str, points: Array, length: int, width: float = 1.0) -> Array:
    """Return weights (points, length) whose rows sum to 1. Pixel centres lie at halves."""
    weights = FILTERS[name](np.abs(points[:, None] - 0.5 - np.arange(length)) / width)
    return weights / weights.sum(1, keepdims=True)


def torch_filter(name: str, points: Array, length: int) -> Array:
    """Return bilinear or bicubic weights (points, length), with the edges repeated. Centres are whole."""
    taps = np.floor(points).astype(np.intp)[:, None] + np.arange(-1, 3)
    distances = np.abs(points[:, None] - taps)
    weights = cubic(distances, -0.75) if name == "bicubic" else FILTERS["bilinear"](distances)
    matrix = np.zeros((len(points), length))
    np.add.at(matrix, (np.arange(len(points))[:, None], taps.clip(0, length - 1)), weights)
    return matrix
