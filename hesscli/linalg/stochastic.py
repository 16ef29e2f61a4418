"""Seeded estimates from products with random signs: the diagonal, the trace and the spectral density."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hesscli import progress, threads
from hesscli.arrays import Array
from hesscli.linalg.eigenpairs import Eigenpairs
from hesscli.linalg.quadrature import Product, gauss_rule

_VALUES_AT_ONCE = 1 << 22


class Density(NamedTuple):
    """Point masses that stand for the eigenvalues: a row for each probe, whose weights sum to 1."""

    nodes: Array  # (probes, steps)
    weights: Array
    exact: bool  # then it is one row, of the eigenvalues themselves

    def shares(self, edges: Array) -> tuple[Array, Array]:
        """The share of the eigenvalues between each pair of edges, and its error bar."""
        rows = zip(self.nodes, self.weights, strict=True)
        samples = np.array([np.histogram(nodes, edges, weights=weights)[0] for nodes, weights in rows])
        return samples.mean(0), np.zeros(len(edges) - 1) if self.exact else error_bar(samples)


def error_bar(samples: Array) -> Array:
    """Half the 95% interval of the mean over the first axis, from a series for Student's t."""
    freedom = len(samples) - 1
    return (1.96 + 2.37 / freedom + 2.82 / freedom**2) * samples.std(0, ddof=1) / np.sqrt(len(samples))


def estimate_diagonal(
    product: Product, wanted: Array, leading: Eigenpairs, spans: Sequence[slice], probes: int, seed: int
) -> tuple[Array, Array]:
    """Hutchinson's estimate of the entries in a mask (W,), and each probe's sums over spans (probes, spans).

    With L = sum value x x^T over the leading pairs,  diag H = diag L + mean of z * (H - L) z.  That holds for
    any L, and most of the variance goes with the largest eigenvalues.
    """
    rng, vectors = np.random.default_rng([seed, 1]), leading.vectors
    known = np.einsum("k,kw,kw->w", leading.values, vectors, vectors) * wanted
    total, sums = np.zeros(wanted.size), []
    at_once = max(1, min(4, _VALUES_AT_ONCE // wanted.size))
    with progress.task("Trace", probes) as advance, threads.single_threaded_blas():
        for done in range(0, probes, at_once):
            signs = random_signs(rng, min(at_once, probes - done), wanted.size) * wanted
            samples = known + signs * (product(signs) - (signs @ vectors.T * leading.values) @ vectors)
            total += samples.sum(0)
            sums.append(np.stack([samples[:, span].sum(1) for span in spans], axis=1))
            advance(len(signs))
    return total / probes, np.concatenate(sums)


def estimate_density(product: Product, size: int, probes: int, steps: int, seed: int) -> Density:
    """Stochastic Lanczos quadrature: on average, random signs put equal mass on every eigenvalue."""
    rng = np.random.default_rng([seed, 2])
    nodes, weights = np.zeros((2, probes, steps))
    with progress.task("Density", probes) as advance, threads.single_threaded_blas():
        for probe in range(probes):
            at, mass = gauss_rule(product, random_signs(rng, 1, size)[0], steps)
            nodes[probe, : len(at)], weights[probe, : len(at)] = at, mass
            advance(1)
    return Density(nodes, weights, exact=False)


def random_signs(rng: np.random.Generator, count: int, size: int) -> Array:
    return rng.integers(2, size=(count, size), dtype=np.int8) * 2.0 - 1
