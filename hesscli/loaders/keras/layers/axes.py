"""Keras's conventions for axes and constants, which count the samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hesscli.arrays import Array, Shape
from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.json_values import constant_array
from hesscli.loaders.keras.options import listed
from hesscli.network.tensor import ShapeError, Tensor


def axis_of(axis: int, rank: int) -> int:
    """Return Keras's axis, which counts the samples as axis 0, for a tensor with `rank` other axes."""
    if not -rank - 1 <= axis <= rank:
        raise ShapeError(f"its input has no axis {axis}")
    if axis % (rank + 1) == 0:
        raise UnsupportedError("it works across the samples of a batch, so its result depends on the batches")
    return axis % (rank + 1) - 1


def axes_of(axes: int | Sequence[int] | None, rank: int) -> list[int]:
    """Return several of Keras's axes, in ascending order. None is all of them, the samples' included."""
    found = sorted(axis_of(axis, rank) for axis in listed(0 if axes is None else axes))
    if len(set(found)) < len(found):
        raise InputError(f"the axes {axes} name one axis twice")
    return found


def require_rank(x: Tensor, rank: int) -> None:
    if len(x.shape) != rank:
        raise ShapeError(f"it takes rows with {rank} axes, not rows of shape {x.shape}")


def as_array(value: Any) -> Array:
    """Return a constant from a file."""
    array = constant_array(value, "a constant")
    if array.size == 0 or not np.isfinite(array).all():
        raise InputError("an operand is neither a tensor nor an array of finite numbers")
    return array.astype(np.float64)


def as_constant(value: Any, rank: int) -> Array:
    """Return a constant that broadcasts against tensors with `rank` axes, less any batch axis that it has."""
    array = as_array(value)
    if array.ndim <= rank:
        return array
    if array.ndim > rank + 1 or len(array) > 1:
        raise UnsupportedError(f"a constant of shape {array.shape} differs between the samples of a batch")
    return array[0]


def require_added_in_place(sizes: Shape, x: Tensor) -> None:
    """Refuse an array with one long axis that Keras 3.7 to 3.15, on TensorFlow, adds along another of x's.

    They take the last axis if it has that size, or else the first.
    """
    long = [axis for axis in range(-len(sizes), 0) if sizes[axis] > 1]
    if len(long) == 1:
        taken = next((axis for axis in (-1, -len(x.shape)) if x.shape[axis] == sizes[long[0]]), long[0])
        if taken != long[0]:
            raise UnsupportedError(
                f"on TensorFlow, Keras 3.7 to 3.15 add its array of shape {sizes} along the wrong axis of"
                f" {x.shape}, which hesscli does not reproduce"
            )


def in_dimensions(pattern: str, ranks: Sequence[int] = (1, 2, 3)) -> list[str]:
    """Return Keras's names for one layer in several dimensions: Conv1D, Conv2D and Conv3D for "Conv{}D"."""
    return [pattern.format(rank) for rank in ranks]
