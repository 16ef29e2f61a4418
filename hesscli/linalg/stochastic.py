"""Seeded estimates from products with random signs: the diagonal, the trace and the spectral density."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from hesscli import progress, threads
from hesscli.arrays import Array, short_repr
from hesscli.linalg.eigenpairs import LowRank
from hesscli.linalg.quadrature import Matvec, coefficients, gauss_rule

# Student's 97.5% quantile in powers of 1 / (degrees of freedom): Abramowitz and Stegun, 26.7.5. It is within
# 0.2% from four samples on. Importing SciPy's would add half to the time of a small run.
_STUDENT_T = (1.959964, 2.372272, 2.822500, 2.555850, 1.589534)
PROBES_AT_ONCE = 4  # the fewest that give an error bar, so that stopping early wastes little
# Of a histogram, below the largest magnitude. Quadrature cannot tell smaller eigenvalues from zero.
_EXACT_DECADES, _ESTIMATED_DECADES = 7, 4


@short_repr
class Density(NamedTuple):
    """Point masses that stand for the eigenvalues: a row for each probe, whose weights sum to 1."""

    nodes: Array  # (probes, steps)
    weights: Array
    exact: bool  # then it is one row, of the eigenvalues themselves

    def shares(self, edges: Array) -> tuple[Array, Array]:
        """Return the share of the eigenvalues between each pair of edges, and its error bar."""
        rows = zip(self.nodes, self.weights, strict=True)
        samples = np.array([np.histogram(nodes, edges, weights=weights)[0] for nodes, weights in rows])
        return samples.mean(0), np.zeros(len(edges) - 1) if self.exact else error_bar(samples)

    def histogram(self, bins_per_decade: int = 1) -> tuple[Array, Array, Array]:
        """Return the edges (B + 1,) of logarithmic bins of either sign, their shares and error bars (B,)."""
        top = np.floor(np.log10(np.abs(self.nodes).max() or 1.0)) + 1
        decades = _EXACT_DECADES if self.exact else _ESTIMATED_DECADES
        upper = np.logspace(top - decades, top, decades * bins_per_decade + 1)
        edges = np.concatenate([-upper[::-1], upper])
        shares, errors = self.shares(edges)
        first, last = np.flatnonzero(shares)[[0, -1]]
        return edges[first : last + 2], shares[first : last + 1], errors[first : last + 1]


def error_bar(samples: Array) -> Array:
    """Return half the 95% interval of the mean over the first axis."""
    student_t = np.polyval(_STUDENT_T[::-1], 1 / (len(samples) - 1))
    unit = np.abs(samples).max() or 1.0  # keeps the squares within the range of a float
    deviation = unit * (samples / unit).std(0, ddof=1)
    return student_t * deviation / np.sqrt(len(samples))


def diagonal_samples(matvec: Matvec, wanted: Array, low_rank: LowRank, seed: int) -> Iterator[Array]:
    """Yield Hutchinson's samples (probes, W), whose mean is the diagonal within a mask and zero outside it.

    diag H = diag L + mean of z * (H - L) z.  That holds for any L, and most of the variance goes with the
    eigenvalues of largest magnitude.
    """
    rng, known = np.random.default_rng([seed, 1]), low_rank.diagonal() * wanted
    while True:
        signs = random_signs(rng, PROBES_AT_ONCE, wanted.size) * wanted
        yield known + signs * (matvec(signs) - low_rank.matmat(signs))


def estimate_density(matvec: Matvec, size: int, probes: int, steps: int, seed: int) -> Density:
    """Return it by stochastic Lanczos quadrature: on average, random signs weigh all eigenvalues alike."""
    rng = np.random.default_rng([seed, 2])
    nodes, weights = np.zeros((2, probes, steps))
    with progress.task("Density", probes) as advance, threads.single_threaded_blas():
        for probe in range(probes):
            at, mass, _ = gauss_rule(islice(coefficients(matvec, random_signs(rng, size)), steps))
            nodes[probe, : len(at)], weights[probe, : len(at)] = at, mass
            advance(1)
    return Density(nodes, weights, exact=False)


def random_signs(rng: np.random.Generator, *shape: int) -> Array:
    return rng.integers(2, size=shape, dtype=np.int8) * 2.0 - 1
