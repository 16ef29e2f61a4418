"""The exact Hessian beside both difference methods: at chosen steps, at the user's, and at every step."""

from dataclasses import dataclass
from itertools import combinations, zip_longest
from time import perf_counter

import numpy as np

from hesscli import progress
from hesscli.analysis.gate.blocks import BARS_TO_BE_WRONG, place_of_largest
from hesscli.analysis.gate.methods.estimates import Estimate, sampled_estimate, unit_vectors, whole_estimate
from hesscli.analysis.gate.outcomes import Discrepancy, largest_magnitude, relative
from hesscli.analysis.gate.rule.probing import Rule
from hesscli.analysis.gate.settings import METHOD_NAMES, Method
from hesscli.arrays import Array, Indices, short_repr

SWEPT_STEPS = 10.0 ** -np.arange(13)
_MAX_SWEPT = 6  # weights


@short_repr
@dataclass(frozen=True)
class MethodRun:
    method: Method
    seconds: float
    whole: bool  # or else at a sample of the weights
    steps: tuple[float, float]  # the smallest and the largest
    misses: Estimate
    discrepancy: Discrepancy  # with the exact matrix
    limited_by: str  # round-off or truncation


@dataclass(frozen=True)
class ThreeWays:
    runs: tuple[MethodRun, ...]
    discrepancies: tuple[Discrepancy, ...]  # for each pair of methods
    asymmetry: Discrepancy | None  # of the gradient differences, which are never symmetrised
    largest: float  # of the exact entries that were seen


@short_repr
@dataclass(frozen=True)
class Sweep:
    steps: Array
    errors: dict[Method, Array]  # the relative discrepancy at each step
    weights: int  # how many were moved

    def best_step(self, method: Method) -> float:
        return float(self.steps[self.errors[method].argmin()])


def compare_three_ways(rule: Rule) -> ThreeWays:
    sample = _telling_weights(rule, list(rule.readings.worst_rows.values()), rule.plan.sampled)
    exact = _exact_rows(rule, sample) if rule.matrix is None else Estimate.whole(rule.matrix)
    largest = largest_magnitude(exact.values)
    runs, estimates = [], {}
    for method in rule.settings.methods:
        start, steps, whole = perf_counter(), rule.steps(method), method in rule.plan.whole
        if whole:
            estimates[method] = whole_estimate(rule.objective, method, steps)
        else:
            estimates[method] = sampled_estimate(rule.objective, method, steps, sample)
        seconds, misses = perf_counter() - start, estimates[method].misses(exact)
        discrepancy = _discrepancy("exact", METHOD_NAMES[method], misses, largest)
        limit = _limited_by(rule, method, discrepancy, steps)
        runs.append(MethodRun(method, seconds, whole, (steps.min(), steps.max()), misses, discrepancy, limit))
    between = [
        _discrepancy(METHOD_NAMES[a], METHOD_NAMES[b], estimates[a].misses(estimates[b]), largest)
        for a, b in combinations(estimates, 2)
    ]
    asymmetry = None
    if (rows := estimates.get("gradient")) is not None:
        misses = rows.misses(rows.transposed())
        asymmetry = _discrepancy(METHOD_NAMES["gradient"], "their transpose", misses, largest)
    return ThreeWays(tuple(runs), (*(run.discrepancy for run in runs), *between), asymmetry, largest)


def sweep_steps(rule: Rule, three_ways: ThreeWays) -> Sweep:
    """Bishop's formulas at every step, on a few weights that include those of the worst entries."""
    worst = [weight for run in three_ways.runs for weight in run.discrepancy.entry]
    sample = _telling_weights(rule, worst, min(rule.plan.sampled, _MAX_SWEPT))
    exact, size = _exact_rows(rule, sample), rule.objective.size
    steps = np.union1d(SWEPT_STEPS, [rule.settings.eps or 1.0])[::-1]
    errors = {method: np.empty(len(steps)) for method in rule.settings.methods}
    with progress.task("Sweep", len(steps)) as advance:
        for index, step in enumerate(steps):
            for method, by_step in errors.items():
                misses = sampled_estimate(rule.objective, method, np.full(size, step), sample).misses(exact)
                by_step[index] = relative(misses.values.max(), three_ways.largest)
            advance(1)
    return Sweep(steps, errors, len(sample))


def examine_worst_columns(rule: Rule, three_ways: ThreeWays) -> None:
    """A probe sums over a block, so the rule also reads the column of any one entry that stands out."""
    if rule.matrix is None or "gradient" not in rule.plan.whole:
        return
    misses = next(run.misses.values for run in three_ways.runs if run.method == "gradient")
    starts = rule.readings.starts
    for tensor in rule.objective.network.layout.tensors:
        units = np.outer(rule.scales[tensor.span], rule.scales)
        scales = np.maximum.reduceat(np.abs(rule.matrix[tensor.span] / units).max(0), starts)
        by_block = np.maximum.reduceat(misses[tensor.span] / units, starts, 1)  # (its weights, tensors)
        excess = np.nan_to_num((by_block / (scales + 1e-9 * scales.max())).max(1))
        if excess.max() > rule.settings.tol:
            rule.examine_column(tensor.start + int(excess.argmax()), scales)


def _discrepancy(first: str, second: str, misses: Estimate, scale: float) -> Discrepancy:
    row, column = place_of_largest(misses.values)
    miss, entry = float(misses.values[row, column]), (int(misses.rows[row]), int(misses.columns[column]))
    return Discrepancy(first, second, miss, relative(miss, scale), entry, misses.values.size)


def _limited_by(rule: Rule, method: Method, discrepancy: Discrepancy, steps: Array) -> str:
    row, column = steps[list(discrepancy.entry)]
    noise = (
        rule.round_off.gradient.max() / row if method == "gradient" else rule.round_off.loss / row / column
    )
    return "round-off" if discrepancy.absolute <= BARS_TO_BE_WRONG * noise else "truncation"


def _telling_weights(rule: Rule, first: list[int], count: int) -> Indices:
    """After `first`, the tensors take turns to give their weight of the greatest curvature."""
    curvature = np.abs([probe.product for probe in rule.probes]).sum(0)
    ranked = [
        (tensor.start + np.argsort(-curvature[tensor.span], kind="stable")[:count]).tolist()
        for tensor in rule.objective.network.layout.tensors
    ]
    ranked.sort(key=lambda weights: -curvature[weights[0]])
    turns = [weight for turn in zip_longest(*ranked) for weight in turn if weight is not None]
    return np.sort(list(dict.fromkeys(first + turns))[:count])


def _exact_rows(rule: Rule, weights: Indices) -> Estimate:
    size = rule.objective.size
    return Estimate(weights, np.arange(size), rule.times(unit_vectors(weights, size)))
