"""The one place that chooses between a matrix and its products, and says what is affordable.

Costs are in the units of `engine.cost`. No clock is read, so a command does the same work on every run.
"""

from collections.abc import Mapping
from math import inf
from typing import Literal, NamedTuple

import numpy as np

from hesscli import memory
from hesscli.engine import cost as costs
from hesscli.engine.jacobian import loss_values
from hesscli.engine.objective import Objective
from hesscli.engine.operators import CurvatureOperator, Formed
from hesscli.linalg.deflation import LowRankBlock
from hesscli.linalg.eigenpairs import are_far_apart

NEGLIGIBLE_FLOPS = 1e10  # a few tenths of a second on two cores
MAX_FLOPS = 3e12  # about a minute

_MIN_FLOAT32_FLOPS = 3e8  # of a product: thirty of them then take a few tenths of a second
_WORKSPACE_BYTES = 500 << 20
_UNPROBED_BYTES = 64 << 20  # less than the interpreter and NumPy already hold
_MAX_JACOBIAN_VALUES = 1 << 24  # of one row: 128 MB
_DEFLATED_COPIES = 5  # of a matrix, at the most, while `linalg.deflation` finds a block's range
_MIN_WATCHED_ROWS, _MAX_PERIOD = 512, 10
_GRADED_COPIES = 7  # of a matrix, while `linalg.graded` mends its small eigenvalues

Route = Literal["matrix", "products", "products, then matrix"]


class MatrixWork(NamedTuple):
    """What is done with a matrix once it is formed."""

    copies: float  # of it in memory at the peak
    cubes: float  # its cost, over W^3


class LesserFlops(NamedTuple):
    """What the estimates beside the eigenvalues may cost."""

    trace: float
    layers: float  # for searching them; solving the small ones may take half as much again
    blocks: float


class SimulationPlan(NamedTuple):
    watched_rows: int  # on which simulated training takes the loss
    period: int  # the steps from one such loss to the next
    gains_from_float32: bool


FORMING = MatrixWork(1.5, 0)
EIGENVALUES = MatrixWork(1.5, 2)
EIGENVECTORS = MatrixWork(6, 4)
INVERSES = MatrixWork(8, 8)


def choose_route(operator: CurvatureOperator, work: MatrixWork, products: int, welcome: float = 0) -> Route:
    """Return "matrix" if that costs no more than the `products` that it replaces, or than `welcome`.

    Otherwise products go first, and a matrix within `MAX_FLOPS` stands behind them.
    """
    cost = matrix_cost(operator, work)
    if cost < inf and cost <= max(NEGLIGIBLE_FLOPS, welcome, products * operator.product_cost):
        return "matrix"
    return "products, then matrix" if cost <= MAX_FLOPS else "products"


def matrix_cost(operator: CurvatureOperator, work: MatrixWork = FORMING) -> float:
    """Return the cost of forming the matrix and working on it; infinite if that does not fit in memory."""

    def fits(copies: float) -> bool:
        return fits_in_memory(operator.held_values + copies * operator.size**2)

    if not fits(work.copies) or (work.cubes and not fits(_GRADED_COPIES) and are_far_apart(operator.scales)):
        return inf
    return operator.dense_cost + work.cubes * operator.live_size**3


def affordable_products(operator: CurvatureOperator, flops: float, least: int, most: int) -> int:
    return int(min(max(flops / operator.product_cost, least), most))


def usual_products(top: int, bottom: int) -> int:
    """Return about how many products a search takes on a trained network. The bottom is the more crowded."""
    return 12 + 4 * top + (bottom and 40 + 6 * bottom)


def search_budget(operator: CurvatureOperator, count: int) -> int:
    """Return the products that a search for `count` extreme eigenvalues may take by default.

    However long a product takes, that is several times what trained networks need.
    """
    return affordable_products(operator, 2 * MAX_FLOPS, least=240 + 10 * count, most=2000 + 10 * count)


def gains_from_float32(operator: CurvatureOperator) -> bool:
    """Return whether a search in float64 takes a time worth saving."""
    return operator.product_cost > _MIN_FLOAT32_FLOPS


def lesser_flops(search_flops: float) -> LesserFlops:
    """Return shares of what the search cost. A tenth is left for the input scales and the exact diagonal."""
    flops = max(search_flops, 5 * NEGLIGIBLE_FLOPS)
    return LesserFlops(trace=0.25 * flops, layers=0.2 * flops, blocks=0.35 * flops)


def diagonal_flops(operator: CurvatureOperator, welcome: float = MAX_FLOPS / 10) -> float:
    """Return what exact entries of the diagonal may cost: `welcome`, or about a third of a default search.

    Each unit before a curved op takes a pass of its own, which in a deep network is far more than that.
    """
    return max(welcome, 16 * operator.product_cost)


def products_before_matrix(operator: CurvatureOperator, work: MatrixWork, most: int) -> int:
    """Return the products after which a search has cost as much as the matrix, and gives way to it."""
    return affordable_products(operator, matrix_cost(operator, work), 1, most)


def low_rank_block(operator: CurvatureOperator) -> LowRankBlock | None:
    """Return the diagonal block that is worth testing for low rank, if there is room to deflate it.

    A Gauss-Newton block has no more rank than the rows have outputs, beside a uniform penalty. So has the
    Hessian's block of a layer after which the network is piecewise linear.
    """
    objective = operator.objective
    layout, penalty, shard = objective.network.layout, objective.network.penalty.curvature, objective.shard
    spans = [*layout.layer_spans().values(), *(tensor.span for tensor in layout.tensors)]
    spans += [slice(0, objective.size)] if objective.linearised else []
    uniform = [span for span in spans if span.stop > span.start and not np.ptp(penalty[span])]
    if not uniform or not fits_in_memory(operator.held_values + _DEFLATED_COPIES * operator.size**2):
        return None
    widest = max(uniform, key=lambda span: span.stop - span.start)
    outputs = loss_values(shard)
    return LowRankBlock(widest, outputs * len(objective.data), float(penalty[widest.start]))


def layer_flops(operator: CurvatureOperator, is_solved: bool, lesser: LesserFlops) -> float:
    """Return what solving layers may cost: with a matrix, one of 2,300 weights or a third of its work."""
    if not isinstance(operator, Formed):
        return lesser.layers / 2
    return EIGENVALUES.cubes * max(2300**3, is_solved * operator.size**3 / 3)


def affords_sequential_inverse(operator: CurvatureOperator) -> bool:
    """Return whether there is time and room for a rank-one update for each output of each row."""
    shard, size = operator.objective.shard, operator.size
    outputs = loss_values(shard)
    # Two products with the inverse, and LAPACK's share of decomposing the row's loss curvature.
    updates = outputs * len(operator.objective.data) * (4 * size**2 + 2000 * (size + outputs))
    fits = outputs * (size + shard.graph.values_per_sample) <= _MAX_JACOBIAN_VALUES
    return fits and updates + outputs * operator.product_cost <= MAX_FLOPS / 2


def choose_structure(
    hessian: CurvatureOperator, full: tuple[float, float], kronecker: tuple[float, float], is_regression: bool
) -> str:
    """Return the best structure for a Laplace approximation, from the costs of each and of its error bars.

    A default search for eigenvalues sets the scale. A regression gains more from the full covariance than a
    classifier does, and its last layer alone gives error bars that are far too narrow.
    """
    search = usual_products(top=5, bottom=1) * hessian.product_cost / 2  # in float32
    is_quick = full[0] <= max(search, MAX_FLOPS / 6 if is_regression else 10 * NEGLIGIBLE_FLOPS)
    if is_quick and full[1] <= max(MAX_FLOPS / 6, 2 * kronecker[1]):
        return "full"
    is_bearable = is_regression or sum(kronecker) <= 2 * max(search, MAX_FLOPS)
    return "kronecker" if kronecker[0] < inf and is_bearable else "last-layer"


def cheapest(blocks: Mapping[str, CurvatureOperator], work: MatrixWork, flops: float) -> set[str]:
    """Return the names of as many blocks as can be formed and worked on within `flops`."""
    costs = {name: matrix_cost(block, work) for name, block in blocks.items()}
    names = sorted(costs, key=costs.__getitem__)
    spent = np.cumsum([costs[name] for name in names])
    return {name for name, total in zip(names, spent, strict=True) if total < inf and total <= flops}


def fits_in_memory(values: float) -> bool:
    """Return whether so many float64 values and the workspace leave a quarter of the memory free.

    Small arrays need less workspace than that, and may take a quarter of even a small memory.
    """
    if 8 * values <= _UNPROBED_BYTES:
        return True
    total = memory.total_bytes()
    return 8 * values <= max(0.75 * total - _WORKSPACE_BYTES, min(total / 4, _WORKSPACE_BYTES / 2))


def rows_per_stage(objective: Objective) -> int:
    """Return the rows for each of pruning's stages. A run takes about 16, each of 17 to 27 products.

    Few networks gain from more than 1,024, so more are taken only where they cost next to nothing. Fewer than
    32 repair little, so they are cut further only to keep a run within about half an hour.
    """
    per_row = costs.hvp_cost(objective.varied(dtype=np.float32)) / len(objective.data)
    budgets = {inf: NEGLIGIBLE_FLOPS / 20, 1024: 2 * NEGLIGIBLE_FLOPS, 32: MAX_FLOPS / 8}  # for one product
    return int(max(2, *(min(flops / per_row, most) for most, flops in budgets.items())))


def rows_to_measure(objective: Objective, passes: int) -> int:
    """Return the rows on which so many forward passes are affordable. 256 give an accuracy to 3 points."""
    rows = len(objective.data)
    return max(int(rows * MAX_FLOPS / passes / costs.forward_cost(objective, rows)), 256)


def simulation_plan(objective: Objective, batch_rows: int) -> SimulationPlan:
    """Return a way to watch the loss that costs next to nothing, or about half of what the steps do."""
    step = costs.step_cost(objective, batch_rows)
    per_row = (step - costs.step_cost(objective, 0)) / batch_rows / costs.PASSES_PER_GRADIENT
    budget = max(step / 2, NEGLIGIBLE_FLOPS / 300)  # for each step; a search takes about 300
    rows = int(min(max(5 * budget / per_row, _MIN_WATCHED_ROWS), len(objective.data)))
    period = min(int(rows * per_row / budget) + 1, _MAX_PERIOD)
    return SimulationPlan(rows, period, gains_from_float32=step > NEGLIGIBLE_FLOPS / 500)
