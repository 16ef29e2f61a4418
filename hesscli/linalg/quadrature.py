"""What the Lanczos coefficients alone say of a spectrum (Golub and Meurant's Gauss quadrature).

A unit vector v puts the mass (u_i . v)^2 on each eigenvalue. The coefficients from v define that measure's
orthonormal polynomials:  beta_j p_{j+1}(x) = (x - alpha_j) p_j(x) - beta_{j-1} p_{j-1}(x).
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from hesscli import threads
from hesscli.arrays import Array, tiles

Matvec = Callable[[Array], Array]  # H v, in a new array, for (W,) or (T, W)
Coefficients = Iterable[tuple[float, float]]

# What is left of a product counts as round-off below this share of the matrix's norm.
BREAKDOWN = 1e-14
# The chance that a random start is so nearly orthogonal to an eigenvector that the bounds overlook it.
FAILURE_CHANCE = 1e-4
COLUMNS_AT_ONCE = 1 << 14  # of a basis: at most 16 MB, so that temporaries are small
_SHARED_VALUES = 1 << 20  # a smaller basis is read before a second thread has woken


def safe_norm(vector: Array) -> float:
    """Return the 2-norm, also where the squares leave the range of a float, as in a saturated network."""
    with np.errstate(over="ignore", under="ignore"):
        norm = float(np.linalg.norm(vector))
    if 1e-100 < norm < 1e100:
        return norm
    largest = float(max(vector.max(), -vector.min()))
    return largest and largest * float(np.linalg.norm(vector / largest))


def project_out(vector: Array, known: Array) -> None:
    """Remove in place a vector's parts along the orthonormal rows of `known`, (K, W), on all the cores."""
    if known.size < _SHARED_VALUES:
        vector -= (known @ vector) @ known
        return
    spans, workers = tiles(0, vector.size, 4 * COLUMNS_AT_ONCE, multiple=8), threads.count()
    overlaps = threads.ordered_sum(lambda span: known[:, span] @ vector[span], spans, workers)

    def subtract(span: slice) -> None:
        vector[span] -= overlaps @ known[:, span]

    threads.parallel_map(subtract, spans, workers)


def coefficients(
    matvec: Matvec, start: Array, avoided: Sequence[Array] = ()
) -> Iterator[tuple[float, float]]:
    """Yield Lanczos's (alpha_j, beta_j), one product each, from three vectors. A breakdown has beta = 0.

    The matrix is taken on the space orthogonal to the rows of each of `avoided`, in which `start` lies.
    """
    previous, current = np.zeros_like(start), start / safe_norm(start)
    beta = scale = 0.0
    while True:
        following = matvec(current) - beta * previous  # in float64, whatever the product is in
        alpha = float(following @ current)
        following -= alpha * current
        for known in avoided:
            project_out(following, known)
        beta = safe_norm(following)
        scale = max(scale, abs(alpha), beta)
        if beta <= BREAKDOWN * scale:
            yield alpha, 0.0
            return
        yield alpha, beta
        previous, current = current, following / beta


def gauss_rule(found: Coefficients) -> tuple[Array, Array, Array]:
    """Return nodes, weights and residuals, with sum_i weight_i f(node_i) ~ v^T f(H) v for the start v."""
    alphas, betas = np.array(list(found)).T
    nodes, vectors = np.linalg.eigh(np.diag(alphas) + np.diag(betas[:-1], -1))
    return nodes, np.square(vectors[0]), betas[-1] * np.abs(vectors[-1])


def polynomials_at(found: Coefficients, x: float) -> Iterator[tuple[float, float, float, float]]:
    """Yield alpha_j, beta_j, beta_j p_{j+1}(x), and the sum of p(x)^2 over the polynomials so far."""
    previous, current, coupling, squares = 0.0, 1.0, 0.0, 1.0
    for alpha, beta in found:
        following = (x - alpha) * current - coupling * previous
        if beta:
            previous, current, coupling = current, following / beta, beta
            squares += current * current
        yield alpha, beta, following, squares


def has_eigenvalue_above(from_random_start: Coefficients, level: float, size: int) -> bool | None:
    """Return whether some eigenvalue is at least `level`; None if the coefficients run out first.

    A p_j that is not positive at the level has a root, a Ritz value, beyond it. Otherwise the mass beyond is
    at most 1 / sum p_j^2, while a random start puts more than FAILURE_CHANCE^2 / size on any eigenvector.
    """
    for _, beta, following, squares in polynomials_at(from_random_start, level):
        if following <= 0:
            return True
        if beta == 0 or squares > size / FAILURE_CHANCE**2:
            return False
    return None


def upper_bound(
    from_random_start: list[tuple[float, float]], highest_seen: float, scale: float, size: int
) -> float:
    """Return a level that no eigenvalue reaches, near the lowest that the coefficients can vouch for."""
    levels = (highest_seen + scale * np.geomspace(1e-12, 1e3, 100)).tolist()
    return next(
        (level for level in levels if has_eigenvalue_above(from_random_start, level, size) is False), np.inf
    )
