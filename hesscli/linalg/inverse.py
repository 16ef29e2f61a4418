"""The inverse of a sum of outer products, built as they arrive."""

from collections.abc import Iterable

import numpy as np

from hesscli.arrays import Array

_VECTORS_AT_ONCE = 128


def sequential_inverse(start: Array, terms: Iterable[tuple[Array, Array]]) -> Array:
    """(diag(start) + sum s b b^T)^-1, for batches of vectors b (n, W) and signs s (n,). Bishop 5.89:

        P <- P - (P b)(P b)^T / (s + b^T P b)

    Woodbury's identity takes several b in one step, which gives the same P from matrix products.
    """
    inverse = np.diag(1 / start)
    for vectors, signs in terms:
        for first in range(0, len(vectors), _VECTORS_AT_ONCE):
            some = slice(first, first + _VECTORS_AT_ONCE)
            images = vectors[some] @ inverse
            inverse -= images.T @ np.linalg.solve(np.diag(signs[some]) + images @ vectors[some].T, images)
    return (inverse + inverse.T) / 2
