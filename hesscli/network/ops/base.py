"""What an op must supply, and what follows from its family.

A value is stored as (channel, positions..., sample). Tangents, cotangents and batches of perturbed
values add one leading axis, so ops count their axes from the end and let the front broadcast.
A tangent that is zero is None, never an array. No rule may write into an array that it was given.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from hesscli.arrays import Array

Tangents = Sequence[Array | None]
NO_ARRAY: Array = np.empty(0)


@dataclass(slots=True)
class OpState:
    """One op at one chunk of samples: all that its derivative rules may read."""

    inputs: Sequence[Array]
    branch: Any = None  # which smooth branch each entry is on
    matrix: Array = field(default_factory=lambda: NO_ARRAY)  # a weight use's weights
    output: Array = field(default_factory=lambda: NO_ARRAY)
    cotangent: Array | None = None  # d = dE/d(output), once the gradient pass has been here
    memo: dict[str, Array] = field(default_factory=dict)

    def once(self, name: str, compute: Callable[[], Array]) -> Array:
        """Keep a factor that every tangent shares."""
        if name not in self.memo:
            self.memo[name] = compute()
        return self.memo[name]


class Op(ABC):
    """y = f(x_0, x_1, ...), with R the tangent along some direction and d the cotangent of y."""

    differentiable = True
    curved = False  # whether it has a second derivative
    keeps_channels = False  # one input, and output channel c reads only input channel c mod C

    def branch(self, inputs: Sequence[Array]) -> Array | None:
        """Which smooth branch the inputs are on; None for a smooth op."""
        return None

    @abstractmethod
    def forward(self, state: OpState) -> Array:
        """y on `state.branch`, continued smoothly if the inputs have left that branch."""

    @abstractmethod
    def tangent(self, state: OpState, tangents: Tangents) -> Array:
        """R(y) = sum_i J_i R(x_i). At least one tangent is present."""

    @abstractmethod
    def transpose(self, state: OpState, cotangent: Array, towards: int) -> Array:
        """J_towards^T cotangent."""

    def curvature(self, state: OpState, tangents: Tangents, towards: int) -> Array | None:
        """R(J_towards)^T d, with d = `state.cotangent`: the op's own second-order term."""
        return None


class Linear(Op):
    """y = A x. It states A and A^T, and is its own tangent."""

    @abstractmethod
    def apply(self, x: Array) -> Array: ...

    @abstractmethod
    def apply_transpose(self, y: Array) -> Array: ...

    def forward(self, state: OpState) -> Array:
        return self.apply(state.inputs[0])

    def tangent(self, state: OpState, tangents: Tangents) -> Array:
        return self.apply(only(tangents))

    def transpose(self, state: OpState, cotangent: Array, towards: int) -> Array:
        return self.apply_transpose(cotangent)


class Bilinear(Op):
    """y = B(x_0, x_1). It states B and its two transposes; the product rule gives the rest."""

    curved = True

    @abstractmethod
    def apply(self, left: Array, right: Array) -> Array: ...

    @abstractmethod
    def apply_transpose(self, y: Array, other: Array, towards: int) -> Array:
        """The transpose towards one operand, with the other one held."""

    def forward(self, state: OpState) -> Array:
        return self.apply(*state.inputs)

    def tangent(self, state: OpState, tangents: Tangents) -> Array:
        left, right = tangents
        if right is None:
            return self.apply(only(tangents), state.inputs[1])
        total = self.apply(state.inputs[0], right)
        if left is not None:
            total += self.apply(left, state.inputs[1])
        return total

    def transpose(self, state: OpState, cotangent: Array, towards: int) -> Array:
        return self.apply_transpose(cotangent, state.inputs[1 - towards], towards)

    def curvature(self, state: OpState, tangents: Tangents, towards: int) -> Array | None:
        other = tangents[1 - towards]
        if other is None or state.cotangent is None:
            return None
        return self.apply_transpose(state.cotangent, other, towards)


def only(tangents: Tangents) -> Array:
    """The first input's tangent, where the caller knows that it is present."""
    assert tangents[0] is not None
    return tangents[0]


def sum_present(arrays: Tangents) -> Array:
    return reduce(np.add, (array for array in arrays if array is not None))
