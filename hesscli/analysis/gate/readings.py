"""What the ladders have shown of each block."""

from dataclasses import dataclass

import numpy as np

from hesscli.analysis.gate.ladder import Ladder, Status, nan_as_inf, tensor_starts
from hesscli.analysis.gate.settings import METHODS, Method
from hesscli.arrays import Array
from hesscli.network.layout import Layout

Block = tuple[int, int]  # two tensors, by their places in the layout


@dataclass(frozen=True)
class Blocks:
    """A verdict on each pair of tensors, or for a gradient on each tensor."""

    statuses: Array  # of `Status`; symmetric
    errors: Array  # the miss, over the block's largest value

    def having(self, status: Status) -> list[Block]:
        found = self.statuses == status
        return [(int(at[0]), int(at[-1])) for at in np.argwhere(np.triu(found) if found.ndim == 2 else found)]

    @property
    def is_wrong(self) -> bool:
        return bool((self.statuses == Status.WRONG).any())

    @property
    def is_inconclusive(self) -> bool:
        return self.statuses.max() < Status.CONFIRMED and bool((self.statuses == Status.UNRESOLVED).any())

    @property
    def worst(self) -> Block:
        """The largest error among the wrong blocks, or else among the confirmed ones."""
        errors = np.where(self.statuses == self.statuses.max(), self.errors, -1)
        at = np.unravel_index(errors.argmax(), errors.shape)
        return int(at[0]), int(at[-1])

    def error(self, block: Block) -> float:
        return float(self.errors[block[: self.errors.ndim]])


class Readings:
    def __init__(self, layout: Layout) -> None:
        self.starts = tensor_starts(layout)
        shape = (len(self.starts), len(self.starts))
        self._statuses = {method: np.zeros(shape, int) for method in METHODS}
        self._errors = {method: np.zeros(shape) for method in METHODS}
        self._doubts = np.full(shape, np.inf)
        self.worst_rows: dict[Block, int] = {}  # of wrong blocks: the weight whose row missed most

    def add_column(
        self, method: Method, ladder: Ladder, statuses: Array, columns: slice, only: Array | None = None
    ) -> None:
        """A direction within some tensors, read in the rows of every tensor, or `only` of some."""
        rows = np.arange(len(self.starts)) if only is None else np.flatnonzero(only)
        self._add(method, (rows, columns), statuses[rows, None], _errors(ladder)[rows, None])
        if only is None:
            self._doubts[:, columns] = np.minimum(self._doubts[:, columns], ladder.doubts[:, None])
        for row in np.flatnonzero(statuses == Status.WRONG):
            misses = np.split(np.abs(ladder.values[ladder.best[row]] - ladder.expected), self.starts[1:])[row]
            for column in range(columns.start, columns.stop):
                self.worst_rows[int(row), column] = int(self.starts[row] + misses.argmax())

    def add_block(self, method: Method, ladder: Ladder, status: int, rows: slice, columns: slice) -> None:
        self._add(method, (rows, columns), np.array(status), _errors(ladder))
        self._doubts[rows, columns] = np.minimum(self._doubts[rows, columns], ladder.doubts)

    def blocks(self, *methods: Method) -> Blocks:
        statuses = np.max([self._statuses[method] for method in methods], axis=0)
        errors = np.max([(self._statuses[m] == statuses) * self._errors[m] for m in methods], axis=0)
        both = np.maximum(statuses, statuses.T)
        errors = (statuses == both) * errors
        # A direction across several tensors blames them all; the block at fault is blamed from both sides.
        sides = (statuses == both).astype(int) + (both == statuses.T)
        return Blocks(
            both, np.where(both == Status.WRONG, (errors + errors.T) / 2, (errors + errors.T) / sides)
        )

    @property
    def doubts(self) -> Array:
        return np.minimum(self._doubts, self._doubts.T)

    def _add(self, method: Method, at: tuple[Array | slice, slice], statuses: Array, errors: Array) -> None:
        """A block keeps its highest status, and the largest error among the readings that gave it."""
        known, known_errors = self._statuses[method][at], self._errors[method][at]
        highest = np.maximum(known, statuses)
        self._errors[method][at] = np.maximum(
            (known == highest) * known_errors, (statuses == highest) * errors
        )
        self._statuses[method][at] = highest


def _errors(ladder: Ladder) -> Array:
    misses, scales = ladder.at_best(ladder.misses), np.maximum(ladder.scales, ladder.at_best(ladder.sizes))
    return np.where(misses == 0, 0, np.minimum(nan_as_inf(misses / scales), 2))
