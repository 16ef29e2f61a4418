"""Sums over samples of three factors, as large matrix products. A dense Hessian spends its time here.

Two of the factors are multiplied out, a tile at a time, and BLAS takes the third. Writing a value costs
as much as some thirty of BLAS's operations, so the two smallest are the ones multiplied out.
"""

from itertools import pairwise

import numpy as np

from hesscli import threads
from hesscli.arrays import Array, tiles
from hesscli.engine.compute import Compute
from hesscli.engine.exact.blocks import shared_zeros


def add_triple(total: Array, left: Array, middle: Array, right: Array, tile_rows: int) -> None:
    """Add to `total` in place: total[i, j, h, k] += sum_n left[i, n] middle[h, n] right[j, k, n]."""
    (units, columns, samples), flat_right = right.shape, right.reshape(-1, right.shape[-1])
    if len(left) < len(middle) > len(flat_right):
        total, left, middle = total.swapaxes(0, 2), middle, left
    if len(left) > max(len(middle), len(flat_right)):
        for some in tiles(0, units, tile_rows // (len(middle) * columns)):
            outer = middle[:, None] * right[some, None]  # (j, h, k, n)
            part = total[:, some]
            part += (left @ outer.reshape(-1, samples).T).reshape(part.shape)
        return
    for rows in tiles(0, len(left), tile_rows // len(middle)):
        outer = left[rows, None] * middle  # (i, h, n)
        part = total[rows].transpose(0, 2, 1, 3)
        if part.strides[1] < part.strides[3]:  # let the sum run along the axis that is contiguous in `total`
            part = part.transpose(2, 3, 0, 1)
            part += (flat_right @ outer.reshape(-1, samples).T).reshape(part.shape)
        else:
            part += (outer.reshape(-1, samples) @ flat_right.T).reshape(part.shape)


class PackedBlock:
    """H[i, j, h, k] = sum_n z_i z_h B_jk is symmetric in (i, h) and in (j, k): a quarter holds all of it.

    Rows are the pairs i <= h in order. Columns are the pairs j <= k, with the units j dealt out in turn to
    some groups, each of which is known by its slice of the units and has its own run of columns.
    """

    def __init__(self, inputs: int, units: int, groups: int, compute: Compute) -> None:
        self.inputs, self.units, self.compute = inputs, range(units), compute
        self.row_starts = [i * inputs - i * (i - 1) // 2 for i in range(inputs + 1)]
        self.column_of = np.empty((units, units), np.intp)
        self.group_starts = [0]
        stop = 0
        for group in range(groups):
            for j in range(group, units, groups):
                self.column_of[j, j:] = self.column_of[j:, j] = np.arange(stop, stop := stop + units - j)
            self.group_starts.append(stop)
        self.values = shared_zeros(self.row_starts[-1], stop, compute)

    def empty_pairs(self, group: slice, samples: int) -> tuple[Array, dict[int, Array]]:
        """Return room for one group's B as (pairs, N), and by unit j the view of it that holds k >= j."""
        start, stop = self.group_starts[group.start : group.start + 2]
        pairs, firsts = np.empty((stop - start, samples)), (self.column_of.diagonal() - start).tolist()
        return pairs, {j: pairs[firsts[j] :][: len(self.units) - j] for j in self.units[group]}

    def add(self, z: Array, pairs: Array, group: slice, share: slice) -> None:
        """Add a chunk, for z (I, N) and one group's B (pairs, N), on a share of the row tiles."""
        total, starts = self.values[:, self.group_starts[group.start] :][:, : len(pairs)], self.row_starts
        tile_rows = self.compute.tile_rows
        if 3 * len(pairs) < self.inputs:  # few units and many inputs: multiply out z_i B_jk, not z_i z_h
            for rows in tiles(0, self.inputs, min(tile_rows // len(pairs), self.inputs // 8))[share]:
                outer = (z[rows, None] * pairs).reshape(-1, z.shape[1])
                sums = (z[rows.start :] @ outer.T).reshape(-1, rows.stop - rows.start, len(pairs))
                for offset, i in enumerate(range(rows.start, rows.stop)):
                    total[starts[i] : starts[i + 1]] += sums[offset:, offset]
            return
        count = min(self.inputs, -(-starts[-1] // tile_rows))
        cuts = np.searchsorted(starts, np.linspace(0, starts[-1], count + 1)).tolist()
        for first, last in list(pairwise(cuts))[share]:
            outer = np.empty((starts[last] - starts[first], z.shape[1]))
            for i in range(first, last):
                np.multiply(z[i], z[i:], out=outer[starts[i] - starts[first] : starts[i + 1] - starts[first]])
            total[starts[first] : starts[last]] += outer @ pairs.T

    def unpack(self, block: Array, add: bool = False) -> None:
        """Write these sums to a whole (I, J, I, J) block, or add them to what it holds."""

        def unpack_row(i: int) -> None:
            squares = self.values[self.row_starts[i] : self.row_starts[i + 1]].take(self.column_of, axis=1)
            in_row, in_column = (block[i, :, i:], squares.swapaxes(0, 1)), (block[i + 1 :, :, i], squares[1:])
            for part, sums in (in_row, in_column):
                part[...] = part + sums if add else sums

        threads.parallel_map(unpack_row, range(self.inputs), self.compute.workers)
