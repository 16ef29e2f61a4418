"""Bishop's three methods side by side, entry by entry: at chosen steps, at the user's, and at every step."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, zip_longest
from time import perf_counter

import numpy as np

from hesscli import progress
from hesscli.arrays import Array, Indices, short_repr
from hesscli.engine.differences.directions import four_pass_differences, gradient_differences
from hesscli.engine.differences.four_pass import four_pass_hessian
from hesscli.engine.differences.gradient import gradient_difference_hessian
from hesscli.engine.operators import Formed
from hesscli.gate import blocks
from hesscli.gate.blocks import CONFIRMED, GROUPED, ZERO, ZERO_ON_SAMPLE, Discrepancy, Entry, Outcome
from hesscli.gate.probes import Probes
from hesscli.gate.settings import METHOD_NAMES, Method, Settings
from hesscli.spelling import flag

_SWEPT_STEPS = 10.0 ** -np.arange(13)
_MAX_SWEPT = 6  # weights, since each of their entries is differenced at every step


@short_repr
@dataclass(frozen=True)
class Entries:
    """Some rows and columns of a (W, W) matrix, each in ascending order."""

    rows: Indices
    columns: Indices
    values: Array

    def at(self, rows: Indices, columns: Indices) -> Array:
        if (len(rows), len(columns)) == self.values.shape:
            return self.values
        return self.values[np.ix_(self.rows.searchsorted(rows), self.columns.searchsorted(columns))]

    def errors(self, other: "Entries") -> "Entries":
        """Return |self - other| on the entries that both have."""
        rows, columns = min(self.rows, other.rows, key=len), min(self.columns, other.columns, key=len)
        errors = np.abs(self.at(rows, columns) - other.at(rows, columns))
        return Entries(rows, columns, blocks.nan_as_inf(errors))

    def entry(self, row: int, column: int) -> Entry:
        return int(self.rows[row]), int(self.columns[column])

    def largest_within(self, rows: slice, columns: slice) -> Entry | None:
        """Return the largest entry among these weights, or None if it has none there."""
        top, bottom = self.rows.searchsorted([rows.start, rows.stop])
        left, right = self.columns.searchsorted([columns.start, columns.stop])
        if top == bottom or left == right:
            return None
        row, column = blocks.place_of_largest(self.values[top:bottom, left:right])
        return self.entry(top + row, left + column)


@dataclass(frozen=True)
class MethodRun:
    method: Method
    seconds: float
    whole: bool  # or else at a sample of the weights
    steps: tuple[float, float]  # the smallest and the largest
    errors: Entries
    discrepancy: Discrepancy  # with the exact matrix
    limited_by: str  # round-off or truncation


@short_repr
@dataclass(frozen=True)
class SweepTable:
    steps: Array
    errors: dict[Method, Array]  # the relative discrepancy at each step
    weights: int  # how many were moved


@dataclass(frozen=True)
class ComparedMethods:
    runs: tuple[MethodRun, ...] = ()
    discrepancies: tuple[Discrepancy, ...] = ()  # for each pair of methods
    asymmetry: Discrepancy | None = None  # of the gradient differences, which are never symmetrised
    sweep: SweepTable | None = None


def compare_methods(probes: Probes) -> ComparedMethods:
    """Return how far the exact matrix and each method's lie apart, whole or at a sample of the weights."""
    operator, plan, everything = probes.operator, probes.plan, np.arange(probes.operator.size)
    sample = _telling_weights(probes, probes.suspects, plan.sampled)
    if isinstance(operator, Formed):
        exact = Entries(everything, everything, operator.matrix)
    else:
        exact = _exact_rows(probes, sample)
    largest = blocks.largest_magnitude(exact.values)

    def between(first: str, second: str, errors: Entries) -> Discrepancy:
        return blocks.discrepancy(first, second, errors.values, largest, errors.entry)

    runs, estimates = [], {}
    for method in plan.settings.methods:
        start, steps, whole = perf_counter(), probes.steps(method), method in plan.whole
        if whole:
            form = four_pass_hessian if method == "four-pass" else gradient_difference_hessian
            estimates[method] = Entries(everything, everything, form(operator.objective, steps))
        else:
            estimates[method] = _differenced_rows(probes, method, steps, sample)
        seconds, errors = perf_counter() - start, estimates[method].errors(exact)
        found = between("exact", METHOD_NAMES[method], errors)
        (row, column), round_off = steps[list(found.entry)], probes.round_off
        noise = round_off.gradient.max() / row if method == "gradient" else round_off.loss / row / column
        limit = "round-off" if found.absolute <= blocks.ERROR_BARS_TO_FAIL * noise else "truncation"
        runs.append(MethodRun(method, seconds, whole, (steps.min(), steps.max()), errors, found, limit))
    discrepancies, asymmetry, sweep = [run.discrepancy for run in runs], None, None
    for a, b in combinations(estimates, 2):
        discrepancies.append(between(METHOD_NAMES[a], METHOD_NAMES[b], estimates[a].errors(estimates[b])))
    if rows := estimates.get("gradient"):
        transposed = Entries(rows.columns, rows.rows, rows.values.T)
        asymmetry = between(METHOD_NAMES["gradient"], "their transpose", rows.errors(transposed))
    if plan.settings.sweep or _fails_at_given_step(plan.settings, runs):
        sweep = _sweep_table(probes, [weight for run in runs for weight in run.discrepancy.entry], largest)
    return ComparedMethods(tuple(runs), tuple(discrepancies), asymmetry, sweep)


def with_worst_columns(probes: Probes, compared: ComparedMethods) -> Probes:
    """Return the probes with the column of any one entry that stands out, since a probe sums over a block."""
    operator, layout = probes.operator, probes.operator.objective.network.layout
    run = next((run for run in compared.runs if run.method == "gradient" and run.whole), None)
    if run is None or not isinstance(operator, Formed):
        return probes
    starts = blocks.tensor_starts(layout)
    for index, tensor in enumerate(layout.tensors):
        units = np.outer(operator.scales[tensor.span], operator.scales)
        scales = np.maximum.reduceat(np.abs(operator.matrix[tensor.span] / units).max(0), starts)
        by_block = np.maximum.reduceat(run.errors.values[tensor.span] / units, starts, 1)  # (its weights, T)
        excess = np.nan_to_num((by_block / (scales + 1e-9 * scales.max())).max(1))
        if excess.max() > probes.plan.settings.tol:
            probes = probes.with_column(index, tensor.start + int(excess.argmax()), scales)
    return probes


def method_outcome(method: Method, probes: Probes, compared: ComparedMethods, in_matrix: int) -> Outcome:
    """Return how our Hessian fared against a method. A sample of the matrix confirmed `in_matrix` blocks."""
    own, overall, settings = probes.results(method), probes.results(), probes.plan.settings
    if own.is_wrong:
        return _fault(method, own, probes, compared.runs)
    if compared.sweep and not overall.is_wrong and _fails_at_given_step(settings, compared.runs):
        return _bad_step(next(run for run in compared.runs if run.method == method), compared.sweep)
    agreed, zero = overall.count(CONFIRMED, GROUPED), overall.count(ZERO, ZERO_ON_SAMPLE)
    is_short = probes.plan.is_sample or overall.count(GROUPED)
    if is_short and not in_matrix and not overall.count(CONFIRMED, blocks.WRONG):
        reason = f"{flag('budget')} {settings.budget:g} ran out before any block was confirmed; raise it"
    elif overall.count(blocks.UNRESOLVED) > (agreed + zero if agreed else 0):
        reason = (
            f"round-off hides most blocks at {flag('tol')} {settings.tol:g}, as it does when the units are"
            f" saturated or {flag('tol')} is too strict"
        )
    else:
        return Outcome(method, f"no block was found wrong: {own.tally}")
    return Outcome(method, f"{overall.tally}: {reason}", "inconclusive")


def _fault(method: Method, found: blocks.BlockResults, probes: Probes, runs: Sequence[MethodRun]) -> Outcome:
    block, entry, layout = found.worst, None, probes.operator.objective.network.layout
    message = (
        f"the exact Hessian is off by {found.error(block):.2g} of the block"
        f" {' against '.join(blocks.block_labels(layout, block))}, although {METHOD_NAMES[method]} gave the"
        " same result at several step sizes"
    )
    if len(probes.groups) < len(layout.tensors):
        message += "; the directions spanned several tensors, so the fault may lie in a neighbouring block"
    rows, columns = (layout.tensors[index].span for index in block)
    for run in runs:
        entry = run.errors.largest_within(rows, columns) or run.errors.largest_within(columns, rows) or entry
    if entry is not None:
        message += f"; the worst entry is {' against '.join(blocks.entry_labels(layout, entry))}"
    return Outcome(method, f"{message}. This is a bug in hesscli", "fault", block=block, entry=entry)


def _fails_at_given_step(settings: Settings, runs: Sequence[MethodRun]) -> bool:
    """Return whether no method is within the tolerance. One will do, since four-pass has few digits."""
    return settings.eps is not None and not any(run.discrepancy.relative <= settings.tol for run in runs)


def _bad_step(run: MethodRun, sweep: SweepTable) -> Outcome:
    """Return the failure, with a cause that the sweep has tested: on which side the discrepancy falls."""
    errors = sweep.errors[run.method]
    eps, better, cause, advice = run.steps[0], sweep.steps[errors.argmin()], run.limited_by, ""
    if better != eps:
        cause = "round-off" if better > eps else "truncation"
        advice = f", against {errors.min():.2g} at {flag('eps')} {better:g}"
    message = (
        f"no block was found wrong, but {flag('eps')} {eps:g} is too"
        f" {'small' if cause == 'round-off' else 'large'} for these data; {cause} leaves"
        f" {METHOD_NAMES[run.method]} off by {run.discrepancy.relative:.2g}{advice}"
    )
    return Outcome(run.method, message, cause, entry=run.discrepancy.entry)


def _sweep_table(probes: Probes, worst: Sequence[int], largest: float) -> SweepTable:
    """Return each formula's error over `largest` at every step, on a few weights that include `worst`."""
    sample = _telling_weights(probes, worst, min(probes.plan.sampled, _MAX_SWEPT))
    exact, settings = _exact_rows(probes, sample), probes.plan.settings
    steps = np.union1d(_SWEPT_STEPS, [settings.eps or 1.0])[::-1]
    errors = {method: np.empty(len(steps)) for method in settings.methods}
    with progress.task("Sweep", len(steps)) as advance:
        for index, step in enumerate(steps):
            for method, by_step in errors.items():
                rows = _differenced_rows(probes, method, np.full(probes.operator.size, step), sample)
                by_step[index] = rows.errors(exact).values.max() / (largest or 1)
            advance(1)
    return SweepTable(steps, errors, len(sample))


def _telling_weights(probes: Probes, first: Sequence[int], count: int) -> Indices:
    """Return (count,): `first`, and then from each tensor in turn its weight of the greatest curvature."""
    curvature = np.abs(probes.products).sum((0, 1))
    ranked = [
        (tensor.start + np.argsort(-curvature[tensor.span], kind="stable")[:count]).tolist()
        for tensor in probes.operator.objective.network.layout.tensors
    ]
    ranked.sort(key=lambda weights: -curvature[weights[0]])
    turns = [weight for turn in zip_longest(*ranked) for weight in turn if weight is not None]
    return np.sort(list(dict.fromkeys([*first, *turns]))[:count])


def _exact_rows(probes: Probes, weights: Indices) -> Entries:
    everything = np.arange(probes.operator.size)
    return Entries(weights, everything, probes.operator.matmat(1.0 * (weights[:, None] == everything)))


def _differenced_rows(probes: Probes, method: Method, steps: Array, weights: Indices) -> Entries:
    """Return some weights' rows by gradient differences, or their entries with one another by four-pass."""
    objective, everything = probes.operator.objective, np.arange(len(steps))
    shifts, sizes = (weights[:, None] == everything) * steps, steps[weights]
    if method == "gradient":
        return Entries(weights, everything, gradient_differences(objective, shifts) / sizes[:, None])
    values = np.empty((len(weights), len(weights)))
    for row, shift in enumerate(shifts):
        differences = four_pass_differences(objective, np.tile(shift, (len(shifts) - row, 1)), shifts[row:])
        values[row, row:] = values[row:, row] = differences / sizes[row] / sizes[row:]
    return Entries(weights, weights, values)
