"""Bishop's approximations to the Hessian (5.4.1 to 5.4.3), each with its time and its measured error.

Errors and damping are taken in H_ij / (s_i s_j), for the input scales s, or one raw column would decide both.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from hesscli import progress
from hesscli.analysis import planner
from hesscli.analysis.pruning import Pruning, brain_damage, brain_surgeon
from hesscli.arrays import Array
from hesscli.engine.diagonal import exact_diagonal
from hesscli.engine.diagonal_approximation import approximate_diagonal
from hesscli.engine.evaluation import Evaluation
from hesscli.engine.jacobian import outer_product_factors
from hesscli.engine.objective import Objective
from hesscli.engine.operators import GaussNewton, Hessian
from hesscli.errors import InputError
from hesscli.linalg.dense import lapack_threads, sequential_inverse
from hesscli.linalg.quadrature import length
from hesscli.linalg.stochastic import error_bar, random_signs
from hesscli.progress import Stopwatch

# Of the outer product's mean eigenvalue. With much less, the surgeon's steps leave the quadratic region.
_DEFAULT_ALPHA = 1e-2
_VALUES_OF_A_SAMPLE = 1 << 24
_MAX_EVEN_SPREAD = 4  # of the input scales: standardised inputs stay within it, and keep s = 1


class Error(NamedTuple):
    """|approximation - truth| / |truth|, in the Frobenius norm. None where the truth is zero or singular."""

    value: float | None
    bar: float = 0.0  # half the 95% interval of an estimate; 0 when exact


@dataclass(frozen=True, eq=False)
class Matrices:
    hessian: Array
    outer_product: Array
    alpha: float
    inverse: Array  # of outer_product + alpha diag(s^2)
    inverse_method: Literal["sequential", "direct"]
    inverse_residual: float  # the largest entry of the inverse times its matrix, less I, both scaled
    exact_inverse: Array | None  # of hessian + alpha diag(s^2)


@dataclass(frozen=True, eq=False)
class Approximations:
    scales: Array  # s, (W,): of the input that each weight multiplies, or all 1 if those are alike
    diagonal: Array  # 5.81
    exact_diagonal: Array  # 5.80 where `known`, and 5.81 elsewhere
    known: Array  # (W,) of bool
    matrices: Matrices | None  # None if they are too large, and then so is `surgeon`
    # As matrices: diagonal, exact_diagonal, outer_product, inverse. As vectors: diagonal_entries, newton_step
    errors: dict[str, Error]
    damage: Pruning
    surgeon: Pruning | None
    timings: dict[str, float]


def approximations_of(
    objective: Objective, evaluation: Evaluation, alpha: float | None, prune: int, seed: int = 0
) -> Approximations:
    watch, scales = Stopwatch(), objective.scales
    if scales.max() <= _MAX_EVEN_SPREAD * scales.min():
        scales = np.ones_like(scales)
    with watch("diagonal"):
        diagonal = approximate_diagonal(objective)
    with watch("exact_diagonal"):
        exact, known = exact_diagonal(objective)
    cost = planner.matrix_cost(Hessian(objective), planner.INVERSES) + GaussNewton(objective).dense_cost
    with lapack_threads(objective.size):
        matrices = _matrices(objective, scales, alpha, watch) if cost <= planner.MAX_FLOPS else None
    if matrices is None:
        exact = np.where(known, exact, diagonal)
        errors = _probed_errors(objective, scales, diagonal, exact if known.all() else None, seed)
    else:
        if not known.all():
            exact, known = np.diagonal(matrices.hessian).copy(), np.ones_like(known)
            watch.seconds["exact_diagonal"] = watch.seconds["hessian"]
        errors = _measured_errors(matrices, scales, diagonal, exact, evaluation.gradient)
    errors["diagonal_entries"] = _error(diagonal[known], exact[known], scales[known] ** -2)
    with watch("pruning"):
        damage = brain_damage(objective, evaluation, exact, prune)
        surgeon = brain_surgeon(objective, evaluation, matrices.inverse, prune) if matrices else None
    return Approximations(scales, diagonal, exact, known, matrices, errors, damage, surgeon, watch.seconds)


def _matrices(objective: Objective, scales: Array, alpha: float | None, watch: Stopwatch) -> Matrices:
    with watch("hessian"):
        hessian = Hessian(objective).dense()
    with watch("outer_product"):
        outer = GaussNewton(objective).dense()
    alpha = alpha or _DEFAULT_ALPHA * float(np.abs(np.diagonal(outer) / scales**2).mean()) or _DEFAULT_ALPHA
    sequential = _sequence_is_affordable(objective)
    with watch("inverse"), np.errstate(all="ignore"):
        start = alpha * scales**2 + objective.network.penalty.curvature
        try:
            if sequential:
                inverse = sequential_inverse(start, outer_product_factors(objective.shard))
            else:
                inverse = _damped_inverse(outer, scales, alpha)
        except np.linalg.LinAlgError:
            inverse = np.full(outer.shape, np.nan)
    with np.errstate(all="ignore"):
        product = _scaled(inverse, scales) @ _scaled(outer, 1 / scales, alpha)
        product[np.diag_indices_from(product)] -= 1
        residual = float(np.abs(product).max())
    del product
    if not residual < 0.1:
        raise InputError(f"with --alpha {alpha:g} the inverse is lost to round-off; use a larger one")
    try:
        exact_inverse = _damped_inverse(hessian, scales, alpha)
    except np.linalg.LinAlgError:
        exact_inverse = None
    method: Literal["sequential", "direct"] = "sequential" if sequential else "direct"
    return Matrices(hessian, outer, alpha, inverse, method, residual, exact_inverse)


def _sequence_is_affordable(objective: Objective) -> bool:
    """Each output of each sample is one update, and each sample's M is decomposed."""
    shard, size = objective.shard, objective.size
    outputs = sum(shard.graph.size(term.node) for term in shard.terms)
    updates = outputs * len(objective.data) * (4 * size**2 + 2000 * (size + outputs))
    fits = outputs * (size + shard.graph.values_per_sample) <= _VALUES_OF_A_SAMPLE
    return fits and updates + outputs * Hessian(objective).product_cost <= planner.MAX_FLOPS / 2


def _scaled(values: Array, factors: Array, damping: float = 0.0) -> Array:
    """Return F v for a vector, or F M F + damping I for a matrix, with F = diag(factors)."""
    scaled = values * factors
    if scaled.ndim == 2:
        scaled *= factors[:, None]
        scaled[np.diag_indices_from(scaled)] += damping
    return scaled


def _damped_inverse(matrix: Array, scales: Array, alpha: float) -> Array:
    """Return (matrix + alpha diag(s^2))^-1."""
    return _scaled(np.linalg.inv(_scaled(matrix, 1 / scales, alpha)), 1 / scales)


def _measured_errors(
    matrices: Matrices, scales: Array, diagonal: Array, exact: Array, gradient: Array
) -> dict[str, Error]:
    # Both inverses are 1 / alpha along every symmetry, which flatters them. A Newton step has no such part.
    exact_step = None if matrices.exact_inverse is None else matrices.exact_inverse @ gradient
    return {
        "diagonal": _error(np.diag(diagonal), matrices.hessian, 1 / scales),
        "exact_diagonal": _error(np.diag(exact), matrices.hessian, 1 / scales),
        "outer_product": _error(matrices.outer_product, matrices.hessian, 1 / scales),
        "inverse": _error(matrices.inverse, matrices.exact_inverse, scales),
        "newton_step": _error(matrices.inverse @ gradient, exact_step, scales),
    }


def _error(approximation: Array, truth: Array | None, factors: Array) -> Error:
    if truth is None or not truth.any() or not (norm := length(_scaled(truth, factors))):
        return Error(None)
    return Error(length(_scaled(approximation - truth, factors)) / norm)


def _probed_errors(
    objective: Objective, scales: Array, diagonal: Array, exact: Array | None, seed: int
) -> dict[str, Error]:
    """For random signs z, the mean of |A z|^2 is the squared Frobenius norm of A."""
    rng, hessian, outer = np.random.default_rng(seed), Hessian(objective), GaussNewton(objective)
    probes = planner.affordable_products(hessian, planner.MAX_FLOPS / 20, least=4, most=40)
    norms, gaps = [], dict[str, list[float]]()
    with progress.task("Errors", probes) as advance:
        for _ in range(probes):
            signs = random_signs(rng, 1, objective.size)[0] / scales
            truth = hessian.matmat(signs)
            images = {"diagonal": diagonal * signs, "outer_product": outer.matmat(signs)}
            if exact is not None:
                images["exact_diagonal"] = exact * signs
            norms.append(np.square(truth / scales).sum())
            for name, image in images.items():
                gaps.setdefault(name, []).append(np.square((image - truth) / scales).sum())
            advance(1)
    return {name: _root_of_ratio(np.array(squares), np.array(norms)) for name, squares in gaps.items()}


def _root_of_ratio(above: Array, below: Array) -> Error:
    """sqrt(mean above / mean below), with its error bar to first order."""
    if not below.any() or not above.any():
        return Error(0.0 if below.any() else None)
    ratio = above.mean() / below.mean()
    bar = error_bar(above - ratio * below) / below.mean() / (2 * np.sqrt(ratio))
    return Error(float(np.sqrt(ratio)), float(bar))
