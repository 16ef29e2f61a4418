"""Blocks between dense layers, from one tangent for each unit (Bishop 5.93 to 5.95, on any graph).

With R_j the tangent due to unit j of layer l, z a layer's inputs and d the cotangent of its units,

    H[(i, j), (h, k)] = sum_n  z^l_i (z^m_h R_j(d^m_k) + R_j(z^m_h) d^m_k)

for any layer m that is not upstream of l. A layer with several uses sums this over the pairs of them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.channelwise import ChannelwisePrefix, channelwise_prefix
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.exact.blocks import HessianBlocks
from hesscli.engine.exact.sample_sums import PackedBlock, add_triple
from hesscli.engine.passes import Trace, pull_back, push_forward
from hesscli.network.ops.weights import matrix_product

# Each chunk adds to the whole matrix once, so it needs enough rows for that to cost little.
_CHUNK_ROWS = 640
_MIN_SHARED_FLOPS = 1e7  # fewer are done before a second thread has woken


@dataclass(frozen=True)
class _UnitTask:
    """Some units of one matrix. Tasks own separate parts of the Hessian."""

    matrix: int
    prefixes: list[ChannelwisePrefix]  # one for each use
    units: slice  # interleaved with the other tasks', so that their triangles j <= k are equal
    share: slice  # of the matrix's rows, where it has too few units to share out
    packed: PackedBlock
    cost: float


def add_unit_blocks(shard: Shard, blocks: HessianBlocks, matrices: list[int]) -> None:
    """Add the blocks (I, J, H, K) between these dense matrices, which come last in the ranking.

    A task carries tangents (some of the J units, *shape, N). Diagonal blocks come out whole and symmetric.
    """
    graph = shard.graph
    widest = max(max(blocks.shapes[matrix]) for matrix in matrices)
    # A narrow network takes more rows, or Python would be most of its time.
    rows = min(max(_CHUNK_ROWS, 2 * shard.compute.batch_values // widest**2), len(shard.data))
    tasks = [task for matrix in matrices for task in _tasks(shard, blocks, matrix, rows)]
    tasks.sort(key=lambda task: -task.cost)
    uses = sorted(step for matrix in matrices for step in graph.uses[matrix])

    def add(task: _UnitTask, chunk: Chunk) -> None:
        for prefix in task.prefixes:
            _UnitPass(task, chunk, prefix).add(blocks, frozenset(uses[uses.index(prefix.use) :]))

    for group in shard.groups("Hessian", rows):
        group.run(add, tasks)
    for first, packed in {task.matrix: task.packed for task in tasks}.items():
        # A pair of uses is summed in the rows of the earlier one, which may be below the diagonal.
        for second in blocks.later(first)[1:]:
            if graph.uses[second][0] < graph.uses[first][-1]:
                blocks.flat(first, second)[...] += blocks.flat(second, first).T
        if reused := len(graph.uses[first]) > 1:
            blocks.add_own_transpose(first)
        packed.unpack(blocks.block(first, first), add=reused)


def _tasks(shard: Shard, blocks: HessianBlocks, matrix: int, rows: int) -> list[_UnitTask]:
    graph, compute = shard.graph, shard.compute
    inputs, units = blocks.shapes[matrix]
    widest = max(map(graph.size, graph.downstream(frozenset(graph.uses[matrix]))))
    columns = sum(prod(blocks.shapes[m]) for m in blocks.later(matrix))
    cost = inputs * units * (columns - 0.75 * inputs * units)  # only a quarter of its own block is computed
    workers = compute.workers if cost * rows > _MIN_SHARED_FLOPS else 1
    count = min(units, -(-units * widest * rows // compute.chunk_values))  # bounds the widest tangents
    if units < 4 * workers:
        shares = [slice(k, None, workers) for k in range(workers)]
    else:
        shares, count = [slice(None)], min(units, count + -count % workers)
    prefixes = [channelwise_prefix(shard, step) for step in graph.uses[matrix]]
    packed = PackedBlock(inputs, units, count, compute)
    return [
        _UnitTask(matrix, prefixes, slice(first, None, count), share, packed, cost / count / len(shares))
        for first in range(count)
        for share in shares
    ]


class _UnitPass:
    """The tangents R_j of one task's units j, at one use l of their matrix, on one chunk."""

    def __init__(self, task: _UnitTask, chunk: Chunk, prefix: ChannelwisePrefix) -> None:
        self.task, self.chunk, self.trace, self.prefix = task, chunk, chunk.trace, prefix
        self.joint = prefix.unit_tangents(self.trace)
        initial = prefix.separate(self.trace, self.joint[prefix.end], task.units)
        self.tangents = push_forward(self.trace, {prefix.entry: initial})

    def add(self, blocks: HessianBlocks, later: frozenset[int]) -> None:
        """Add the terms with each of the `later` uses m, which include l."""
        task, trace, prefix, tile = self.task, self.trace, self.prefix, self.chunk.compute.tile_rows
        z, rows = _inputs(trace, prefix.use), (task.share, task.units)
        parts = {step: blocks.block(task.matrix, trace.graph.use(step).matrix)[rows] for step in later}

        # B_jk = R_j(d^l_k). Where the prefix only scales each unit, the pass stops at the next linear op,
        # and only the pairs k >= j are carried back from there.
        is_plain = trace.graph.size(prefix.end) == prefix.units
        source = prefix.next_linear if is_plain and prefix.next_linear is not None else prefix.use
        own, wanted = None, later - {prefix.use} | {source}
        from_loss = self.chunk.loss_curvature(self.tangents)
        for step, cotangent in pull_back(trace, from_loss, wanted, self.tangents):
            if step == source:
                own = _flat(cotangent)
            if step in later and step != prefix.use:  # z^l_i z^m_h R_j(d^m_k)
                add_triple(parts[step], z[task.share], _inputs(trace, step), _flat(cotangent), tile)
        task.packed.add(z, self._unit_pairs(source, own), task.units, task.share)

        for step in later:  # z^l_i R_j(z^m_h) d^m_k
            for part, middle, right in self._cross_factors(step, parts[step]):
                add_triple(part, z[task.share], middle, right, tile)

    def _unit_pairs(self, source: int, cotangents: Array | None) -> Array:
        """Return B_jk for k >= j, (pairs, N), from R_j(d) at the `source`: the use, or the next linear op."""
        pairs, by_unit = self.task.packed.empty_pairs(self.task.units, len(self.chunk))
        curvature = self.prefix.curvature(self.trace, self.joint)  # it joins each unit only to itself
        for index, (j, from_j) in enumerate(by_unit.items()):
            if cotangents is None:
                from_j.fill(0)
            elif source == self.prefix.use:
                from_j[...] = cotangents[index, j:]
            else:
                kernel = self.trace.states[source].matrix[j : self.prefix.units, 0]
                matrix_product(kernel, cotangents[index], out=from_j)
                from_j *= _flat(self.joint[self.prefix.end])[0, j:]
            if curvature is not None:
                from_j[0] += _flat(curvature)[0, j]
        return pairs

    def _cross_factors(self, step: int, part: Array) -> Iterator[tuple[Array, Array, Array]]:
        """Yield a view of the block, then R_j(z_h) and d_k at one use, as `add_triple` takes them."""
        graph, prefix, units = self.trace.graph, self.prefix, self.task.units
        use, cotangent = graph.affine(step), self.trace.states[step].cotangent
        if cotangent is None:
            return
        d = use.flat(cotangent)
        if step == prefix.next_linear:  # R_j(z_h) is zero unless input h belongs to unit j
            for copy, derivative in enumerate(prefix.by_unit(use.flat(self.joint[prefix.end][0]), 1)):
                own_inputs = part[:, :, copy * prefix.units : (copy + 1) * prefix.units][:, :, units]
                yield np.einsum("ijjk->ijk", own_inputs)[:, None], derivative[units], d[None]
        for span, source in zip(use.spans, graph.nodes[step].inputs, strict=True):
            if source in self.tangents:
                yield part[:, :, span].swapaxes(2, 3), d, _flat(self.tangents[source])


def _inputs(trace: Trace, step: int) -> Array:
    """Return z as (I, N), the bias's ones included."""
    state = trace.states[step]
    return state.once("design", lambda: trace.graph.use(step).design(state.inputs, slice(None))[:, 0])


def _flat(tangent: Array) -> Array:
    return tangent.reshape(len(tangent), -1, tangent.shape[-1])
