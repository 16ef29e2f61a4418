"""The size of each block of the Hessian, tensor against tensor."""

from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array, short_repr
from hesscli.engine.operators import CurvatureOperator, Formed
from hesscli.network.layout import Layout
from hesscli.progress import task

_PRODUCTS = 64  # shared among the tensors: about what the search for eigenvalues takes
_PROBES = (2, 8)  # the fewest and the most for one tensor, which give its norms to 50% and 25%
_SAFE_SQUARES = (1e-200, 1e300)  # of the largest block: then none overflowed, and none that matters vanished


@short_repr
class BlockNorms(NamedTuple):
    norms: Array  # (tensors, tensors), Frobenius
    relative_error: float  # a bound on each norm's standard error; 0 when they are exact


def block_norms(operator: CurvatureOperator, seed: int) -> BlockNorms:
    """Return exact norms if the matrix is formed, and otherwise estimates."""
    layout = operator.objective.network.layout
    if isinstance(operator, Formed):
        return norms_of_matrix(operator.matrix, layout)
    return _estimated(operator, layout, seed)


def norms_of_matrix(matrix: Array, layout: Layout) -> BlockNorms:
    """Return the exact norms. `einsum` sums the squares as it goes, and so makes no second matrix."""
    strips = [matrix[tensor.span] for tensor in layout.tensors]
    with np.errstate(over="ignore"):
        squares = np.array([_sum_by_tensor(np.einsum("ij,ij->j", strip, strip), layout) for strip in strips])
    if _SAFE_SQUARES[0] < squares.max() < _SAFE_SQUARES[1]:
        return BlockNorms(_symmetric_root(squares), 0.0)
    spans = [tensor.span for tensor in layout.tensors]  # `hypot` is slow, but never overflows or underflows
    norms = [[np.hypot.reduce(strip[:, span], None, initial=0) for span in spans] for strip in strips]
    return BlockNorms(np.array(norms), 0.0)


def _estimated(operator: CurvatureOperator, layout: Layout, seed: int) -> BlockNorms:
    """Return estimates. For v of random signs on tensor t, the mean of |(H v)_s|^2 is |H_st|^2.

    Its variance is at most 2 |H_st|^4, so k probes give the norm to about 1 / sqrt(2 k) of itself or better.
    """
    rng = np.random.default_rng(seed)
    probes = int(np.clip(_PRODUCTS // len(layout.tensors), *_PROBES))
    squares = np.zeros((len(layout.tensors),) * 2)
    with task("Block norms", probes * len(squares)) as advance:
        for row, tensor in zip(squares, layout.tensors, strict=True):
            direction = np.zeros(layout.size)
            for _ in range(probes):
                direction[tensor.span] = rng.choice([-1.0, 1.0], tensor.size)
                row += _sum_by_tensor(operator.matmat(direction) ** 2, layout) / probes
                advance(1)
    return BlockNorms(_symmetric_root(squares), (2 * probes) ** -0.5)


def _sum_by_tensor(values: Array, layout: Layout) -> Array:
    return np.array([values[tensor.span].sum() for tensor in layout.tensors])


def _symmetric_root(squares: Array) -> Array:
    return np.sqrt((squares + squares.T) / 2)
