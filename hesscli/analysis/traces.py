"""The diagonal and the trace, by layer: exact wherever that is affordable, and otherwise estimated."""

from collections.abc import Iterable
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from hesscli import progress, threads
from hesscli.analysis import effort
from hesscli.arrays import Array
from hesscli.engine.diagonal import exact_diagonal
from hesscli.engine.exact import exact_hessian
from hesscli.engine.objective import Objective
from hesscli.engine.products import hessian_product
from hesscli.engine.restriction import restricted
from hesscli.linalg.eigenpairs import Eigenpairs
from hesscli.linalg.stochastic import diagonal_samples, error_bar

_USUAL_PROBES, _MOST_PROBES = 48, 200  # the second for a model whose products cost next to nothing
_ENOUGH = 0.02  # the error bar's share of the trace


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
    fewest = probes or effort.affordable_products(objective, effort.PATIENT / 4, least=4, most=8)
    if _blocks_are_cheap(objective, list(spans), fewest):
        for name, span in spans.items():
            values[span] = np.diagonal(exact_hessian(restricted(objective, name), gauss_newton))
        return Diagonal(values, np.ones_like(exact), 0.0, {})
    usual = effort.affordable_products(objective, effort.PATIENT / 10, fewest, _USUAL_PROBES)
    most = probes or effort.affordable_products(objective, effort.SLIGHT, usual, _MOST_PROBES)
    product = partial(hessian_product, objective, gauss_newton=gauss_newton)
    samples = chain.from_iterable(diagonal_samples(product, ~exact, leading, seed))
    return _averaged(islice(samples, most), values * exact, exact, spans, range(fewest, most + 1))


def _averaged(
    samples: Iterable[Array], known: Array, exact: Array, spans: dict[str, slice], counts: range
) -> Diagonal:
    """Take samples until there are enough for the trace."""
    total, sums, known_trace = np.zeros(known.size), [], known.sum()
    with progress.task("Trace", counts[-1]) as advance, threads.single_threaded_blas():
        for sample in samples:
            total += sample
            sums.append([sample[span].sum() for span in spans.values()])
            advance(1)
            traces = known_trace + np.sum(sums, axis=1)
            if len(sums) in counts and error_bar(traces) <= _ENOUGH * abs(traces.mean()):
                break
    errors = dict(zip(spans, error_bar(np.array(sums)).tolist(), strict=True))
    return Diagonal(known + total / len(sums), exact, float(error_bar(traces)), errors, len(sums))


def _blocks_are_cheap(objective: Objective, layers: list[str], probes: int) -> bool:
    left = max(probes * effort.product_cost(objective), 3 * effort.SLIGHT)
    for layer in layers:
        block = restricted(objective, layer)
        left -= effort.matrix_cost(block)
        if left < 0 or not effort.matrix_fits(block.size):
            return False
    return True
