"""All that `check` does to one model, in order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np

from hesscli.analysis import planner
from hesscli.analysis.curvature import Curvature
from hesscli.analysis.gate.blocks import Block, Blocks, Entry, Status, block_of
from hesscli.analysis.gate.limits import judge_curvature, judge_discrepancy
from hesscli.analysis.gate.methods.causes import method_outcome, misses_at_given_step
from hesscli.analysis.gate.methods.three_ways import (
    MethodRun,
    Sweep,
    compare_three_ways,
    examine_worst_columns,
    sweep_steps,
)
from hesscli.analysis.gate.outcomes import Discrepancy, Outcome
from hesscli.analysis.gate.rule.less_data import Relower, cropped_until, on_rows
from hesscli.analysis.gate.rule.matrix_sample import (
    MIN_ROWS,
    MatrixCoverage,
    affordable_rows,
    choose_sample,
    sample_hessian,
)
from hesscli.analysis.gate.rule.plan import Plan, fits_budget, plan_check, plan_sample
from hesscli.analysis.gate.rule.probing import Rule
from hesscli.analysis.gate.settings import METHODS, Settings
from hesscli.analysis.gate.supplied.compare import Comparison, compare_gradient, compare_matrix
from hesscli.analysis.gate.supplied.orders import Order
from hesscli.arrays import Shape, short_repr
from hesscli.engine.evaluation import Evaluation
from hesscli.engine.exact import exact_hessian
from hesscli.engine.objective import Objective
from hesscli.errors import LimitError
from hesscli.loaders.matrices import Supplied
from hesscli.network.layout import Layout

_MATRICES_HELD = 8  # at the peak of a comparison or a diagnosis


@short_repr
@dataclass(frozen=True)
class Findings:
    layout: Layout
    plan: Plan
    cropped_to: tuple[Shape, ...] | None  # the inputs' shapes, if whole rows were too dear to difference
    matrix: MatrixCoverage | None  # None if only products were tested
    outcomes: tuple[Outcome, ...]  # the user's own matrix and gradient come first
    blocks: Blocks  # of the supplied matrix, or else of the exact one
    discrepancies: tuple[Discrepancy, ...]
    comparisons: tuple[Comparison, ...]
    asymmetries: tuple[Discrepancy, ...]
    runs: tuple[MethodRun, ...]  # none if differences only served to verify the exact matrix
    sweep: Sweep | None
    curvature: Curvature | None
    crossings: int
    seconds: dict[str, float]  # of the exact matrix or products, and all that each method did

    @property
    def forms_exact(self) -> bool:
        """Whether the matrix of all the layers was formed and probed, on however few rows."""
        return self.matrix is not None and self.matrix.layers is None

    @property
    def samples_entries(self) -> bool:
        """Whether some discrepancy is the largest of only a sample."""
        return not all(run.whole for run in self.runs)

    @property
    def failure(self) -> Outcome | None:
        """The one to name: the first, unless our own matrix is at fault and so no standard for the user's."""
        failures = [outcome for outcome in self.outcomes if not outcome.passed]
        # Gradient differences come last, and have the most digits.
        of_methods = [outcome for outcome in reversed(failures) if outcome.test in METHODS]
        if of_methods and (of_methods[0].cause == "fault" or failures[0].test in METHODS):
            return of_methods[0]
        return failures[0] if failures else None

    @property
    def worst_entry(self) -> Entry:
        worst = max(self.discrepancies, key=lambda discrepancy: discrepancy.absolute)
        return (self.failure and self.failure.entry) or worst.entry

    @property
    def worst_block(self) -> Block:
        return (self.failure and self.failure.block) or block_of(self.layout, self.worst_entry)


def require_room(size: int, option: str) -> None:
    if not planner.matrix_fits(size, _MATRICES_HELD):
        raise LimitError(
            f"{option} holds several matrices over {size:,} weights, which need"
            f" {8 * _MATRICES_HELD * size**2 / 1e9:,.1f} GB; leave it out, or choose some --layers"
        )


@np.errstate(all="ignore")
def judge(
    objective: Objective,
    evaluation: Evaluation | None,
    settings: Settings,
    supplied: Sequence[Supplied] = (),
    orders: Sequence[Order] = (),
    relower: Relower | None = None,
) -> Findings:
    """`orders` are those in which the supplied numbers may lie, the one that the user named first.

    Only limits on the curvature need the `evaluation`.
    """
    rule = _run_rule(objective, settings, supplied, relower)
    of_matrix = rule if rule.matrix is not None else _probe_matrix_sample(rule, relower)
    three_ways = sweep = None
    if _shows_methods(settings, supplied):
        three_ways = compare_three_ways(rule)
        examine_worst_columns(rule, three_ways)
        if settings.sweep or misses_at_given_step(rule, three_ways):
            sweep = sweep_steps(rule, three_ways)

    comparisons = [_compare(each, objective, rule, orders) for each in supplied]
    discrepancies = (*(c.discrepancy for c in comparisons), *(three_ways.discrepancies if three_ways else ()))
    outcomes = [comparison.outcome for comparison in comparisons]
    # Entries were compared with products, which do not show where a sampled matrix is wrong.
    is_apart = of_matrix is not None and of_matrix is not rule and _blocks(of_matrix).is_wrong
    is_short = rule.objective is not objective or bool(_blocks(rule).having(Status.GROUPED))
    is_starved = is_short and not any(
        _blocks(each).having(Status.CONFIRMED, Status.WRONG) for each in (rule, of_matrix) if each
    )
    outcomes += [
        method_outcome(method, rule, None if is_apart else three_ways, sweep, is_starved)
        for method in settings.methods
    ]
    outcomes += judge_discrepancy(max(each.absolute for each in discrepancies), settings)
    limits, curvature = ([], None) if evaluation is None else judge_curvature(objective, evaluation, settings)

    runs = three_ways.runs if three_ways else ()
    return Findings(
        layout=objective.network.layout,
        plan=rule.plan,
        cropped_to=_cropped_to(rule.objective, objective),
        matrix=None if of_matrix is None else _matrix_coverage(of_matrix, objective),
        outcomes=(*outcomes, *limits),
        blocks=next((c.blocks for c in comparisons if c.supplied.kind == "matrix"), _blocks(rule)),
        discrepancies=discrepancies,
        comparisons=tuple(comparisons),
        asymmetries=tuple(each.asymmetry for each in (*comparisons, three_ways) if each and each.asymmetry),
        runs=runs,
        sweep=sweep,
        curvature=curvature,
        crossings=rule.crossings(),
        seconds=rule.seconds | {run.method: rule.seconds[run.method] + run.seconds for run in runs},
    )


def _run_rule(
    objective: Objective, settings: Settings, supplied: Sequence[Supplied], relower: Relower | None
) -> Rule:
    """Probe the matrix on as much of the data as the budget allows, or products if that is too little."""
    if settings.full:
        require_room(objective.size, "--full")
    # A supplied matrix needs ours on every row, beside which it is cheap to verify each block apart.
    needs_matrix = settings.full or any(each.kind == "matrix" for each in supplied)
    cropped = objective
    if relower is not None and not settings.full:
        cropped = cropped_until(objective, relower, lambda part: fits_budget(part, settings))
    plan = plan_check(cropped, settings, may_group=not needs_matrix)
    if plan.whole and not planner.matrix_fits(objective.size, _MATRICES_HELD):
        plan = replace(plan, whole=frozenset())
    sampled = on_rows(cropped, plan.rows, settings.seed)
    rows = plan.rows if needs_matrix else affordable_rows(sampled, settings)
    start, matrix = perf_counter(), None
    if rows >= min(plan.rows, MIN_ROWS):
        plan, sampled = replace(plan, rows=rows), on_rows(sampled, rows, settings.seed)
        matrix = exact_hessian(sampled) if sampled is objective else sample_hessian(sampled)
    seconds = perf_counter() - start
    rule = Rule(sampled, matrix, plan, settings)
    rule.seconds["exact"] += seconds
    rule.readings.is_sample = sampled is not objective
    rule.run()
    return rule


def _probe_matrix_sample(rule: Rule, relower: Relower | None) -> Rule | None:
    """Probe as much of the matrix as is affordable, and add its faults to a rule that tested products."""
    if (sample := choose_sample(rule.objective, relower, rule.settings)) is None:
        return None
    start, matrix = perf_counter(), sample_hessian(sample)
    rule.seconds["exact"] += perf_counter() - start
    # One method is enough here, and the last has the most digits.
    settings = replace(rule.settings, method=rule.settings.methods[-1:])
    of_matrix = Rule(sample, matrix, plan_sample(sample), settings)
    of_matrix.run()
    of_matrix.matrix = None
    rule.readings.add_faults(of_matrix.readings)
    rule.seconds[settings.methods[0]] += of_matrix.seconds[settings.methods[0]]
    return of_matrix


def _matrix_coverage(rule: Rule, whole: Objective) -> MatrixCoverage:
    sample, confirmed = rule.objective, len(_blocks(rule).having(Status.CONFIRMED))
    layers = None if sample.size == whole.size else tuple(sample.network.layout.layer_spans())
    return MatrixCoverage(len(sample.data), layers, _cropped_to(sample, whole), confirmed)


def _cropped_to(part: Objective, whole: Objective) -> tuple[Shape, ...] | None:
    shapes, whole_shapes = (tuple(x.shape for x in each.network.inputs) for each in (part, whole))
    return None if shapes == whole_shapes else shapes


def _blocks(rule: Rule) -> Blocks:
    return rule.readings.blocks(*rule.settings.methods)


def _shows_methods(settings: Settings, supplied: Sequence[Supplied]) -> bool:
    """Beside the user's own numbers, differences only verify ours, unless their own figures are asked for."""
    return not supplied or settings.eps is not None or settings.full or settings.sweep


def _compare(supplied: Supplied, objective: Objective, rule: Rule, orders: Sequence[Order]) -> Comparison:
    settings = rule.settings
    if supplied.kind == "gradient":
        return compare_gradient(supplied, objective, orders, settings)
    exact = rule.matrix
    if exact is None or rule.objective is not objective:
        exact = exact_hessian(objective)
    return compare_matrix(supplied, exact, objective, orders, settings, _blocks(rule), rule.readings.doubts)
