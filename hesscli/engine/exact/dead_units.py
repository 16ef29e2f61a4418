"""Takes dead ReLU units and all-zero input columns out of the graph: their rows of the matrix are zero."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array, Indices
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.lead_in import lead_in
from hesscli.engine.passes import push_forward
from hesscli.network.graph import Graph, WeightMatrix
from hesscli.network.ops.elementwise import Elementwise
from hesscli.network.ops.weights import Affine

# Looking costs a forward pass, and putting the zero rows back about as much as summing this many samples.
_SAMPLES_TO_RESTORE = 150
_WORTH_LOOKING = 2e9  # N W^2


class _OnSomeChannels(Affine):
    """Reads only some channels of an input that has no derivative."""

    def __init__(self, use: Affine, channels: Indices) -> None:
        super().__init__(use.matrix, (use.rows, 1, use.units), use.positions, [len(channels)])
        self.channels = channels

    def _by_group(self, z: Array) -> Array:
        return super()._by_group(z[self.channels])


class _Feed(NamedTuple):
    """The one input of a dense use, whose channels may be dead."""

    reader: int
    chain: tuple[int, ...]  # a dense use and the piecewise-linear ops from there; or one node, of data

    @property
    def is_data(self) -> bool:
        return len(self.chain) == 1


def without_dead_units(shard: Shard, always: bool = False) -> Shard:
    """The same function of the same weights, whose graph does not use those that have no effect.

    They are left in where taking them out would not save time, unless `always`.
    """
    samples, size = len(shard.data), shard.weights.size
    if samples * size**2 < _WORTH_LOOKING and not always:
        return shard
    graph = shard.graph
    for feed, alive in _live_channels(shard).items():
        if alive.any() and not alive.all():
            graph = _pruned(graph, feed, np.flatnonzero(alive))
    kept = sum(matrix.positions.size for matrix in graph.matrices if matrix.positions is not None)
    saved = samples * (1 - (kept / size) ** 2)
    return replace(shard, graph=graph) if always or saved > _SAMPLES_TO_RESTORE else shard


def _feeds(shard: Shard) -> Iterator[_Feed]:
    graph = shard.graph
    steps = [graph.uses[matrix][0] for matrix in graph.dense_matrices()]
    varying = graph.downstream(graph.use_steps)
    for step in steps:
        sources = graph.nodes[step].inputs
        if len(sources) == 1 and sources[0] not in varying:
            yield _Feed(step, sources)
    for lead in (lead_in(shard, step) for step in steps):
        ops = [graph.op(step) for step in lead.steps]
        if ops and lead.mixer in steps and all(isinstance(op, Elementwise) and not op.curved for op in ops):
            yield _Feed(lead.mixer, (lead.use, *lead.steps))


def _live_channels(shard: Shard) -> dict[_Feed, Array]:
    """Which channels of each feed have a value or a slope for some sample."""
    live = {feed: np.zeros(shard.graph.size(feed.chain[-1]), bool) for feed in _feeds(shard)}
    if not live:
        return live
    feeding = replace(shard, graph=shard.graph.pruned(feed.chain[-1] for feed in live), terms=())
    for found in feeding.map(lambda chunk: [_live_in(chunk, feed) for feed in live], "Dead units"):
        for so_far, here in zip(live.values(), found, strict=True):
            so_far |= here
        if all(channels.all() for channels in live.values()):
            break
    return live


def _live_in(chunk: Chunk, feed: _Feed) -> Array:
    trace, (first, *steps), end = chunk.trace, feed.chain, feed.chain[-1]
    live = np.asarray(trace.value(end).reshape(-1, len(chunk)).any(axis=1))
    if not feed.is_data:
        slopes = push_forward(trace, {first: np.ones(trace.value(first).shape)}, steps)[end]
        live |= slopes.reshape(-1, len(chunk)).any(axis=1)
    return live


def _pruned(graph: Graph, feed: _Feed, live: Indices) -> Graph:
    """Keep the reader's rows for the live channels and its bias, and the units that make those channels."""
    nodes, matrices = list(graph.nodes), list(graph.matrices)

    def narrow(step: int, rows: Indices | slice, units: Indices | slice) -> Affine:
        use = copy(graph.affine(step))
        positions = matrices[use.matrix].positions
        assert positions is not None
        matrices[use.matrix] = WeightMatrix(positions := positions[rows][..., units])
        use.rows, _, use.units = positions.shape
        nodes[step] = replace(nodes[step], op=use)
        return use

    reader = graph.affine(feed.reader)
    reader = narrow(feed.reader, np.r_[live, reader.spans[0].stop : reader.rows], slice(None))
    reader.spans = [slice(0, len(live))]
    if feed.is_data:
        nodes[feed.reader] = replace(nodes[feed.reader], op=_OnSomeChannels(reader, live))
    else:
        narrow(feed.chain[0], slice(None), live)
        for step in feed.chain:
            nodes[step] = replace(nodes[step], shape=(len(live), *nodes[step].shape[1:]))
    return Graph(tuple(nodes), tuple(matrices), graph.inputs, graph.steps)
