"""Takes dead ReLU units and all-zero input columns out of the graph: their rows of the matrix are zero."""

from dataclasses import replace

import numpy as np

from hesscli.arrays import Array, Indices
from hesscli.engine.channelwise import channelwise_prefix
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.passes import push_forward
from hesscli.network.graph import Graph, WeightMatrix
from hesscli.network.ops.base import Elementwise
from hesscli.network.ops.linear import Slice
from hesscli.network.ops.weights import Affine

# Looking costs a forward pass, and putting the zero rows back about as much as summing this many samples.
_SAMPLES_TO_RESTORE = 150
_MIN_FLOPS = 2e9  # N W^2: a matrix of fewer takes hundredths of a second


# What feeds a dense use: a dense use and the piecewise-linear ops from there; or one node, of data.
_Feed = tuple[int, ...]


def without_dead_units(shard: Shard) -> Shard:
    """Return the same function of the same weights, with those that have no effect unused if that pays."""
    samples, size, always = len(shard.data), shard.weights.size, shard.compute.always_prune
    if (samples * size**2 < _MIN_FLOPS and not always) or not (feeds := _feeds(shard)):
        return shard
    graph = shard.graph
    for reader, alive in _live_channels(shard, feeds).items():
        if alive.any() and not alive.all():
            graph = _pruned(graph, reader, feeds[reader], np.flatnonzero(alive))
    kept = sum(matrix.positions.size for matrix in graph.matrices if matrix.positions is not None)
    saved = samples * (1 - (kept / size) ** 2)
    return replace(shard, graph=graph) if always or saved > _SAMPLES_TO_RESTORE else shard


def _feeds(shard: Shard) -> dict[int, _Feed]:
    """Return, by dense use, its one input if that may have dead channels."""
    graph = shard.graph
    steps = graph.dense_steps()
    varying = graph.downstream(graph.use_steps)
    feeds = {s: xs for s in steps if len(xs := graph.nodes[s].inputs) == 1 and xs[0] not in varying}
    for prefix in (channelwise_prefix(shard, step) for step in steps):
        is_linear = all(isinstance(op, Elementwise) and not op.curved for op in map(graph.op, prefix.steps))
        if prefix.steps and prefix.next_linear in steps and is_linear:
            feeds[prefix.entry] = (prefix.use, *prefix.steps)
    return feeds


def _live_channels(shard: Shard, feeds: dict[int, _Feed]) -> dict[int, Array]:
    """Return, by reader, a mask of the channels that have a value or a derivative for some sample."""
    live = {reader: np.zeros(shard.graph.size(feed[-1]), bool) for reader, feed in feeds.items()}
    feeding = replace(shard, graph=shard.graph.pruned(feed[-1] for feed in feeds.values()), terms=())
    for found in feeding.map(lambda chunk: [_live_in(chunk, feed) for feed in feeds.values()], "Dead units"):
        for so_far, here in zip(live.values(), found, strict=True):
            so_far |= here
        if all(channels.all() for channels in live.values()):
            break
    return live


def _live_in(chunk: Chunk, feed: _Feed) -> Array:
    trace, (first, *steps), end = chunk.trace, feed, feed[-1]
    live = np.asarray(trace.value(end).reshape(-1, len(chunk)).any(axis=1))
    if steps:
        tangent = push_forward(trace, {first: np.ones(trace.value(first).shape)}, steps)[end]
        live |= tangent.reshape(-1, len(chunk)).any(axis=1)
    return live


def _pruned(graph: Graph, reader: int, feed: _Feed, live: Indices) -> Graph:
    """Return the graph with only the reader's rows for the live channels, and the units that make those."""
    nodes, matrices, steps = list(graph.nodes), list(graph.matrices), list(graph.steps)

    def narrow(step: int, kept: tuple[Indices | slice, ...], input_rows: list[int]) -> None:
        use = graph.affine(step)
        positions = np.asarray(matrices[use.matrix].positions)[kept]
        matrices[use.matrix] = WeightMatrix(positions)
        nodes[step] = replace(nodes[step], op=Affine(use.matrix, positions.shape, use.positions, input_rows))

    linear, first = graph.affine(reader), feed[0]
    narrow(reader, np.s_[np.r_[live, linear.spans[0].stop : linear.rows], :], [len(live)])
    shape = (len(live), *nodes[first].shape[1:])
    if len(feed) == 1:  # a new node picks the data's channels. It has no derivative, so no pass sorts it.
        picked = Slice(nodes[first].shape, [live.tolist(), *(slice(None) for _ in shape[1:])])
        nodes.append(replace(nodes[reader], op=picked, shape=shape))
        nodes[reader] = replace(nodes[reader], inputs=(len(nodes) - 1,))
        steps.insert(steps.index(reader), len(nodes) - 1)
    else:
        narrow(first, np.s_[:, :, live], [span.stop - span.start for span in graph.affine(first).spans])
        for step in feed:
            nodes[step] = replace(nodes[step], shape=shape)
    return Graph(tuple(nodes), tuple(matrices), graph.inputs, tuple(steps))
