"""The rows of a recurrent matrix, with per-sample matrix products in place of passes over every time step.

One tangent for each entry of step t's state s and pre-activations a gives each sample's Jacobians F_s and
F_a and, carrying the state's curvature backwards in time, Q = d2E/da ds and B = d2E/da2.
One sweep forwards then carries S = ds/dw, for weights w = (i, j):

    S_{t+1} = F_s S_t + z_i F_a[:, j]
    C[w, (h, k)] += z_h (Q S_t)_k + R_w(z_h) d_k       the terms with w used earlier than (h, k)
    H = C + C^T + sum_t z_i z_h B_jk + R(outputs)^T R(d at the outputs)

The outputs' tangents, taken from S, start an ordinary pass over the rest of the graph.
"""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from hesscli import threads
from hesscli.arrays import Array, tiles
from hesscli.engine.chunks import Chunk, ChunkGroup, Shard
from hesscli.engine.exact.blocks import Gram, HessianBlocks
from hesscli.engine.exact.sample_sums import PackedBlock
from hesscli.engine.passes import Trace, cotangent_terms, cross_terms, pull_back, push_forward
from hesscli.network.graph import Graph

_CHUNK_ROWS = 50  # tuned as `Compute`'s budgets were: a sweep holds S for every row of its chunk
_MIN_ROWS = 4  # on fewer, Python's share makes the sweep slower than one tangent for each weight
_MAX_OUTPUTS = 24  # values for each time step. Each costs W^2 operations, and the other work about 14 W^2.


@dataclass(frozen=True)
class TimeStep:
    ops: tuple[int, ...]  # a use, and what depends on the matrix from there to the next use
    state: tuple[int, ...]  # the earlier time steps' nodes that this or a later time step reads
    carried: tuple[int, ...]  # the next time step's state
    outputs: tuple[int, ...]  # this time step's nodes that the rest of the graph, or the loss, reads

    @property
    def use(self) -> int:
        return self.ops[0]

    @property
    def results(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(self.carried + self.outputs))


@dataclass(frozen=True)
class _StepDerivatives:
    """Of one time step, with the sample axis first."""

    z: Array  # (N, I)
    by_state: Array  # Q above F_s: (N, J + results, state)
    by_units: Array  # F_a: (N, results, J)
    unit_pairs: Array  # B's upper triangle: (pairs, N)


def find_time_steps(shard: Shard, matrix: int, others: frozenset[int]) -> list[TimeStep] | None:
    """Return a matrix's time steps, or None if they would not pay, or if one of the `others` feeds them."""
    graph = shard.graph
    uses = graph.uses[matrix]
    if not all(graph.is_dense(step) for step in uses):
        return None
    reached = graph.downstream(frozenset(uses))
    scored = {term.node for term in shard.terms}
    beyond = graph.downstream(others)
    inside = sorted(step for step in reached if step <= uses[-1])
    if not beyond.isdisjoint(inside):
        return None
    inside += _tail(graph, uses, reached, beyond, scored)

    members = set(inside)
    steps: list[list[int]] = [[] for _ in uses]
    states: list[list[int]] = [[] for _ in uses]
    outputs: list[list[int]] = [[] for _ in uses]
    for node in inside:
        time = bisect_right(uses, node) - 1
        steps[time].append(node)
        readers = [reader for reader in graph.readers[node] if reader in reached]
        if node in scored or not members.issuperset(readers):
            outputs[time].append(node)
        last_read = max(members.intersection(readers), default=node)
        for later in range(time + 1, bisect_right(uses, last_read)):
            states[later].append(node)

    use = graph.use(uses[0])
    widest_state = max(sum(map(graph.size, state)) for state in states)
    output_values = sum(graph.size(node) for nodes in outputs for node in nodes)
    if use.rows < 4 or widest_state > 2 * use.units or output_values > _MAX_OUTPUTS * len(uses):
        return None
    found = [
        TimeStep(tuple(own), tuple(state), tuple(carried), tuple(leaving))
        for own, (state, carried), leaving in zip(steps, pairwise([*states, []]), outputs, strict=True)
    ]
    return found if _chunk_rows(shard, found) >= _MIN_ROWS else None


def _tail(
    graph: Graph, uses: list[int], reached: frozenset[int], beyond: frozenset[int], scored: set[int]
) -> list[int]:
    """Return the ops after the last use that belong to its time step: as far as the narrowest cut."""
    tail: list[int] = []
    best, growth, least = 0, 0, 0
    for step in sorted(step for step in reached if step > uses[-1]):
        sources = {source for source in graph.nodes[step].inputs if source in reached}
        if step in beyond or min(sources) < uses[-2]:
            break
        tail.append(step)
        finished = (source for source in sources - scored if graph.readers[source][-1] == step)
        growth += graph.size(step) - sum(map(graph.size, finished))
        if growth < least:
            best, least = len(tail), growth
    return tail[:best]


def add_recurrent_rows(shard: Shard, blocks: HessianBlocks, time_steps: list[TimeStep]) -> None:
    """Add the rows (I, J, W) of one recurrent matrix, in the blocks that the ranking leaves to it."""
    matrix, workers = shard.graph.use(time_steps[0].use).matrix, shard.compute.workers
    inputs, units = blocks.shapes[matrix]
    rows = min(_chunk_rows(shard, time_steps), -(-len(shard.data) // workers))
    same_time = None if shard.linearised else PackedBlock(inputs, units, 1, shard.compute)
    for group in shard.groups("Hessian", rows, rows * workers):
        _add_group(group, blocks, time_steps, same_time)
    blocks.add_own_transpose(matrix)
    if same_time is not None:
        same_time.unpack(blocks.block(matrix, matrix), add=True)


def _chunk_rows(shard: Shard, time_steps: list[TimeStep]) -> int:
    graph, compute = shard.graph, shard.compute
    use = graph.use(time_steps[0].use)
    outputs = sum(graph.size(node) for step in time_steps for node in step.outputs)
    values_per_row = 2 * len(time_steps) * use.units**2 + 2 * use.rows * use.units * outputs
    return min(_CHUNK_ROWS, 3 * compute.workspace_values // compute.workers // values_per_row)


def _add_group(
    group: ChunkGroup, blocks: HessianBlocks, steps: list[TimeStep], same_time: PackedBlock | None
) -> None:
    """Add some chunks. Without `same_time` only the outputs' term is added: the Gauss-Newton matrix."""
    matrix = blocks.graph.use(steps[0].use).matrix
    inputs, units = blocks.shapes[matrix]
    found = threads.parallel_map(lambda chunk: _derivatives(chunk.trace, steps), group.chunks, group.workers)
    derivatives = dict(zip(group.chunks, found, strict=True))
    gram = Gram(group, blocks, [matrix], [node for step in steps for node in step.outputs])
    wanted = blocks.later_uses(matrix)
    others = wanted.difference(blocks.graph.uses[matrix])
    rest = sorted(blocks.graph.downstream(wanted).difference(*(step.ops for step in steps)))

    def add_rows(rows: slice, chunk: Chunk) -> None:
        trace, weights = chunk.trace, (rows, slice(None))
        earlier, at_outputs = _sweep(trace, steps, derivatives[chunk], rows)
        if same_time is not None:
            blocks.add_rows(matrix, weights, [(matrix, earlier)])
        # The rest of the graph gives the blocks with the other matrices, and R(d) at the outputs.
        tangents = push_forward(trace, at_outputs, rest)
        backward = pull_back(trace, chunk.loss_curvature(tangents), wanted, tangents, steps=rest)
        cotangents = {node: d for node, d in backward if node in others or node in at_outputs}
        blocks.add_rows(matrix, weights, cotangent_terms(trace, cotangents.items(), others))
        blocks.add_rows(matrix, weights, cross_terms(trace, tangents, others))
        for node in at_outputs.keys() & cotangents.keys():
            gram.record(matrix, weights, chunk, node, at_outputs[node], cotangents[node])

    def add_same_time(share: slice, chunk: Chunk) -> None:
        assert same_time is not None
        for step in derivatives[chunk]:
            same_time.add(step.z.T, step.unit_pairs, slice(0, None), share)

    columns = 4 * blocks.compute.tile_rows // 9  # of S: one for each weight that a sweep carries
    group.run(add_rows, tiles(0, inputs, columns // units, group.workers))
    if same_time is not None:
        group.run(add_same_time, [slice(k, None, group.workers) for k in range(group.workers)], share=0)
    gram.add(halved=True)


def _derivatives(trace: Trace, time_steps: list[TimeStep]) -> list[_StepDerivatives]:
    graph, found = trace.graph, []
    wanted = frozenset(step.use for step in time_steps)
    future = np.empty((0, 0))  # the curvature of the next time step's state: (N, carried, carried)
    for step in reversed(time_steps):
        use, at_use = graph.use(step.use), trace.states[step.use]
        sources, samples = (*step.state, step.use), at_use.output.shape[-1]
        count = sum(map(graph.size, sources))
        state = count - use.units
        identity = np.broadcast_to(np.eye(count), (samples, count, count))
        tangents = push_forward(trace, _by_node(graph, identity, sources), step.ops)
        jacobian = _by_sample(graph, tangents, step.results, count, samples)
        curved = _by_node(graph, future @ jacobian[:, : future.shape[-1]], step.carried)
        cotangents = dict(pull_back(trace, curved.items(), wanted, tangents, steps=step.ops))
        second = _by_sample(graph, cotangents, sources, count, samples)
        future = second[:, :state, :state]
        found.append(
            _StepDerivatives(
                use.design(at_use.inputs, slice(None))[:, 0].T,
                np.concatenate([second[:, state:, :state], jacobian[..., :state]], axis=1),
                np.ascontiguousarray(jacobian[..., state:]),
                second[:, state:, state:].transpose(1, 2, 0)[np.triu_indices(use.units)],
            )
        )
    return found[::-1]


def _sweep(
    trace: Trace, time_steps: list[TimeStep], derivatives: list[_StepDerivatives], rows: slice
) -> tuple[Array, dict[int, Array]]:
    """Return, for the weights w in some rows i, C as (w, h, k) and their tangents at the outputs."""
    graph = trace.graph
    outputs: dict[int, Array] = {}
    (samples, inputs), units = derivatives[0].z.shape, graph.use(time_steps[0].use).units
    height = rows.stop - rows.start
    carried = np.empty((samples, 0, height * units))  # S
    by_cotangent = np.zeros((inputs, units * height * units))  # (h, k, w)
    by_input = np.zeros((units, inputs, height * units))  # (k, h, w)
    for step, known in zip(time_steps, derivatives, strict=True):
        use, d = graph.affine(step.use), trace.states[step.use].cotangent
        moved = known.by_state @ carried
        by_cotangent += known.z.T @ moved[:, :units].reshape(samples, -1)
        state = _spans(graph, step.state)
        for span, source in zip(use.spans, graph.nodes[step.use].inputs, strict=True):
            if source in state and d is not None:
                part = by_input[:, span]
                part += (use.flat(d) @ carried[:, state[source]].reshape(samples, -1)).reshape(part.shape)
        results = moved[:, units:]
        results += (known.z[:, None, rows, None] * known.by_units[:, :, None]).reshape(results.shape)
        outputs |= _by_node(graph, results, step.results, only=step.outputs)
        carried = results[:, : sum(map(graph.size, step.carried))]
    total = by_cotangent.reshape(inputs, units, -1) + by_input.swapaxes(0, 1)
    return total.transpose(2, 0, 1), outputs


def _spans(graph: Graph, nodes: Iterable[int]) -> dict[int, slice]:
    stop = 0
    return {node: slice(stop, stop := stop + graph.size(node)) for node in nodes}


def _by_node(
    graph: Graph, matrices: Array, nodes: Iterable[int], only: Iterable[int] | None = None
) -> dict[int, Array]:
    """Return each node's tangents (T, *shape, N), from (N, the nodes' values end to end, T)."""
    spans = _spans(graph, nodes)
    wanted = spans if only is None else only
    flat = {node: np.ascontiguousarray(matrices[:, spans[node]].T) for node in wanted}
    return {node: x.reshape(len(x), *graph.nodes[node].shape, -1) for node, x in flat.items()}


def _by_sample(
    graph: Graph, tangents: dict[int, Array], nodes: tuple[int, ...], count: int, samples: int
) -> Array:
    """Return (N, the nodes' values end to end, T), with zeros for the nodes that have no tangent."""
    matrices = np.zeros((samples, sum(map(graph.size, nodes)), count))
    for node, span in _spans(graph, nodes).items():
        if node in tangents:
            matrices[:, span] = tangents[node].reshape(count, -1, samples).T
    return matrices
