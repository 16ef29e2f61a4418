"""What is established of an operator's eigenvalues, by the route that the planner chooses."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hesscli.analysis import planner
from hesscli.analysis.planner import Route
from hesscli.analysis.scaled_hessian import ScaledHessian
from hesscli.analysis.search import Precision, SearchCost, search
from hesscli.analysis.traces import Diagonal, informative
from hesscli.analysis.verdict import CurvatureVerdict, judge
from hesscli.arrays import Array, short_repr
from hesscli.engine.evaluation import Evaluation
from hesscli.engine.operators import CurvatureOperator, Formed
from hesscli.errors import LimitError
from hesscli.linalg.dense import dense_extremes
from hesscli.linalg.eigenpairs import Bounds, Extremes, Signs
from hesscli.spelling import option

TOP, BOTTOM = 5, 1  # how many eigenvalues are sought from each end by default


class Ends(NamedTuple):
    """Which eigenvalues are wanted, and at what cost."""

    top: int = TOP
    bottom: int = BOTTOM
    vectors: bool = True  # whether the matrix must give them too, as a search does anyway
    all_within: float = 0  # the flops that every eigenvalue is worth
    route: Route | None = None  # None: the planner's
    max_products: int | None = None  # None: the planner's
    seed: int = 0
    precision: Precision = "float64"


class Solution(NamedTuple):
    extremes: Extremes
    operator: CurvatureOperator  # `Formed`, if the matrix was
    cost: SearchCost
    single: CurvatureOperator | None = None  # the same in float32, if the search could stay in that


@short_repr
@dataclass(frozen=True, eq=False)
class Curvature:
    size: int
    eigenvalues: Array  # ascending: all of them, or `bottom_count` from the bottom and the rest from the top
    bottom_count: int
    complete: bool
    converged: bool  # if not, some `eigenvalues` are estimates, and the true ends may lie beyond them
    smallest: Bounds
    largest: Bounds
    signs: Signs
    zero_tolerance: float  # an eigenvalue of at most this magnitude is round-off
    condition: Bounds | None  # largest over smallest magnitude among the non-zero; None if all are zero
    trace: float | None  # None if it was not sought, or its error bar says nothing
    trace_error: float | None  # half the 95% interval; 0 when exact
    verdict: CurvatureVerdict | None  # None for a matrix that cannot tell a saddle from a minimum
    models_loss: bool = True  # as the operator does

    @classmethod
    def of(cls, found: Extremes, diagonal: Diagonal | None, verdict: CurvatureVerdict | None) -> "Curvature":
        size = found.top.vectors.shape[1]
        ends = np.sort(np.concatenate([found.bottom.values, found.top.values]))
        return cls(
            size=size,
            eigenvalues=ends if found.eigenvalues is None else found.eigenvalues,
            bottom_count=len(found.bottom) if found.eigenvalues is None else size // 2,
            complete=found.eigenvalues is not None,
            converged=found.converged,
            smallest=found.smallest,
            largest=found.largest,
            signs=found.signs,
            zero_tolerance=found.zero_tolerance,
            condition=found.condition,
            trace=diagonal and informative(diagonal.trace, diagonal.trace_error),
            trace_error=diagonal and diagonal.trace_error,
            verdict=verdict,
        )

    @property
    def stable_step(self) -> float | None:
        """Gradient descent's local ceiling on the rate: 2 over the largest eigenvalue, if known to 1%."""
        low, high = self.largest
        return 2 / high if self.models_loss and low > max(self.zero_tolerance, 0.99 * high) else None

    def without_round_off(self, eigenvalues: Array) -> Array:
        """Return the eigenvalues, with 0 for those that only round-off tells from it."""
        return np.where(np.abs(eigenvalues) > self.zero_tolerance, eigenvalues, 0.0)


def solve(operator: CurvatureOperator, ends: Ends) -> Solution:
    """Return the eigenvalues. A search that fails gives way to an affordable matrix."""
    top, bottom = min(ends.top, operator.size), min(ends.bottom, operator.size)
    work = planner.EIGENVECTORS if ends.vectors else planner.EIGENVALUES
    most, route = ends.max_products or planner.search_budget(operator, top + bottom), ends.route
    if route == "matrix" and planner.matrix_cost(operator, work) == np.inf:
        advice = f"drop {option('route', 'matrix')}"
        raise LimitError(f"the matrix of {operator.size:,} weights does not fit in memory; {advice}")
    if route is None and ends.max_products:
        route = "products"
    usual = min(planner.usual_products(top, bottom), most)
    route = route or planner.choose_route(operator, work, usual, ends.all_within)
    cost = SearchCost()
    if route != "matrix":
        most = most if route == "products" else planner.products_before_matrix(operator, work, most)
        found, single = search(operator, top, bottom, most, ends.precision, ends.seed, cost)
        if found.converged or route == "products":
            return Solution(found, operator, cost, single)
    formed = operator if isinstance(operator, Formed) else Formed(operator)
    counts = (top, bottom) if ends.vectors else (0, 0)
    found = dense_extremes(formed.matrix, formed.scales, *counts, planner.low_rank_block(formed))
    return Solution(found, formed, cost)


def verdict_on(
    operator: CurvatureOperator, extremes: Extremes, cost: SearchCost, evaluation: Evaluation, ends: Ends
) -> CurvatureVerdict:
    """Return the verdict. Its questions go to Lanczos for as long as that is cheaper than the matrix."""
    most = ends.max_products or planner.search_budget(operator, TOP + BOTTOM)
    if not (ends.bottom or ends.max_products):  # the top alone was asked for, so the verdict may cost no more
        most = planner.affordable_products(operator, planner.NEGLIGIBLE_FLOPS, max(cost.products, 2), most)
    is_free = isinstance(operator, Formed) or (ends.bottom and not ends.route and not ends.max_products)
    may_form = bool(is_free) and planner.choose_route(operator, planner.EIGENVECTORS, 0) != "products"
    most = planner.products_before_matrix(operator, planner.EIGENVECTORS, most) if may_form else most
    return judge(evaluation, ScaledHessian(operator, most, may_form), extremes, cost.first)
