"""The cost model: what the engine's work takes, counted from the graph and never from the clock.

The unit is one floating-point operation of a large matrix product. Other work is weighted by how much slower
it ran on two cores of a Zen 3. Every pass is a multiple of `_pass_cost`.
"""

from collections.abc import Collection
from math import comb, prod

import numpy as np

from hesscli.engine.objective import Objective
from hesscli.engine.optimised.replay import fast_shard
from hesscli.engine.ties import untied_size
from hesscli.network.graph import Graph

_PER_VALUE = 25  # one elementwise pass over one value
_PER_EXPONENTIAL = 175  # on top of that, where an op or a loss takes an exponential or the like
_PER_CALL = 200_000  # Python's time for one op. Passes in a batch bear a tenth each, and a product ten times.
_PER_WEIGHT = 1000  # sums and orthogonalisation of vectors as long as the weights
PER_ENTRY_READ = 40  # one entry of a matrix, from memory
PER_ENTRY_COMPARED = 1500  # one entry of a matrix of differences, stored and compared
PER_EIGENVECTOR_CUBE = 6  # all the eigenvectors of a matrix, over its side cubed
PASSES_PER_GRADIENT = 3
_PASSES_PER_HVP = 8  # tangents forward and backward, beside a forward pass that is kept


def forward_cost(objective: Objective, rows: int) -> float:
    """Return the cost of the loss on so many rows, at one of a batch of shifted weights."""
    shard, graph = objective.shard, objective.shard.graph
    weights_read = sum(len(uses) * shard.matrices[matrix].size for matrix, uses in graph.uses.items())
    per_row = _pass_cost(graph) + _exponentials_cost(objective, graph.steps)
    return rows * per_row + _PER_VALUE * (objective.size + weights_read) + _PER_CALL / 10 * len(graph.steps)


def hvp_cost(objective: Objective) -> float:
    """Return the cost of one Hessian-vector product within an iteration."""
    shard = fast_shard(objective.shard, summed=True)
    passes = _PASSES_PER_HVP * (1.0 if shard.fits else 1.5)  # or each repeats the first passes
    overhead = 10 * _PER_CALL * len(shard.graph.steps) + _PER_WEIGHT * objective.size
    speed = np.dtype(np.float64).itemsize / np.dtype(objective.compute.dtype).itemsize
    return passes * len(objective.data) * _pass_cost(shard.graph) / speed + overhead


def backward_cost(objective: Objective) -> float:
    """Return the cost of carrying one row's cotangent back to every use, or a tangent forward from them."""
    graph = fast_shard(objective.shard).graph
    return tangent_cost(graph, graph.steps, graph.inputs)


def tangent_cost(graph: Graph, steps: Collection[int], sources: Collection[int] = ()) -> float:
    """Return the cost of carrying one row's tangent from some nodes through some steps."""
    return 2 * _pass_cost(Graph(graph.nodes, graph.matrices, tuple(sources), tuple(steps)))


def step_cost(objective: Objective, rows: int) -> float:
    """Return the cost of a step of training on so many rows. Its update makes about 15 passes."""
    graph = fast_shard(objective.shard, summed=True).graph
    overhead = 5 * _PER_CALL * len(graph.steps) + 15 * _PER_VALUE * objective.size
    return PASSES_PER_GRADIENT * rows * _pass_cost(graph) + overhead


def hessian_cost(objective: Objective) -> float:
    """Return the cost of the exact matrix: N W^2, and part of a pass for each unit and each reused weight."""
    graph, rows, size = objective.shard.graph, len(objective.data), untied_size(objective.shard)
    tangents = 0
    for first, *others in graph.uses.values():
        use = graph.use(first)
        reused = bool(others) or prod(use.positions) > 1
        tangents += use.groups * use.units * (use.rows if reused else 1)
    return (rows + 100) * size**2 + tangents * _PASSES_PER_HVP / 4 * rows * _pass_cost(graph)


def sweep_cost(stack: Graph, rows: int, size: int) -> float:
    """Return the cost of a sweep of ensemble learning with the means held: three passes of moments."""
    curved = sum(stack.size(step) for step in stack.steps if step not in stack.use_steps)
    return rows * (20 * stack.products_per_sample + 40 * _PER_EXPONENTIAL * curved) + 10 * _PER_WEIGHT * size


def four_pass_cost(objective: Objective, rows: int) -> float:
    """Return the cost of the whole four-pass matrix, where a weight's passes serve all its partners."""
    from hesscli.engine.differences.perturbations import perturbations_by_matrix  # only `check` needs it

    graph, cost, earlier = objective.shard.graph, 0, 0
    for matrix in perturbations_by_matrix(objective.shard, np.ones(objective.size)):
        size, rerun = matrix.positions.size, matrix.rerun
        per_row = _PER_VALUE * sum(map(graph.size, rerun)) + _exponentials_cost(objective, rerun)
        cost += 4 * (size * earlier + comb(size + 1, 2)) * rows * per_row
        earlier += size
        cost += 2 * earlier * _PER_CALL * (len(rerun) + 8)
    return cost


def _pass_cost(graph: Graph) -> int:
    """Return the cost of one row's pass through the graph, given each op's derivatives."""
    return graph.products_per_sample + _PER_VALUE * graph.values_per_sample


def _exponentials_cost(objective: Objective, steps: Collection[int]) -> int:
    """Return what one row adds in the nonlinear ops among `steps`, and in the loss."""
    graph = objective.shard.graph
    nodes = [*(step for step in steps if graph.op(step).curved), *(t.node for t in objective.shard.terms)]
    return _PER_EXPONENTIAL * sum(map(graph.size, nodes))
