"""The graph of ops that a model lowers to, and the network that holds it with its weights."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array, Indices, Shape, matching, namespace
from hesscli.network.layout import Layout
from hesscli.network.ops.base import Op
from hesscli.network.ops.sharing import SharedOne, SharingOp
from hesscli.network.ops.weights import Affine, WeightUse
from hesscli.network.positions import StridedPositions
from hesscli.network.records import Penalty, Reduction


def to_stored(rows: Array) -> Array:
    """Return float64 (C, positions..., N) from (N, positions..., C) of any dtype."""
    if rows.ndim <= 2:
        return np.asarray(rows.reshape(len(rows), -1).T, np.float64)  # BLAS reads a transposed view as it is
    return np.ascontiguousarray(rows.swapaxes(0, -1), np.float64)


def from_stored(value: Array, shape: Shape) -> Array:
    """Return (N, *shape), in the reader's order, from (C, positions..., N)."""
    return value.swapaxes(0, -1).reshape(-1, *shape)


class LayerLabel(NamedTuple):
    name: str = ""
    kind: str = ""  # the reader's word for it, such as Dense

    def __str__(self) -> str:
        return f"layer {self.name!r} ({self.kind})"


@dataclass(frozen=True, slots=True)
class Node:
    op: Op | None  # None for an input
    inputs: tuple[int, ...]
    shape: Shape  # (channel, positions...)
    layer: LayerLabel = field(default_factory=LayerLabel)


@dataclass(frozen=True, eq=False)
class WeightMatrix:
    """The weights that a use reads, as (rows, groups, units). Matrices may overlap in any way."""

    # In the flat weights, or -1 for a frozen entry; None if all are frozen.
    places: Indices | StridedPositions | None
    frozen: Array | None = None  # the frozen entries, and zeros elsewhere

    @classmethod
    def of(cls, positions: Indices, values: Array) -> "WeightMatrix":
        """Return the matrix at these positions, holding its `values` wherever a position is -1."""
        frozen = positions < 0
        return (
            cls(None, values) if frozen.all() else cls(positions, values * frozen if frozen.any() else None)
        )

    @cached_property
    def positions(self) -> Indices | None:
        """The place of each entry. That is 8 bytes a weight, which loading and products never ask for."""
        return self.places.indices() if isinstance(self.places, StridedPositions) else self.places

    def values(self, weights: Array) -> Array:
        """Return the matrix (..., I, G, J) for weights (..., W)."""
        if self.frozen is None:
            return self.tangent(weights)
        return self.frozen if self.places is None else self.frozen + self.tangent(weights)

    def moved(self, weights: Array) -> "WeightMatrix":
        """Return the same function of the weights, for use at these. Only a derived one changes."""
        return self

    def tangent(self, directions: Array) -> Array:
        """Return the matrix's change (..., I, G, J) along directions (..., W)."""
        assert self.places is not None
        if self.span is not None:
            return directions[..., self.span].reshape(*directions.shape[:-1], *self.places.shape)
        if isinstance(self.places, StridedPositions):
            return self.places.gathered(directions)
        assert self.positions is not None
        gathered = directions[..., self.positions]
        return gathered if self.frozen is None else gathered * matching(self.positions >= 0, gathered)

    def add_into(self, flat: Array, values: Array) -> None:
        """Add (..., I, G, J) to its places in (..., W): the transpose of `tangent`."""
        if isinstance(self.places, StridedPositions):
            self.places.add_into(flat, values)
            return
        assert self.positions is not None
        places, values = self.positions.ravel(), values.reshape(*values.shape[:-3], -1)
        if self._is_injective:
            flat[..., self.span or places] += values
        else:
            namespace(flat).add.at(flat, (..., places), values * matching(places >= 0, values))

    def restricted(self, kept: Indices, values: Array) -> "WeightMatrix":
        """Return the matrix over the ascending weights `kept`, in whole tensors. The rest is frozen."""

        def renumbered(positions: Indices | int) -> Indices:
            found = np.searchsorted(kept, positions).clip(max=len(kept) - 1)
            return np.where(kept[found] == positions, found, -1)

        if isinstance(places := self.places, StridedPositions):
            blocks = tuple(block._replace(start=int(renumbered(block.start))) for block in places.blocks)
            if min(block.start for block in blocks) >= 0:
                return WeightMatrix(replace(places, blocks=blocks))
            if max(block.start for block in blocks) < 0:
                return WeightMatrix(None, values)
        return self if self.positions is None else WeightMatrix.of(renumbered(self.positions), values)

    @cached_property
    def _is_injective(self) -> bool:
        """Whether each entry has a weight of its own."""
        if self.positions is None or self.frozen is not None:
            return False
        return self.span is not None or np.bincount(self.positions.ravel()).max() == 1

    @cached_property
    def span(self) -> slice | None:
        """Its slice of the flat weights, if it lies there in its own order, as most do."""
        if isinstance(self.places, StridedPositions):
            return self.places.span
        if self.positions is None or self.frozen is not None or (np.diff(self.positions.ravel()) != 1).any():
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
        """Return the same nodes, running only the ops that the roots need."""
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
        """Return the untied matrices whose few uses are all plain dense layers, in order of first use."""
        few = (m for m, uses in self.uses.items() if len(uses) <= most_uses and m not in self.tied)
        return [m for m in few if all(map(self.is_dense, self.uses[m]))]

    def dense_steps(self) -> list[int]:
        """Return the uses of the untied matrices that one plain dense layer alone uses, in order."""
        return [self.uses[matrix][0] for matrix in self.dense_matrices()]

    @cached_property
    def positions(self) -> dict[int, Indices]:
        """Those of each trainable matrix in use, in order of first use."""
        return {m: p for m in self.uses if (p := self.matrices[m].positions) is not None}

    @cached_property
    def tied(self) -> frozenset[int]:
        """The matrices in use with an entry that has no weight of its own: a shared one, or a frozen one."""
        places = {m: p for m in self.uses if (p := self.matrices[m].places) is not None}
        ends = (p.stop if isinstance(p, StridedPositions) else p.max() + 1 for p in places.values())
        readers = np.zeros(max(ends, default=0), np.float32)  # of each weight
        plain = {m: WeightMatrix(p, self.matrices[m].frozen) for m, p in places.items()}
        for m, matrix in plain.items():
            matrix.add_into(readers, np.broadcast_to(np.float32(1), places[m].shape))
        return frozenset(m for m, p in plain.items() if p.frozen is not None or p.tangent(readers).max() > 1)

    @cached_property
    def uses(self) -> dict[int, list[int]]:
        """The steps that use each trainable matrix, in order of first use."""
        uses: dict[int, list[int]] = {}
        for step in self.steps:
            op = self.nodes[step].op
            if isinstance(op, WeightUse) and self.matrices[op.matrix].places is not None:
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
    def tangent_order(self) -> list[tuple[int, list[int]]]:
        """Each step that has a tangent, with the inputs whose tangents nothing reads after it."""
        varying, read, order = self.downstream(self.use_steps), set[int](), []
        curved = {source for step in varying if self.op(step).curved for source in self.nodes[step].inputs}
        for step in sorted(varying, reverse=True):
            order.append((step, [x for x in self.nodes[step].inputs if x not in read and x not in curved]))
            read.update(self.nodes[step].inputs)
        return order[::-1]

    @cached_property
    def values_per_sample(self) -> int:
        return sum(self.size(node) for node in (*self.inputs, *self.steps) if node not in self.shared_steps)

    @cached_property
    def sharing_once(self) -> "Graph":
        """The same sums over the samples, with the values that they share computed once for them all."""
        nodes = list(self.nodes)
        for step in self.steps:
            if isinstance(op := self.op(step), SharingOp):
                nodes[step] = replace(nodes[step], op=replace(op, once=True))
        is_same = all(new is old for new, old in zip(nodes, self.nodes, strict=True))
        return self if is_same else Graph(tuple(nodes), self.matrices, self.inputs, self.steps)

    @cached_property
    def shared_steps(self) -> frozenset[int]:
        """Those whose values have one sample, however many a chunk has."""
        shared = {i for i, node in enumerate(self.nodes) if isinstance(node.op, SharedOne) and node.op.once}
        for index, node in enumerate(self.nodes) if shared else ():
            if node.inputs and shared.issuperset(node.inputs):
                shared.add(index)
        return frozenset(shared)

    @cached_property
    def products_per_sample(self) -> int:
        """Multiplications by weights in one forward pass."""
        ops = (self.nodes[step].op for step in self.steps if step not in self.shared_steps)
        uses = (op for op in ops if isinstance(op, WeightUse))
        return sum(use.multiplications for use in uses)

    def is_dense(self, step: int) -> bool:
        """Return whether a use is a plain dense layer: one group, at one position of each sample."""
        use = self.use(step)
        if isinstance(self.nodes[self.nodes[step].inputs[0]].op, SharedOne):  # weights made into a value
            return False
        return isinstance(use, Affine) and use.groups == 1 and self.size(step) == use.units

    def size(self, node: int) -> int:
        return prod(self.nodes[node].shape)

    def downstream(self, sources: frozenset[int]) -> frozenset[int]:
        """Return the sources, and every node that has a derivative with respect to one of them."""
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
    shape: Shape  # in the reader's order
    vocabulary: Indices | None = None  # if it holds token ids: each entry's bound, or 0 for a real value


@dataclass(frozen=True)
class NetworkOutput:
    name: str
    shape: Shape  # in the reader's order
    node: int
    mask: int | None = None  # a node of (1, positions...): 1 where a term counts
    # The node beneath a final sigmoid or softmax, where the framework's cross-entropies read it in place of
    # the output. The reader states it, since the graph does not show what the framework could see.
    logits: int | None = None
    # Where torch's model has the axis that is last here: -1, or minus the rank for torch's axis 1. None if
    # there is no choice.
    class_axis: int | None = None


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
    decay: "WeightPenalty | None" = None  # the part of it that is weight decay

    def value(self, weights: Array, signs: Array) -> Array:
        """Return the penalty for weights (..., W), with |w| held on the branch that `signs` gives."""
        return weights @ (self.l1 * signs) + np.square(weights) @ self.l2 + self.constant

    def gradient(self, weights: Array, signs: Array) -> Array:
        return self.l1 * signs + self.curvature * weights

    @cached_property
    def curvature(self) -> Array:
        """Its Hessian's diagonal, which is all of it."""
        return 2 * self.l2

    @cached_property
    def is_curved(self) -> bool:
        return bool(self.l2.any())


@dataclass(frozen=True, eq=False)
class Network:
    """All that the engine knows of a model, and so all that a reader must make. See `NetworkBuilder`."""

    graph: Graph
    layout: Layout  # of the weights that are differentiated
    weights: Array  # (W,), float64
    inputs: tuple[NetworkInput, ...]
    outputs: tuple[NetworkOutput, ...]
    penalty: WeightPenalty
    activity_penalties: tuple[ActivityPenalty, ...] = ()

    def restricted(self, layers: Collection[str]) -> "Network":
        """Return the network with the other layers' weights frozen, and without their penalty."""
        tensors = [tensor for tensor in self.layout.tensors if tensor.layer in layers]
        kept = np.concatenate([np.arange(tensor.start, tensor.span.stop) for tensor in tensors])
        matrices = tuple(m.restricted(kept, values) for m, values in self._matrix_values.items())
        return replace(
            self,
            graph=replace(self.graph, matrices=matrices),
            layout=Layout.of(((t.layer, t.name, t.shape) for t in tensors), self.layout.qualified),
            weights=self.weights[kept],
            penalty=WeightPenalty(self.penalty.l1[kept], self.penalty.l2[kept]),
        )

    @cached_property
    def _matrix_values(self) -> dict[WeightMatrix, Array]:
        """One copy, for the restrictions to every layer to share."""
        return {matrix: matrix.values(self.weights) for matrix in self.graph.matrices}
