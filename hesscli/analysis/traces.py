"""The diagonal and the trace, by layer: exact wherever that is affordable, and otherwise estimated."""

from collections.abc import Iterable
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from hesscli import progress, threads
from hesscli.analysis import planner
from hesscli.arrays import Array, short_repr
from hesscli.engine.operators import CurvatureOperator
from hesscli.linalg.eigenpairs import LowRank
from hesscli.linalg.stochastic import PROBES_AT_ONCE, diagonal_samples, error_bar

_FEWEST_PROBES = 8  # unless the budget is less: an early error bar may be small by luck
_MAX_PROBES = 200
_ROUNDINGS = 100  # a product's error, in units of its last place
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


def informative(estimate: float, error_bar: float) -> float | None:
    """Return the estimate, or None if its error bar leaves even its sign open."""
    return None if error_bar and error_bar >= abs(estimate) else estimate


def diagonal_of(
    operator: CurvatureOperator,
    probed: CurvatureOperator,
    low_rank: LowRank,
    flops: float,
    probes: int | None = None,
    seed: int = 0,
) -> Diagonal:
    """Return the diagonal. What the operator does not give comes from layers' blocks, or else from probes.

    `probed` is the same matrix, perhaps in float32. `probes` overrides the count that `flops` affords.
    """
    values, exact = operator.diagonal(planner.diagonal_flops(operator))
    layout = operator.objective.network.layout
    spans = {name: span for name, span in layout.layer_spans().items() if not exact[span].all()}
    batches = planner.affordable_products(probed, flops / PROBES_AT_ONCE, 1, _MAX_PROBES // PROBES_AT_ONCE)
    most = probes or batches * PROBES_AT_ONCE
    fewest = probes or min(most, _FEWEST_PROBES)
    flops = max(fewest * probed.product_cost, 3 * planner.NEGLIGIBLE_FLOPS)
    blocks = {name: operator.block(name) for name in spans}
    if len(planner.cheapest(blocks, planner.FORMING, flops)) == len(blocks):
        for name, span in spans.items():
            values[span] = blocks[name].dense().diagonal()
        return Diagonal(values, np.ones_like(exact), 0.0, {})
    samples = chain.from_iterable(diagonal_samples(probed.matmat, ~exact, low_rank, seed))
    found = _averaged(islice(samples, most), values * exact, exact, spans, range(fewest, most + 1))
    # Where the Ritz pairs leave next to nothing, the probes agree more closely than their products are right.
    rounding = _ROUNDINGS * float(np.finfo(probed.objective.compute.dtype).eps) * np.abs(found.values)
    errors = {name: error + float(rounding[spans[name]].sum()) for name, error in found.layer_errors.items()}
    return found._replace(trace_error=found.trace_error + float(rounding.sum()), layer_errors=errors)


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
            is_due = len(sums) in counts and not len(sums) % PROBES_AT_ONCE  # or products would be wasted
            if is_due and error_bar(traces) <= _ENOUGH * abs(traces.mean()):
                break
    errors = dict(zip(spans, error_bar(np.array(sums)).tolist(), strict=True))
    return Diagonal(known + total / len(sums), exact, float(error_bar(traces)), errors, len(sums))
