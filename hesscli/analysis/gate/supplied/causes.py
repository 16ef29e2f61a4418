"""Why a supplied matrix or gradient failed. A cause is named only if it explains every entry."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from math import prod

import numpy as np

from hesscli.analysis.gate.blocks import Status
from hesscli.analysis.gate.outcomes import largest_magnitude
from hesscli.analysis.gate.supplied.orders import Order
from hesscli.analysis.gate.supplied.standard import Standard, strips
from hesscli.arrays import Array, Indices
from hesscli.engine.evaluation import evaluate
from hesscli.engine.exact import exact_hessian
from hesscli.engine.objective import Objective
from hesscli.engine.operators import GaussNewton

_SCREEN = 0.05  # how far a diagonal may miss, for its whole matrix to be worth comparing


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    explanation: str  # completes "it is ..."
    factor: float


@dataclass(frozen=True)
class _Candidate:
    """The supplied numbers may be factor * scaled + fixed."""

    cause: str
    description: str
    scaled: Array
    fixed: Array | None = None


def diagnose(
    supplied: Array, exact: Array, objective: Objective, orders: Sequence[Order], standard: Standard
) -> Diagnosis | None:
    """`orders` begins with the one that the user named."""
    largest = standard.measure((rows, exact[rows], exact[rows]) for rows in strips(exact)).largest
    if (_SCREEN * largest <= standard.round_off).all():  # any factor would fit such noise
        return None
    for candidate in _candidates(exact, objective):
        for order in orders:
            factor = _fitted_factor(supplied, order.places, candidate, standard)
            if factor is not None:
                return _diagnosis(candidate, None if order is orders[0] else order, factor, objective)
    return None


def reordered(values: Array, places: Indices) -> Array:
    return values if (np.diff(places) == 1).all() else values[np.ix_(*[places] * values.ndim)]


def _candidates(exact: Array, objective: Objective) -> Iterator[_Candidate]:
    """Each is computed only if those before it have failed."""
    name = "Hessian" if exact.ndim == 2 else "gradient"
    network, bare = objective.network, objective.without_penalties()
    penalised = bool(network.activity_penalties or network.penalty.l1.any() or network.penalty.l2.any())
    yield _Candidate("factor", f"the {name}", exact)
    if penalised:
        data = exact_hessian(bare) if exact.ndim == 2 else evaluate(bare).gradient
        yield _Candidate("penalty", f"the {name} of the data term alone, without the model's penalties", data)
        yield _Candidate("factor", f"the {name} with its data term", data, exact - data)
        yield _Candidate("penalty", f"the {name} with its penalties", exact - data, data)
    if exact.ndim == 1:
        return
    outer = "the Gauss-Newton (outer-product) matrix, which lacks the terms in the residuals"
    yield _Candidate("gauss-newton", outer, GaussNewton(objective).dense())
    if penalised:
        yield _Candidate("gauss-newton", f"{outer} and the penalties", GaussNewton(bare).dense())
    layers, tensors = network.layout.layer_spans().values(), [t.span for t in network.layout.tensors]
    yield _Candidate("cross-layer", "the Hessian without its blocks between layers", _within(exact, layers))
    yield _Candidate("cross-layer", "the Hessian without its blocks between tensors", _within(exact, tensors))
    yield _Candidate("diagonal", "the Hessian's diagonal alone", np.diag(exact.diagonal()))
    yield _Candidate("triangle", "the Hessian's upper triangle alone", np.triu(exact))
    yield _Candidate("triangle", "the Hessian's lower triangle alone", np.tril(exact))


def _within(matrix: Array, spans: Iterable[slice]) -> Array:
    kept = np.zeros(matrix.shape)
    for span in spans:
        kept[span, span] = matrix[span, span]
    return kept


def _fitted_factor(
    supplied: Array, places: Indices, candidate: _Candidate, standard: Standard
) -> float | None:
    """The least-squares factor, if the candidate then agrees in every block."""
    scaled, fixed = candidate.scaled, candidate.fixed
    fixed = np.broadcast_to(0.0, scaled.shape) if fixed is None else fixed
    if supplied.ndim == 2 and not _is_near(
        supplied.diagonal()[places], scaled.diagonal(), fixed.diagonal(), standard
    ):
        return None
    values, parts = reordered(supplied, places), strips(supplied)
    by_part = ((part, standard.units(part, values.ndim)) for part in parts)
    fitted = _fit(((values[part] - fixed[part]) / units, scaled[part] / units) for part, units in by_part)
    # A factor of 1 is tried first, so that round-off is not reported as a factor of 0.9999999.
    for factor in (1.0, fitted) if abs(fitted - 1) < _SCREEN else (fitted,):
        found = standard.measure((part, values[part], factor * scaled[part] + fixed[part]) for part in parts)
        blocks = standard.judge(found, max(abs(factor), float(candidate.fixed is not None)))
        # A file with few digits can confirm nothing, but can still be plainly near.
        is_near = ((blocks.errors < _SCREEN) & (blocks.statuses != Status.ZERO)).any()
        if factor and is_near and not blocks.is_wrong:
            return factor
    return None


def _is_near(values: Array, scaled: Array, fixed: Array, standard: Standard) -> bool:
    """Whether a diagonal (W,) is about a multiple of `scaled`, plus `fixed`, in scaled units."""
    squares = standard.scales**2
    rest, basis = (values - fixed) / squares, scaled / squares
    misses = np.abs(rest - _fit([(rest, basis)]) * basis) - standard.precision.absolute / squares
    return float(misses.max()) <= _SCREEN * largest_magnitude(values / squares)


def _fit(pairs: Iterable[tuple[Array, Array]]) -> float:
    """The c that minimises |values - c basis| over pairs of (values, basis)."""
    inner, square = np.sum([(np.vdot(values, basis), np.vdot(basis, basis)) for values, basis in pairs], 0)
    return float(inner / square) if square else 0.0


def _diagnosis(candidate: _Candidate, order: Order | None, factor: float, objective: Objective) -> Diagnosis:
    explanation = candidate.description
    if factor != 1:
        is_whole = candidate.fixed is None
        explanation = f"{factor:.6g} times {explanation}" if is_whole else f"{explanation} times {factor:.6g}"
        explanation += _meaning(factor, objective)
    if order is not None:
        explanation += f", in another weight order: {order.description}"
    cause = "order" if order is not None and candidate.cause == "factor" else candidate.cause
    return Diagnosis(cause, explanation, factor)


def _meaning(factor: float, objective: Objective) -> str:
    """The fewest of the usual slips whose product is the factor."""
    rows, outputs = len(objective.data), objective.shard.graph.size(objective.shard.terms[0].node)
    slips: list[dict[float, str]] = [
        {
            rows: f"a sum over the {rows:,} rows where the loss is a mean",
            1 / rows: f"a mean over the {rows:,} rows where the loss is a sum",
        },
        {2: "a factor of 2, as from a 1/2 left out", 0.5: "a factor of 1/2, as in half a sum of squares"},
        {
            outputs: f"a sum over the {outputs:,} outputs where the loss is a mean",
            1 / outputs: f"a mean over the {outputs:,} outputs where the loss is a sum",
        },
        {-1: "the opposite sign, as of a log-likelihood"},
    ]
    for count in range(1, len(slips) + 1):
        for kinds in combinations(slips, count):
            for sizes in product(*kinds):
                if abs(prod(sizes) / factor - 1) < 1e-4:
                    return f" ({'; '.join(kind[size] for kind, size in zip(kinds, sizes, strict=True))})"
    return ""
