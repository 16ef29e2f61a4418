"""Why the supplied numbers failed. A cause is named only if it explains every one of them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import combinations
from math import prod
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.objective import Objective
from hesscli.engine.operators import GaussNewton, Hessian
from hesscli.gate.blocks import ZERO, Outcome, largest_magnitude
from hesscli.gate.trial import Allowance, Trial
from hesscli.loaders.matrices import Order

_NEAR = 0.05  # how far a sketch may be off for the rest to be compared: above any round-off that is excused


class _Hypothesis(NamedTuple):
    """The supplied numbers may be factor * scaled + fixed."""

    cause: str
    description: str  # completes "it is ..."
    scaled: Array
    fixed: Array | None = None


def diagnose(trial: Trial, allowance: Allowance, fault: Outcome) -> Outcome | None:
    """Return the `fault` with the first slip and weight order that explain it, or None if none do."""
    if (_NEAR * trial.errors.largest <= allowance.round_off).all():  # any factor would fit such noise
        return None
    sketches = [trial.their_sketch(order) for order in trial.orders]
    for candidate in _candidates(trial):
        for order, sketch in zip(trial.orders, sketches, strict=True):
            if factor := _fitted_factor(trial, order, sketch, candidate, allowance):
                cause, words = candidate.cause, _description(candidate, factor, trial.hessian.objective)
                if order is not trial.orders[0]:
                    words += f", in another weight order: {order.description}"
                    cause = "order" if cause == "factor" else cause
                message = f"your {trial.supplied.kind} is {words}"
                return replace(fault, message=message, cause=cause, factor=factor)
    return None


def _candidates(trial: Trial) -> Iterator[_Hypothesis]:
    """Yield the usual slips, each computed only if those before it have failed."""
    exact, objective, kind = trial.exact, trial.hessian.objective, trial.supplied.kind
    name = "gradient" if kind == "gradient" else "Hessian"
    network, bare = objective.network, objective.without_penalties()
    penalised = bool(network.activity_penalties or network.penalty.l1.any() or network.penalty.l2.any())
    yield _Hypothesis("factor", f"the {name}", exact)
    if penalised:
        data = trial.ours(Hessian(bare))
        yield _Hypothesis(
            "penalty", f"the {name} of the data term alone, without the model's penalties", data
        )
        yield _Hypothesis("factor", f"the {name} with its data term", data, exact - data)
        yield _Hypothesis("penalty", f"the {name} with its penalties", exact - data, data)
    if objective.data.sample_weights:
        unweighted = trial.ours(Hessian(replace(objective, data=replace(objective.data, sample_weights={}))))
        yield _Hypothesis("sample-weights", f"the {name} without the sample weights", unweighted)
    if kind == "gradient":
        return
    outer = "the Gauss-Newton (outer-product) matrix, which lacks the terms in the residuals"
    yield _Hypothesis("gauss-newton", outer, trial.ours(GaussNewton(objective)))
    if penalised:
        yield _Hypothesis("gauss-newton", f"{outer} and the penalties", trial.ours(GaussNewton(bare)))
    tensors = network.layout.tensors
    for parts, owners in (("layers", [t.layer for t in tensors]), ("tensors", [t.label for t in tensors])):
        numbers = np.unique(owners, return_inverse=True)[1]
        rows, columns = (numbers.repeat(np.diff(starts, append=len(along))) for starts, along in trial.axes)
        within = exact * (rows[:, None] == columns)
        yield _Hypothesis("cross-layer", f"the Hessian without its blocks between {parts}", within)
    if kind == "matrix":
        yield _Hypothesis("diagonal", "the Hessian's diagonal alone", np.diag(exact.diagonal()))
        yield _Hypothesis("triangle", "the Hessian's upper triangle alone", np.triu(exact))
        yield _Hypothesis("triangle", "the Hessian's lower triangle alone", np.tril(exact))


def _fitted_factor(
    trial: Trial, order: Order, sketch: Array, candidate: _Hypothesis, allowance: Allowance
) -> float:
    """Return the least-squares factor if the candidate then agrees in every block, and otherwise 0."""
    scaled, fixed = candidate.scaled, candidate.fixed
    fixed = np.broadcast_to(0.0, scaled.shape) if fixed is None else fixed
    units = trial.hessian.scales**trial.supplied.values.ndim
    rest, basis = (sketch - trial.sketch(fixed)) / units, trial.sketch(scaled) / units
    errors = np.abs(rest - _fit([(rest, basis)]) * basis) - trial.supplied.precision.absolute / units
    if not errors.max() <= _NEAR * largest_magnitude(sketch / units):
        return 0
    values = trial.values if order is trial.orders[0] else trial.theirs(order)
    fitted = _fit(((values[rows] - fixed[rows]) / by, scaled[rows] / by) for rows, by in trial.strips())
    # A factor of 1 is tried first, so that round-off is not reported as a factor of 0.9999999.
    for factor in (1.0, fitted) if abs(fitted - 1) < _NEAR else (fitted,):
        found = trial.measure(values, factor * scaled + fixed)
        results = trial.judge(found, allowance, max(abs(factor), float(candidate.fixed is not None)))
        # A file with few digits can confirm nothing, but can still be plainly near.
        if ((results.errors < _NEAR) & (results.statuses != ZERO)).any() and not results.is_wrong:
            return factor
    return 0


def _fit(pairs: Iterable[tuple[Array, Array]]) -> float:
    """Return the c that minimises |values - c basis| over pairs of (values, basis)."""
    inner, square = np.sum([(np.vdot(values, basis), np.vdot(basis, basis)) for values, basis in pairs], 0)
    return float(inner / square) if square else 0.0


def _description(candidate: _Hypothesis, factor: float, objective: Objective) -> str:
    """Return the candidate with its factor, and the fewest usual slips whose product is that factor."""
    if factor == 1:
        return candidate.description
    words = candidate.description
    words = f"{factor:.6g} times {words}" if candidate.fixed is None else f"{words} times {factor:.6g}"
    rows, outputs = len(objective.data), objective.shard.graph.size(objective.shard.terms[0].node)
    slips = [
        (rows, f"a sum over the {rows:,} rows where the loss is a mean"),
        (1 / rows, f"a mean over the {rows:,} rows where the loss is a sum"),
        (2, "a factor of 2, as from a 1/2 left out"),
        (0.5, "a factor of 1/2, as in half a sum of squares"),
        (outputs, f"a sum over the {outputs:,} outputs where the loss is a mean"),
        (1 / outputs, f"a mean over the {outputs:,} outputs where the loss is a sum"),
        (-1, "the opposite sign, as of a log-likelihood"),
    ]
    for count in range(1, 5):  # any more would hold a slip and its inverse
        for some in combinations(slips, count):
            if abs(prod(size for size, _ in some) / factor - 1) < 1e-4:
                return f"{words} ({'; '.join(meaning for _, meaning in some)})"
    return words
