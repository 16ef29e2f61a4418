"""The rows of weights that a sample uses more than once, from one tangent for each weight.

The tangent due to weight (i, c) is row i of its use's inputs, copied into channel c. The passes are those
of a Hessian product, stopped where the remaining blocks are known from their mirror.

Where the loss reads few values a, its term R(a)^T M R(a) is one matrix product over all the weights. The
backward pass then carries only the ops' own curvature, and in a ReLU network has nothing to carry.
"""

from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from hesscli.arrays import Array, tiles
from hesscli.engine.channelwise import ChannelwisePrefix, channelwise_prefix
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.exact.blocks import Gram, HessianBlocks
from hesscli.engine.passes import Trace, cotangent_terms, cross_terms, pull_back, push_forward

_MIN_TANGENTS = 8  # in a pass: where they fit, a chunk's rows give way to them
_MIN_ROWS = 32  # but not below this, or the sums over samples are too short for BLAS


@dataclass(frozen=True)
class _WeightTask:
    matrix: int
    prefixes: list[ChannelwisePrefix]  # one for each use
    rows: slice
    channels: slice


def add_weight_rows(shard: Shard, blocks: HessianBlocks, matrices: list[int]) -> None:
    """Add the rows (I, J, W) of these matrices' weights, in the blocks that the ranking leaves to them.

    A task carries tangents (T, *shape, N) for T weights. Of a diagonal block only the upper triangle counts.
    """
    graph, compute = shard.graph, shard.compute
    shared = frozenset(step for matrix in matrices for step in graph.uses[matrix])
    head = graph.use_steps - shared
    scored = [term.node for term in shard.terms]
    gram_cost = sum(map(graph.size, scored)) * sum(len(blocks.flat(matrix, matrix)) for matrix in matrices)
    # The loss's term is taken apart if that costs under half a backward pass, and the other layers come last.
    apart = (
        gram_cost < 2 * graph.products_per_sample + 10 * graph.values_per_sample
        and shared.isdisjoint(graph.downstream(head))
        and blocks.ranking[: len(matrices)] == matrices
    )

    widest = max(map(graph.size, graph.downstream(shared)))
    # Tangents times rows: the widest value fills a chunk's budget, or the whole pass the workspace.
    values = min(compute.chunk_values // widest, compute.workspace_values // graph.values_per_sample)
    rows = min(len(shard.data), max(1, values // _MIN_TANGENTS, min(values, _MIN_ROWS)))
    tasks = [task for matrix in matrices for task in _tasks(shard, blocks, matrix, max(1, values // rows))]
    group_rows = max(1, compute.workspace_values // gram_cost) if apart else len(shard.data)
    for group in shard.groups("Hessian", rows, group_rows):
        gram = Gram(group, blocks, matrices, scored) if apart else None
        group.run(partial(_add, blocks=blocks, head=head, gram=gram), tasks)
        if gram is not None:
            gram.add()


def _tasks(shard: Shard, blocks: HessianBlocks, matrix: int, tangents: int) -> list[_WeightTask]:
    graph = shard.graph
    rows, channels = blocks.shapes[matrix]
    uses = graph.uses[matrix]
    wanted = blocks.later_uses(matrix)
    if len(uses) == 1 and graph.downstream(wanted).isdisjoint(graph.nodes[uses[0]].inputs):
        prefixes = [channelwise_prefix(shard, uses[0])]
    else:
        prefixes = [ChannelwisePrefix(step, (), channels, None) for step in uses]
    # Splitting the channels repeats the prefix's pass, so a task takes them all if that is near its size.
    width = tangents if prefixes[0].next_linear is None else 4 * tangents
    return [
        _WeightTask(matrix, prefixes, some_rows, some_channels)
        for some_rows in tiles(0, rows, round(tangents / channels))
        for some_channels in tiles(0, channels, width)
    ]


def _add(
    task: _WeightTask, chunk: Chunk, blocks: HessianBlocks, head: frozenset[int], gram: Gram | None
) -> None:
    trace = chunk.trace
    weights, wanted = (task.rows, task.channels), blocks.later_uses(task.matrix)
    initial = {prefix.entry: _add_prefix(task, prefix, trace, blocks) for prefix in task.prefixes}
    tangents = push_forward(trace, initial)

    moved = _weight_tangents(task, chunk, wanted)
    from_loss = chunk.loss_curvature(tangents)
    passes = [(from_loss, wanted)]
    if gram is not None:
        passes = [(from_loss, head), ([], wanted - head)]
        for node, cotangent in from_loss:
            gram.record(task.matrix, weights, chunk, node, tangents[node], cotangent)
    terms = [
        cotangent_terms(trace, pull_back(trace, start, uses, tangents, moved), uses) for start, uses in passes
    ]
    blocks.add_rows(task.matrix, weights, chain(*terms, cross_terms(trace, tangents, wanted)))


def _weight_tangents(task: _WeightTask, chunk: Chunk, wanted: frozenset[int]) -> dict[int, Array] | None:
    """Return the weights' one-hot tangents (T, I, G, J), if the backward pass goes on past a use."""
    graph = chunk.trace.graph
    needed = graph.downstream(wanted)
    if chunk.linearised or all(needed.isdisjoint(graph.nodes[prefix.use].inputs) for prefix in task.prefixes):
        return None
    use = graph.use(task.prefixes[0].use)
    numbers = np.arange(use.rows * use.groups * use.units).reshape(use.rows, -1)
    one_hot = numbers[task.rows, task.channels].reshape(-1, 1) == numbers.ravel()
    return {task.matrix: one_hot.astype(np.float64).reshape(-1, use.rows, use.groups, use.units)}


def _add_prefix(task: _WeightTask, prefix: ChannelwisePrefix, trace: Trace, blocks: HessianBlocks) -> Array:
    """Add the terms that stay in one channel, and return the tangents (T, *shape, N) at the entry."""
    use, inputs = trace.graph.use(prefix.use), trace.states[prefix.use].inputs
    design = use.design(inputs, task.rows)[:, :, None]
    copies = np.broadcast_to(design, (len(design), use.groups, use.units, design.shape[-1]))
    start = use.unflat(copies.reshape(len(design), prefix.units, -1))
    joint = push_forward(trace, {prefix.use: start}, prefix.steps)
    if (curvature := prefix.curvature(trace, joint)) is not None:
        diagonal = np.einsum("ijhj->ihj", blocks.block(task.matrix, task.matrix)[task.rows])
        own = use.weight_gradient(inputs, curvature).reshape(diagonal.shape)
        diagonal[..., task.channels] += own[..., task.channels]
    for matrix, term in cross_terms(trace, joint, blocks.later_uses(task.matrix) & {prefix.next_linear}):
        linear = trace.graph.affine(prefix.entry)
        part = blocks.block(task.matrix, matrix)[task.rows, :, linear.spans[0]]
        by_unit = part.reshape(*part.shape[:2], -1, prefix.units, linear.units, copy=False)
        diagonal = np.einsum("ijcjk->icjk", by_unit)
        own = term[:, linear.spans[0]].reshape(diagonal.shape)
        diagonal[:, :, task.channels] += own[:, :, task.channels]
    return prefix.separate(trace, joint[prefix.end], task.channels)
