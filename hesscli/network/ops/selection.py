"""Ops that make a discrete choice, and hold it as their branch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hesscli.arrays import Array, matching, on_host
from hesscli.errors import InputError
from hesscli.network.ops.base import NotDifferentiable, Op, OpState, Tangents, only


def first_largest(x: Array, axis: int) -> Array:
    """Return 1.0 at the first largest entry along a negative axis, and 0.0 elsewhere."""
    largest = x == x.max(axis, keepdims=True)
    if np.count_nonzero(largest) * x.shape[axis] > x.size:
        positions = np.arange(x.shape[axis], like=x).reshape(-1, *(1,) * (-axis - 1))
        largest = positions == largest.argmax(axis, keepdims=True)
    return largest.astype(x.dtype)


@dataclass(eq=False)
class Max(Op):
    """The largest entry along an axis, which is kept with size 1. It is linear once the winner is known."""

    axis: int
    share_ties: bool  # as a global maximum does in Keras; a pooling window takes the first
    keeps_channels: bool
    is_linear_on_branch = True

    def branch(self, inputs: Sequence[Array]) -> Array:
        if not self.share_ties:
            return first_largest(inputs[0], self.axis)
        largest = inputs[0] == inputs[0].max(self.axis, keepdims=True)
        return largest / largest.sum(self.axis, inputs[0].dtype, keepdims=True)

    def forward(self, state: OpState) -> Array:
        return self.tangent(state, state.inputs)

    def tangent(self, state: OpState, tangents: Tangents) -> Array:
        return np.expand_dims(weighted_sum(only(tangents), state.branch, self.axis), self.axis)

    def transpose(self, state: OpState, cotangent: Array, towards: int) -> Array:
        return cotangent * state.branch

    def squared_transpose(self, state: OpState, diagonal: Array, towards: int) -> Array:
        return diagonal * np.square(state.branch)


@dataclass(eq=False)
class Fixed(NotDifferentiable):
    """A value without a derivative: a constant, a mask, a comparison."""

    function: Callable[..., Array]  # of NumPy arrays; no lambda, so that the op can be pickled
    differentiable = False
    is_linear_on_branch = True

    def branch(self, inputs: Sequence[Array]) -> Array:
        return matching(self.function(*map(on_host, inputs)), inputs[0])

    def forward(self, state: OpState) -> Array:
        return state.branch


@dataclass
class TokenIds:
    """Passes on ids that a table has. Those computed from an input can be checked only here."""

    vocabulary: int

    def __call__(self, values: Array) -> Array:
        ids = np.trunc(values)
        if (unknown := ids[~((ids >= 0) & (ids < self.vocabulary))]).size:
            raise InputError(f"an embedding takes ids from 0 to {self.vocabulary - 1}, not {unknown[0]:g}")
        return ids


def for_each_sample(constant: Array, x: Array) -> Array:
    """Return a constant (..., 1) as (..., N), for the N samples of x."""
    return np.broadcast_to(constant, (*constant.shape[:-1], x.shape[-1]))


def weighted_sum(x: Array, weights: Array, axis: int) -> Array:
    """Return sum(x * weights) along a negative axis, without forming the product."""
    after = "abcdefgh"[: -axis - 1]
    return np.einsum(f"...k{after},...k{after}->...{after}", x, weights)
