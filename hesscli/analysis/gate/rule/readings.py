"""What the ladders have shown of each block."""

import numpy as np

from hesscli.analysis.gate.blocks import Block, Blocks, Status, tensor_starts
from hesscli.analysis.gate.outcomes import nan_as_inf
from hesscli.analysis.gate.rule.ladder import Ladder
from hesscli.analysis.gate.settings import METHODS, Method
from hesscli.arrays import Array
from hesscli.network.layout import Layout


class Readings:
    """For each method and block, the highest status that any ladder gave, and its error."""

    def __init__(self, layout: Layout) -> None:
        self.starts = tensor_starts(layout)
        self._labels = [tensor.label for tensor in layout.tensors]
        shape = (len(self.starts), len(self.starts))
        self._statuses = {method: np.zeros(shape, int) for method in METHODS}
        self._errors = {method: np.zeros(shape) for method in METHODS}
        self._doubts = np.full(shape, np.inf)
        self.is_sample = False
        self.worst_rows: dict[Block, int] = {}  # of wrong blocks: the weight whose row missed most

    def add_column(
        self, method: Method, ladder: Ladder, statuses: Array, columns: slice, only_wrong: bool = False
    ) -> None:
        """A direction within some tensors, read in the rows of every tensor."""
        rows = np.flatnonzero(statuses == Status.WRONG) if only_wrong else np.arange(len(statuses))
        separated = statuses if _is_one(columns) else _as_grouped(statuses)
        self._add(method, (rows, columns), separated[rows, None], _errors(ladder)[rows, None])
        if not only_wrong:
            self._doubts[:, columns] = np.minimum(self._doubts[:, columns], ladder.doubts[:, None])
        for row in np.flatnonzero(statuses == Status.WRONG):
            misses = np.split(np.abs(ladder.values[ladder.best[row]] - ladder.expected), self.starts[1:])[row]
            for column in range(columns.start, columns.stop):
                self.worst_rows[int(row), column] = int(self.starts[row] + misses.argmax())

    def add_block(self, method: Method, ladder: Ladder, status: int, rows: slice, columns: slice) -> None:
        separated = np.array(status) if _is_one(rows) and _is_one(columns) else _as_grouped(np.array(status))
        self._add(method, (rows, columns), separated, _errors(ladder))
        self._doubts[rows, columns] = np.minimum(self._doubts[rows, columns], ladder.doubts)

    def add_faults(self, other: "Readings") -> None:
        """Take over the wrong blocks of readings on some of the same tensors."""
        places = [self._labels.index(label) for label in other._labels]
        for method in METHODS:
            wrong = np.where(other._statuses[method] == Status.WRONG, Status.WRONG, Status.UNRESOLVED)
            errors = np.where(wrong, other._errors[method], 0)
            self._add(method, np.ix_(places, places), wrong, errors)

    def blocks(self, *methods: Method) -> Blocks:
        """The verdict of these methods together, with each block read from both sides."""
        statuses = np.max([self._statuses[method] for method in methods], axis=0)
        errors = np.max([(self._statuses[m] == statuses) * self._errors[m] for m in methods], axis=0)
        highest = np.maximum(statuses, statuses.T)
        decisive = (statuses == highest).astype(int)  # the sides that gave a block its status
        # A direction across several tensors blames them all, so blame from one side alone counts half.
        sides = np.where(highest == Status.WRONG, 2, decisive + decisive.T)
        errors *= decisive
        if self.is_sample:
            highest = np.where(highest == Status.ZERO, Status.ZERO_ON_SAMPLE, highest)
        return Blocks(highest, (errors + errors.T) / sides)

    @property
    def doubts(self) -> Array:
        """How far each block may be from the truth."""
        return np.minimum(self._doubts, self._doubts.T)

    def _add(self, method: Method, at: tuple[Array | slice, ...], statuses: Array, errors: Array) -> None:
        """A block keeps its highest status, and the largest error among the readings that gave it."""
        known, known_errors = self._statuses[method][at], self._errors[method][at]
        highest = np.maximum(known, statuses)
        self._errors[method][at] = np.maximum(
            (known == highest) * known_errors, (statuses == highest) * errors
        )
        self._statuses[method][at] = highest


def _is_one(tensors: slice) -> bool:
    return tensors.stop - tensors.start == 1


def _as_grouped(statuses: Array) -> Array:
    """A sum over several blocks confirms none of them. If it is exactly zero, so is each."""
    return np.where(statuses == Status.CONFIRMED, Status.GROUPED, statuses)


def _errors(ladder: Ladder) -> Array:
    misses, scales = ladder.at_best(ladder.misses), np.maximum(ladder.scales, ladder.at_best(ladder.sizes))
    return np.where(misses == 0, 0, np.minimum(nan_as_inf(misses / scales), 2))
