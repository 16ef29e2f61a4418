"""Eigenvalues of a matrix that is in memory."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np

from hesscli import progress, threads
from hesscli.arrays import Array, Indices
from hesscli.linalg.eigenpairs import Bounds, Eigenpairs, Extremes
from hesscli.linalg.quadrature import length

# Up to this many rows NumPy's copies fit in the working memory, and its import of LAPACK is already paid for.
_COPIED_ROWS = 3500
_ROWS_AT_ONCE = 256
_THREADED_ROWS = 600


def lapack_threads(rows: int) -> AbstractContextManager[object]:
    """On a small matrix LAPACK's threads wait for one another longer than they work."""
    return threads.single_threaded_blas() if rows < _THREADED_ROWS else nullcontext()


def live_rows(matrix: Array) -> Indices:
    """The rows that are not all zero. Only a row with a zero on the diagonal needs to be read."""
    live = np.diagonal(matrix) != 0
    live[~live] = [matrix[row].any() for row in np.flatnonzero(~live)]
    return np.flatnonzero(live)


def all_eigenvalues(matrix: Array) -> Array:
    """Ascending. The matrix is as it was afterwards, and no more than half of a large one is copied."""
    live = live_rows(matrix)
    with progress.task("Eigenvalues", 1), lapack_threads(len(live)):
        if len(live) <= _COPIED_ROWS:
            values = np.linalg.eigvalsh(_part(matrix, live))
        else:
            values = _in_place(_part(matrix, live) if 2 * len(live) ** 2 <= matrix.size else matrix)
    return np.sort(np.pad(values, (0, len(matrix) - len(values))))


def dense_extremes(matrix: Array, top: int, bottom: int) -> Extremes:
    """From the whole decomposition, so `ritz_values` are all the eigenvalues."""
    size, live = len(matrix), live_rows(matrix)
    dead = np.setdiff1d(np.arange(size), live)
    with progress.task("Eigenvalues", 1), lapack_threads(len(live)):
        values, columns = np.linalg.eigh(_part(matrix, live))
    values = np.pad(values, (0, len(dead)))
    order = np.argsort(values, kind="stable")

    def pairs(chosen: Indices) -> Eigenpairs:
        vectors, found = np.zeros((len(chosen), size)), chosen < len(live)
        vectors[np.ix_(found, live)] = columns[:, chosen[found]].T
        vectors[~found, dead[chosen[~found] - len(live)]] = 1
        residuals = np.array([length(left) for left in vectors @ matrix - values[chosen, None] * vectors])
        return Eigenpairs(values[chosen], vectors, residuals, np.ones(len(chosen), bool))

    highest, lowest = pairs(order[::-1][: max(top, 1)]), pairs(order[:bottom])
    largest, smallest = (Bounds(float(value), float(value)) for value in (values.max(), values.min()))
    return Extremes(highest[:top], lowest, largest, smallest, values[order], np.zeros(size), highest)


def _part(matrix: Array, rows: Indices) -> Array:
    return matrix if len(rows) == len(matrix) else matrix[np.ix_(rows, rows)]


def _in_place(matrix: Array) -> Array:
    """LAPACK destroys the diagonal and one triangle, which the other triangle then restores."""
    from scipy.linalg import eigvalsh

    diagonal = np.diagonal(matrix).copy()
    values = eigvalsh(matrix.T, lower=True, overwrite_a=True, check_finite=False, driver="evd")
    for start in range(0, len(matrix), _ROWS_AT_ONCE):
        rows, stop = slice(start, start + _ROWS_AT_ONCE), start + _ROWS_AT_ONCE
        matrix[rows, stop:] = matrix[stop:, rows].T
        below = np.tril(matrix[rows, rows], -1)
        matrix[rows, rows] = below + below.T + np.diag(diagonal[rows])
    return values
