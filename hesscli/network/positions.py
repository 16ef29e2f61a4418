"""Where a weight matrix lies among the flat weights, held as a few strides in place of an index for each."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array, Indices, Shape, namespace


class StridedBlock(NamedTuple):
    """Entry (i, j, ...) is weight `start + i * strides[0] + j * strides[1] + ...`. No two are the same."""

    start: int
    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, view: Indices) -> "StridedBlock":
        """Return the block for a view of the numbers 0, 1, 2, ..."""
        view = view.squeeze()
        return cls(int(view.flat[0]), view.shape, tuple(step // view.itemsize for step in view.strides))

    @property
    def stop(self) -> int:
        return (
            self.start
            + 1
            + sum(max((n - 1) * step, 0) for n, step in zip(self.shape, self.strides, strict=True))
        )

    def within(self, flat: Array) -> Array:
        """Return the view (..., *shape) of (..., W)."""
        *lead, step = flat.strides
        strides = (*lead, *(step * stride for stride in self.strides))
        shape = (*flat.shape[:-1], *self.shape)
        return namespace(flat).lib.stride_tricks.as_strided(flat[..., self.start :], shape, strides)

    def indices(self) -> Indices:
        steps = (
            along * stride
            for along, stride in zip(np.indices(self.shape, sparse=True), self.strides, strict=True)
        )
        return np.asarray(sum(steps, self.start))


@dataclass(frozen=True)
class StridedPositions:
    """Blocks above one another, as (rows, groups, units)."""

    blocks: tuple[StridedBlock, ...]
    shape: Shape

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def stop(self) -> int:
        """One more than its last position."""
        return max(block.stop for block in self.blocks)

    def indices(self) -> Indices:
        return np.concatenate([block.indices().ravel() for block in self.blocks]).reshape(self.shape)

    @property
    def span(self) -> slice | None:
        """Its slice of the flat weights, if it lies there in its own order."""
        stop = start = self.blocks[0].start
        for block in self.blocks:
            axes = enumerate(zip(block.shape, block.strides, strict=True))
            if block.start != stop or any(
                n > 1 and step != prod(block.shape[k + 1 :]) for k, (n, step) in axes
            ):
                return None
            stop += prod(block.shape)
        return slice(start, stop)

    @property
    def is_transposed(self) -> bool:
        """Whether a dense kernel lies unit by unit, as torch stores it."""
        first = self.blocks[0]
        return len(first.shape) == 2 and first.strides[0] == 1 and self.shape[1] == 1

    def gathered(self, flat: Array) -> Array:
        """Return the matrix (..., rows, groups, units) of (..., W): if it is one block, perhaps as a view."""
        lead, first = flat.shape[:-1], self.blocks[0]
        if len(self.blocks) == 1:
            return first.within(flat).reshape(*lead, *self.shape)
        rows, columns = self.shape[0], prod(self.shape[1:])
        if self.is_transposed:  # and so it stays
            matrix = np.empty((*lead, columns, rows), flat.dtype, like=flat).mT
        else:
            matrix = np.empty((*lead, rows, columns), flat.dtype, like=flat)
        for block, part in self._parts(matrix):
            part[...] = block.within(flat)
        return matrix.reshape(*lead, *self.shape)

    def add_into(self, flat: Array, values: Array) -> None:
        """Add (..., rows, groups, units) to its places in (..., W)."""
        for block, part in self._parts(values.reshape(*values.shape[:-2], -1)):
            places = block.within(flat)
            places += part

    def _parts(self, matrix: Array) -> Iterator[tuple[StridedBlock, Array]]:
        """Yield each block with its rows of (..., rows, columns), as a view of its own shape."""
        stop = 0
        for block in self.blocks:
            rows = slice(stop, stop := stop + prod(block.shape) // matrix.shape[-1])
            yield block, matrix[..., rows, :].reshape((*matrix.shape[:-2], *block.shape))
