"""H += R(v)^T R(d_v) at a few narrow nodes v: one matrix product in place of many backward passes."""

import numpy as np

from hesscli import threads
from hesscli.arrays import Array, tiles
from hesscli.engine.chunks import Chunk, Wave
from hesscli.engine.exact.blocks import Blocks, Seeds

_STRIP = 192


class Gram:
    """Collects both factors for every weight of some matrices over one wave, as (rows, channels, values)."""

    def __init__(self, wave: Wave, blocks: Blocks, matrices: list[int], nodes: list[int]) -> None:
        self.blocks, self.matrices = blocks, matrices
        stop = 0
        self.columns = {
            (chunk, node): slice(stop, stop := stop + chunk.trace.value(node).size)
            for chunk in wave.chunks
            for node in dict.fromkeys(nodes)
        }
        self.factors = {matrix: np.zeros((2, *blocks.shapes[matrix], stop)) for matrix in matrices}

    def record(
        self, matrix: int, seeds: Seeds, chunk: Chunk, node: int, tangent: Array, cotangent: Array
    ) -> None:
        """Store R(v), and add to R(d_v), for the weights that one task seeded."""
        tangents, cotangents = self.factors[matrix][(slice(None), *seeds, self.columns[chunk, node])]
        tangents[...] = tangent.reshape(tangents.shape)
        cotangents += cotangent.reshape(tangents.shape)

    def add(self, halved: bool = False) -> None:
        """A diagonal block gets its upper triangle; or if `halved`, what its transpose will complete."""
        strips = [
            (first, second, rows)
            for index, first in enumerate(self.matrices)
            for second in self.matrices[index:]
            for rows in tiles(0, len(self.blocks.flat(first, second)), _STRIP)
        ]
        threads.for_each(lambda strip: self._add_strip(*strip, halved), strips)

    def _add_strip(self, first: int, second: int, rows: slice, halved: bool) -> None:
        block = self.blocks.flat(first, second)
        columns = slice(rows.start if first == second else 0, None)
        tangents = self.factors[first][0].reshape(block.shape[0], -1)
        cotangents = self.factors[second][1].reshape(block.shape[1], -1)
        strip = tangents[rows] @ cotangents[columns].T
        if halved and first == second:
            strip[:, : len(strip)] /= 2
        block[rows, columns] += strip
