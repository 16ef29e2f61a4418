"""What each route to the curvature costs, counted from the graph and never from the clock.

The unit is one operation of a large matrix product. Other work is weighted by how much slower it runs.
"""

from math import inf, prod

from hesscli import memory
from hesscli.engine.chunks import CACHE_VALUES
from hesscli.engine.objective import Objective

# Work that nobody notices (a few tenths of a second), and work that is worth a wait (about a minute).
SLIGHT = 1e10
PATIENT = 3e12

_PER_VALUE = 200  # the elementwise passes over one value of one sample
_PER_STEP = 2e6  # Python's share of an op
_PER_WEIGHT = 1000  # sums and orthogonalisation of vectors as long as the weights

_WORKSPACE_BYTES = 500 << 20
_UNPROBED_BYTES = 64 << 20  # less than the interpreter and NumPy already hold


def product_cost(objective: Objective) -> float:
    """Of one Hessian product within an iteration."""
    graph = objective.shard.graph
    kept = len(objective.data) * graph.values_per_sample <= CACHE_VALUES
    passes = _pass_cost(objective) * (1.0 if kept else 1.5)  # or each product repeats the first passes
    return passes + _PER_STEP * len(graph.steps) + _PER_WEIGHT * objective.size


def matrix_cost(objective: Objective) -> float:
    """Of the exact matrix: N W^2, and a fraction of a pass for each unit and each weight that is reused."""
    graph = objective.shard.graph
    tangents = 0
    for first, *others in graph.uses.values():
        use = graph.use(first)
        reused = bool(others) or prod(use.positions) > 1
        tangents += use.groups * use.units * (use.rows if reused else 1)
    return (len(objective.data) + 100) * objective.size**2 + tangents * _pass_cost(objective) / 4


def affordable_products(objective: Objective, effort: float, least: int, most: int) -> int:
    return int(min(max(effort / product_cost(objective), least), most))


def search_budget(objective: Objective, count: int) -> int:
    """The products that a search for `count` extreme eigenvalues may take by default."""
    return affordable_products(objective, 2 * PATIENT, least=2 * count + 1, most=2000 + 10 * count)


def decomposition_cost(objective: Objective, vectors: bool = False) -> float:
    """Of the matrix and all its eigenvalues; infinite if they do not fit in memory."""
    size = objective.size
    if not matrix_fits(size, copies=5 if vectors else 1.5):
        return inf
    return matrix_cost(objective) + (4.0 if vectors else 2.0) * size**3


def search_cost(objective: Objective, count: int) -> float:
    """What such a search usually takes. Below this, the matrix is the better route."""
    return max(SLIGHT, (60 + 6 * count) * product_cost(objective))


def fits_in_memory(values: float) -> bool:
    """Whether so many float64 values and the workspace leave a quarter of the memory free.

    Small arrays need less workspace than that, and may take a quarter of even a small memory.
    """
    if 8 * values <= _UNPROBED_BYTES:
        return True
    total = memory.total_bytes()
    return 8 * values <= max(0.75 * total - _WORKSPACE_BYTES, min(total / 4, _WORKSPACE_BYTES / 2))


def matrix_fits(size: int, copies: float = 1.5) -> bool:
    """Whether a matrix over `size` weights fits, with the half again that making it may take."""
    return fits_in_memory(copies * size**2)


def _pass_cost(objective: Objective) -> float:
    graph = objective.shard.graph
    return len(objective.data) * (8 * graph.products_per_sample + _PER_VALUE * graph.values_per_sample)
