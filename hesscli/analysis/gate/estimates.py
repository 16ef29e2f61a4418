"""The three methods' matrices, whole or at a sample of the weights, and the discrepancies between them."""

from dataclasses import dataclass

import numpy as np

from hesscli.analysis.gate.ladder import nan_as_inf
from hesscli.analysis.gate.settings import Method
from hesscli.arrays import Array, Indices
from hesscli.engine.differences.directions import four_pass_differences, gradient_differences
from hesscli.engine.differences.four_pass import four_pass_hessian
from hesscli.engine.differences.gradient import gradient_difference_hessian
from hesscli.engine.objective import Objective

Entry = tuple[int, int]  # two weights, by their positions


@dataclass(frozen=True)
class Estimate:
    """Some rows and columns of a Hessian, each in ascending order."""

    rows: Indices
    columns: Indices
    values: Array

    @classmethod
    def whole(cls, matrix: Array) -> "Estimate":
        return cls(np.arange(len(matrix)), np.arange(len(matrix)), matrix)

    def at(self, rows: Indices, columns: Indices) -> Array:
        if (len(rows), len(columns)) == self.values.shape:
            return self.values
        return self.values[np.ix_(self.rows.searchsorted(rows), self.columns.searchsorted(columns))]

    def misses(self, other: "Estimate") -> "Estimate":
        """|self - other| on the entries that both have."""
        rows, columns = min(self.rows, other.rows, key=len), min(self.columns, other.columns, key=len)
        return Estimate(rows, columns, nan_as_inf(np.abs(self.at(rows, columns) - other.at(rows, columns))))

    def transposed(self) -> "Estimate":
        return Estimate(self.columns, self.rows, self.values.T)

    def largest(
        self, rows: slice = slice(0, None), columns: slice = slice(0, None)
    ) -> tuple[float, Entry] | None:
        """The largest value and its place, among some weights. None if it has no entry there."""
        kept = [_within(self.rows, rows), _within(self.columns, columns)]
        values = self.values[kept[0], kept[1]]
        if not values.size:
            return None
        row, column = np.unravel_index(values.argmax(), values.shape)
        return float(values[row, column]), (int(self.rows[kept[0]][row]), int(self.columns[kept[1]][column]))


@dataclass(frozen=True)
class Discrepancy:
    first: str
    second: str
    absolute: float
    relative: float  # to the exact matrix's largest entry
    entry: Entry
    entries: int  # how many were compared

    @classmethod
    def of(cls, first: str, second: str, misses: Estimate, scale: float) -> "Discrepancy":
        found = misses.largest()
        assert found is not None
        absolute, entry = found
        return cls(first, second, absolute, relative(absolute, scale), entry, misses.values.size)


def largest_magnitude(values: Array) -> float:
    return float(max(values.max(), -values.min()))


def relative(miss: float, scale: float) -> float:
    """Where the matrix is zero there is nothing to divide by, and the miss stands as it is."""
    return miss / scale if scale else miss


def whole_estimate(objective: Objective, method: Method, steps: Array) -> Estimate:
    form = four_pass_hessian if method == "four-pass" else gradient_difference_hessian
    return Estimate.whole(form(objective, steps))


def sampled_estimate(objective: Objective, method: Method, steps: Array, weights: Indices) -> Estimate:
    """Some weights' whole rows by gradient differences, or their entries with one another by four-pass."""
    shifts, sizes = unit_vectors(weights, objective.size) * steps, steps[weights]
    if method == "gradient":
        return Estimate(
            weights, np.arange(objective.size), gradient_differences(objective, shifts) / sizes[:, None]
        )
    values = np.empty((len(weights), len(weights)))
    for row, shift in enumerate(shifts):
        differences = four_pass_differences(
            objective, np.broadcast_to(shift, shifts[row:].shape), shifts[row:]
        )
        values[row, row:] = values[row:, row] = differences / sizes[row] / sizes[row:]
    return Estimate(weights, weights, values)


def unit_vectors(weights: Indices, size: int) -> Array:
    return (weights[:, None] == np.arange(size)).astype(np.float64)


def _within(positions: Indices, span: slice) -> slice:
    return slice(positions.searchsorted(span.start), span.stop and positions.searchsorted(span.stop))
