"""The matrix while it is being filled: one block for each pair of weight matrices."""

from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from hesscli import threads
from hesscli.arrays import Array, Indices, tiles
from hesscli.engine.chunks import Chunk, ChunkGroup, Shard
from hesscli.engine.compute import Compute

Weights = tuple[slice, slice]  # some rows and channels of a weight matrix


class HessianBlocks:
    """Of the blocks (l, m) and (m, l), the drivers fill the one whose row matrix comes first in `ranking`.

    Each weight matrix has a run of rows in its own (row, channel) order. `finish` moves the few kinds
    that Keras stores differently to their places.
    """

    def __init__(self, shard: Shard, ranking: list[int]) -> None:
        self.graph, self.compute, self.ranking = shard.graph, shard.compute, ranking
        self._tile = self.compute.tile_rows // 3  # a square of this side is transposed within the cache
        positions = self.graph.positions
        stored = sorted(ranking, key=lambda index: positions[index].flat[0])
        stops = accumulate(positions[index].size for index in stored)
        self.spans = {m: slice(stop - positions[m].size, stop) for m, stop in zip(stored, stops, strict=True)}
        self.shapes = {m: (len(positions[m]), positions[m][0].size) for m in ranking}
        self._weight_of_row = np.concatenate([np.empty(0, np.intp), *(positions[m].ravel() for m in stored)])
        self.values = shared_zeros(shard.weights.size, shard.weights.size, self.compute)

    def flat(self, first: int, second: int) -> Array:
        return self.values[self.spans[first], self.spans[second]]

    def block(self, first: int, second: int) -> Array:
        """Return a view as (row i, channel j, row h, channel k)."""
        return self.flat(first, second).reshape(*self.shapes[first], *self.shapes[second], copy=False)

    def later(self, matrix: int) -> list[int]:
        """Return the matrix itself, and those whose block with it lies in its rows."""
        return self.ranking[self.ranking.index(matrix) :]

    def later_uses(self, matrix: int) -> frozenset[int]:
        return frozenset(step for other in self.later(matrix) for step in self.graph.uses[other])

    def add_rows(self, matrix: int, weights: Weights, terms: Iterable[tuple[int, Array]]) -> None:
        """Add terms (other matrix, (T, I, G, J)) to the rows of T of a matrix's weights."""
        for other, term in terms:
            part = self.block(matrix, other)[weights]
            part += term.reshape(part.shape)

    def add_own_transpose(self, matrix: int) -> None:
        """Complete a diagonal block that holds one term of each mirrored pair, without a second copy."""
        block = self.flat(matrix, matrix)

        def add_strip(rows: slice) -> None:
            total = block[rows, rows.start :] + block[rows.start :, rows].T
            block[rows, rows.start :], block[rows.start :, rows] = total, total.T

        threads.parallel_map(add_strip, tiles(0, len(block), self._tile), self.compute.workers)

    def finish(self, symmetric: list[int]) -> Array:
        """Return H, (W, W), mirrored. A diagonal block needs only its upper triangle, unless `symmetric`."""
        strips = [
            (first, second, start)
            for first in self.ranking
            for second in self.later(first)
            if first != second or first not in symmetric
            for start in range(0, len(self.flat(second, first)), self._tile)
        ]
        threads.parallel_map(lambda strip: self._mirror(*strip), strips, self.compute.workers)
        _move_to_places(self.values, self._weight_of_row, self.compute)
        return self.values

    def _mirror(self, first: int, second: int, start: int) -> None:
        rows = slice(start, start + self._tile)
        source, target = self.flat(first, second)[:, rows], self.flat(second, first)[rows]
        for column in range(0, start if first == second else len(source), self._tile):
            target[:, column : column + self._tile] = source[column : column + self._tile].T
        if first == second:
            target[:, rows] = np.triu(source[rows]) + np.triu(source[rows], 1).T


class Gram:
    """H += R(v)^T R(d_v) at a few narrow nodes v: one matrix product in place of many backward passes.

    It collects both factors for some matrices' weights over a group of chunks, as (rows, channels, values).
    """

    def __init__(
        self, group: ChunkGroup, blocks: HessianBlocks, matrices: list[int], nodes: list[int]
    ) -> None:
        self.blocks, self.matrices = blocks, matrices
        stop = 0
        self.columns = {
            (chunk, node): slice(stop, stop := stop + chunk.trace.value(node).size)
            for chunk in group.chunks
            for node in dict.fromkeys(nodes)
        }
        self.factors = {matrix: np.zeros((2, *blocks.shapes[matrix], stop)) for matrix in matrices}

    def record(
        self, matrix: int, weights: Weights, chunk: Chunk, node: int, tangent: Array, cotangent: Array
    ) -> None:
        """Store R(v), and add to R(d_v), for one task's weights."""
        tangents, cotangents = self.factors[matrix][:, *weights, self.columns[chunk, node]]
        tangents[...] = tangent.reshape(tangents.shape)
        cotangents += cotangent.reshape(tangents.shape)

    def add(self, halved: bool = False) -> None:
        """Add it. A diagonal block gets its upper triangle; or if `halved`, what its transpose completes."""
        strips = [
            (first, second, rows)
            for index, first in enumerate(self.matrices)
            for second in self.matrices[index:]
            for rows in tiles(0, len(self.blocks.flat(first, second)), self.blocks.compute.tile_rows // 2)
        ]
        workers = self.blocks.compute.workers
        threads.parallel_map(lambda strip: self._add_strip(*strip, halved), strips, workers)

    def _add_strip(self, first: int, second: int, rows: slice, halved: bool) -> None:
        block = self.blocks.flat(first, second)
        columns = slice(rows.start if first == second else 0, None)
        tangents = self.factors[first][0].reshape(block.shape[0], -1)
        cotangents = self.factors[second][1].reshape(block.shape[1], -1)
        strip = tangents[rows] @ cotangents[columns].T
        if halved and first == second:
            strip[:, : len(strip)] /= 2
        block[rows, columns] += strip


def shared_zeros(rows: int, columns: int, compute: Compute) -> Array:
    """Return zeros whose pages the threads have touched between them, since a first touch is a page fault."""
    values = np.zeros(rows * columns)
    bands = tiles(0, values.size, compute.batch_values)
    threads.parallel_map(lambda band: values[band][::256].fill(0), bands, compute.workers)
    return values.reshape(rows, columns)


def _move_to_places(matrix: Array, weight_of_row: Indices, compute: Compute) -> None:
    """Permute rows and columns in place. The last rows are zero, and stand for weights that nothing uses."""
    size = len(matrix)
    if np.array_equal(weight_of_row, np.arange(len(weight_of_row))):
        return
    places = np.concatenate([weight_of_row, np.delete(np.arange(size), weight_of_row)])
    source, used = np.argsort(places), len(weight_of_row)

    def move_columns(rows: slice) -> None:
        matrix[:used][rows] = matrix[:used][rows].take(source, axis=1)

    def move_rows(columns: slice) -> None:
        matrix[:, columns] = matrix[source, columns]

    threads.parallel_map(move_columns, tiles(0, size, compute.batch_values // size), compute.workers)
    threads.parallel_map(move_rows, tiles(0, size, 4 * compute.batch_values // size), compute.workers)
