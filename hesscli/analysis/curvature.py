"""What is established of a Hessian's eigenvalues, from the matrix or from products."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from hesscli.analysis import effort
from hesscli.analysis.traces import Diagonal, diagonal_from_products
from hesscli.analysis.verdict import Signs, Verdict, judge
from hesscli.arrays import Array
from hesscli.engine.evaluation import Evaluation
from hesscli.engine.exact import exact_hessian
from hesscli.engine.objective import Objective
from hesscli.engine.products import hessian_product
from hesscli.linalg.dense import all_eigenvalues, live_rows
from hesscli.linalg.eigenpairs import Bounds, Extremes, zero_tolerance
from hesscli.linalg.extremes import extreme_eigenpairs

# Above this many rows that are not zero, all the eigenvalues cost far more than the matrix did.
COMPLETE_UP_TO = 5000
TOP, BOTTOM = 5, 1  # how many are sought from each end otherwise


@dataclass(frozen=True, eq=False)
class Curvature:
    size: int
    eigenvalues: Array  # ascending: all of them, or `bottom_count` from the bottom and the rest from the top
    bottom_count: int
    complete: bool
    converged: bool  # if not, some `eigenvalues` are estimates that lie too far in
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
    objective: Objective, evaluation: Evaluation | None, matrix: Array, complete: bool = False
) -> Curvature:
    """Every eigenvalue if `complete` or if that is quick, and otherwise both ends."""
    diagonal = Diagonal.of_matrix(matrix)
    if complete or len(live_rows(matrix)) <= COMPLETE_UP_TO:
        return _summary(objective, evaluation, all_eigenvalues(matrix), diagonal)
    return from_extremes(objective, evaluation, _both_ends(objective, seed=0), diagonal)


def from_products(objective: Objective, evaluation: Evaluation, seed: int = 0) -> Curvature:
    """Both ends, without the matrix."""
    extremes = _both_ends(objective, seed)
    diagonal = diagonal_from_products(objective, extremes.leading, seed=seed)
    return from_extremes(objective, evaluation, extremes, diagonal)


def from_extremes(
    objective: Objective, evaluation: Evaluation | None, extremes: Extremes, diagonal: Diagonal
) -> Curvature:
    """Without an evaluation there is no verdict."""
    size, values, smallest = objective.size, extremes.ritz_values, extremes.smallest
    if len(values) == size:
        return _summary(objective, evaluation, values, diagonal)
    ends = np.concatenate([extremes.bottom.values, extremes.top.values[::-1]])
    norm = float(np.abs(values).max())
    tolerance = zero_tolerance(size, norm)
    if smallest.low > tolerance:
        signs = Signs(0, 0, size, exact=True)
        condition = Bounds(extremes.largest.low / smallest.high, extremes.largest.high / smallest.low)
    else:
        # Ritz values interlace the eigenvalues, and each has an eigenvalue within its residual.
        negative, positive = (max(int((s * v > tolerance).sum()) for v in (values, ends)) for s in (-1, 1))
        signs = Signs(negative, 0, positive, exact=False)
        clear = np.abs(values) - extremes.ritz_residuals > tolerance
        nearest = float((np.abs(values) + extremes.ritz_residuals)[clear].min(initial=norm))
        condition = Bounds(norm / nearest if norm else 1.0, np.inf)
    return Curvature(
        size=size,
        eigenvalues=np.sort(ends),
        bottom_count=len(extremes.bottom),
        complete=False,
        converged=extremes.converged,
        smallest=smallest,
        largest=extremes.largest,
        signs=signs,
        zero_tolerance=tolerance,
        condition=condition,
        trace=diagonal.trace,
        trace_error=diagonal.trace_error,
        verdict=judge(objective, evaluation, diagonal.values, norm, smallest, signs) if evaluation else None,
    )


def _both_ends(objective: Objective, seed: int) -> Extremes:
    top = min(TOP, objective.size)
    product = partial(hessian_product, objective)
    return extreme_eigenpairs(
        product, objective.size, top, BOTTOM, effort.search_budget(objective, top + BOTTOM), seed
    )


def _summary(
    objective: Objective, evaluation: Evaluation | None, values: Array, diagonal: Diagonal
) -> Curvature:
    """From all the eigenvalues, ascending."""
    magnitudes = np.abs(values)
    norm = float(magnitudes.max())
    tolerance = zero_tolerance(len(values), norm)
    negative, positive = int((values < -tolerance).sum()), int((values > tolerance).sum())
    signs = Signs(negative, len(values) - negative - positive, positive, exact=True)
    smallest, largest = (Bounds(float(value), float(value)) for value in (values[0], values[-1]))
    ratio = float(norm / magnitudes[magnitudes > tolerance].min()) if norm else None
    return Curvature(
        size=len(values),
        eigenvalues=values,
        bottom_count=len(values) // 2,
        complete=True,
        converged=True,
        smallest=smallest,
        largest=largest,
        signs=signs,
        zero_tolerance=tolerance,
        condition=None if ratio is None else Bounds(ratio, ratio),
        trace=diagonal.trace,
        trace_error=diagonal.trace_error,
        verdict=judge(objective, evaluation, diagonal.values, norm, smallest, signs) if evaluation else None,
    )
