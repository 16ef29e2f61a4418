"""The diagonal and the trace, by layer: exact wherever that is affordable, and otherwise estimated."""

from functools import partial
from typing import NamedTuple

import numpy as np

from hesscli.analysis import effort
from hesscli.arrays import Array
from hesscli.engine.diagonal import exact_diagonal
from hesscli.engine.exact import exact_hessian
from hesscli.engine.objective import Objective
from hesscli.engine.products import hessian_product
from hesscli.engine.restriction import restricted
from hesscli.linalg.eigenpairs import Eigenpairs
from hesscli.linalg.stochastic import error_bar, estimate_diagonal

_FEWEST_PROBES, _MOST_PROBES = 8, 200


class Diagonal(NamedTuple):
    values: Array  # (W,)
    exact: Array  # (W,) of bool; the other entries are estimates
    trace_error: float  # half the 95% interval; 0 when exact
    layer_errors: dict[str, float]  # the same for each layer whose trace is an estimate
    probes: int = 0

    @classmethod
    def of_matrix(cls, matrix: Array) -> "Diagonal":
        return cls(np.diagonal(matrix).copy(), np.ones(len(matrix), bool), 0.0, {})

    @property
    def trace(self) -> float:
        return float(self.values.sum())


def diagonal_from_products(
    objective: Objective,
    leading: Eigenpairs,
    gauss_newton: bool = False,
    probes: int | None = None,
    seed: int = 0,
) -> Diagonal:
    """Weights that a sample uses more than once get their layers' blocks, or else random probes."""
    values, exact = exact_diagonal(objective, gauss_newton)
    spans = {
        name: span for name, span in objective.network.layout.layer_spans().items() if not exact[span].all()
    }
    probes = probes or effort.affordable_products(objective, effort.SLIGHT, _FEWEST_PROBES, _MOST_PROBES)
    if _blocks_are_cheap(objective, list(spans), probes):
        for name, span in spans.items():
            values[span] = np.diagonal(exact_hessian(restricted(objective, name), gauss_newton))
        return Diagonal(values, np.ones_like(exact), 0.0, {})
    product = partial(hessian_product, objective, gauss_newton=gauss_newton)
    estimate, sums = estimate_diagonal(product, ~exact, leading, list(spans.values()), probes, seed)
    errors = dict(zip(spans, error_bar(sums).tolist(), strict=True))
    return Diagonal(np.where(exact, values, estimate), exact, float(error_bar(sums.sum(1))), errors, probes)


def _blocks_are_cheap(objective: Objective, layers: list[str], probes: int) -> bool:
    left = max(probes * effort.product_cost(objective), 3 * effort.SLIGHT)
    for layer in layers:
        block = restricted(objective, layer)
        left -= effort.matrix_cost(block)
        if left < 0 or not effort.matrix_fits(block.size):
            return False
    return True
