"""The rows of weights that a sample uses more than once, from one tangent for each weight.

The tangent due to weight (i, c) is row i of its use's inputs, copied into channel c. The passes are those
of a Hessian product, stopped where the remaining blocks are known from their mirror.

Where the loss reads few values a, its term R(a)^T M R(a) is one matrix product over all the seeds. The
backward pass then carries only the ops' own curvature, and in a ReLU network has nothing to carry.
"""

from dataclasses import dataclass
from itertools import chain, product

import numpy as np

from hesscli import threads
from hesscli.arrays import Array
from hesscli.engine.chunks import Chunk, Shard, Wave
from hesscli.engine.exact.blocks import Blocks
from hesscli.engine.lead_in import LeadIn, lead_in
from hesscli.engine.passes import ByNode, cotangent_terms, pull_back, push_forward
from hesscli.engine.products import cross_terms
from hesscli.network.ops.weights import Affine

_TANGENT_VALUES = 1 << 17  # in the widest value's tangents: these should stay in the cache
_PASS_VALUES = 1 << 23  # in all of one pass's tangents
_LEAST_TANGENTS = 8
_OUTPUT_VALUES = 1 << 23
_STRIP = 192


@dataclass(frozen=True)
class _Task:
    matrix: int
    lead_ins: list[LeadIn]  # one for each use
    rows: slice
    channels: slice


class _LossTerm:
    """Collects R(a) and M R(a) for every seed over one wave: (rows, channels, values of the wave)."""

    def __init__(self, wave: Wave, blocks: Blocks, matrices: list[int]) -> None:
        self.blocks, self.matrices = blocks, matrices
        self.columns: dict[tuple[int, int], slice] = {}
        stop = 0
        for chunk in wave.chunks:
            for index, site in enumerate(chunk.terms):
                self.columns[chunk.rows.start, index] = slice(stop, stop := stop + site.prediction.size)
        self.tangents = {matrix: np.zeros((*blocks.shapes[matrix], stop)) for matrix in matrices}
        self.weighted = {matrix: np.zeros((*blocks.shapes[matrix], stop)) for matrix in matrices}

    def record(self, task: _Task, chunk: Chunk, tangents: ByNode) -> list[tuple[int, Array]]:
        """Store the task's part, and return what `Chunk.loss_curvature` would."""
        seeds = []
        for index, site in enumerate(chunk.terms):
            if site.term.node in tangents and site.times_curvature is not None:
                tangent = tangents[site.term.node]
                seeds.append((site.term.node, site.times_curvature(tangent)))
                for store, value in ((self.tangents, tangent), (self.weighted, seeds[-1][1])):
                    part = store[task.matrix][task.rows, task.channels, self.columns[chunk.rows.start, index]]
                    part[...] = value.reshape(part.shape)
        return seeds

    def add(self) -> None:
        def add_strip(strip: tuple[int, int, int]) -> None:
            first, second, start = strip
            rows, columns = slice(start, start + _STRIP), slice(start if first == second else 0, None)
            left, right = (x.reshape(-1, x.shape[-1]) for x in (self.tangents[first], self.weighted[second]))
            self.blocks.flat(first, second)[rows, columns] += left[rows] @ right[columns].T

        strips = [
            (first, second, start)
            for index, first in enumerate(self.matrices)
            for second in self.matrices[index:]
            for start in range(0, len(self.blocks.flat(first, second)), _STRIP)
        ]
        threads.for_each(add_strip, strips)


def add_weight_rows(shard: Shard, blocks: Blocks, matrices: list[int], gauss_newton: bool) -> None:
    graph = shard.graph
    seeded = frozenset(step for matrix in matrices for step in graph.uses[matrix])
    head = graph.use_steps - seeded
    seed_count = sum(len(blocks.flat(matrix, matrix)) for matrix in matrices)
    outputs = sum(graph.size(term.node) for term in shard.terms)
    backward_cost = 4 * graph.products_per_sample + 20 * graph.values_per_sample
    apart = outputs * seed_count < backward_cost / 2 and seeded.isdisjoint(graph.downstream(head))

    widest = max(map(graph.size, graph.downstream(seeded)))
    values = min(_TANGENT_VALUES // widest, _PASS_VALUES // graph.values_per_sample)  # tangents times rows
    rows = min(len(shard.data), max(1, values // _LEAST_TANGENTS, min(values, 32)))
    tasks = [task for matrix in matrices for task in _tasks(shard, blocks, matrix, max(1, values // rows))]
    wave_rows = max(1, _OUTPUT_VALUES // (outputs * seed_count)) if apart else None
    for wave in shard.waves("Hessian", rows, wave_rows):
        loss_term = _LossTerm(wave, blocks, matrices) if apart else None
        wave.run(
            lambda task, chunk, term=loss_term: _add(task, chunk, blocks, head, term, gauss_newton), tasks
        )
        if loss_term is not None:
            loss_term.add()


def _tasks(shard: Shard, blocks: Blocks, matrix: int, tangents: int) -> list[_Task]:
    graph = shard.graph
    rows, channels = blocks.shapes[matrix]
    uses = graph.uses[matrix]
    wanted = frozenset(step for other in blocks.later(matrix) for step in graph.uses[other])
    if len(uses) == 1 and graph.downstream(wanted).isdisjoint(graph.nodes[uses[0]].inputs):
        lead_ins = [lead_in(shard, uses[0])]
    else:
        lead_ins = [LeadIn(step, (), channels, None) for step in uses]
    height = max(1, round(tangents / channels))
    width = channels if lead_ins[0].mixer is not None else -(-channels // -(-channels // tangents))
    return [
        _Task(
            matrix,
            lead_ins,
            slice(row, min(rows, row + height)),
            slice(channel, min(channels, channel + width)),
        )
        for row, channel in product(range(0, rows, height), range(0, channels, width))
    ]


def _add(
    task: _Task,
    chunk: Chunk,
    blocks: Blocks,
    head: frozenset[int],
    loss_term: _LossTerm | None,
    gauss_newton: bool,
) -> None:
    trace = chunk.trace
    graph = trace.graph
    wanted = frozenset(step for matrix in blocks.later(task.matrix) for step in graph.uses[matrix])

    seeds: dict[int, Array] = {}
    for lead in task.lead_ins:
        use = graph.use(lead.use)
        design = use.design(trace.sites[lead.use].inputs, task.rows)[:, :, None]
        copies = np.broadcast_to(design, (len(design), use.groups, use.units, design.shape[-1]))
        joint = push_forward(
            trace, {lead.use: use.unflat(copies.reshape(len(design), lead.units, -1))}, lead.steps
        )
        seeds |= lead.seeds(trace, joint[lead.end], task.channels)
        if not gauss_newton:
            _add_lead_in_terms(task, lead, chunk, joint, blocks, wanted)
    tangents = push_forward(trace, seeds)

    curved, moved = (None, None) if gauss_newton else (tangents, _weight_tangents(task, chunk, wanted))
    if loss_term is None:
        passes = [(chunk.loss_curvature(tangents), wanted)]
    else:
        passes = [(loss_term.record(task, chunk, tangents), head), ([], wanted - head)]
    terms = [
        cotangent_terms(trace, pull_back(trace, start, uses, curved, moved), uses) for start, uses in passes
    ]
    if not gauss_newton:
        terms.append(cross_terms(trace, tangents, wanted))
    for matrix, term in chain(*terms):
        part = blocks.block(task.matrix, matrix)[task.rows, task.channels]
        part += term.reshape(part.shape)


def _weight_tangents(task: _Task, chunk: Chunk, wanted: frozenset[int]) -> dict[int, Array] | None:
    """The seeds as one-hot matrices (T, I, G, J), if the backward pass goes on past one of their uses."""
    graph = chunk.trace.graph
    needed = graph.downstream(wanted)
    if all(needed.isdisjoint(graph.nodes[lead.use].inputs) for lead in task.lead_ins):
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
        term = trace.graph.use(lead.use).weight_gradient(trace.sites[lead.use].inputs, bend)
        diagonal = np.einsum("ijhj->ihj", blocks.block(task.matrix, task.matrix)[task.rows])
        diagonal[..., task.channels] += term.reshape(diagonal.shape)[..., task.channels]
    if lead.mixer is not None and lead.mixer in wanted:
        for matrix, term in cross_terms(trace, joint, frozenset([lead.mixer])):
            mixer = trace.graph.use(lead.mixer)
            assert isinstance(mixer, Affine)
            part = blocks.block(task.matrix, matrix)[task.rows, :, mixer.spans[0]]
            diagonal = np.einsum(
                "ijcjk->icjk", part.reshape(*part.shape[:2], -1, lead.units, mixer.units, copy=False)
            )
            diagonal[:, :, task.channels] += term[:, mixer.spans[0]].reshape(diagonal.shape)[
                :, :, task.channels
            ]
