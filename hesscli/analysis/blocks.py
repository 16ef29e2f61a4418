"""The size of each block of the Hessian, tensor against tensor."""

from typing import NamedTuple

import numpy as np

from hesscli.analysis import planner
from hesscli.arrays import Array, Indices, short_repr
from hesscli.engine.operators import CurvatureOperator, Formed
from hesscli.linalg.stochastic import random_signs
from hesscli.network.layout import Layout
from hesscli.progress import task

_PROBES = (2, 8)  # the fewest and the most for one tensor, which give its norms to 50% and 25%
_OF_A_PRODUCT = 0.5  # what a probe costs: tangents start at its tensor, and no other weight moves
_SAFE_SQUARES = (1e-200, 1e300)  # of the largest block: then none overflowed, and none that matters vanished


@short_repr
class BlockNorms(NamedTuple):
    norms: Array  # (tensors, tensors), Frobenius; NaN where neither tensor was probed
    relative_error: float  # a bound on each norm's standard error; 0 when they are exact


def block_norms(operator: CurvatureOperator, flops: float, probes: int | None, seed: int) -> BlockNorms:
    """Return exact norms if the matrix is formed, and otherwise estimates.

    Each tensor gets `probes`, or else the largest get as many as `flops` affords.
    """
    layout = operator.objective.network.layout
    if isinstance(operator, Formed):
        return norms_of_matrix(operator.matrix, layout)
    count = len(layout.tensors)
    products = planner.affordable_products(operator, flops / _OF_A_PRODUCT, _PROBES[0], _PROBES[1] * count)
    each = probes or max(products // count, _PROBES[0])
    by_size = np.argsort([-tensor.size for tensor in layout.tensors], kind="stable")
    return _estimated(operator, layout, by_size if probes else by_size[: products // each], each, seed)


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


def _estimated(
    operator: CurvatureOperator, layout: Layout, chosen: Indices, probes: int, seed: int
) -> BlockNorms:
    """Return estimates. For v of random signs on tensor t, the mean of |(H v)_s|^2 is |H_st|^2.

    Its variance is at most 2 |H_st|^4, so k probes give the norm to about 1 / sqrt(2 k) of itself or better.
    """
    rng = np.random.default_rng(seed)
    squares = np.full((len(layout.tensors),) * 2, np.nan)
    with task("Block norms", probes * len(chosen)) as advance:
        for index in chosen:
            tensor, direction, squares[index] = layout.tensors[index], np.zeros(layout.size), 0
            for _ in range(probes):
                direction[tensor.span] = random_signs(rng, tensor.size)
                squares[index] += (
                    _sum_by_tensor(np.square(operator.matmat(direction), dtype=float), layout) / probes
                )
                advance(1)
    return BlockNorms(_symmetric_root(squares), (2 * probes) ** -0.5)


def _sum_by_tensor(values: Array, layout: Layout) -> Array:
    return np.array([values[tensor.span].sum() for tensor in layout.tensors])


def _symmetric_root(squares: Array) -> Array:
    """Return the root of the mean of each entry and its mirror image, or of the one that is not NaN."""
    return np.sqrt((np.fmin(squares, squares.T) + np.fmax(squares, squares.T)) / 2)
