"""The diagonal and the trace, by layer: exact wherever that is affordable, and otherwise estimated."""

from collections.abc import Iterable
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from hesscli import progress, threads
from hesscli.analysis import planner
from hesscli.arrays import Array, short_repr
from hesscli.engine.operators import CurvatureOperator
from hesscli.linalg.eigenpairs import Eigenpairs
from hesscli.linalg.stochastic import diagonal_samples, error_bar

_USUAL_PROBES, _MAX_PROBES = 48, 200  # the second for a model whose products cost next to nothing
_ENOUGH = 0.02  # the error bar's share of the trace


@short_repr
class Diagonal(NamedTuple):
    values: Array  # (W,)
    exact: Array  # (W,) of bool; the other entries are estimates
    trace_error: float  # half the 95% interval; 0 when exact
    layer_errors: dict[str, float]  # the same for each layer whose trace is an estimate
    probes: int = 0

    @property
    def trace(self) -> float:
        return float(self.values.sum())


def diagonal_of(
    operator: CurvatureOperator, leading: Eigenpairs, probes: int | None = None, seed: int = 0
) -> Diagonal:
    """Return the diagonal. What the operator does not give comes from layers' blocks, or else from probes."""
    values, exact = operator.diagonal()
    layout = operator.objective.network.layout
    spans = {name: span for name, span in layout.layer_spans().items() if not exact[span].all()}
    blocks = {name: operator.block(name) for name in spans}
    fewest = probes or planner.affordable_products(operator, planner.MAX_FLOPS / 4, least=4, most=8)
    flops = max(fewest * operator.product_cost, 3 * planner.NEGLIGIBLE_FLOPS)
    if len(planner.cheapest(blocks, planner.FORMING, flops)) == len(blocks):
        for name, span in spans.items():
            values[span] = blocks[name].dense().diagonal()
        return Diagonal(values, np.ones_like(exact), 0.0, {})
    usual = planner.affordable_products(operator, planner.MAX_FLOPS / 10, fewest, _USUAL_PROBES)
    most = probes or planner.affordable_products(operator, planner.NEGLIGIBLE_FLOPS, usual, _MAX_PROBES)
    samples = chain.from_iterable(diagonal_samples(operator.matmat, ~exact, leading, seed))
    return _averaged(islice(samples, most), values * exact, exact, spans, range(fewest, most + 1))


def _averaged(
    samples: Iterable[Array], known: Array, exact: Array, spans: dict[str, slice], counts: range
) -> Diagonal:
    """Return the mean of as many samples as the trace needs, within `counts`."""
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
