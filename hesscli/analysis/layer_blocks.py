"""Each layer's own curvature: the eigenvalues of its diagonal block, which hold the other layers still."""

from typing import NamedTuple

import numpy as np

from hesscli.analysis import effort
from hesscli.analysis.curvature import COMPLETE_UP_TO, Curvature, from_matrix
from hesscli.arrays import Array
from hesscli.engine.objective import Objective
from hesscli.engine.restriction import restricted
from hesscli.linalg.extremes import TOLERANCE, largest_eigenpair

_ALWAYS_WORTH = 2.5 * effort.SLIGHT
_SHARE_OF_THE_WHOLE = 1 / 3  # of what all the matrix's eigenvalues cost
_MOST_PRODUCTS = 200


class LayerBlock(NamedTuple):
    name: str
    weights: int
    trace: float
    trace_error: float
    largest: float | None
    curvature: Curvature | None  # with every eigenvalue of the block; None where they would cost too much


def layer_blocks(objective: Objective, matrix: Array, complete: bool = False) -> tuple[LayerBlock, ...]:
    """`complete` solves every block that there is room to copy, whatever it costs."""
    spans = objective.network.layout.layer_spans()
    blocks = {name: matrix[span, span] for name, span in spans.items()}
    costs = {
        name: effort.eigenvalue_cost(len(block))
        for name, block in blocks.items()
        if len(block) <= COMPLETE_UP_TO or 2 * block.size <= matrix.size
    }
    whole = effort.eigenvalue_cost(min(len(matrix), COMPLETE_UP_TO))
    chosen = _cheapest(costs, np.inf if complete else max(_ALWAYS_WORTH, _SHARE_OF_THE_WHOLE * whole))
    return tuple(
        _solved(name, restricted(objective, name), block) if name in chosen else _top_only(name, block)
        for name, block in blocks.items()
    )


def _cheapest(costs: dict[str, float], budget: float) -> set[str]:
    names = sorted(costs, key=costs.__getitem__)
    spent = np.cumsum([costs[name] for name in names])
    return {name for name, total in zip(names, spent, strict=True) if total <= budget}


def _solved(name: str, layer: Objective, block: Array) -> LayerBlock:
    found = from_matrix(layer, None, block, complete=True)
    return LayerBlock(name, len(block), found.trace, 0.0, found.largest.low, found)


def _top_only(name: str, block: Array) -> LayerBlock:
    guess = np.random.default_rng(0).standard_normal(len(block))
    top = largest_eigenpair(block.__matmul__, guess, TOLERANCE, _MOST_PRODUCTS)
    largest = float(top.values[0]) if top.converged[0] else None
    return LayerBlock(name, len(block), float(np.trace(block)), 0.0, largest, None)
