"""All the eigenvalues of a matrix that has a large diagonal block of low rank, from a smaller matrix.

Let the block be  A = shift + Q M Q^T,  and its coupling to the other rows  B = Q C + P R,  for orthonormal
columns [Q P]. Then H has the eigenvalues of the matrix below, and `shift` in every direction that is left.

    | M + shift    0        C |
    | 0            shift    R |
    | C^T          R^T      D |
"""

from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array
from hesscli.linalg.quadrature import BREAKDOWN, safe_norm

_MAX_SHARE = 0.7  # of the rows that may be left. Their eigenvalues then take a third of the time.
_TEST_VECTORS = 8  # they understate what Q misses tenfold with a chance of 1e-7


class LowRankBlock(NamedTuple):
    """A diagonal block that may be `shift` plus a matrix of at most this rank, which is then verified."""

    span: slice
    rank: int
    shift: float = 0.0


def deflated(matrix: Array, block: LowRankBlock) -> Array | None:
    """Return the smaller matrix; None if it would save little, or if the block's rank is not that low."""
    span, rank, shift = block
    inner, others = matrix[span, span], np.delete(np.arange(len(matrix)), span)
    width = rank + rank // 10 + 10  # spare vectors keep the range's round-off near that of the entries
    if width + 2 * len(others) > _MAX_SHARE * len(matrix):
        return None

    def unshifted(columns: Array) -> Array:
        return inner @ columns - shift * columns

    images = unshifted(np.random.default_rng(0).standard_normal((len(inner), width + _TEST_VECTORS)))
    q, tests = np.linalg.qr(images[:, :width]).Q, images[:, width:]
    size = safe_norm(tests) + abs(shift) * np.sqrt(tests.size)
    if not safe_norm(tests - q @ (q.T @ tests)) <= BREAKDOWN * size:
        return None
    coupling = matrix[span][:, others]
    within = q.T @ coupling
    across = np.asarray(np.linalg.qr(coupling - q @ within, mode="r"))
    smaller = np.diag(np.full(width + 2 * len(others), shift, float))  # only its lower triangle is filled
    smaller[:width, :width] += q.T @ unshifted(q)
    smaller[width + len(others) :] = np.hstack([within.T, across.T, matrix[np.ix_(others, others)]])
    return smaller
