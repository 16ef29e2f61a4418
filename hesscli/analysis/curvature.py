"""What is established of a Hessian's eigenvalues, from the matrix or from products."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from hesscli.analysis import effort
from hesscli.analysis.scaled_hessian import ScaledHessian
from hesscli.analysis.traces import Diagonal, diagonal_from_products
from hesscli.analysis.verdict import Verdict, judge
from hesscli.arrays import Array
from hesscli.engine.evaluation import Evaluation
from hesscli.engine.exact import exact_hessian
from hesscli.engine.objective import Objective
from hesscli.engine.products import hessian_product
from hesscli.linalg.dense import dense_extremes, live_rows
from hesscli.linalg.eigenpairs import Bounds, Extremes, Signs, are_far_apart
from hesscli.linalg.quadrature import Product
from hesscli.linalg.scaled_search import scaled_extremes

# Above this many rows that are not zero, all the eigenvalues cost far more than the matrix did.
COMPLETE_UP_TO = 5000
TOP, BOTTOM = 5, 1  # how many are sought from each end otherwise
_SOLVED_COPIES = 6  # of the matrix, while it is scaled and decomposed with its eigenvectors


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
    trace: float
    trace_error: float  # half the 95% interval; 0 when exact
    verdict: Verdict | None  # None for the Gauss-Newton matrix, which cannot tell a saddle from a minimum


def curvature(
    objective: Objective, evaluation: Evaluation, need_all: bool = False, seed: int = 0
) -> Curvature:
    """At any size, by the cheaper route. `need_all` spends more, since a condition number needs them all."""
    cost = effort.decomposition_cost(objective)
    possible = cost <= effort.PATIENT * (3 if need_all else 1)
    if not (possible and (need_all or cost <= effort.search_cost(objective, TOP + BOTTOM))):
        found = from_products(objective, evaluation, seed)
        if found.converged or not possible:
            return found
    return from_matrix(objective, evaluation, exact_hessian(objective), complete=True)


def from_matrix(
    objective: Objective, evaluation: Evaluation, matrix: Array, complete: bool = False
) -> Curvature:
    """Every eigenvalue if `complete` or if that is quick, and otherwise both ends."""
    scales, live = objective.scales, len(live_rows(matrix))
    has_room = not are_far_apart(scales) or effort.matrix_fits(live, _SOLVED_COPIES + 1)
    if (complete or live <= COMPLETE_UP_TO) and has_room:
        extremes = dense_extremes(matrix, scales)
    else:
        extremes = _both_ends(objective, seed=0)
    verdict = verdict_on(objective, evaluation, extremes, matrix)
    return summary_of(extremes, Diagonal.of_matrix(matrix), verdict)


def from_products(objective: Objective, evaluation: Evaluation, seed: int = 0) -> Curvature:
    """Both ends, without the matrix."""
    extremes = _both_ends(objective, seed)
    diagonal = diagonal_from_products(objective, extremes.leading, seed=seed)
    return summary_of(extremes, diagonal, verdict_on(objective, evaluation, extremes))


def verdict_on(
    objective: Objective,
    evaluation: Evaluation,
    extremes: Extremes,
    matrix: Array | None = None,
    max_products: int | None = None,
    may_form: bool = True,
) -> Verdict:
    """Its questions go to Lanczos for as long as that is cheaper than solving the matrix."""
    size, most = objective.size, max_products or effort.search_budget(objective, TOP + BOTTOM)
    cost = effort.decomposition_cost(objective, vectors=True)
    product: Product = partial(hessian_product, objective)
    form_hessian = None
    if matrix is not None and effort.matrix_fits(size, _SOLVED_COPIES) and 4 * size**3 <= effort.PATIENT:
        product, form_hessian, most = matrix.__matmul__, lambda: matrix, size // 20
    elif may_form and cost <= effort.PATIENT:
        form_hessian = partial(exact_hessian, objective)
        most = effort.affordable_products(objective, cost, 1, most)
    return judge(
        objective, evaluation, ScaledHessian(product, objective.scales, most, form_hessian), extremes
    )


def summary_of(extremes: Extremes, diagonal: Diagonal, verdict: Verdict | None = None) -> Curvature:
    values, bottom_count = extremes.eigenvalues, diagonal.values.size // 2
    if values is None:
        values = np.sort(np.concatenate([extremes.bottom.values, extremes.top.values]))
        bottom_count = len(extremes.bottom)
    return Curvature(
        size=diagonal.values.size,
        eigenvalues=values,
        bottom_count=bottom_count,
        complete=extremes.eigenvalues is not None,
        converged=extremes.converged,
        smallest=extremes.smallest,
        largest=extremes.largest,
        signs=extremes.signs,
        zero_tolerance=extremes.zero_tolerance,
        condition=extremes.condition,
        trace=diagonal.trace,
        trace_error=diagonal.trace_error,
        verdict=verdict,
    )


def _both_ends(objective: Objective, seed: int) -> Extremes:
    top = min(TOP, objective.size)
    product = partial(hessian_product, objective)
    return scaled_extremes(
        product, objective.scales, top, BOTTOM, effort.search_budget(objective, top + BOTTOM), seed
    )
