"""The graph of ops that a model lowers to, and the network that holds it with its weights."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

import numpy as np

from hesscli.arrays import Array, Indices, Shape
from hesscli.network.layout import Layout
from hesscli.network.ops.base import Op
from hesscli.network.ops.weights import Affine, WeightUse
from hesscli.network.records import Penalty, Reduction


def stored_shape(shape: Shape) -> Shape:
    """Keras's (positions..., channel) as the engine's (channel, positions...). A scalar has one channel."""
    return (shape[-1], *shape[:-1]) if shape else (1,)


def to_stored(rows: Array) -> Array:
    """(N, positions..., C) of any dtype to float64 (C, positions..., N)."""
    if rows.ndim <= 2:
        return np.asarray(rows.reshape(len(rows), -1).T, np.float64)  # BLAS reads a transposed view as it is
    return np.ascontiguousarray(rows.swapaxes(0, -1), np.float64)


def from_stored(value: Array, shape: Shape) -> Array:
    """(C, positions..., N) to (N, *shape), in Keras's order."""
    return value.swapaxes(0, -1).reshape(-1, *shape)


@dataclass(frozen=True, slots=True)
class Node:
    op: Op | None  # None for an input
    inputs: tuple[int, ...]
    shape: Shape  # (channel, positions...)


@dataclass(frozen=True, eq=False)
class WeightMatrix:
    """The weights that a use reads, as (rows, groups, units). No weight is in two matrices."""

    positions: Indices | None  # in the flat weights; None if frozen
    frozen: Array | None = None

    def values(self, weights: Array) -> Array:
        """(..., W) to (..., I, G, J)."""
        if self.positions is None:
            assert self.frozen is not None
            return self.frozen
        if self.span is not None:
            return weights[..., self.span].reshape(*weights.shape[:-1], *self.positions.shape)
        return weights[..., self.positions]

    def add_into(self, flat: Array, values: Array) -> None:
        """Add (..., I, G, J) to its places in (..., W)."""
        assert self.positions is not None
        flat[..., self.span or self.positions.ravel()] += values.reshape(*values.shape[:-3], -1)

    @cached_property
    def span(self) -> slice | None:
        """Its slice of the flat weights, if it lies there in its own order, as most do."""
        if self.positions is None or (np.diff(self.positions.ravel()) != 1).any():
            return None
        return slice(int(self.positions.flat[0]), int(self.positions.flat[-1]) + 1)


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]  # each after its inputs; a node is known by its place here
    matrices: tuple[WeightMatrix, ...]
    inputs: tuple[int, ...]
    steps: tuple[int, ...]  # the ops to run, in order
    _reach: dict[frozenset[int], frozenset[int]] = field(default_factory=dict, repr=False)

    def pruned(self, roots: Iterable[int]) -> "Graph":
        """The same nodes, running only the ops that the roots need."""
        needed = set(roots)
        for step in reversed(self.steps):
            if step in needed:
                needed.update(self.nodes[step].inputs)
        return Graph(self.nodes, self.matrices, self.inputs, tuple(s for s in self.steps if s in needed))

    def op(self, step: int) -> Op:
        op = self.nodes[step].op
        assert op is not None
        return op

    def use(self, step: int) -> WeightUse:
        op = self.nodes[step].op
        assert isinstance(op, WeightUse)
        return op

    def affine(self, step: int) -> Affine:
        op = self.nodes[step].op
        assert isinstance(op, Affine)
        return op

    def dense_matrices(self, most_uses: int = 1) -> list[int]:
        """The trainable matrices whose few uses are all plain dense layers, in order of first use."""
        return [
            m for m, uses in self.uses.items() if len(uses) <= most_uses and all(map(self.is_dense, uses))
        ]

    @cached_property
    def uses(self) -> dict[int, list[int]]:
        """The steps that use each trainable matrix, in order of first use."""
        uses: dict[int, list[int]] = {}
        for step in self.steps:
            op = self.nodes[step].op
            if isinstance(op, WeightUse) and self.matrices[op.matrix].positions is not None:
                uses.setdefault(op.matrix, []).append(step)
        return uses

    @cached_property
    def use_steps(self) -> frozenset[int]:
        return frozenset(step for steps in self.uses.values() for step in steps)

    @cached_property
    def readers(self) -> dict[int, list[int]]:
        """The steps that read each node, once for each time that they do."""
        readers: dict[int, list[int]] = {node: [] for node in (*self.inputs, *self.steps)}
        for step in self.steps:
            for source in self.nodes[step].inputs:
                readers[source].append(step)
        return readers

    @cached_property
    def values_per_sample(self) -> int:
        return sum(self.size(node) for node in (*self.inputs, *self.steps))

    @cached_property
    def products_per_sample(self) -> int:
        """Multiplications by weights in one forward pass."""
        ops = (self.nodes[step].op for step in self.steps)
        uses = (op for op in ops if isinstance(op, WeightUse))
        return sum(use.multiplications for use in uses)

    def is_dense(self, step: int) -> bool:
        """Whether a use is a plain dense layer: one group, at one position of each sample."""
        use = self.use(step)
        return isinstance(use, Affine) and use.groups == 1 and self.size(step) == use.units

    def size(self, node: int) -> int:
        return prod(self.nodes[node].shape)

    def downstream(self, sources: frozenset[int]) -> frozenset[int]:
        """The sources, and every node that has a derivative with respect to one of them."""
        if sources not in self._reach:
            reached = set(sources)
            for step in self.steps:
                if self.op(step).differentiable and not reached.isdisjoint(self.nodes[step].inputs):
                    reached.add(step)
            self._reach[sources] = frozenset(reached)
        return self._reach[sources]


@dataclass(frozen=True)
class NetworkInput:
    name: str
    shape: Shape  # in Keras's order
    vocabulary: Indices | None = None  # if it holds token ids: each entry's bound, or 0 for a real value


@dataclass(frozen=True)
class NetworkOutput:
    name: str
    shape: Shape  # in Keras's order
    node: int
    mask: int | None = None  # a node of (1, positions...): 1 where a term counts


@dataclass(frozen=True)
class ActivityPenalty:
    node: int
    penalty: Penalty
    reduction: Reduction


@dataclass(frozen=True, eq=False)
class WeightPenalty:
    """sum l1 |w| + l2 w^2, with (W,) coefficients, plus the constant share of frozen weights."""

    l1: Array
    l2: Array
    constant: float = 0.0

    def value(self, weights: Array, signs: Array) -> Array:
        """For weights (..., W), with |w| held on the branch that `signs` gives."""
        return weights @ (self.l1 * signs) + np.square(weights) @ self.l2 + self.constant

    def gradient(self, weights: Array, signs: Array) -> Array:
        return self.l1 * signs + self.curvature * weights

    @cached_property
    def curvature(self) -> Array:
        """Its Hessian's diagonal, which is all of it."""
        return 2 * self.l2


@dataclass(frozen=True, eq=False)
class Network:
    graph: Graph
    layout: Layout  # of the weights that are differentiated
    weights: Array  # (W,), float64
    inputs: tuple[NetworkInput, ...]
    outputs: tuple[NetworkOutput, ...]
    penalty: WeightPenalty
    activity_penalties: tuple[ActivityPenalty, ...] = ()
