"""Entries picked by constant indices: padding by reflection, rolls, shuffles and constant gathers."""

from typing import Any

import numpy as np

from hesscli.arrays import Array, Indices, Shape
from hesscli.network.ops.base import Copying
from hesscli.network.ops.layouts import zeros_like_with


class Take(Copying):
    """y[i] = x[indices[i]] along one negative axis of an x of this `shape`. Indices may repeat."""

    def __init__(self, shape: Shape, axis: int, indices: Indices) -> None:
        self.shape, self.axis, self.indices = shape, axis, indices
        self.keeps_channels = axis != -len(shape) - 1
        self.by_source = np.argsort(indices, kind="stable")
        self.sources, self.starts = np.unique(indices[self.by_source], return_index=True)

    def apply(self, x: Array) -> Array:
        return x[self._at(self.indices)]

    def apply_transpose(self, y: Array) -> Array:
        whole = zeros_like_with(y, self.shape)
        whole[self._at(self.sources)] = np.add.reduceat(y[self._at(self.by_source)], self.starts, self.axis)
        return whole

    def _at(self, indices: Indices) -> tuple[Any, ...]:
        return (..., indices, *(slice(None),) * (-self.axis - 1))
