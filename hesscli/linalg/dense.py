"""Eigenvalues of a matrix that is in memory."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np

from hesscli import progress, threads
from hesscli.arrays import Array, Indices, tiles
from hesscli.linalg.deflation import LowRankBlock, deflated
from hesscli.linalg.eigenpairs import DIGITS, Bounds, Eigenpairs, Extremes, LowRank, Signs
from hesscli.linalg.graded import resolve
from hesscli.linalg.quadrature import safe_norm

# Up to this many rows NumPy's copies fit in the working memory, and its import of LAPACK is already paid for.
_COPIED_ROWS = 3500
_COPIED_LIVE_ROWS = 5000  # and up to this many, one copy without the zero rows does
_THREADED_ROWS = 600  # below this LAPACK's threads wait for one another longer than they work
_VECTORS_AT_ONCE = 128  # enough for BLAS's full speed, and few beside a matrix


def lapack_threads(rows: int) -> AbstractContextManager[object]:
    """Return a context in which LAPACK has the threads that suit a matrix of so many rows."""
    return threads.single_threaded_blas() if rows < _THREADED_ROWS else nullcontext()


def live_rows(matrix: Array) -> Indices:
    """Return the rows that are not all zero. Only one with a zero on the diagonal needs to be read."""
    live = np.diagonal(matrix) != 0
    live[~live] = [matrix[row].any() for row in np.flatnonzero(~live)]
    return np.flatnonzero(live)


def dense_extremes(
    matrix: Array, scales: Array, top: int = 0, bottom: int = 0, block: LowRankBlock | None = None
) -> Extremes:
    """Return every eigenvalue, and the vectors of the `top` largest and `bottom` smallest.

    Signs are judged with row and column i divided by `scales[i]`. The matrix is as it was afterwards.
    Without vectors, and with scales that are close, no more than half of a large one is copied. A `block`
    of low rank saves time.
    """
    size, live = len(matrix), live_rows(matrix)
    if len(live) > _COPIED_LIVE_ROWS and 2 * len(live) ** 2 > matrix.size and not (top or bottom):
        live = np.arange(size)
    dead = np.delete(np.arange(size), live)
    part = matrix[np.ix_(live, live)] if dead.size else matrix
    block = block and block._replace(span=slice(*np.searchsorted(live, [block.span.start, block.span.stop])))
    with (
        progress.task("Eigenvalues", 1, flops=(4 if top or bottom else 2) * len(live) ** 3),
        lapack_threads(len(live)),
    ):
        if top or bottom:
            values, columns = np.linalg.eigh(part)
        else:
            values, columns = _eigenvalues(part, block), None
        tolerance, has_gap, error = resolve(
            part, scales[live], values, columns, size, partial(_eigenvalues, block=block)
        )
    values = np.pad(values, (0, len(dead)))
    order, is_accurate = np.argsort(values, kind="stable"), (error <= DIGITS * np.abs(values)) | (values == 0)

    def bounds(index: np.intp) -> Bounds:
        """Return bounds on one eigenvalue. They keep its sign, which is known."""
        value, slack = abs(float(values[index])), 0.0 if is_accurate[index] else error
        magnitude = Bounds(max(value - slack, tolerance) if slack else value, value + slack)
        return -magnitude if values[index] < 0 else magnitude

    def pairs(chosen: Indices) -> Eigenpairs:
        vectors, found = np.zeros((len(chosen), size)), chosen < len(live)
        if columns is not None:
            vectors[np.ix_(found, live)] = columns[:, chosen[found]].T
        vectors[~found, dead[chosen[~found] - len(live)]] = 1
        residuals = np.array([safe_norm(left) for left in vectors @ matrix - values[chosen, None] * vectors])
        return Eigenpairs(values[chosen], vectors, residuals, is_accurate[chosen], residuals)

    highest, lowest = pairs(order[::-1][:top]), pairs(order[:bottom])
    largest, smallest = bounds(values.argmax()), bounds(values.argmin())
    negative, positive = int((values < -tolerance).sum()), int((values > tolerance).sum())
    signs = Signs(negative, size - negative - positive, positive, exact=True)
    least = bounds(np.where(np.abs(values) > tolerance, np.abs(values), np.inf).argmin())
    nearest = Bounds(min(map(abs, least)) if has_gap else 0.0, max(map(abs, least)))
    low_rank = LowRank(np.diag(highest.values), highest.vectors)
    return Extremes(highest, lowest, low_rank, largest, smallest, signs, tolerance, nearest, values[order])


def _eigenvalues(matrix: Array, block: LowRankBlock | None) -> Array:
    """Return them, ascending. The matrix is as it was afterwards."""
    if block and len(matrix) > _THREADED_ROWS and (smaller := deflated(matrix, block)) is not None:
        values = np.linalg.eigvalsh(smaller)
        return np.sort(np.pad(values, (0, len(matrix) - len(values)), constant_values=block.shift))
    return np.linalg.eigvalsh(matrix) if len(matrix) <= _COPIED_ROWS else _in_place(matrix)


def _in_place(matrix: Array) -> Array:
    """Return the eigenvalues. LAPACK destroys the diagonal and one triangle, which the other restores."""
    from scipy.linalg import eigvalsh

    diagonal = np.diagonal(matrix).copy()
    values = eigvalsh(matrix.T, lower=True, overwrite_a=True, check_finite=False, driver="evd")
    for rows in tiles(0, len(matrix), _VECTORS_AT_ONCE):
        matrix[rows, rows.stop :] = matrix[rows.stop :, rows].T
        below = np.tril(matrix[rows, rows], -1)
        matrix[rows, rows] = below + below.T + np.diag(diagonal[rows])
    return values
