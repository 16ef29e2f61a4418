"""Inverses of symmetric matrices that are in memory, and how far one is from the truth."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from hesscli.arrays import Array, tiles

_VECTORS_AT_ONCE = 128  # enough for BLAS's full speed, and few beside a matrix
_PIVOTED_ROWS = 512  # up to so many, LAPACK's inverse is as quick as one by blocks
_MAX_BLOCK_RESIDUAL = 1e-8


def sequential_inverse(start: Array, terms: Iterable[tuple[Array, Array]]) -> Array:
    """Return (diag(start) + sum s b b^T)^-1, for batches of vectors b (n, W) and signs s (n,).

    Bishop 5.89 takes one b at a time:

        P <- P - (P b)(P b)^T / (s + b^T P b)

    Woodbury's identity takes several b in one step, which gives the same P from matrix products. Steps wait
    as  P = inverse - left^T right  until they amount to a quarter of the rows.
    """
    size, is_diagonal = len(start), True
    inverse, left = np.diag(1 / start), np.empty((0, size))
    right = left
    for vectors, signs in terms:
        for some in tiles(0, len(vectors), _VECTORS_AT_ONCE):
            b = vectors[some]
            images = (b / start if is_diagonal else b @ inverse) - b @ left.T @ right
            solved = np.linalg.solve(np.diag(signs[some]) + images @ b.T, images)
            left, right = np.vstack([left, images]), np.vstack([right, solved])
            if 4 * len(left) > size:
                _subtract_symmetric(inverse, left, right)
                left, right, is_diagonal = left[:0], right[:0], False
    _subtract_symmetric(inverse, left, right)
    return inverse


def symmetric_inverse(matrix: Array) -> Array:
    """Return the inverse: by blocks in half the operations, or with pivoting where that loses digits."""
    if len(matrix) > _PIVOTED_ROWS:
        with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
            _invert_by_blocks(inverse := matrix.copy())
            if inverse_residual(inverse, matrix) <= _MAX_BLOCK_RESIDUAL:
                return inverse
    return np.linalg.inv(matrix)


def inverse_residual(inverse: Array, matrix: Array) -> float:
    """Return the largest entry of  inverse matrix - I,  in the rows that random vectors show are worst."""
    probes = np.random.default_rng(0).standard_normal((len(matrix), 8))
    worst = np.argsort(np.abs(inverse @ (matrix @ probes) - probes).sum(1))[-_VECTORS_AT_ONCE:]
    rows = inverse[worst] @ matrix
    rows[np.arange(len(worst)), worst] -= 1
    return float(np.abs(rows).max())


def _invert_by_blocks(matrix: Array) -> None:
    """Invert [A B; B^T D] in place. With X = A^-1 B and S = D - B^T X, that is

    | A^-1 + X S^-1 X^T    -X S^-1 |
    | -S^-1 X^T             S^-1   |
    """
    half = len(matrix) // 2
    if len(matrix) <= _PIVOTED_ROWS:
        matrix[:] = np.linalg.inv(matrix)
        return
    first, coupling, second = matrix[:half, :half], matrix[:half, half:], matrix[half:, half:]
    _invert_by_blocks(first)
    x = first @ coupling
    _subtract_symmetric(second, coupling, x)
    _invert_by_blocks(second)
    coupling[:] = -(x @ second)
    matrix[half:, :half] = coupling.T
    _subtract_symmetric(first, x.T, coupling.T)


def _subtract_symmetric(matrix: Array, left: Array, right: Array) -> None:
    """Subtract  left^T right,  which is symmetric, in place. One triangle is computed, and copied."""
    for rows in tiles(0, len(matrix), 2 * _VECTORS_AT_ONCE):
        matrix[rows, : rows.stop] -= left[:, rows].T @ right[:, : rows.stop]
        matrix[: rows.start, rows] = matrix[rows, : rows.start].T
        matrix[rows, rows] = (matrix[rows, rows] + matrix[rows, rows].T) / 2
