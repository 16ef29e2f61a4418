"""Bishop's approximations to the Hessian (5.4.1 to 5.4.3) and KFAC, each with its time and measured error.

Errors and damping are taken in H_ij / (s_i s_j), for the input scales s, or one raw column would decide both.
"""

from contextlib import suppress
from dataclasses import dataclass
from math import hypot, inf
from typing import Literal, NamedTuple

import numpy as np

from hesscli import progress
from hesscli.analysis import planner
from hesscli.analysis.pruning import Pruning, brain_damage, brain_surgeon
from hesscli.analysis.search import SearchCost, search
from hesscli.arrays import Array, short_repr, tiles
from hesscli.engine.diagonal_approximation import approximate_diagonal
from hesscli.engine.evaluation import Evaluation
from hesscli.engine.jacobian import outer_product_factors
from hesscli.engine.objective import Objective
from hesscli.engine.operators import Formed, GaussNewton, Hessian, Kronecker, Rescaled
from hesscli.errors import InputError, LimitError
from hesscli.linalg.dense import dense_extremes, lapack_threads
from hesscli.linalg.eigenpairs import Bounds, Extremes
from hesscli.linalg.inverses import inverse_residual, sequential_inverse, symmetric_inverse
from hesscli.linalg.mixed_precision import PrecisionLost, mixed_extremes
from hesscli.linalg.quadrature import safe_norm
from hesscli.linalg.stochastic import error_bar, random_signs
from hesscli.progress import Stopwatch
from hesscli.spelling import option
from hesscli.text import Verdict, percent

InverseMethod = Literal["sequential", "direct"]

# Of the outer product's mean eigenvalue. With much less, the surgeon's steps leave the quadratic region.
_DEFAULT_ALPHA = 1e-2
_NAMES = {"outer_product": "Gauss-Newton matrix", "diagonal": "diagonal"}
_CLOSE = 0.1  # the relative error under which an approximation has its first digit right
_VALUES_AT_ONCE = 1 << 16  # of a difference between matrices, so that it stays in the cache
_MAX_EVEN_SPREAD = 4  # of the input scales: standardised inputs stay within it, and keep s = 1


class RelativeError(NamedTuple):
    """|approximation - truth| / |truth|, in the Frobenius norm. None where the truth is zero or singular."""

    value: float | None
    error_bar: float = 0.0  # half the 95% interval of an estimate; 0 when exact


@short_repr
@dataclass(frozen=True, eq=False)
class Matrices:
    hessian: Array
    outer_product: Array
    alpha: float
    inverse: Array  # of outer_product + alpha diag(s^2)
    inverse_method: InverseMethod
    inverse_residual: float  # the largest entry of the inverse times its matrix, less I, both scaled
    exact_inverse: Array | None  # of hessian + alpha diag(s^2)


@dataclass(frozen=True, eq=False)
class Approximations:
    scales: Array  # s, (W,): of the input that each weight multiplies, or all 1 if those are alike
    diagonal: Array  # 5.81
    exact_diagonal: Array  # 5.80 where `known`, and 5.81 elsewhere
    known: Array  # (W,) of bool
    matrices: Matrices | None  # None if they are too large, and then so is `surgeon`
    # As matrices: diagonal, exact_diagonal, outer_product, kronecker, kronecker_to_outer_product, inverse.
    # As vectors: diagonal_entries, newton_step.
    errors: dict[str, RelativeError]
    kronecker_notes: tuple[str, ...]
    definite_damping: Bounds  # H + alpha diag(s^2) is positive definite for every alpha above it
    damage: Pruning
    surgeon: Pruning | None
    timings: dict[str, float]

    @property
    def is_scaled(self) -> bool:
        return bool((self.scales != 1).any())

    @property
    def verdict(self) -> Verdict | None:
        """Whether an approximation is close to the Hessian; None if that is zero."""
        measured = sorted(
            (error.value, error.error_bar, _NAMES[name])
            for name, error in self.errors.items()
            if name in _NAMES and error.value is not None
        )
        if not measured:
            return None
        (least, least_bar, nearer), (most, most_bar, other) = measured
        about = "about " if least_bar or most_bar else ""
        rest = f"is off by {about}{percent(least)} of the Hessian, and the {other} by {about}{percent(most)}."
        factored, factored_bar = self.errors.get("kronecker", RelativeError(None))
        if factored is not None:
            rest += f" The Kronecker product is off by {about}{percent(factored)}."
            if factored + factored_bar < _CLOSE <= least + least_bar:
                return Verdict("The Kronecker product is close", f"The {nearer} {rest}", "good")
        if least + least_bar < _CLOSE:
            step = self.errors.get("newton_step", RelativeError(None)).value
            if step is not None and step >= _CLOSE:
                rest += f" The Gauss-Newton step is off by {percent(step)}."
                return Verdict(f"The {nearer} is close in norm", f"It {rest}", "warn")
            return Verdict(f"The {nearer} is close", f"It {rest}", "good")
        if (
            min(least - least_bar, most - most_bar, inf if factored is None else factored - factored_bar)
            < _CLOSE
        ):
            return Verdict("Undecided whether any is close", f"The {nearer} {rest}", "warn")
        return Verdict("No approximation is close", f"The {nearer} {rest}", "warn")


def approximations_of(
    objective: Objective, evaluation: Evaluation, alpha: float | None, prune: int, seed: int = 0
) -> Approximations:
    """Return each approximation with its error, and the `prune` weights that are cheapest to remove."""
    watch, hessian, outer = Stopwatch(), Hessian(objective), GaussNewton(objective)
    scales = hessian.scales
    if scales.max() <= _MAX_EVEN_SPREAD * scales.min():
        scales = np.ones_like(scales)
    with watch("diagonal"):
        diagonal = approximate_diagonal(objective)
    with watch("exact_diagonal"):
        exact, known = hessian.diagonal(planner.diagonal_flops(hessian, planner.MAX_FLOPS))
    with watch("kronecker"):
        kronecker_notes = (kronecker := Kronecker(objective)).notes
    cost = planner.matrix_cost(hessian, planner.INVERSES) + outer.dense_cost
    with lapack_threads(objective.size):
        matrices = _matrices(hessian, outer, scales, alpha, watch) if cost <= planner.MAX_FLOPS else None
    if matrices is None:
        exact = np.where(known, exact, diagonal)
        errors = _probed_errors(
            hessian, outer, kronecker, scales, diagonal, exact if known.all() else None, seed
        )
    else:
        if not known.all():
            exact, known = np.diagonal(matrices.hessian).copy(), np.ones_like(known)
            watch.seconds["exact_diagonal"] = watch.seconds["hessian"]
        errors = _measured_errors(matrices, kronecker.dense(), scales, diagonal, exact, evaluation.gradient)
    errors["diagonal_entries"] = _error(diagonal[known], exact[known], scales[known] ** -2)
    with watch("damping"):
        damping = _definite_damping(hessian, matrices, scales, seed)
    with watch("pruning"):
        damage = brain_damage(objective, evaluation, exact, prune)
        surgeon = brain_surgeon(objective, evaluation, matrices.inverse, prune) if matrices else None
    return Approximations(
        scales,
        diagonal,
        exact,
        known,
        matrices,
        errors,
        kronecker_notes,
        damping,
        damage,
        surgeon,
        watch.seconds,
    )


def _definite_damping(hessian: Hessian, matrices: Matrices | None, scales: Array, seed: int) -> Bounds:
    """Return bounds on minus the scaled Hessian's lowest eigenvalue, or 0 where that is not negative."""
    if matrices is not None:
        found = _lowest_of_matrix(Formed(hessian, matrices.hessian), scales, seed)
    else:
        scaled = Rescaled(hessian, 1 / scales) if (scales != 1).any() else hessian
        usual = planner.usual_products(top=0, bottom=1)
        most = planner.affordable_products(hessian, planner.MAX_FLOPS / 10, usual, 10 * usual)
        try:
            found = search(scaled, 0, 1, most, "auto", seed, SearchCost())[0]
        except LimitError:  # its vectors do not fit in memory, though the other figures' do
            return Bounds(0.0, np.inf)
    return Bounds(*(bound if bound > found.zero_tolerance else 0.0 for bound in -found.smallest))


def _lowest_of_matrix(hessian: Formed, scales: Array, seed: int) -> Extremes:
    """Return the scaled matrix's bottom: from products if a gap makes its bounds tight, or else by LAPACK."""
    matmat, usual = Rescaled(hessian, 1 / scales).matmat, planner.usual_products(top=0, bottom=1)
    if planner.choose_route(hessian, planner.EIGENVALUES, usual) != "matrix":
        most = planner.products_before_matrix(hessian, planner.EIGENVALUES, 10 * usual)
        with suppress(PrecisionLost):
            if (found := mixed_extremes(matmat, matmat, hessian.size, 0, 1, most, seed)).converged:
                return found
    return dense_extremes(_scaled(hessian.matrix, 1 / scales), np.ones(hessian.size))


def _matrices(
    exact: Hessian, gauss_newton: GaussNewton, scales: Array, alpha: float | None, watch: Stopwatch
) -> Matrices:
    with watch("hessian"):
        hessian = exact.dense()
    with watch("outer_product"):
        outer = gauss_newton.dense()
    alpha = alpha or _DEFAULT_ALPHA * float(np.abs(np.diagonal(outer) / scales**2).mean()) or _DEFAULT_ALPHA
    method: InverseMethod = "sequential" if planner.affords_sequential_inverse(exact) else "direct"
    with watch("inverse"), np.errstate(all="ignore"):
        start = alpha * scales**2 + exact.objective.network.penalty.curvature
        try:
            if method == "sequential":
                inverse = sequential_inverse(start, outer_product_factors(exact.objective.shard))
            else:
                inverse = _damped_inverse(outer, scales, alpha)
        except np.linalg.LinAlgError:
            inverse = np.full(outer.shape, np.nan)
    with np.errstate(all="ignore"):
        residual = inverse_residual(_scaled(inverse, scales), _scaled(outer, 1 / scales, alpha))
    if not residual < 0.1:
        raise InputError(
            f"with {option('alpha')} {alpha:g} the inverse is lost to round-off; use a larger one"
        )
    try:
        with progress.task("Inverse of the Hessian", 1, flops=len(hessian) ** 3):
            exact_inverse = _damped_inverse(hessian, scales, alpha)
    except np.linalg.LinAlgError:
        exact_inverse = None
    return Matrices(hessian, outer, alpha, inverse, method, residual, exact_inverse)


def _scaled(values: Array, factors: Array, damping: float = 0.0) -> Array:
    """Return F v for a vector, or F M F + damping I for a matrix, with F = diag(factors)."""
    scaled = values * factors
    if scaled.ndim == 2:
        scaled *= factors[:, None]
        scaled[np.diag_indices_from(scaled)] += damping
    return scaled


def _damped_inverse(matrix: Array, scales: Array, alpha: float) -> Array:
    """Return (matrix + alpha diag(s^2))^-1."""
    return _scaled(symmetric_inverse(_scaled(matrix, 1 / scales, alpha)), 1 / scales)


def _measured_errors(
    matrices: Matrices, kronecker: Array, scales: Array, diagonal: Array, exact: Array, gradient: Array
) -> dict[str, RelativeError]:
    # Both inverses are 1 / alpha along every symmetry, which flatters them. A Newton step has no such part.
    exact_step = None if matrices.exact_inverse is None else matrices.exact_inverse @ gradient
    return {
        "diagonal": _error(diagonal, matrices.hessian, 1 / scales),
        "exact_diagonal": _error(exact, matrices.hessian, 1 / scales),
        "outer_product": _error(matrices.outer_product, matrices.hessian, 1 / scales),
        "kronecker": _error(kronecker, matrices.hessian, 1 / scales),
        "kronecker_to_outer_product": _error(kronecker, matrices.outer_product, 1 / scales),
        "inverse": _error(matrices.inverse, matrices.exact_inverse, scales),
        "newton_step": _error(matrices.inverse @ gradient, exact_step, scales),
    }


def _error(approximation: Array, truth: Array | None, factors: Array) -> RelativeError:
    """Return the error once scaled by the factors. Beside a matrix, a vector stands for a diagonal."""
    if truth is None:
        return RelativeError(None)
    gap = norm = 0.0
    for rows in tiles(0, len(truth), _VALUES_AT_ONCE // max(len(truth), 1)):
        if approximation.ndim == truth.ndim:
            difference = truth[rows] - approximation[rows]
        else:
            difference = truth[rows].copy()
            difference[:, rows] -= np.diag(approximation[rows])
        weights = factors[rows] if truth.ndim == 1 else np.outer(factors[rows], factors)
        gap, norm = hypot(gap, safe_norm(difference * weights)), hypot(norm, safe_norm(truth[rows] * weights))
    return RelativeError(gap / norm if norm else None)


def _probed_errors(
    hessian: Hessian,
    outer: GaussNewton,
    kronecker: Kronecker,
    scales: Array,
    diagonal: Array,
    exact: Array | None,
    seed: int,
) -> dict[str, RelativeError]:
    """Return estimates: for random signs z, the mean of |A z|^2 is the squared Frobenius norm of A."""
    rng = np.random.default_rng(seed)
    probes = planner.affordable_products(hessian, planner.MAX_FLOPS / 20, least=4, most=40)
    squares: dict[str, list[Array]] = {}  # of the difference and of the truth, for each probe
    with progress.task("Errors", probes) as advance:
        for _ in range(probes):
            signs = random_signs(rng, hessian.size) / scales
            truth, outer_image, factored = (one.matmat(signs) for one in (hessian, outer, kronecker))
            pairs = {
                "diagonal": (diagonal * signs, truth),
                "outer_product": (outer_image, truth),
                "kronecker": (factored, truth),
                "kronecker_to_outer_product": (factored, outer_image),
            }
            if exact is not None:
                pairs["exact_diagonal"] = (exact * signs, truth)
            for name, (image, aim) in pairs.items():
                squares.setdefault(name, []).append(np.square([image - aim, aim] / scales).sum(1))
            advance(1)
    return {name: _root_of_ratio(*np.transpose(found)) for name, found in squares.items()}


def _root_of_ratio(above: Array, below: Array) -> RelativeError:
    """Return sqrt(mean above / mean below), with its error bar to first order."""
    if not below.any() or not above.any():
        return RelativeError(0.0 if below.any() else None)
    ratio = above.mean() / below.mean()
    spread = error_bar(above - ratio * below) / below.mean() / (2 * np.sqrt(ratio))
    return RelativeError(float(np.sqrt(ratio)), float(spread))
