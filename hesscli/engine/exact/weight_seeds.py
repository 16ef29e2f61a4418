"""The rows of weights that a sample uses more than once, from one tangent for each weight.

The tangent due to weight (i, c) is row i of its use's inputs, copied into channel c. The passes are those
of a Hessian product, stopped where the remaining blocks are known from their mirror.

Where the loss reads few values a, its term R(a)^T M R(a) is one matrix product over all the seeds. The
backward pass then carries only the ops' own curvature, and in a ReLU network has nothing to carry.
"""

from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from hesscli.arrays import Array, tiles
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.exact.blocks import Blocks
from hesscli.engine.exact.gram import Gram
from hesscli.engine.lead_in import LeadIn, lead_in
from hesscli.engine.passes import ByNode, cotangent_terms, pull_back, push_forward
from hesscli.engine.products import cross_terms

_TANGENT_VALUES = 1 << 20  # in the widest value's tangents; with fewer, the threads wait on Python
_PASS_VALUES = 1 << 23  # in all of one pass's tangents
_MIN_TANGENTS = 8
_GRAM_VALUES = 1 << 23


@dataclass(frozen=True)
class _Task:
    matrix: int
    lead_ins: list[LeadIn]  # one for each use
    rows: slice
    channels: slice


def add_weight_rows(shard: Shard, blocks: Blocks, matrices: list[int]) -> None:
    graph = shard.graph
    seeded = frozenset(step for matrix in matrices for step in graph.uses[matrix])
    head = graph.use_steps - seeded
    scored = [term.node for term in shard.terms]
    gram_cost = sum(map(graph.size, scored)) * sum(len(blocks.flat(matrix, matrix)) for matrix in matrices)
    # The loss's term is taken apart if that costs under half a backward pass, and the other layers come last.
    apart = (
        gram_cost < 2 * graph.products_per_sample + 10 * graph.values_per_sample
        and seeded.isdisjoint(graph.downstream(head))
        and blocks.ranking[: len(matrices)] == matrices
    )

    widest = max(map(graph.size, graph.downstream(seeded)))
    values = min(_TANGENT_VALUES // widest, _PASS_VALUES // graph.values_per_sample)  # tangents times rows
    rows = min(len(shard.data), max(1, values // _MIN_TANGENTS, min(values, 32)))
    tasks = [task for matrix in matrices for task in _tasks(shard, blocks, matrix, max(1, values // rows))]
    for wave in shard.waves("Hessian", rows, max(1, _GRAM_VALUES // gram_cost) if apart else len(shard.data)):
        gram = Gram(wave, blocks, matrices, scored) if apart else None
        wave.run(partial(_add, blocks=blocks, head=head, gram=gram), tasks)
        if gram is not None:
            gram.add()


def _tasks(shard: Shard, blocks: Blocks, matrix: int, tangents: int) -> list[_Task]:
    graph = shard.graph
    rows, channels = blocks.shapes[matrix]
    uses = graph.uses[matrix]
    wanted = blocks.later_uses(matrix)
    if len(uses) == 1 and graph.downstream(wanted).isdisjoint(graph.nodes[uses[0]].inputs):
        lead_ins = [lead_in(shard, uses[0])]
    else:
        lead_ins = [LeadIn(step, (), channels, None) for step in uses]
    # Splitting the channels repeats the lead-in's pass, so a task takes them all if that is near its size.
    width = tangents if lead_ins[0].mixer is None else 4 * tangents
    return [
        _Task(matrix, lead_ins, some_rows, some_channels)
        for some_rows in tiles(0, rows, round(tangents / channels))
        for some_channels in tiles(0, channels, width)
    ]


def _add(
    task: _Task,
    chunk: Chunk,
    blocks: Blocks,
    head: frozenset[int],
    gram: Gram | None,
) -> None:
    trace = chunk.trace
    graph = trace.graph
    wanted = blocks.later_uses(task.matrix)

    seeds: dict[int, Array] = {}
    for lead in task.lead_ins:
        use = graph.use(lead.use)
        design = use.design(trace.states[lead.use].inputs, task.rows)[:, :, None]
        copies = np.broadcast_to(design, (len(design), use.groups, use.units, design.shape[-1]))
        start = use.unflat(copies.reshape(len(design), lead.units, -1))
        joint = push_forward(trace, {lead.use: start}, lead.steps)
        seeds |= lead.seeds(trace, joint[lead.end], task.channels)
        _add_lead_in_terms(task, lead, chunk, joint, blocks, wanted)
    tangents = push_forward(trace, seeds)

    moved = _weight_tangents(task, chunk, wanted)
    from_loss = chunk.loss_curvature(tangents)
    passes = [(from_loss, wanted)]
    if gram is not None:
        passes = [(from_loss, head), ([], wanted - head)]
        for node, cotangent in from_loss:
            gram.record(task.matrix, (task.rows, task.channels), chunk, node, tangents[node], cotangent)
    terms = [
        cotangent_terms(trace, pull_back(trace, start, uses, tangents, moved), uses) for start, uses in passes
    ]
    blocks.add_rows(
        task.matrix, (task.rows, task.channels), chain(*terms, cross_terms(trace, tangents, wanted))
    )


def _weight_tangents(task: _Task, chunk: Chunk, wanted: frozenset[int]) -> dict[int, Array] | None:
    """The seeds as one-hot matrices (T, I, G, J), if the backward pass goes on past one of their uses."""
    graph = chunk.trace.graph
    needed = graph.downstream(wanted)
    if chunk.linearised or all(needed.isdisjoint(graph.nodes[lead.use].inputs) for lead in task.lead_ins):
        return None
    use = graph.use(task.lead_ins[0].use)
    numbers = np.arange(use.rows * use.groups * use.units).reshape(use.rows, -1)
    one_hot = numbers[task.rows, task.channels].reshape(-1, 1) == numbers.ravel()
    return {task.matrix: one_hot.astype(np.float64).reshape(-1, use.rows, use.groups, use.units)}


def _add_lead_in_terms(
    task: _Task, lead: LeadIn, chunk: Chunk, joint: ByNode, blocks: Blocks, wanted: frozenset[int]
) -> None:
    """Terms that join a channel only to itself: the lead-in's curvature, and R(z) d at the mixer."""
    trace = chunk.trace
    if (bend := lead.curvature(trace, joint)) is not None:
        term = trace.graph.use(lead.use).weight_gradient(trace.states[lead.use].inputs, bend)
        diagonal = np.einsum("ijhj->ihj", blocks.block(task.matrix, task.matrix)[task.rows])
        diagonal[..., task.channels] += term.reshape(diagonal.shape)[..., task.channels]
    if lead.mixer is not None and lead.mixer in wanted:
        for matrix, term in cross_terms(trace, joint, frozenset([lead.mixer])):
            mixer = trace.graph.affine(lead.mixer)
            part = blocks.block(task.matrix, matrix)[task.rows, :, mixer.spans[0]]
            by_unit = part.reshape(*part.shape[:2], -1, lead.units, mixer.units, copy=False)
            diagonal = np.einsum("ijcjk->icjk", by_unit)
            own = term[:, mixer.spans[0]].reshape(diagonal.shape)
            diagonal[:, :, task.channels] += own[:, :, task.channels]
