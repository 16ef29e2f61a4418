"""Which layer is ill-conditioned: the eigenvalues of each layer's diagonal block, where they are cheap."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from hesscli.analysis import effort
from hesscli.analysis.curvature import COMPLETE_UP_TO, Curvature, summary_of
from hesscli.analysis.layer_curvature import LayerCurvature
from hesscli.analysis.traces import Diagonal
from hesscli.arrays import Array
from hesscli.engine.exact import exact_hessian
from hesscli.engine.objective import Objective
from hesscli.engine.products import hessian_product
from hesscli.engine.restriction import restricted
from hesscli.linalg.dense import dense_extremes
from hesscli.linalg.extremes import largest_eigenpair

# The blocks may together cost as much as one of 2,300 weights, or a third of what the whole spectrum does.
_ALWAYS_SOLVED = 2300
_SHARE_OF_THE_WHOLE = 1 / 3
_WORTH_FORMING = 5 * effort.SLIGHT
_COST_OF_READING = 40  # one entry from memory, in the units of `effort`
_RESIDUAL, _MOST_PRODUCTS = 1e-5, 200  # the error of an eigenvalue is nearer to the residual's square


class LayerBlock(NamedTuple):
    summary: LayerCurvature
    curvature: Curvature | None  # with every eigenvalue of the block; None where they would cost too much


def blocks_of_matrix(
    objective: Objective, matrix: Array, whole: Curvature, complete: bool = False
) -> tuple[LayerBlock, ...]:
    """`complete` solves every block that there is room to copy, whatever it costs."""
    spans = objective.network.layout.layer_spans()
    blocks = {name: matrix[span, span] for name, span in spans.items()}
    if len(blocks) == 1 and whole.complete:
        return tuple(_solved(name, whole) for name in blocks)
    costs: dict[str, float] = {
        name: len(block) ** 3
        for name, block in blocks.items()
        if len(block) <= COMPLETE_UP_TO or 2 * block.size <= matrix.size
    }
    budget = max(_ALWAYS_SOLVED**3, _SHARE_OF_THE_WHOLE * len(matrix) ** 3 * whole.complete)
    chosen = _cheapest(costs, np.inf if complete else budget)
    return tuple(
        _solved(name, _curvature(block, objective.scales[spans[name]]))
        if name in chosen
        else _top_only(name, restricted(objective, name), block)
        for name, block in blocks.items()
    )


def blocks_without_matrix(
    objective: Objective, summaries: Sequence[LayerCurvature]
) -> tuple[LayerBlock, ...]:
    """A model too large for its matrix usually has some layers that are small enough for theirs."""
    costs = {layer.name: effort.decomposition_cost(restricted(objective, layer.name)) for layer in summaries}
    chosen, spans = _cheapest(costs, _WORTH_FORMING), objective.network.layout.layer_spans()
    return tuple(
        _formed(restricted(objective, layer.name), objective.scales[spans[layer.name]], layer)
        if layer.name in chosen
        else LayerBlock(layer, None)
        for layer in summaries
    )


def _cheapest(costs: dict[str, float], budget: float) -> set[str]:
    names = sorted(costs, key=costs.__getitem__)
    spent = np.cumsum([costs[name] for name in names])
    return {name for name, total in zip(names, spent, strict=True) if total <= budget}


def _formed(layer: Objective, scales: Array, rough: LayerCurvature) -> LayerBlock:
    return _solved(rough.name, _curvature(exact_hessian(layer), scales), rough.share)


def _curvature(block: Array, scales: Array) -> Curvature:
    return summary_of(dense_extremes(block, scales), Diagonal.of_matrix(block))


def _solved(name: str, block: Curvature, share: float | None = None) -> LayerBlock:
    return LayerBlock(
        LayerCurvature(name, block.size, block.trace, 0.0, block.largest.low, 0.0, share), block
    )


def _top_only(name: str, layer: Objective, block: Array) -> LayerBlock:
    is_block_quicker = _COST_OF_READING * block.size < effort.product_cost(layer)
    product = block.__matmul__ if is_block_quicker else partial(hessian_product, layer)
    guess = np.random.default_rng(0).standard_normal(len(block))
    top = largest_eigenpair(product, guess, _RESIDUAL, _MOST_PRODUCTS)
    value, residual = float(top.values[0]), float(top.residuals[0])
    return LayerBlock(LayerCurvature(name, len(block), float(np.trace(block)), 0.0, value, residual), None)
