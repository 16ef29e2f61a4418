"""A value as a reader sees it, and the order in which its axes are stored.

Shapes and axes leave out the sample. Ops want the channel first in memory, so a tensor is by default stored
as (last axis, other axes..., sample). A transposition moves nothing, and only changes the tensor's `order`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from hesscli.arrays import Array, Shape
from hesscli.errors import InputError, LimitError

MAX_AXES = 8  # the letters of `weighted_sum`


class ShapeError(InputError):
    """Shapes that do not chain. The reader adds the layer's name."""


@dataclass(frozen=True)
class Tensor:
    node: int  # holds its entries in the stored order, perhaps under another shape
    shape: Shape
    order: Shape  # its axes as they are stored, the channel first
    mask: "Tensor | None" = None  # of shape (*leading axes, 1). Operations drop it; layers carry it on.
    logits: "Tensor | None" = None  # on an output: see `NetworkOutput.logits`. Only a reader sets it.

    def __post_init__(self) -> None:
        if len(self.shape) > MAX_AXES:
            raise LimitError(f"it needs a value with more than {MAX_AXES} axes")

    def masked_by(self, mask: "Tensor | None") -> "Tensor":
        return replace(self, mask=mask)

    def with_logits(self, logits: "Tensor | None") -> "Tensor":
        return self if logits is self.logits else replace(self, logits=logits)

    @property
    def stored(self) -> Shape:
        return in_order(self.shape, self.order)

    def stored_axis(self, axis: int) -> int:
        """Return an axis counted from the end of (channel, positions..., sample)."""
        return self.order.index(self._checked(axis)) - len(self.shape) - 1

    def resized(self, axes: Sequence[int], size: int) -> Shape:
        """Return the shape with this size on some axes."""
        changed = set(map(self._checked, axes))
        return tuple(size if axis in changed else old for axis, old in enumerate(self.shape))

    def _checked(self, axis: int) -> int:
        if not -len(self.shape) <= axis < len(self.shape):
            raise ShapeError(f"shape {self.shape} has too few axes")
        return axis % len(self.shape)


@cache
def stored_order(rank: int, channel: int = -1) -> Shape:
    """Return the order that has this axis as the channel, and the others as they come."""
    return tuple(sorted(range(rank), key=lambda axis: axis != channel % rank))


def in_order(shape: Shape, order: Shape) -> Shape:
    """Return a shape as it is stored. A scalar has one channel."""
    return tuple(map(shape.__getitem__, order)) or (1,)


def stored_constant(value: ArrayLike, order: Shape) -> Array:
    """Return a constant as (channel, positions..., 1), to broadcast over the samples."""
    return np.array(value, np.float64, ndmin=max(len(order), 1)).transpose(order or (0,))[..., None]


def common_shape(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(f"shapes {' and '.join(map(str, shapes))} do not match") from None
