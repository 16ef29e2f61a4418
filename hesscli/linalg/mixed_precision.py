"""Both ends of a spectrum from float32 products, with float64's digits.

A Ritz value errs by about its residual squared over the gap to the rest of the spectrum, so vectors with five
digits give values with eight. Three steps earn that at each end:

1. Lanczos runs on float32 products, until the residuals are small enough for the gap that it sees.
2. A second random start shows that the gap is real: no other eigenvalue lies beyond a level within it.
3. One float64 product for each vector gives Rayleigh-Ritz values and true residuals. The eigenvalues lie
   between those values and Lehmann's bounds, however close the wanted ones are to one another.
"""

from dataclasses import replace

import numpy as np

from hesscli import threads
from hesscli.arrays import Array
from hesscli.linalg.eigenpairs import Bounds, Eigenpairs, Extremes
from hesscli.linalg.extremes import BOTTOM_SIDE, TOP_SIDE, Eigensolver, LanczosRun
from hesscli.linalg.lanczos import Ritz
from hesscli.linalg.quadrature import BREAKDOWN, Matvec

# These are shares of the norm. On six everyday networks, float32 left true residuals of 2e-9 to 1e-7, and
# Ritz values that were off by up to 3e-8, or by 1.5e-5 where one row of an LSTM made the top eigenvalue.
_LEAST_RESIDUAL = 3e-8
_LEAST_NOISE, _MOST_NOISE = 1e-5, 1e-3  # assumed of a value that float64 did not finish, and accepted of any
_NOISE_MARGIN = 4  # over the largest error of a float32 product that was measured
_OF_THE_GAP = 0.25  # from the last wanted value to the level. A half or a tenth takes as many products.
_HEADROOM = 0.8  # of the allowed error. The rest is left for what float32 adds to the residuals.


class PrecisionLost(Exception):
    """Float32 cannot establish these values: they are repeated, small beside the norm, or out of range."""


def mixed_extremes(
    single: Matvec, double: Matvec, size: int, top: int, bottom: int, max_products: int, seed: int = 0
) -> Extremes:
    """Return what `extreme_eigenpairs` does, from `single`'s products and one call of `double`.

    Raise `PrecisionLost` as soon as it is clear that only a search in float64 can converge.
    """
    search = _Float32Search(single, size, np.random.default_rng(seed))
    with threads.single_threaded_blas():
        run = search.run(top, bottom, max(max_products, top + bottom))
        if run.lanczos.length < top + bottom:
            raise PrecisionLost
        levels = (
            search.level(run, TOP_SIDE, top, max_products),
            search.level(run, BOTTOM_SIDE, bottom, max_products),
        )
        chosen = np.r_[:bottom, run.lanczos.length - top : run.lanczos.length]
        vectors = run.lanczos.vectors(run.ritz.coordinates[chosen])
    left = double(vectors)  # the images, which become the residuals
    values, rotation = np.linalg.eigh(vectors @ left.T)
    left = rotation.T @ left  # one at a time, since each may take gigabytes
    vectors = rotation.T @ vectors
    for row, vector, value in zip(left, vectors, values, strict=True):
        row -= value * vector
    gram = left @ left.T
    noise = search.measure_noise(run.ritz, chosen, values, gram.diagonal())

    def end(side: int, count: int, level: float | None) -> tuple[Eigenpairs, Bounds]:
        own = np.arange(top + bottom)[::-side][:count]
        found, products, round_off = side * values[own], gram[np.ix_(own, own)], BREAKDOWN * search.scale
        residuals = np.maximum(np.sqrt(products.diagonal()), round_off)
        pairs = Eigenpairs(found, vectors[own], residuals, np.zeros(count, bool), residuals)
        if level is None:
            return pairs, search.bounds(run, side)
        # Float32 may have lowered an eigenvalue at the level by as much as it moved these, in proportion.
        level += float((noise[own] * np.minimum(np.abs(level / found), 1)).max())
        errors = lehmann_errors(found, products, level) + round_off
        if not (errors <= search.allowed(found)).all():
            raise PrecisionLost
        bounds = Bounds(float(found[0] - round_off), float(found[0] + errors[0]))
        return replace(pairs, converged=np.ones(count, bool), errors=errors), bounds

    (highest, largest), (lowest, smallest) = (
        end(TOP_SIDE, top, levels[0]),
        end(BOTTOM_SIDE, bottom, levels[1]),
    )
    return search.extremes(run, highest, -lowest, largest, -smallest)


def lehmann_errors(values: Array, gram: Array, level: float) -> Array:
    """Return how far each eigenvalue may lie above its Ritz value, (K,), if only K of them are above `level`.

    `values` descend, and `gram` (K, K) holds the inner products of their residuals. With D = values - level,
    the bounds are  level + eig(D + D^-1/2 gram D^-1/2).  For one value that is Kato and Temple's r^2 / D.
    """
    gaps = values - level
    if not gaps[-1] > 0:
        return np.full(len(values), np.inf)
    roots = np.sqrt(gaps)
    return np.maximum(np.linalg.eigvalsh(np.diag(gaps) + gram / np.outer(roots, roots))[::-1] - gaps, 0)


class _Float32Search(Eigensolver):
    def converged(self, ritz: Ritz, top: int, bottom: int) -> Array:
        """Return (m,) of bool: an end's wanted values together, once the gap in sight would earn them."""
        floor = _LEAST_RESIDUAL * self.scale
        flags = ritz.residuals <= floor
        if len(flags) <= top + bottom:
            return np.zeros_like(flags)
        for side, count in ((TOP_SIDE, top), (BOTTOM_SIDE, bottom)):
            if count:
                values, residuals = side * ritz.values[::-side][:count], ritz.residuals[::-side][:count]
                gram = np.outer(residuals, residuals) + floor**2 * np.eye(count)
                errors = lehmann_errors(values, gram, _level(ritz, side, count))
                is_ready = bool((errors <= _HEADROOM * self.allowed(values)).all())
                if not is_ready and (residuals <= floor).all():
                    raise PrecisionLost
                flags[::-side][:count] = is_ready
        return flags

    def level(self, run: LanczosRun, side: int, count: int, max_products: int) -> float | None:
        """Return a level that only the outermost `count` eigenvalues pass; None if the products ran out."""
        if not (count and run.converged[::-side][:count].all()):
            if count and run.lanczos.complete:
                raise PrecisionLost
            return None
        level = _level(run.ritz, side, count)
        if hidden := run.lanczos.hides_eigenvalue(run.ritz, side, side * level, max_products):
            raise PrecisionLost
        return None if hidden is None else level

    def measure_noise(self, ritz: Ritz, chosen: Array, values: Array, squared_residuals: Array) -> Array:
        """Return how far float32 may have moved each chosen value, (K,), by what float64 found of them."""
        across = (squared_residuals - ritz.residuals[chosen] ** 2).clip(min=0)
        noise = _NOISE_MARGIN * np.sqrt((values - ritz.values[chosen]) ** 2 + across)
        if not noise.max() < _MOST_NOISE * self.scale:
            raise PrecisionLost
        self.noise = max(float(noise.max()) / self.scale, _LEAST_NOISE)
        return noise


def _level(ritz: Ritz, side: int, count: int) -> float:
    """Return a level between the last wanted value and as far as the next one's residual lets that reach."""
    last, following = side * ritz.values[::-side][count - 1 : count + 1]
    return float(last - _OF_THE_GAP * (last - following - ritz.residuals[::-side][count]))
