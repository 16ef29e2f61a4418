"""The rows of a recurrent matrix, with per-sample matrix products in place of passes over every time step.

Unit seeds on stage t's state s and pre-activations a give, for each sample, its Jacobians F_s and F_a and,
carrying the state's curvature backwards in time, the second derivatives Q = d2E/da ds and B = d2E/da2.
One sweep forwards then carries S = ds/dw, for weights w = (i, j):

    S_{t+1} = F_s S_t + z_i F_a[:, j]
    C[w, (h, k)] += z_h (Q S_t)_k + R_w(z_h) d_k       the terms with w used earlier than (h, k)
    H = C + C^T + sum_t z_i z_h B_jk + R(exits)^T R(d at the exits)

The exits' tangents, taken from S, seed an ordinary pass over the rest of the graph.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import numpy as np

from hesscli import threads
from hesscli.arrays import Array, tiles
from hesscli.engine.chunks import Chunk, Shard, Wave
from hesscli.engine.exact.blocks import Blocks
from hesscli.engine.exact.gram import Gram
from hesscli.engine.exact.recurrence import Stage
from hesscli.engine.exact.sample_sums import PackedBlock
from hesscli.engine.passes import Trace, cotangent_terms, pull_back, push_forward
from hesscli.engine.products import cross_terms
from hesscli.network.graph import Graph

_CHUNK_ROWS = 50
_MIN_ROWS = 4
_WAVE_VALUES = 3 << 23  # in the stages' derivatives and the exits' tangents
_SWEEP_COLUMNS = 170


@dataclass(frozen=True)
class _Derivatives:
    """Of one stage, with the sample axis first."""

    z: Array  # (N, I)
    by_state: Array  # Q above F_s: (N, J + outputs, state)
    by_units: Array  # F_a: (N, outputs, J)
    unit_pairs: Array  # B's upper triangle: (pairs, N)


def fits(graph: Graph, stages: list[Stage]) -> bool:
    """Whether enough samples fit in memory at once for the sweep to beat weight seeds."""
    return _chunk_rows(graph, stages) >= _MIN_ROWS


def add_stage_rows(shard: Shard, blocks: Blocks, stages: list[Stage]) -> None:
    matrix = shard.graph.use(stages[0].use).matrix
    inputs, units = blocks.shapes[matrix]
    rows = min(_chunk_rows(shard.graph, stages), -(-len(shard.data) // threads.COUNT))
    same_stage = None if shard.linearised else PackedBlock(inputs, units, groups=1)
    for wave in shard.waves("Hessian", rows, rows * threads.COUNT):
        _add_wave(wave, blocks, matrix, stages, same_stage)
    blocks.add_own_transpose(matrix)
    if same_stage is not None:
        same_stage.unpack(blocks.block(matrix, matrix), add=True)


def _chunk_rows(graph: Graph, stages: list[Stage]) -> int:
    use = graph.use(stages[0].use)
    exits = sum(graph.size(node) for stage in stages for node in stage.exits)
    values_per_row = 2 * len(stages) * use.units**2 + 2 * use.rows * use.units * exits
    return min(_CHUNK_ROWS, _WAVE_VALUES // threads.COUNT // values_per_row)


def _add_wave(
    wave: Wave, blocks: Blocks, matrix: int, stages: list[Stage], same_stage: PackedBlock | None
) -> None:
    """Without `same_stage` it adds only the exits' term, which is all of the Gauss-Newton matrix."""
    inputs, units = blocks.shapes[matrix]
    found = threads.in_order(lambda chunk: _derivatives(chunk.trace, stages), wave.chunks)
    derivatives = dict(zip(wave.chunks, found, strict=True))
    gram = Gram(wave, blocks, [matrix], [node for stage in stages for node in stage.exits])

    def add_rows(rows: slice, chunk: Chunk) -> None:
        earlier, seeds = _sweep(chunk.trace, stages, derivatives[chunk], rows)
        if same_stage is not None:
            blocks.add_rows(matrix, (rows, slice(None)), [(matrix, earlier)])
        cotangents = _add_rest(chunk, blocks, matrix, rows, stages, seeds)
        for node in seeds.keys() & cotangents.keys():
            gram.record(matrix, (rows, slice(None)), chunk, node, seeds[node], cotangents[node])

    def add_same_stage(share: slice, chunk: Chunk) -> None:
        assert same_stage is not None
        for stage in derivatives[chunk]:
            same_stage.add(stage.z.T, stage.unit_pairs, slice(0, None), share)

    wave.run(add_rows, tiles(0, inputs, _SWEEP_COLUMNS // units, threads.COUNT))
    if same_stage is not None:
        wave.run(add_same_stage, [slice(k, None, threads.COUNT) for k in range(threads.COUNT)], share=0)
    gram.add(halved=True)


def _derivatives(trace: Trace, stages: list[Stage]) -> list[_Derivatives]:
    graph, found = trace.graph, []
    wanted = frozenset(stage.use for stage in stages)
    future = np.empty(0)  # the curvature of the next stage's state: (N, carried, carried)
    for stage in reversed(stages):
        use, at_use = graph.use(stage.use), trace.states[stage.use]
        seeded, samples = (*stage.state, stage.use), at_use.output.shape[-1]
        count = sum(map(graph.size, seeded))
        state = count - use.units
        identity = np.broadcast_to(np.eye(count), (samples, count, count))
        tangents = push_forward(trace, _by_node(graph, identity, seeded), stage.steps)
        jacobian = _by_sample(graph, tangents, stage.outputs, count, samples)
        curved = (
            _by_node(graph, future @ jacobian[:, : future.shape[-1]], stage.carried) if stage.carried else {}
        )
        cotangents = dict(pull_back(trace, curved.items(), wanted, tangents, steps=stage.steps))
        second = _by_sample(graph, cotangents, seeded, count, samples)
        future = second[:, :state, :state]
        found.append(
            _Derivatives(
                use.design(at_use.inputs, slice(None))[:, 0].T,
                np.concatenate([second[:, state:, :state], jacobian[..., :state]], axis=1),
                np.ascontiguousarray(jacobian[..., state:]),
                second[:, state:, state:].transpose(1, 2, 0)[np.triu_indices(use.units)],
            )
        )
    return found[::-1]


def _sweep(
    trace: Trace, stages: list[Stage], derivatives: list[_Derivatives], rows: slice
) -> tuple[Array, dict[int, Array]]:
    """For the weights w in some rows i: C as (w, h, k), and their tangents at the exits."""
    graph = trace.graph
    exits: dict[int, Array] = {}
    (samples, inputs), units = derivatives[0].z.shape, graph.use(stages[0].use).units
    height = rows.stop - rows.start
    carried = np.empty((samples, 0, height * units))  # S
    by_cotangent = np.zeros((inputs, units * height * units))  # (h, k, w)
    by_input = np.zeros((units, inputs, height * units))  # (k, h, w)
    for stage, known in zip(stages, derivatives, strict=True):
        use, d = graph.affine(stage.use), trace.states[stage.use].cotangent
        moved = known.by_state @ carried
        by_cotangent += known.z.T @ moved[:, :units].reshape(samples, -1)
        state = _spans(graph, stage.state)
        for span, source in zip(use.spans, graph.nodes[stage.use].inputs, strict=True):
            if source in state and d is not None:
                part = by_input[:, span]
                part += (use.flat(d) @ carried[:, state[source]].reshape(samples, -1)).reshape(part.shape)
        outputs = moved[:, units:]
        outputs += (known.z[:, None, rows, None] * known.by_units[:, :, None]).reshape(outputs.shape)
        exits |= _by_node(graph, outputs, stage.outputs, only=stage.exits)
        carried = outputs[:, : sum(map(graph.size, stage.carried))]
    total = by_cotangent.reshape(inputs, units, -1) + by_input.swapaxes(0, 1)
    return total.transpose(2, 0, 1), exits


def _add_rest(
    chunk: Chunk,
    blocks: Blocks,
    matrix: int,
    rows: slice,
    stages: list[Stage],
    seeds: dict[int, Array],
) -> dict[int, Array]:
    """Add the blocks with the other matrices, and return R(d) at the exits."""
    trace, graph = chunk.trace, chunk.trace.graph
    wanted = blocks.later_uses(matrix)
    others = wanted.difference(graph.uses[matrix])
    rest = sorted(graph.downstream(wanted).difference(*(stage.steps for stage in stages)))
    tangents = push_forward(trace, seeds, rest)
    backward = pull_back(trace, chunk.loss_curvature(tangents), wanted, tangents, steps=rest)
    cotangents = {node: cotangent for node, cotangent in backward if node in others or node in seeds}
    terms = cotangent_terms(trace, cotangents.items(), others)
    blocks.add_rows(
        matrix,
        (rows, slice(None)),
        chain(terms, cross_terms(trace, tangents, others)),
    )
    return cotangents


def _spans(graph: Graph, nodes: Iterable[int]) -> dict[int, slice]:
    stop = 0
    return {node: slice(stop, stop := stop + graph.size(node)) for node in nodes}


def _by_node(
    graph: Graph, matrices: Array, nodes: Iterable[int], only: Iterable[int] | None = None
) -> dict[int, Array]:
    """(N, the nodes' values end to end, T) to each node's tangents (T, *shape, N)."""
    spans = _spans(graph, nodes)
    flat = {
        node: np.ascontiguousarray(matrices[:, spans[node]].T) for node in (spans if only is None else only)
    }
    return {node: x.reshape(len(x), *graph.nodes[node].shape, -1) for node, x in flat.items()}


def _by_sample(
    graph: Graph, tangents: dict[int, Array], nodes: tuple[int, ...], count: int, samples: int
) -> Array:
    """The inverse of `_by_node`, with zeros for the nodes that are absent."""
    matrices = np.zeros((samples, sum(map(graph.size, nodes)), count))
    for node, span in _spans(graph, nodes).items():
        if node in tangents:
            matrices[:, span] = tangents[node].reshape(count, -1, samples).T
    return matrices
