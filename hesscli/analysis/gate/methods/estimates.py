"""The three methods' matrices, whole or at a sample of the weights."""

from dataclasses import dataclass

import numpy as np

from hesscli.analysis.gate.blocks import Entry, place_of_largest
from hesscli.analysis.gate.outcomes import nan_as_inf
from hesscli.analysis.gate.settings import Method
from hesscli.arrays import Array, Indices, short_repr
from hesscli.engine.differences.directions import four_pass_differences, gradient_differences
from hesscli.engine.differences.four_pass import four_pass_hessian
from hesscli.engine.differences.gradient import gradient_difference_hessian
from hesscli.engine.objective import Objective


@short_repr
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

    def largest_within(self, rows: slice, columns: slice) -> Entry | None:
        """None if it has no entry among these weights."""
        kept_rows = self.rows[(rows.start <= self.rows) & (self.rows < rows.stop)]
        kept_columns = self.columns[(columns.start <= self.columns) & (self.columns < columns.stop)]
        if not (kept_rows.size and kept_columns.size):
            return None
        row, column = place_of_largest(self.at(kept_rows, kept_columns))
        return int(kept_rows[row]), int(kept_columns[column])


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
