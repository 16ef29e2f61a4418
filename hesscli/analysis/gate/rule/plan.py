"""How much `check` does within a budget of operations. No clock is read, so every machine does the same."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from hesscli.analysis.gate.rule.ladder import FOUR_PASS_RUNGS, GRADIENT_STEPS
from hesscli.analysis.gate.settings import Method, Settings
from hesscli.engine.differences.perturbations import perturbations_by_matrix
from hesscli.engine.objective import Objective

# An operation is one multiply-add in a matrix product. The others are costed as they were timed.
_PER_VALUE = 25  # an op's output, for one sample
_PER_CURVED = 200  # the same, where it takes an exponential or the like
_PER_WEIGHT = 25  # shifting it, or reading it at one use
_PER_CALL = 200_000  # Python's time for one op
_PER_OP = _PER_CALL // 10  # a pass's share of that, in a batch
_PER_ENTRY = 1_500  # keeping and comparing one entry of a whole matrix
_PASSES_PER_GRADIENT = 3
# The rule may use the whole budget, and seldom needs a third of it. Each extra gets this share on top.
_EXTRA_SHARE = 1 / 15

_MAX_SAMPLED = 12


@dataclass(frozen=True)
class Plan:
    rows: int
    groups: int  # runs of tensors; a direction lies within one
    probes: int  # directions in each group
    nudges: int  # that measure the round-off
    four_pass_blocks: int  # pairs of groups
    whole: frozenset[Method] = frozenset()  # the difference matrices that are formed
    sampled: int = 2  # weights at which the others are taken


def plan_check(objective: Objective, settings: Settings, may_group: bool = True) -> Plan:
    """Return the most thorough plan within the budget, or else the leanest."""
    tensors, rows = len(objective.network.layout.tensors), len(objective.data)
    if settings.full:
        return replace(
            _thorough(rows, tensors),
            four_pass_blocks=_pairs(tensors),
            whole=frozenset(settings.methods),
            sampled=min(objective.size, _MAX_SAMPLED),
        )
    for plan in _ever_leaner(tensors, rows, 1 if may_group else tensors):
        if _rule_passes(plan) * _pass_cost(objective, plan.rows) <= settings.budget:
            break
    return _with_extras(plan, objective, settings)


def fits_budget(objective: Objective, settings: Settings) -> bool:
    """Whether the rule can afford one row, with a direction in each tensor."""
    plan = _lean(1, len(objective.network.layout.tensors))
    return _rule_passes(plan) * _pass_cost(objective, 1) <= settings.budget


def plan_sample(sample: Objective) -> Plan:
    """Return the plan for a matrix that is probed apart from the products: a direction in each tensor."""
    return _lean(len(sample.data), len(sample.network.layout.tensors))


def _thorough(rows: int, groups: int) -> Plan:
    return Plan(rows, groups, probes=2, nudges=7, four_pass_blocks=min(_pairs(groups), 3 * groups))


def _lean(rows: int, groups: int) -> Plan:
    return Plan(rows, groups, probes=1, nudges=4, four_pass_blocks=groups)


def _ever_leaner(tensors: int, rows: int, fewest_groups: int) -> Iterator[Plan]:
    """Rows go first: they repeat one another's arithmetic, whereas each tensor has its own."""
    for count in _falling(rows, 32):
        yield _thorough(count, tensors)
    for count in _falling(min(rows, 32), 1):
        yield _lean(count, tensors)
    for groups in _falling(tensors, fewest_groups):
        yield _lean(1, groups)


def _with_extras(plan: Plan, objective: Objective, settings: Settings) -> Plan:
    """Whole matrices and more four-pass blocks, where they are cheap. Costs are in forward passes."""
    size, one_pass = objective.size, _pass_cost(objective, plan.rows)
    passes = settings.budget * _EXTRA_SHARE / one_pass
    entries = _PER_ENTRY * size**2 / one_pass
    costs: dict[Method, float] = {
        "gradient": entries + 2 * size * _PASSES_PER_GRADIENT,
        "four-pass": entries + _four_pass_cost(objective, plan.rows) / one_pass,
    }
    whole = frozenset(method for method in settings.methods if costs[method] <= passes)
    blocks = max(plan.four_pass_blocks, int(passes / (4 * FOUR_PASS_RUNGS)))
    return replace(
        plan,
        four_pass_blocks=min(_pairs(plan.groups), blocks),
        whole=whole,
        sampled=min(size, _MAX_SAMPLED, max(2, int((passes / 4) ** 0.5))),
    )


def _rule_passes(plan: Plan) -> int:
    """Forward passes, if every ladder has to be climbed from end to end."""
    nudged = (1 + _pairs(plan.nudges)) * (1 + _PASSES_PER_GRADIENT)
    gradients = plan.groups * plan.probes * 2 * len(GRADIENT_STEPS)
    return nudged + gradients * _PASSES_PER_GRADIENT + plan.four_pass_blocks * 4 * FOUR_PASS_RUNGS


def _pass_cost(objective: Objective, rows: int) -> int:
    graph = objective.shard.graph
    weights_read = sum(
        len(uses) * objective.shard.matrices[matrix].size for matrix, uses in graph.uses.items()
    )
    per_row = graph.products_per_sample + _values_cost(objective, graph.steps)
    return rows * per_row + _PER_WEIGHT * (objective.size + weights_read) + _PER_OP * len(graph.steps)


def _four_pass_cost(objective: Objective, rows: int) -> int:
    """Each weight's two passes serve all its partners in one matrix, in one batch."""
    cost = earlier = 0
    for matrix in perturbations_by_matrix(objective.shard, np.ones(objective.size)):
        size = matrix.positions.size
        cost += 4 * (size * earlier + _pairs(size)) * rows * _values_cost(objective, matrix.rerun)
        earlier += size
        cost += 2 * earlier * _PER_CALL * (len(matrix.rerun) + 8)
    return cost


def _values_cost(objective: Objective, steps: Iterable[int]) -> int:
    """Of some ops' outputs and of the loss, for one row."""
    graph = objective.shard.graph
    scored = sum(graph.size(term.node) for term in objective.shard.terms)
    values = sum(graph.size(step) * (_PER_CURVED if graph.op(step).curved else _PER_VALUE) for step in steps)
    return values + _PER_CURVED * scored


def _pairs(count: int) -> int:
    return count * (count + 1) // 2


def _falling(count: int, least: int) -> Iterator[int]:
    """From `count` down by quarters, to `least` if that is lower."""
    while count > least:
        yield count
        count = max(least, count * 3 // 4)
    yield count
