"""All that `check` does to one model, in order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np

from hesscli.analysis import effort
from hesscli.analysis.curvature import Curvature
from hesscli.analysis.gate.blocks import Block, Blocks, Entry, block_of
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
from hesscli.analysis.gate.rule.less_data import Relower, cropped_to_fit, on_rows
from hesscli.analysis.gate.rule.plan import Plan, plan_check
from hesscli.analysis.gate.rule.probing import Rule
from hesscli.analysis.gate.settings import METHODS, Settings
from hesscli.analysis.gate.supplied.compare import Comparison, compare_gradient, compare_matrix
from hesscli.analysis.gate.supplied.orders import Order
from hesscli.arrays import Shape
from hesscli.engine.evaluation import Evaluation
from hesscli.engine.exact import exact_hessian
from hesscli.engine.objective import Objective
from hesscli.errors import LimitError
from hesscli.loaders.matrices import Supplied
from hesscli.network.layout import Layout

_MATRICES_HELD = 8  # at the peak of a comparison or a diagnosis


@dataclass(frozen=True)
class Findings:
    layout: Layout
    plan: Plan
    cropped_to: tuple[Shape, ...] | None  # the inputs' shapes, if whole rows were too dear to difference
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
    if not effort.matrix_fits(size, _MATRICES_HELD):
        raise LimitError(
            f"{option} holds several matrices over {size:,} weights, which need"
            f" {8 * _MATRICES_HELD * size**2 / 1e9:,.1f} GB; leave it out, or choose some --layers"
        )


@np.errstate(all="ignore")
def judge(
    objective: Objective,
    evaluation: Evaluation,
    settings: Settings,
    supplied: Sequence[Supplied] = (),
    orders: Sequence[Order] = (),
    relower: Relower | None = None,
) -> Findings:
    """`orders` are those in which the supplied numbers may lie, the one that the user named first."""
    rule = _run_rule(objective, settings, supplied, relower)
    three_ways = sweep = None
    if _shows_methods(settings, supplied):
        three_ways = compare_three_ways(rule)
        examine_worst_columns(rule, three_ways)
        if settings.sweep or misses_at_given_step(rule, three_ways):
            sweep = sweep_steps(rule, three_ways)

    comparisons = [_compare(each, objective, rule, orders) for each in supplied]
    discrepancies = (*(c.discrepancy for c in comparisons), *(three_ways.discrepancies if three_ways else ()))
    outcomes = [comparison.outcome for comparison in comparisons]
    outcomes += [method_outcome(method, rule, three_ways, sweep) for method in settings.methods]
    outcomes += judge_discrepancy(max(each.absolute for each in discrepancies), settings)
    limits, curvature = judge_curvature(objective, evaluation, settings)

    runs, ours = three_ways.runs if three_ways else (), rule.readings.blocks(*settings.methods)
    inputs = rule.objective.network.inputs
    return Findings(
        layout=objective.network.layout,
        plan=rule.plan,
        cropped_to=None if inputs == objective.network.inputs else tuple(x.shape for x in inputs),
        outcomes=(*outcomes, *limits),
        blocks=next((c.blocks for c in comparisons if c.supplied.kind == "matrix"), ours),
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
    """On as much of the data as the budget allows."""
    cropped = objective if relower is None else cropped_to_fit(objective, relower, settings)
    plan = _plan(cropped, settings, supplied)
    sampled, start = on_rows(cropped, plan.rows, settings.seed), perf_counter()
    rule = Rule(sampled, exact_hessian(sampled) if plan.forms_exact else None, plan, settings)
    rule.seconds["exact"] = perf_counter() - start
    rule.run()
    return rule


def _shows_methods(settings: Settings, supplied: Sequence[Supplied]) -> bool:
    """Beside the user's own numbers, differences only verify ours, unless their own figures are asked for."""
    return not supplied or settings.eps is not None or settings.full or settings.sweep


def _plan(objective: Objective, settings: Settings, supplied: Sequence[Supplied]) -> Plan:
    if settings.full:
        require_room(objective.size, "--full")
    plan = plan_check(objective, settings)
    if plan.forms_exact and not effort.matrix_fits(objective.size, _MATRICES_HELD):
        return replace(plan, forms_exact=False, whole=frozenset())
    if plan.rows == len(objective.data) and any(each.kind == "matrix" for each in supplied):
        return replace(plan, forms_exact=True)
    return plan


def _compare(supplied: Supplied, objective: Objective, rule: Rule, orders: Sequence[Order]) -> Comparison:
    settings = rule.settings
    if supplied.kind == "gradient":
        return compare_gradient(supplied, objective, orders, settings)
    exact = rule.matrix
    if exact is None or rule.objective is not objective:
        exact = exact_hessian(objective)
    ours = rule.readings.blocks(*settings.methods)
    return compare_matrix(supplied, exact, objective, orders, settings, ours, rule.readings.doubts)
