"""The matrix while it is being filled: one block for each pair of weight matrices."""

from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from hesscli import threads
from hesscli.arrays import Array, Indices, tiles
from hesscli.network.graph import Graph

Seeds = tuple[slice, slice]  # some rows and channels of a weight matrix

_TILE = 128  # a square of this side is transposed within the cache
_BAND_VALUES = 1 << 18


class Blocks:
    """Of the blocks (l, m) and (m, l), the drivers fill the one whose row matrix comes first in `ranking`.

    Each weight matrix has a run of rows in its own (row, channel) order. `finish` moves the few kinds
    that Keras stores differently to their places.
    """

    def __init__(self, graph: Graph, size: int, ranking: list[int]) -> None:
        self.graph, self.ranking = graph, ranking
        positions = {index: p for index in ranking if (p := graph.matrices[index].positions) is not None}
        stored = sorted(ranking, key=lambda index: positions[index].flat[0])
        stops = accumulate(positions[index].size for index in stored)
        self.spans = {m: slice(stop - positions[m].size, stop) for m, stop in zip(stored, stops, strict=True)}
        self.shapes = {m: (len(positions[m]), positions[m][0].size) for m in ranking}
        self._weight_of_row = np.concatenate([np.empty(0, np.intp), *(positions[m].ravel() for m in stored)])
        self.values = shared_zeros(size, size)

    def flat(self, first: int, second: int) -> Array:
        return self.values[self.spans[first], self.spans[second]]

    def block(self, first: int, second: int) -> Array:
        """A view as (row i, channel j, row h, channel k)."""
        return self.flat(first, second).reshape(*self.shapes[first], *self.shapes[second], copy=False)

    def later(self, matrix: int) -> list[int]:
        """The matrix itself, and those whose block with it lies in its rows."""
        return self.ranking[self.ranking.index(matrix) :]

    def later_uses(self, matrix: int) -> frozenset[int]:
        return frozenset(step for other in self.later(matrix) for step in self.graph.uses[other])

    def add_rows(self, matrix: int, seeds: Seeds, terms: Iterable[tuple[int, Array]]) -> None:
        """Add terms (other matrix, (T, I, G, J)) to the rows of the T seeded weights."""
        for other, term in terms:
            part = self.block(matrix, other)[seeds]
            part += term.reshape(part.shape)

    def add_own_transpose(self, matrix: int) -> None:
        """Complete a diagonal block that holds one term of each mirrored pair, without a second copy."""
        block = self.flat(matrix, matrix)

        def add_strip(rows: slice) -> None:
            total = block[rows, rows.start :] + block[rows.start :, rows].T
            block[rows, rows.start :], block[rows.start :, rows] = total, total.T

        threads.for_each(add_strip, tiles(0, len(block), _TILE))

    def finish(self, symmetric: list[int]) -> Array:
        """Mirror the blocks. A diagonal one needs only its upper triangle, unless listed as `symmetric`."""
        strips = [
            (first, second, start)
            for first in self.ranking
            for second in self.later(first)
            if first != second or first not in symmetric
            for start in range(0, len(self.flat(second, first)), _TILE)
        ]
        threads.for_each(lambda strip: self._mirror(*strip), strips)
        _move_to_places(self.values, self._weight_of_row)
        return self.values

    def _mirror(self, first: int, second: int, start: int) -> None:
        rows = slice(start, start + _TILE)
        source, target = self.flat(first, second)[:, rows], self.flat(second, first)[rows]
        for column in range(0, start if first == second else len(source), _TILE):
            target[:, column : column + _TILE] = source[column : column + _TILE].T
        if first == second:
            target[:, rows] = np.triu(source[rows]) + np.triu(source[rows], 1).T


def shared_zeros(rows: int, columns: int) -> Array:
    """Zeros whose pages the threads have already touched between them, since a first touch is dear."""
    values = np.zeros(rows * columns)
    starts = range(0, values.size, _BAND_VALUES)
    threads.for_each(lambda start: values[start : start + _BAND_VALUES : 256].fill(0), starts)
    return values.reshape(rows, columns)


def _move_to_places(matrix: Array, weight_of_row: Indices) -> None:
    """Permute rows and columns in place. The last rows are zero, and stand for weights that nothing uses."""
    size = len(matrix)
    if np.array_equal(weight_of_row, np.arange(len(weight_of_row))):
        return
    places = np.concatenate([weight_of_row, np.setdiff1d(np.arange(size), weight_of_row)])
    source, used = np.argsort(places), len(weight_of_row)

    def move_columns(rows: slice) -> None:
        matrix[:used][rows] = matrix[:used][rows].take(source, axis=1)

    def move_rows(columns: slice) -> None:
        matrix[:, columns] = matrix[source, columns]

    threads.for_each(move_columns, tiles(0, size, _BAND_VALUES // size))
    threads.for_each(move_rows, tiles(0, size, 4 * _BAND_VALUES // size))
