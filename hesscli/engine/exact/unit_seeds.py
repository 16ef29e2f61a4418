"""Blocks between dense layers, from one tangent for each unit (Bishop 5.93 to 5.95, on any graph).

With R_j the tangent due to unit j of layer l, z a layer's inputs and d the cotangent of its units,

    H[(i, j), (h, k)] = sum_n  z^l_i (z^m_h R_j(d^m_k) + R_j(z^m_h) d^m_k)

for any layer m that is not upstream of l. A layer with several uses sums this over the pairs of them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from hesscli import threads
from hesscli.arrays import Array
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.exact.blocks import Blocks
from hesscli.engine.exact.sample_sums import PackedBlock, add_triple
from hesscli.engine.lead_in import LeadIn, lead_in
from hesscli.engine.passes import ByNode, Trace, pull_back, push_forward
from hesscli.network.ops.weights import matrix_product

# Each chunk adds to the whole matrix once, so it needs enough rows for that to cost little.
_CHUNK_ROWS = 640
_NARROW_VALUES = 1 << 19  # a narrow network takes more rows, or Python would be most of its time
_TANGENT_VALUES = 1 << 20  # in the widest value's tangents
_WORTH_SHARING = 1e7  # multiplications


@dataclass(frozen=True)
class _Task:
    """Some units of one matrix. Tasks own separate parts of the Hessian."""

    matrix: int
    lead_ins: list[LeadIn]  # one for each use
    units: slice  # interleaved with the other tasks', so that their triangles j <= k are equal
    share: slice  # of the matrix's rows, where it has too few units to share out
    packed: PackedBlock
    cost: float


def add_unit_blocks(shard: Shard, blocks: Blocks, matrices: list[int]) -> None:
    graph = shard.graph
    widest = max(max(blocks.shapes[matrix]) for matrix in matrices)
    rows = min(max(_CHUNK_ROWS, _NARROW_VALUES // widest**2), len(shard.data))
    tasks = sorted(
        (task for m in matrices for task in _tasks(shard, blocks, m, rows)), key=lambda task: -task.cost
    )
    uses = sorted(step for matrix in matrices for step in graph.uses[matrix])
    for wave in shard.waves("Hessian", rows):
        wave.run(partial(_add, blocks=blocks, uses=uses), tasks)
    for first, packed in {task.matrix: task.packed for task in tasks}.items():
        # A pair of uses is summed in the rows of the earlier one, which may be below the diagonal.
        for second in blocks.later(first)[1:]:
            if graph.uses[second][0] < graph.uses[first][-1]:
                blocks.flat(first, second)[...] += blocks.flat(second, first).T
        if reused := len(graph.uses[first]) > 1:
            blocks.add_own_transpose(first)
        packed.unpack(blocks.block(first, first), add=reused)


def _tasks(shard: Shard, blocks: Blocks, matrix: int, rows: int) -> list[_Task]:
    graph = shard.graph
    inputs, units = blocks.shapes[matrix]
    widest = max(map(graph.size, graph.downstream(frozenset(graph.uses[matrix]))))
    cost = (
        inputs * units * (sum(prod(blocks.shapes[m]) for m in blocks.later(matrix)) - 0.75 * inputs * units)
    )
    workers = threads.COUNT if cost * rows > _WORTH_SHARING else 1
    count = min(units, -(-units * widest * rows // _TANGENT_VALUES))
    if units < 4 * workers:
        shares = [slice(k, None, workers) for k in range(workers)]
    else:
        shares, count = [slice(None)], min(units, count + -count % workers)
    lead_ins, packed = (
        [lead_in(shard, step) for step in graph.uses[matrix]],
        PackedBlock(inputs, units, count),
    )
    return [
        _Task(matrix, lead_ins, slice(first, None, count), share, packed, cost / count / len(shares))
        for first in range(count)
        for share in shares
    ]


def _add(task: _Task, chunk: Chunk, blocks: Blocks, uses: list[int]) -> None:
    trace = chunk.trace
    for lead in task.lead_ins:
        later = frozenset(uses[uses.index(lead.use) :])
        parts = {
            step: blocks.block(task.matrix, trace.graph.use(step).matrix)[task.share, task.units]
            for step in later
        }
        z = _inputs(trace, lead.use)
        joint = lead.unit_tangents(trace)
        tangents = push_forward(trace, lead.seeds(trace, joint[lead.end], task.units))

        # B_jk = R_j(d^l_k). Where the lead-in only scales each unit, the pass stops at the mixer, and
        # only the pairs k >= j are carried back from there.
        is_plain = trace.graph.size(lead.end) == lead.units
        source = lead.mixer if is_plain and lead.mixer is not None else lead.use
        own, wanted = None, later - {lead.use} | {source}
        for step, cotangent in pull_back(trace, chunk.loss_curvature(tangents), wanted, tangents):
            if step == source:
                own = _flat(cotangent)
            if step in later and step != lead.use:  # z^l_i z^m_h R_j(d^m_k)
                add_triple(parts[step], z[task.share], _inputs(trace, step), _flat(cotangent))

        bend = lead.curvature(trace, joint)
        pairs = _unit_pairs(task, chunk, own, None if source == lead.use else (source, joint[lead.end]), bend)
        task.packed.add(z, pairs, task.units, task.share)

        for step in later:  # z^l_i R_j(z^m_h) d^m_k
            for part, middle, right in _cross_factors(
                trace, lead, task.units, joint, tangents, step, parts[step]
            ):
                add_triple(part, z[task.share], middle, right)


def _unit_pairs(
    task: _Task, chunk: Chunk, cotangents: Array | None, via: tuple[int, Array] | None, bend: Array | None
) -> Array:
    """B_jk for k >= j, from R_j(d) at the use, or at a mixer `via` (its step, the lead-in's slopes).

    `bend` is the lead-in's own curvature, which joins each unit only to itself.
    """
    pairs, by_unit = task.packed.empty_pairs(task.units, len(chunk))
    for index, (j, from_j) in enumerate(by_unit.items()):
        if cotangents is None:
            from_j.fill(0)
        elif via is None:
            from_j[...] = cotangents[index, j:]
        else:
            kernel, slopes = chunk.trace.states[via[0]].matrix[:, 0], _flat(via[1])[0]
            matrix_product(kernel[j : len(slopes)], cotangents[index], out=from_j)
            from_j *= slopes[j:]
        if bend is not None:
            from_j[0] += _flat(bend)[0, j]
    return pairs


def _cross_factors(
    trace: Trace, lead: LeadIn, units: slice, joint: ByNode, tangents: ByNode, step: int, part: Array
) -> Iterator[tuple[Array, Array, Array]]:
    """R_j(z_h) and d_k at one use, as `add_triple` takes them, after the view that they add to."""
    graph = trace.graph
    use, cotangent = graph.affine(step), trace.states[step].cotangent
    if cotangent is None:
        return
    d = use.flat(cotangent)
    if step == lead.mixer:  # R_j(z_h) is zero unless input h belongs to unit j
        for copy, slope in enumerate(lead.by_unit(use.flat(joint[lead.end][0]), 1)):
            own_inputs = part[:, :, copy * lead.units : (copy + 1) * lead.units][:, :, units]
            yield np.einsum("ijjk->ijk", own_inputs)[:, None], slope[units], d[None]
    for span, source in zip(use.spans, graph.nodes[step].inputs, strict=True):
        if source in tangents:
            yield part[:, :, span].swapaxes(2, 3), d, _flat(tangents[source])


def _inputs(trace: Trace, step: int) -> Array:
    """z as (I, N), the bias's ones included."""
    state = trace.states[step]
    return state.once("design", lambda: trace.graph.use(step).design(state.inputs, slice(None))[:, 0])


def _flat(tangent: Array) -> Array:
    return tangent.reshape(len(tangent), -1, tangent.shape[-1])
