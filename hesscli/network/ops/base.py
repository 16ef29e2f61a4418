"""What an op must supply, and what follows from its family.

A value is stored as (channel, positions..., sample). Tangents, cotangents and batches of perturbed
values add one leading axis, so ops count their axes from the end and let the front broadcast.
A tangent that is zero is None, never an array. No rule may write into an array that it was given.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from hesscli.arrays import Array, Shape, matching

Arguments = ParamSpec("Arguments")
Made = TypeVar("Made")
Tangents = Sequence[Array | None]
Rule = Callable[[Array, Any], Array]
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
        """Return a factor that every tangent shares, computing it the first time."""
        if name not in self.memo:
            self.memo[name] = compute()
        return self.memo[name]


class Op(ABC):
    """y = f(x_0, x_1, ...), with R the tangent along some direction and d the cotangent of y."""

    differentiable = True
    curved = False  # whether it has a second derivative
    keeps_channels = False  # one input, and output channel c reads only input channel c mod C
    is_linear_on_branch = False  # whether its derivative rules read nothing of a state but its branch

    def branch(self, inputs: Sequence[Array]) -> Array | None:
        """Return which smooth branch the inputs are on; None for a smooth op."""
        return None

    @abstractmethod
    def forward(self, state: OpState) -> Array:
        """Return y on `state.branch`, continued smoothly if the inputs have left that branch."""

    @abstractmethod
    def tangent(self, state: OpState, tangents: Tangents) -> Array:
        """Return R(y) = sum_i J_i R(x_i). At least one tangent is present."""

    @abstractmethod
    def transpose(self, state: OpState, cotangent: Array, towards: int, /) -> Array:
        """Return J_towards^T cotangent."""

    def curvature(self, state: OpState, tangents: Tangents, towards: int) -> Array | None:
        """Return R(J_towards)^T d, with d = `state.cotangent`: the op's own second-order term."""
        return None

    @abstractmethod
    def squared_transpose(self, state: OpState, diagonal: Array, towards: int, /) -> Array:
        """Return (J * J)^T D plus the diagonal of `curvature`, for a diagonal D of d2E/dy2 (Bishop 5.81)."""

    def residuals(self, state: OpState) -> OpState:
        """Return a state to keep, with only what `tangent`, `transpose` and `curvature` read."""
        return OpState((), state.branch, memo=state.memo) if self.is_linear_on_branch else state


class NotDifferentiable(Op):
    """An op that has no derivative with respect to its inputs, so that no pass asks for one."""

    def tangent(self, *arguments: Any) -> Array:
        raise AssertionError("this op's inputs have no tangents or cotangents")

    transpose = squared_transpose = tangent


class Linear(Op):
    """y = A x. It states A and A^T, and is its own tangent."""

    is_linear_on_branch = True

    @abstractmethod
    def apply(self, x: Array) -> Array: ...

    @abstractmethod
    def apply_transpose(self, y: Array) -> Array: ...

    @abstractmethod
    def squared(self) -> "Linear":
        """Return the op whose matrix is A * A."""

    def forward(self, state: OpState) -> Array:
        return self.apply(state.inputs[0])

    def tangent(self, state: OpState, tangents: Tangents) -> Array:
        return self.apply(only(tangents))

    def transpose(self, state: OpState, cotangent: Array, towards: int) -> Array:
        return self.apply_transpose(cotangent)

    def squared_transpose(self, state: OpState, diagonal: Array, towards: int) -> Array:
        return self.squared().apply_transpose(diagonal)


class Copying(Linear):
    """A linear op that only copies and adds: A holds zeros and ones, so A * A = A."""

    def squared(self) -> Linear:
        return self


class Bilinear(Op):
    """y = B(x_0, x_1). It states B and its transposes; the product rule gives its tangent and curvature."""

    curved = True

    @abstractmethod
    def apply(self, left: Array, right: Array) -> Array: ...

    @abstractmethod
    def apply_transpose(self, y: Array, other: Array, towards: int) -> Array:
        """Return the transpose towards one operand, with the other one held."""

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

    def squared_transpose(self, state: OpState, diagonal: Array, towards: int) -> Array:
        return self.apply_transpose(diagonal, np.square(state.inputs[1 - towards]), towards)

    def residuals(self, state: OpState) -> OpState:
        return OpState(state.inputs, cotangent=state.cotangent)


class PickledAsCall:
    """An object that holds closures, which `pickle` cannot store. It stores the call that made the object."""

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            (vars(self)["call"], ()) if "call" in vars(self) else (object.__new__, (type(self),), vars(self))
        )


def pickled_as_call(factory: Callable[Arguments, Made]) -> Callable[Arguments, Made]:
    """Return the factory, recording each call on the `PickledAsCall` that it gives."""

    @wraps(factory)
    def make(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Made:
        made = factory(*arguments, **keywords)
        vars(made)["call"] = partial(make, *arguments, **keywords)
        return made

    return make


@dataclass(frozen=True, eq=False)
class Elementwise(Op, PickledAsCall):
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
        slope = self._slope(state)  # Booleans would be cast again for each of several tangents
        return cotangent * (slope if cotangent.size == slope.size else matching(slope, cotangent))

    def curvature(self, state: OpState, tangents: Tangents, towards: int) -> Array | None:
        factor = self._curvature_factor(state)
        return None if factor is None else only(tangents) * factor

    def squared_transpose(self, state: OpState, diagonal: Array, towards: int) -> Array:
        return sum_present(
            [diagonal * self._slope(state) * self._slope(state), self._curvature_factor(state)]
        )

    def residuals(self, state: OpState) -> OpState:
        self._slope(state), self._curvature_factor(state)
        return OpState((), memo=state.memo)

    def _slope(self, state: OpState) -> Array:
        """Return f', which may be Boolean."""
        return state.once("slope", lambda: self.derivative(state.inputs[0], state.branch))

    def _curvature_factor(self, state: OpState) -> Array | None:
        """Return d f'', or None where it is zero."""
        if self.second_derivative is not None and state.cotangent is not None and "factor" not in state.memo:
            state.memo["factor"] = state.cotangent * self.second_derivative(state.inputs[0], state.branch)
        return state.memo.get("factor")


def only(tangents: Tangents) -> Array:
    """Return the first input's tangent, where the caller knows that it is present."""
    assert tangents[0] is not None
    return tangents[0]


def sum_present(arrays: Tangents) -> Array:
    return reduce(np.add, (array for array in arrays if array is not None))


def diagonal_along(matvec: Callable[[Array], Array], shape: Shape, axis: int) -> Array:
    """Return the diagonal, of `shape`, of a linear map that couples entries only along one negative axis."""
    diagonal = np.zeros(shape)
    for index in range(shape[axis]):
        unit = (np.arange(shape[axis]) == index).reshape(-1, *(1,) * (-axis - 1))
        diagonal += unit * matvec(np.broadcast_to(unit.astype(float), shape))
    return diagonal
