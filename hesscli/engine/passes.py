"""The three walks over the graph: values forward, tangents forward, and cotangents backward.

They know the families of ops, and no op's mathematics. Everything else in the engine is made of them.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hesscli.arrays import Array
from hesscli.network.graph import Graph
from hesscli.network.ops.base import OpState
from hesscli.network.ops.linear import Slice
from hesscli.network.ops.weights import Affine, WeightUse

ByNode = Mapping[int, Array]
ByMatrix = dict[int, Array]


@dataclass(frozen=True, eq=False)
class Trace:
    """A forward pass over one chunk of samples."""

    graph: Graph
    states: dict[int, OpState]

    def value(self, node: int) -> Array:
        return self.states[node].output


def forward(
    graph: Graph,
    inputs: Sequence[Array],
    matrices: Sequence[Array] | ByMatrix,
    branches: ByNode | None = None,
) -> Trace:
    """Return every node's value, for inputs (C, positions..., N) and matrices (I, G, J), in their dtype.

    The ops are held on the `branches` of an earlier pass, if those are given.
    """
    states = {node: OpState((), output=x) for node, x in zip(graph.inputs, inputs, strict=True)}
    for step in graph.steps:
        op = graph.op(step)
        state = states[step] = OpState([states[source].output for source in graph.nodes[step].inputs])
        state.branch = op.branch(state.inputs) if branches is None else branches.get(step)
        if isinstance(op, WeightUse):
            state.matrix = matrices[op.matrix]
        state.output = op.forward(state)
    return Trace(graph, states)


def forward_held(base: Trace, matrices: ByNode, values: ByNode | None = None) -> Trace:
    """Return `base` rerun from some changed matrices or node values, with every op held on its branch.

    The changes may carry a leading axis, which evaluates many of them at once.
    """
    graph, values = base.graph, values or {}
    states = dict(base.states)
    changed = graph.downstream(frozenset([*values, *(step for m in matrices for step in graph.uses[m])]))
    for step in sorted(changed):
        op, held = graph.op(step), base.states[step]
        inputs = [states[source].output for source in graph.nodes[step].inputs]
        state = states[step] = OpState(inputs, held.branch)
        if isinstance(op, WeightUse):
            state.matrix = matrices.get(op.matrix, held.matrix)
        state.output = values[step] if step in values else op.forward(state)
    return Trace(graph, states)


def push_forward(trace: Trace, initial: ByNode, steps: Iterable[int] | None = None) -> dict[int, Array]:
    """Return R(value), (T, *shape, N), at every node that the `initial` tangents reach.

    An initial tangent is added to what arrives at its node.
    """
    graph, tangents = trace.graph, dict(initial)
    for step in sorted(graph.downstream(frozenset(initial))) if steps is None else steps:
        incoming = [tangents.get(source) for source in graph.nodes[step].inputs]
        if any(tangent is not None for tangent in incoming):
            tangent = graph.op(step).tangent(trace.states[step], incoming)
            tangents[step] = tangent + initial[step] if step in initial else tangent
    return tangents


def pull_back(
    trace: Trace,
    initial: Iterable[tuple[int, Array]],
    wanted: frozenset[int],
    tangents: ByNode | None = None,
    weight_tangents: ByNode | None = None,
    steps: Iterable[int] | None = None,
) -> Iterator[tuple[int, Array]]:
    """Yield (node, cotangent) as each is finished, for the wanted nodes and all that lie after them.

    With `tangents` (and the tangents of matrices that caused them) each op adds its second-order term,
    so that the pass yields R(d), Pearlmutter's tangent of the cotangent. Zero cotangents are left out.
    A pass over only some `steps` ends with what has arrived at the nodes outside them.
    """
    graph, moved = trace.graph, weight_tangents or {}
    needed = graph.downstream(wanted)
    totals = _Totals()
    for node, term in initial:
        totals.add(node, term)
    for step in sorted(needed if steps is None else steps, reverse=True):
        cotangent = totals.sums.pop(step, None)
        if cotangent is not None:
            yield step, cotangent
        op, state, sources = graph.op(step), trace.states[step], graph.nodes[step].inputs
        incoming = [tangents.get(source) for source in sources] if tangents and op.curved else []
        is_curved = bool(incoming) and any(tangent is not None for tangent in incoming)
        for towards, source in enumerate(sources):
            if source not in needed:
                continue
            if is_curved:
                totals.add(source, op.curvature(state, incoming, towards), owned=True)
            if isinstance(op, Affine) and op.matrix in moved and state.cotangent is not None:
                totals.add(source, op.apply_transpose(moved[op.matrix], state.cotangent, towards), owned=True)
            if cotangent is None:
                continue
            if isinstance(op, Slice):
                totals.add_slice(source, op, cotangent)
            else:
                totals.add(source, op.transpose(state, cotangent, towards))
    if steps is not None:
        yield from totals.sums.items()


def cotangent_terms(
    trace: Trace, cotangents: Iterable[tuple[int, Array]], uses: frozenset[int]
) -> Iterator[tuple[int, Array]]:
    """Yield (matrix, z d^T as (..., I, G, J)) as a backward pass reaches each of some uses."""
    for step, cotangent in cotangents:
        if step in uses:
            use = trace.graph.use(step)
            yield use.matrix, use.weight_gradient(trace.states[step].inputs, cotangent)


def cross_terms(trace: Trace, tangents: ByNode, uses: frozenset[int]) -> Iterator[tuple[int, Array]]:
    """Yield (matrix, R(z) d^T as (T, I, G, J)) at each of some uses."""
    for step in sorted(uses):
        use, cotangent = trace.graph.use(step), trace.states[step].cotangent
        incoming = [tangents.get(source) for source in trace.graph.nodes[step].inputs]
        if isinstance(use, Affine) and cotangent is not None and any(t is not None for t in incoming):
            yield use.matrix, use.weight_gradient(incoming, cotangent, with_bias=False)


class _Totals:
    """Sums by node. A first term may be shared with another node, so only later ones are added in place."""

    def __init__(self) -> None:
        self.sums: dict[int, Array] = {}
        self.owned: set[int] = set()

    def add(self, node: int, term: Array | None, owned: bool = False) -> None:
        if term is None:
            return
        total = self.sums.get(node)
        if total is None:
            self.sums[node] = term
        elif node in self.owned and total.ndim >= term.ndim:
            total += term
        else:
            self.sums[node], owned = total + term, True
        if owned:
            self.owned.add(node)

    def add_slice(self, node: int, op: Slice, term: Array) -> None:
        if node in self.owned and self.sums[node].ndim >= term.ndim:
            np.add(part := self.sums[node][op.part], term, out=part)
        else:
            self.add(node, op.apply_transpose(term), owned=True)
