"""How much `check` does within a budget of operations. No clock is read, so every machine does the same."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from hesscli.analysis.gate.ladder import GRADIENT_STEPS
from hesscli.analysis.gate.settings import Method, Settings
from hesscli.engine.differences.four_pass import rerun_by_pairs
from hesscli.engine.objective import Objective

# An operation is one multiply-add in a matrix product. The others are costed as they were timed.
_PER_VALUE = 80  # an op's output, for one sample
_PER_WEIGHT = 40  # shifting it
_PER_OP = 20_000  # Python's share of a batched call
_PER_ENTRY = 1_500  # keeping and comparing one entry of a whole matrix
_PASSES_PER_GRADIENT = 3
# The rule may use the whole budget, and seldom needs a third of it. Each extra gets this share on top.
_EXTRA_SHARE = 1 / 20

FOUR_PASS_RUNGS = 6
_MOST_SAMPLED = 12


@dataclass(frozen=True)
class Plan:
    rows: int
    groups: int  # runs of tensors; a direction lies within one
    probes: int  # directions in each group
    nudges: int  # that measure the round-off
    four_pass_blocks: int  # pairs of groups
    forms_exact: bool = False
    whole: frozenset[Method] = frozenset()  # the difference matrices that are formed
    sampled: int = 2  # weights at which the others are taken


def plan_check(objective: Objective, settings: Settings) -> Plan:
    tensors, rows = len(objective.network.layout.tensors), len(objective.data)
    if settings.full:
        whole = frozenset(settings.methods)
        return Plan(rows, tensors, 2, 7, _pairs(tensors), True, whole, min(objective.size, _MOST_SAMPLED))
    for plan in _ever_leaner(tensors, rows):
        if _rule_passes(plan) * _pass_cost(objective, plan.rows) <= settings.budget:
            break
    return _with_extras(plan, objective, settings)


def _ever_leaner(tensors: int, rows: int) -> Iterator[Plan]:
    """Rows go first: they repeat one another's arithmetic, whereas each tensor has its own."""
    for count in _falling(rows, 32):
        yield Plan(count, tensors, 2, 7, min(_pairs(tensors), 3 * tensors))
    for count in _falling(min(rows, 32), 4):
        yield Plan(count, tensors, 1, 4, tensors)
    for count, fewest_groups in ((min(rows, 4), 8), (min(rows, 2), 4), (1, 1)):
        for groups in _falling(tensors, fewest_groups):
            yield Plan(count, groups, 1, 4, groups)


def _with_extras(plan: Plan, objective: Objective, settings: Settings) -> Plan:
    size, one_pass = objective.size, _pass_cost(objective, plan.rows)
    passes = settings.budget * _EXTRA_SHARE / one_pass
    entries = _PER_ENTRY * size**2 / one_pass
    costs: dict[Method, float] = {
        "gradient": entries + 2 * size * _PASSES_PER_GRADIENT,
        "four-pass": entries + _four_pass_cost(objective) * plan.rows / one_pass,
    }
    whole = frozenset(method for method in settings.methods if costs[method] <= passes)
    blocks = max(plan.four_pass_blocks, int(passes / (4 * FOUR_PASS_RUNGS)))
    return replace(
        plan,
        four_pass_blocks=min(_pairs(plan.groups), blocks),
        forms_exact=bool(whole) or entries + size / 2 <= passes,
        whole=whole,
        sampled=min(size, _MOST_SAMPLED, max(2, int((passes / 4) ** 0.5))),
    )


def _rule_passes(plan: Plan) -> int:
    """Forward passes, if every ladder has to be climbed from end to end."""
    nudged = (1 + _pairs(plan.nudges)) * (1 + _PASSES_PER_GRADIENT)
    gradients = plan.groups * plan.probes * 2 * len(GRADIENT_STEPS)
    return nudged + gradients * _PASSES_PER_GRADIENT + plan.four_pass_blocks * 4 * FOUR_PASS_RUNGS


def _pass_cost(objective: Objective, rows: int) -> int:
    graph = objective.shard.graph
    per_row = graph.products_per_sample + _PER_VALUE * graph.values_per_sample
    return rows * per_row + _PER_WEIGHT * objective.size + _PER_OP * len(graph.steps)


def _four_pass_cost(objective: Objective) -> int:
    """For one row. A loss costs about as much as two ops on its prediction."""
    graph = objective.shard.graph
    scored = 2 * sum(graph.size(term.node) for term in objective.shard.terms)
    return sum(
        4 * pairs * _PER_VALUE * (scored + sum(map(graph.size, rerun)))
        for pairs, rerun in rerun_by_pairs(objective.shard)
    )


def _pairs(count: int) -> int:
    return count * (count + 1) // 2


def _falling(count: int, least: int) -> Iterator[int]:
    """From `count` down by quarters, to `least` if that is lower."""
    while count > least:
        yield count
        count = max(least, count * 3 // 4)
    yield count
