"""Entries picked by indices, which are constant or each sample's own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hesscli.arrays import Array, Indices, Shape, namespace
from hesscli.network.ops.base import Copying, Op, OpState, Tangents, only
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


@dataclass(eq=False)
class Gather(Op):
    """y[i] = x[index[i]] along one negative axis, or if it `scatters`, the transpose: y[index[i]] += x[i].

    The index is its second input. `shape` is that of the side which the index points into.
    """

    shape: Shape
    axis: int
    scatters: bool
    is_linear_on_branch = True

    def branch(self, inputs: Sequence[Array]) -> Array:
        return inputs[1].astype(np.intp)

    def forward(self, state: OpState) -> Array:
        return self.tangent(state, state.inputs)

    def tangent(self, state: OpState, tangents: Tangents) -> Array:
        return self._moved(only(tangents), state.branch, self.scatters)

    def transpose(self, state: OpState, cotangent: Array, towards: int) -> Array:
        return self._moved(cotangent, state.branch, not self.scatters)

    squared_transpose = transpose

    def _moved(self, x: Array, index: Array, scatters: bool) -> Array:
        places = [np.arange(n, like=x).reshape(-1, *(1,) * k) for k, n in enumerate(index.shape[::-1])][::-1]
        places[self.axis] = index
        key: tuple[Any, ...] = (..., *places)
        if not scatters:
            return x[key]
        whole = zeros_like_with(x, self.shape)
        namespace(x).add.at(whole, key, x)
        return whole
