"""The cost model: what the engine's work takes, counted from the graph and never from the clock.

The unit is one floating-point operation of a large matrix product. Other work is weighted by how much slower
it ran on the machine of docs/performance.md.
"""

from math import prod

from hesscli.engine.objective import Objective

_PER_VALUE = 200  # the elementwise passes over one value of one sample
_PER_STEP = 2e6  # Python's share of an op
_PER_WEIGHT = 1000  # sums and orthogonalisation of vectors as long as the weights
PER_ENTRY_READ = 40  # one entry of a matrix, from memory


def hvp_cost(objective: Objective) -> float:
    """Return the cost of one Hessian-vector product within an iteration."""
    shard = objective.shard
    passes = _pass_cost(objective) * (1.0 if shard.can_keep else 1.5)  # or each repeats the first passes
    return passes + _PER_STEP * len(shard.graph.steps) + _PER_WEIGHT * objective.size


def hessian_cost(objective: Objective) -> float:
    """Return the cost of the exact matrix: N W^2, and part of a pass for each unit and each reused weight."""
    graph = objective.shard.graph
    tangents = 0
    for first, *others in graph.uses.values():
        use = graph.use(first)
        reused = bool(others) or prod(use.positions) > 1
        tangents += use.groups * use.units * (use.rows if reused else 1)
    return (len(objective.data) + 100) * objective.size**2 + tangents * _pass_cost(objective) / 4


def _pass_cost(objective: Objective) -> float:
    graph = objective.shard.graph
    return len(objective.data) * (8 * graph.products_per_sample + _PER_VALUE * graph.values_per_sample)
