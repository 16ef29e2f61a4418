"""Ops around the values that all samples share, such as a kernel that is computed from weights.

As read, such a value is repeated for each sample, which gives every sample its own derivatives. Where only
sums over the samples are wanted, these ops are swapped for their `once` form. A shared value then has a
sample axis of length 1, and its cotangent is the sum of the samples'.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hesscli.arrays import Array
from hesscli.network.ops.base import Bilinear, NotDifferentiable, Op, OpState, Tangents, only
from hesscli.network.ops.bilinear import Contract


@dataclass(eq=False, kw_only=True)
class SharingOp:
    once: bool = False


class SharedOne(SharingOp, NotDifferentiable):
    """Its input, which is a constant 1. All the shared values are made from it."""

    differentiable = False

    def forward(self, state: OpState) -> Array:
        return state.inputs[0][..., :1] if self.once else state.inputs[0]


class ForEachSample(SharingOp, Op):
    """A shared value as each sample's. Its second input, a constant of each sample, gives their count."""

    is_linear_on_branch = True

    def branch(self, inputs: Sequence[Array]) -> Array:
        return inputs[1]

    def forward(self, state: OpState) -> Array:
        return self.tangent(state, state.inputs)

    def tangent(self, state: OpState, tangents: Tangents) -> Array:
        x = only(tangents)
        return np.broadcast_to(x, (*x.shape[:-1], state.branch.shape[-1]))

    def transpose(self, state: OpState, cotangent: Array, towards: int) -> Array:
        return cotangent.sum(-1, keepdims=True) if self.once else cotangent

    squared_transpose = transpose


@dataclass(eq=False)
class SharedContract(SharingOp, Bilinear):
    """A `Contract` whose right operand is shared. Done once, the samples are more rows of one product."""

    product: Contract

    def apply(self, left: Array, right: Array) -> Array:
        return (
            self._joint.apply(left[..., None], right)[..., 0]
            if self.once
            else self.product.apply(left, right)
        )

    def apply_transpose(self, y: Array, other: Array, towards: int) -> Array:
        if not self.once:
            return self.product.apply_transpose(y, other, towards)
        if towards == 1:
            return self._joint.apply_transpose(y[..., None], other[..., None], 1)
        return self._joint.apply_transpose(y[..., None], other, 0)[..., 0]

    @cached_property
    def _joint(self) -> Contract:
        left, right = self.product.operands
        return Contract(f"{left}$", right, f"{self.product.result}$")
