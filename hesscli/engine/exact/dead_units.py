"""Takes dead ReLU units and all-zero input columns out of the graph: their rows of the matrix are zero."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hesscli.arrays import Array, Indices, Shape
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.lead_in import lead_in
from hesscli.engine.passes import push_forward
from hesscli.network.graph import Graph, Node, WeightMatrix
from hesscli.network.ops.elementwise import Elementwise
from hesscli.network.ops.weights import Affine

# Looking costs a forward pass, and putting the zero rows back about as much as summing this many samples.
_SAMPLES_TO_RESTORE = 150
_WORTH_LOOKING = 2e9  # N W^2


class _OnSomeChannels(Affine):
    """Reads only some channels of an input that has no derivative."""

    def __init__(self, matrix: int, matrix_shape: Shape, positions: Shape, channels: Indices) -> None:
        super().__init__(matrix, matrix_shape, positions, [len(channels)])
        self.channels = channels

    def _by_group(self, z: Array) -> Array:
        return super()._by_group(z[self.channels])


def without_dead_units(shard: Shard) -> Shard:
    """The same function of the same weights, whose graph does not use those that have no effect."""
    samples = len(shard.data)
    chains = _prunable(shard)
    if samples * shard.weights.size**2 < _WORTH_LOOKING or not chains:
        return shard
    sizes = [shard.graph.size(chain[-1]) for chain in chains.values()]
    everywhere = np.zeros(sum(sizes), bool)
    for alive in shard.map(
        lambda chunk: np.concatenate([_alive(chunk, c) for c in chains.values()]), "Dead units"
    ):
        everywhere |= alive
        if everywhere.all():
            return shard
    parts = np.split(everywhere, np.cumsum(sizes)[:-1])
    graph = _pruned(
        shard.graph,
        chains,
        {step: np.flatnonzero(part) for step, part in zip(chains, parts, strict=True) if part.any()},
    )
    kept = sum(matrix.positions.size for matrix in graph.matrices if matrix.positions is not None)
    saved = samples * (1 - (kept / shard.weights.size) ** 2)
    return replace(shard, graph=graph) if saved > _SAMPLES_TO_RESTORE else shard


def _prunable(shard: Shard) -> dict[int, tuple[int, ...]]:
    """By dense use: its input if that is data, or the dense use and piecewise-linear ops that lead to it."""
    graph = shard.graph
    steps = [graph.uses[matrix][0] for matrix in graph.dense_matrices()]
    varying = graph.downstream(graph.use_steps)
    chains = {
        step: sources
        for step in steps
        if len(sources := graph.nodes[step].inputs) == 1 and sources[0] not in varying
    }
    for lead in (lead_in(shard, step) for step in steps):
        ops = [graph.op(step) for step in lead.steps]
        if ops and lead.mixer in steps and all(isinstance(op, Elementwise) and not op.curved for op in ops):
            chains[lead.mixer] = (lead.use, *lead.steps)
    return chains


def _alive(chunk: Chunk, chain: Sequence[int]) -> Array:
    """Which channels at the chain's end have a value or a slope for some sample."""
    trace, (first, *steps) = chunk.trace, chain
    alive = trace.value(chain[-1]).reshape(-1, len(chunk)).any(1)
    if steps:
        slopes = push_forward(trace, {first: np.ones(trace.value(first).shape)}, steps)[chain[-1]]
        alive |= slopes.reshape(-1, len(chunk)).any(1)
    return alive


def _pruned(graph: Graph, chains: dict[int, tuple[int, ...]], live_inputs: dict[int, Indices]) -> Graph:
    nodes, matrices = list(graph.nodes), list(graph.matrices)
    live_units = {}
    for reader, channels in live_inputs.items():
        if len(chains[reader]) > 1:
            live_units[chains[reader][0]] = channels
            for step in chains[reader]:
                nodes[step] = replace(nodes[step], shape=(len(channels), *nodes[step].shape[1:]))
    for step in {*live_inputs, *live_units}:
        use = graph.affine(step)
        positions = graph.matrices[use.matrix].positions
        assert positions is not None
        rows = [span.stop - span.start for span in use.spans]
        if step in live_inputs:
            positions, rows = (
                np.concatenate([positions[live_inputs[step]], positions[rows[0] :]]),
                [len(live_inputs[step])],
            )
        positions = positions[..., live_units.get(step, slice(None))]
        if step in live_inputs and len(chains[step]) == 1:
            op: Affine = _OnSomeChannels(use.matrix, positions.shape, use.positions, live_inputs[step])
        else:
            op = Affine(use.matrix, positions.shape, use.positions, rows)
        nodes[step], matrices[use.matrix] = (
            Node(op, nodes[step].inputs, nodes[step].shape),
            WeightMatrix(positions),
        )
    return Graph(tuple(nodes), tuple(matrices), graph.inputs, graph.steps)
