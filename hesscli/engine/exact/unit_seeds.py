"""Blocks between dense layers that a sample uses once, from one tangent for each unit (Bishop 5.93 to 5.95).

With R_j the tangent due to unit j of layer l, z a layer's inputs and d the cotangent of its units,

    H[(i, j), (h, k)] = sum_n  z^l_i (z^m_h R_j(d^m_k) + R_j(z^m_h) d^m_k)

for any layer m that is not upstream of l.
"""

from dataclasses import dataclass

import numpy as np

from hesscli import threads
from hesscli.arrays import Array
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.exact.blocks import Blocks
from hesscli.engine.exact.sample_sums import PackedBlock, add_triple
from hesscli.engine.lead_in import LeadIn, lead_in
from hesscli.engine.passes import pull_back, push_forward
from hesscli.network.graph import Graph
from hesscli.network.ops.weights import Affine

# Each chunk adds to the whole matrix once, so it needs enough rows for that to cost little.
_CHUNK_ROWS = 512
_TANGENT_VALUES = 1 << 20


def used_once(graph: Graph) -> list[int]:
    """The dense matrices that each sample meets once, in the order that it meets them."""
    return [matrix for matrix, uses in graph.uses.items() if len(uses) == 1 and graph.is_dense(uses[0])]


@dataclass(frozen=True)
class _Task:
    """Some units of one layer. Tasks own separate parts of the matrix."""

    matrix: int
    lead_in: LeadIn
    units: range  # interleaved with the other tasks', so that the triangles j <= k are equal
    share: slice  # of the layer's input rows, where it has too few units to share out
    cost: float


def add_unit_blocks(shard: Shard, blocks: Blocks, matrices: list[int], gauss_newton: bool) -> None:
    rows = min(_CHUNK_ROWS, len(shard.data))
    tasks = [task for matrix in matrices for task in _tasks(shard, blocks, matrix, rows)]
    packed = {
        matrix: PackedBlock(
            *blocks.shapes[matrix], list(dict.fromkeys(t.units for t in tasks if t.matrix == matrix))
        )
        for matrix in matrices
    }
    tasks.sort(key=lambda task: -task.cost)
    for wave in shard.waves("Hessian", rows):
        wave.run(lambda task, chunk: _add(task, chunk, blocks, packed[task.matrix], gauss_newton), tasks)
    for matrix in matrices:
        packed.pop(matrix).unpack(blocks.block(matrix, matrix))


def _tasks(shard: Shard, blocks: Blocks, matrix: int, rows: int) -> list[_Task]:
    graph = shard.graph
    (step,) = graph.uses[matrix]
    inputs, units = blocks.shapes[matrix]
    lead = lead_in(shard, step)
    widest = max(map(graph.size, graph.downstream(frozenset([step]))))
    columns = (
        sum(int(np.prod(blocks.shapes[other])) for other in blocks.later(matrix)) - 0.75 * inputs * units
    )
    cost = inputs * units * columns
    count = min(units, -(-units * widest * rows // _TANGENT_VALUES))
    workers = threads.COUNT if cost * rows > 1e7 else 1
    if units < 4 * workers:
        shares = [slice(k, None, workers) for k in range(workers)]
    else:
        shares, count = [slice(None)], min(units, count + -count % workers)
    return [
        _Task(matrix, lead, range(first, units, count), share, cost / count / len(shares))
        for first in range(count)
        for share in shares
    ]


def _add(task: _Task, chunk: Chunk, blocks: Blocks, packed: PackedBlock, gauss_newton: bool) -> None:
    trace, lead = chunk.trace, task.lead_in
    graph, units = trace.graph, slice(task.units.start, None, task.units.step)
    later = {graph.uses[matrix][0]: matrix for matrix in blocks.later(task.matrix)}

    def inputs_of(step: int) -> Array:
        use, site = graph.use(step), trace.sites[step]
        return site.once("design", lambda: use.design(site.inputs, slice(None))[:, 0])

    def part_of(step: int) -> Array:
        return blocks.block(task.matrix, later[step])[task.share, units]

    z = inputs_of(lead.use)
    joint = push_forward(trace, {lead.use: np.ones((1, *trace.value(lead.use).shape))}, lead.steps)
    tangents = push_forward(trace, lead.seeds(trace, joint[lead.end], units))
    curved = None if gauss_newton else tangents

    own = None
    for step, cotangent in pull_back(trace, chunk.loss_curvature(tangents), frozenset(later), curved):
        if step == lead.use:
            own = cotangent.reshape(len(task.units), -1, len(chunk))
        elif step in later:  # z^l_i z^m_h R_j(d^m_k)
            add_triple(
                part_of(step),
                z[task.share],
                inputs_of(step),
                cotangent.reshape(len(task.units), -1, len(chunk)),
            )

    if own is None:
        pairs = np.zeros((sum(lead.units - j for j in task.units), len(chunk)))
    else:
        pairs = np.concatenate([own[index, j:] for index, j in enumerate(task.units)])
    if not gauss_newton and (bend := lead.curvature(trace, joint)) is not None:
        pairs[packed.column_of.diagonal()[units] - packed.columns[task.units].start] += bend.reshape(
            -1, len(chunk)
        )[units]
    packed.add(z, pairs, task.units, task.share)

    for step in () if gauss_newton else later:  # z^l_i R_j(z^m_h) d^m_k
        use, d = graph.use(step), trace.sites[step].cotangent
        assert isinstance(use, Affine)
        if d is None:
            continue
        if step == lead.mixer:  # R_j(z_h) is zero unless h belongs to unit j
            slopes = lead.by_unit(use.flat(joint[lead.end][0]), 1)[:, units]
            for copy, slope in enumerate(slopes):
                diagonal = np.einsum(
                    "ijjk->ijk", part_of(step)[:, :, copy * lead.units :][:, :, : lead.units][:, :, units]
                )
                add_triple(diagonal[:, None], z[task.share], slope, use.flat(d)[None])
        for span, source in zip(use.spans, graph.nodes[step].inputs, strict=True):
            if source in tangents:
                add_triple(
                    part_of(step)[:, :, span].swapaxes(2, 3),
                    z[task.share],
                    use.flat(d),
                    use.flat(tangents[source]),
                )
