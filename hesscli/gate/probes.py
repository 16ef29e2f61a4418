"""The rule that judges a Hessian block by block. It needs only the matrix's products with directions.

Each block is read from both sides by gradient differences along seeded probes, and once more by four-pass
differences, which alone would see a gradient and a matrix that are wrong together.

All of it is in scaled units, H_ij / (s_i s_j) with s from `input_scales`, so that the weights of one raw
column do not hide the others. A probe r moves the weights of one group of tensors by r / s, and a group is a
single tensor unless the budget is short.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from hesscli import progress, threads
from hesscli.arrays import Array, Indices, tiles
from hesscli.engine.differences import directions as differences
from hesscli.engine.operators import CurvatureOperator, Formed
from hesscli.gate import blocks
from hesscli.gate.blocks import CONFIRMED, GROUPED, WRONG, ZERO, ZERO_ON_SAMPLE, BlockResults
from hesscli.gate.plan import FOUR_PASS_STEPS, Plan
from hesscli.gate.settings import Method
from hesscli.gate.steps import LIKELY_STEPS, STEPS, StepSweep, random_direction

# Where a tensor has no curvature to choose a step by: about epsilon^(1/3) and epsilon^(1/4).
_USUAL_STEP: dict[Method, float] = {"gradient": 1e-5, "four-pass": 1e-4}
# A relative error bar at which a smaller step is preferred to a better one, since it crosses fewer kinks.
_GOOD_ENOUGH: dict[Method, float] = {"gradient": 1e-9, "four-pass": 1e-7}
_LIKELY_FOR_FOUR_PASS = slice(3, 5)  # the gradient's own step, and ten times that
_STEPS_WITHOUT_GRADIENT = 10  # of four-pass, when no gradient step says where to begin


class MatrixUnderTest(Formed):
    """A formed matrix whose products always come from its own entries."""

    def matmat(self, directions: Array) -> Array:
        moved = np.flatnonzero(np.atleast_2d(directions).any(0))
        rows = slice(moved[0], moved[-1] + 1)
        with threads.single_threaded_blas():  # or its idle threads spin through the differences that follow
            return directions[..., rows] @ self.matrix[rows]


class Measurement(NamedTuple):
    method: Method
    at: tuple[Any, ...]  # an index of the (T, T) blocks
    results: BlockResults  # of those blocks, or broadcast over them


@dataclass(frozen=True, eq=False)
class Probes:
    """An operator's products with P probes in each of G groups, and what differences showed of them."""

    operator: CurvatureOperator
    plan: Plan
    groups: list[slice]  # of the tensors
    spans: list[slice]  # of their weights
    directions: Array  # (P, W): each group's r, in its span
    products: Array  # (G, P, W): H (r / s) / s
    round_off: differences.RoundOff
    group_steps: dict[Method, Array]  # (G,): the step that suited each, in scaled units
    seconds: dict[str, float]  # of the exact products, and of each method
    measurements: tuple[Measurement, ...] = ()
    suspects: tuple[int, ...] = ()  # for each wrong block, the weight whose row has the largest error

    def results(self, *methods: Method) -> BlockResults:
        """Return the verdict (T, T) of some methods, or else of all, with each block read from both sides."""
        shape = (self.groups[-1].stop,) * 2
        statuses, errors, bounds = np.zeros(shape, int), np.zeros(shape), np.full(shape, np.inf)
        for method, at, found in self.measurements:
            if method in methods or not methods:
                # A block keeps its highest status, and the largest error among the measurements that gave it.
                highest = np.maximum(statuses[at], found.statuses)
                known = (statuses[at] == highest) * errors[at]
                errors[at] = np.maximum(known, (found.statuses == highest) * found.errors)
                statuses[at], bounds[at] = highest, np.minimum(bounds[at], found.error_bounds)
        highest = np.maximum(statuses, statuses.T)
        decisive = (statuses == highest).astype(int)  # the sides that gave a block its status
        # A direction across several tensors blames them all, so blame from one side alone counts half.
        sides = np.where(highest == WRONG, 2, decisive + decisive.T)
        errors *= decisive
        if self.plan.is_sample:
            highest[highest == ZERO] = ZERO_ON_SAMPLE
        return BlockResults(highest, (errors + errors.T) / sides, np.minimum(bounds, bounds.T))

    def steps(self, method: Method) -> Array:
        """Return (W,): the user's step, or the one that suited each tensor, over s as a power of ten."""
        if self.plan.settings.eps is not None:
            return np.full(self.operator.size, self.plan.settings.eps)
        scaled = np.repeat(self.group_steps[method], [span.stop - span.start for span in self.spans])
        return scaled / 10 ** np.log10(self.operator.scales).round()

    def crossings(self) -> int:
        """Return the count of kinks within twice the larger step of a probe, as far as four-pass moves."""
        steps = 2 * np.max([self.steps(method) for method in self.plan.settings.methods], axis=0)
        shifts = [_within(span, sign * steps * self.directions[0]) for span in self.spans for sign in (1, -1)]
        return differences.count_crossings(self.operator.objective, np.array(shifts))

    def with_faults_of(self, part: "Probes") -> "Probes":
        """Return these with the wrong blocks and the time of other probes, on some of the same tensors."""
        ours, theirs = ([t.label for t in p.operator.objective.network.layout.tensors] for p in (self, part))
        places, (method,) = [ours.index(label) for label in theirs], part.plan.settings.methods
        faults = Measurement(method, np.ix_(places, places), part.results().only_wrong())
        seconds = {name: spent + part.seconds.get(name, 0) for name, spent in self.seconds.items()}
        return replace(self, measurements=(*self.measurements, faults), seconds=seconds)

    def with_column(self, tensor: int, weight: int, block_scales: Array) -> "Probes":
        """Return these with a second look at one weight's column, which can only object."""
        scales, tolerance = self.operator.scales, self.plan.settings.tol
        direction = np.eye(1, len(scales), weight)[0] / scales
        sweep = _gradient_sweep(self, direction, self.operator.matmat(direction) / scales, lambda _: False)
        found = sweep.results(tolerance, np.maximum(tolerance * block_scales, self.floor)).only_wrong()
        return replace(self, measurements=(*self.measurements, Measurement("gradient", (tensor,), found)))

    @cached_property
    def floor(self) -> float:
        """The least error that counts, since terms that cancel exactly hide their round-off."""
        largest = max(np.abs(products).max() for products in self.products)
        return max(blocks.floor_under(largest), float((self.round_off.gradient / self.operator.scales).max()))


@np.errstate(all="ignore")  # large steps overflow and zero blocks divide; both are then judged as such
def probe(operator: CurvatureOperator, plan: Plan) -> Probes:
    """Return what differences of the objective show of each block of `operator`, which is its Hessian."""
    watch, rng = progress.Stopwatch(), np.random.default_rng(plan.settings.seed)
    tensors, scales = operator.objective.network.layout.tensors, operator.scales
    groups = tiles(0, len(tensors), -(-len(tensors) // plan.groups))
    spans = [slice(tensors[group.start].start, tensors[group.stop - 1].span.stop) for group in groups]
    directions = np.empty((plan.probes, operator.size))
    products = np.empty((len(groups), *directions.shape))
    with watch("exact"), progress.task("Hessian products", len(spans) * plan.probes) as advance:
        for group, index in np.ndindex(products.shape[:2]):
            span = spans[group]
            directions[index, span] = random_direction(rng, span.stop - span.start)
            products[group, index] = operator.matmat(_within(span, directions[index] / scales)) / scales
            advance(1)
    round_off = differences.measure_round_off(operator.objective, rng, plan.nudges)
    steps = {method: np.full(len(groups), step) for method, step in _USUAL_STEP.items()}
    probes = Probes(operator, plan, groups, spans, directions, products, round_off, steps, {})
    for method in reversed(plan.settings.methods):  # the gradient's steps say where four-pass begins
        with watch(method):
            probes = _with_gradients(probes) if method == "gradient" else _with_losses(probes, rng)
    return replace(probes, seconds=watch.seconds)


def _with_gradients(probes: Probes) -> Probes:
    """Return them with gradient differences along every probe, each read in the rows of every tensor."""
    plan, tolerance, floor = probes.plan, probes.plan.settings.tol, probes.floor
    tensors = probes.operator.objective.network.layout.tensors

    def is_settled(sweep: StepSweep) -> bool:
        if plan.whole and plan.settings.eps is None:  # whole matrices need the best of all the steps
            return False
        negligible = (sweep.scales <= floor) & (sweep.errors <= sweep.error_bars).all(0)
        return bool((np.isin(sweep.results(tolerance, floor).statuses, (CONFIRMED, ZERO)) | negligible).all())

    steps, measurements, suspects = deepcopy(probes.group_steps), [], {}
    with progress.task("Gradient differences", len(probes.spans) * plan.probes) as advance:
        for group, index in np.ndindex(probes.products.shape[:2]):
            span = probes.spans[group]
            direction = _within(span, probes.directions[index] / probes.operator.scales)
            sweep = _gradient_sweep(probes, direction, probes.products[group, index], is_settled)
            found = sweep.results(tolerance, floor)
            measurements.append(_measurement("gradient", found, probes.groups[group]))
            for row, _ in found.having(WRONG):
                errors = np.abs(sweep.values[sweep.best[row]] - sweep.expected)[tensors[row].span]
                suspects[row, group] = tensors[row].start + int(errors.argmax())
            if step := sweep.suited_step(_GOOD_ENOUGH["gradient"]):
                steps["gradient"][group] = step
                # Four-pass errs by T h^2 + round-off / h^2. One weight can go further than a whole probe.
                noise = np.float64(probes.round_off.loss) * (span.stop - span.start)
                if np.isfinite(balanced := (noise / sweep.truncation_near(step)) ** 0.25):
                    steps["four-pass"][group] = float(f"{np.clip(balanced, step, 1e3 * step):.0e}")
            advance(1)
    return replace(probes, measurements=(*measurements,), suspects=(*suspects.values(),), group_steps=steps)


def _with_losses(probes: Probes, rng: np.random.Generator) -> Probes:
    """Return them with four-pass differences of the diagonal blocks, and of as many others as are planned."""
    plan, groups = probes.plan, probes.groups
    others = list(combinations(range(len(groups)), 2))
    pairs = [(group, group) for group in range(len(groups))]
    pairs += [others[index] for index in rng.permutation(len(others))[: plan.four_pass_pairs]]
    floor = blocks.floor_under(max(np.abs(products).sum(1).max() for products in probes.products))
    steps, measurements = deepcopy(probes.group_steps), list(probes.measurements)
    with progress.task("Four-pass differences", len(pairs)) as advance:
        for first, second in pairs:
            sweep = _four_pass_sweep(probes, first, second)
            found = sweep.results(plan.settings.tol, floor)
            measurements.append(_measurement("four-pass", found, groups[first], groups[second]))
            step = sweep.suited_step(_GOOD_ENOUGH["four-pass"])
            if step and first == second and "gradient" not in plan.settings.methods:
                steps["four-pass"][first] = step
            advance(1)
    return replace(probes, measurements=(*measurements,), group_steps=steps)


def _gradient_sweep(
    probes: Probes, direction: Array, product: Array, is_settled: Callable[[StepSweep], bool]
) -> StepSweep:
    """Return the sweep of (H v) / s, in a run for each tensor, for v (W,) in the weights' own units."""
    objective, scales, steps = probes.operator.objective, probes.operator.scales, STEPS[:, None]

    def difference(places: Indices) -> Array:
        return differences.gradient_differences(objective, steps[places] * direction) / steps[places] / scales

    noise, starts = probes.round_off.gradient / scales / steps, blocks.tensor_starts(objective.network.layout)
    sweep = StepSweep(STEPS, np.empty(0), noise, product, starts)
    return sweep.measured(difference, LIKELY_STEPS, is_settled)


def _four_pass_sweep(probes: Probes, first: int, second: int) -> StepSweep:
    """Return the sweep of u^T H v for two groups. u takes the signs of H v, so that nothing cancels."""
    operator, plan, span = probes.operator, probes.plan, probes.spans[first]
    along, product = probes.directions[0], probes.products[second, 0]
    across = np.where(product == 0, along, np.copysign(along, product))
    u, v = _within(span, across / operator.scales), _within(probes.spans[second], along / operator.scales)
    steps = np.tile(STEPS[:_STEPS_WITHOUT_GRADIENT], (2, 1))
    if has_gradients := "gradient" in plan.settings.methods:
        # A second difference loses twice the digits, so it needs larger steps than the gradient did.
        tops = np.minimum(1, 1e4 * probes.group_steps["gradient"][[first, second]])
        steps = np.outer(tops, STEPS[:FOUR_PASS_STEPS])
    (u_steps, v_steps), areas = steps[..., None], steps.prod(0)[:, None]

    def difference(places: Indices) -> Array:
        shifts = u_steps[places] * u, v_steps[places] * v
        return differences.four_pass_differences(operator.objective, *shifts)[:, None] / areas[places]

    def cannot_object(sweep: StepSweep) -> bool:
        return has_gradients and not plan.whole and bool(sweep.agrees(plan.settings.tol).all())

    expected = np.array([across[span] @ product[span]])
    sweep = StepSweep(steps[0], np.empty(0), probes.round_off.loss / areas, expected, np.zeros(1, np.intp))
    return sweep.measured(difference, _LIKELY_FOR_FOUR_PASS, cannot_object)


def _measurement(method: Method, found: BlockResults, *groups: slice) -> Measurement:
    """Return it for these groups. A sum over several blocks confirms none, but if it is zero, so is each."""
    if any(group.stop - group.start > 1 for group in groups):
        found = replace(found, statuses=np.where(found.statuses == CONFIRMED, GROUPED, found.statuses))
    return Measurement(method, groups, found)


def _within(span: slice, values: Array) -> Array:
    """Return `values` (W,), with zeros outside `span`."""
    return np.pad(values[span], (span.start, len(values) - span.stop))
