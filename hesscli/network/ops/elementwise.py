"""A scalar function applied to every entry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hesscli.arrays import Array
from hesscli.network.ops.base import Op, OpState, Tangents, only

Rule = Callable[[Array, Any], Array]


@dataclass(frozen=True, eq=False)
class Elementwise(Op):
    """f, f' and f'' as functions of (x, branch), where branch = `find_branch(x)` or that of an earlier x."""

    name: str
    value: Rule
    derivative: Rule
    second_derivative: Rule | None = None  # f''; None where it is zero on every branch
    find_branch: Callable[[Array], Array] | None = None
    keeps_channels = True

    @property
    def curved(self) -> bool:  # type: ignore[override]
        return self.second_derivative is not None

    def branch(self, inputs: Sequence[Array]) -> Array | None:
        return None if self.find_branch is None else self.find_branch(inputs[0])

    def forward(self, state: OpState) -> Array:
        return self.value(state.inputs[0], state.branch)

    def tangent(self, state: OpState, tangents: Tangents) -> Array:
        return self.transpose(state, only(tangents), 0)

    def transpose(self, state: OpState, cotangent: Array, towards: int) -> Array:
        return cotangent * state.once("derivative", lambda: self.derivative(state.inputs[0], state.branch))

    def curvature(self, state: OpState, tangents: Tangents, towards: int) -> Array | None:
        second_derivative, cotangent = self.second_derivative, state.cotangent
        if second_derivative is None or cotangent is None:
            return None
        return only(tangents) * state.once(
            "second_derivative", lambda: cotangent * second_derivative(state.inputs[0], state.branch)
        )
