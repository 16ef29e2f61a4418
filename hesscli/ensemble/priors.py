"""Hierarchical priors: which weights share one, their part of the cost, and their hyperparameters' updates.

A prior says that its children x are Gaussian with mean mu and standard deviation exp(r). Children come as
(P, n): all share one mu, and each of the P rows has its own r. Both mu and r are constants, or unknowns
with Gaussian posteriors and priors of their own. Each child costs

    [(m(x) - m(mu))^2 + v(x) + v(mu)] exp(2 v(r) - 2 m(r)) / 2 + m(r) + ln(2 pi) / 2,

and `squares` is the sum of that square bracket along a row.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import log, pi
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hesscli.arrays import Array, Indices
from hesscli.ensemble.moments import Gaussians
from hesscli.network.graph import Graph
from hesscli.network.ops.weights import Affine

_LOG_2PI = log(2 * pi)
_VAGUE_STD = 100.0  # at the top of the hierarchy: far beyond any standardised quantity
FIRST_VARIANCE = 1e-4  # so that learning starts from nearly a point estimate
_NEWTON_STEPS, _NEWTON_TOLERANCE = 30, 1e-4  # in a log-std; the next sweep takes up what is left
_LONGEST_NEWTON_STEP = 0.5  # it changes the precision, and so the second derivative, by a factor e


def entropy(variance: Array) -> float:
    """Return the entropy of independent Gaussians: minus their share of C_q."""
    return float(np.log(variance).sum() + variance.size * (1 + _LOG_2PI)) / 2


@dataclass(frozen=True, eq=False)
class Hyperparameter:
    mean: Array  # (P,)
    variance: Array
    prior: "Prior | None" = None  # None for a constant

    @cached_property
    def cost(self) -> float:
        """Its own terms of C_q and C_p, and those of everything above it."""
        if self.prior is None:
            return 0.0
        return self.prior.cost(Gaussians(self.mean[None], self.variance[None])) - entropy(self.variance)

    def moved(self, mean: Array, variance: Array) -> "Hyperparameter":
        """Return it with a new posterior (P,), and its own prior updated to suit."""
        assert self.prior is not None
        return Hyperparameter(mean, variance, self.prior.updated(Gaussians(mean[None], variance[None])))


@dataclass(frozen=True, eq=False)
class Prior:
    location: Hyperparameter  # mu
    log_std: Hyperparameter  # r
    min_log_std: Array | float = -np.inf  # a bound on m(r)

    @cached_property
    def precision(self) -> Array:
        """The expectation of exp(-2 r): (P,)."""
        return np.exp(2 * (self.log_std.variance - self.log_std.mean))

    @property
    def at_floor(self) -> Array:
        """A mask of the log-stds that sit on their bound: (P,)."""
        return self.log_std.mean < self.min_log_std + _NEWTON_TOLERANCE

    def squares(self, children: Gaussians) -> Array:
        offsets = children.mean - self.location.mean
        return (offsets * offsets + children.variance).sum(1) + offsets.shape[1] * self.location.variance

    def cost(self, children: Gaussians) -> float:
        return self.cost_of(self.squares(children), children.mean.shape[1])

    def cost_of(self, squares: Array, count: float) -> float:
        """Return the terms of `count` children a row, and of the hyperparameters."""
        own = self.location.cost + self.log_std.cost
        return float(squares @ self.precision) / 2 + count * self._cost_a_column + own

    def updated(self, children: Gaussians) -> "Prior":
        """Return the prior refitted to (P, n) children: the mean in closed form, and then the log-std."""
        prior, above, count = self, self.location.prior, children.mean.shape[1]
        if above is not None:
            variance = 1 / (count * self.precision.sum() + above.precision)
            mean = variance * (self.precision @ children.mean.sum(1) + above.precision * above.location.mean)
            prior = replace(self, location=self.location.moved(mean, variance))
        return prior if prior.log_std.prior is None else prior.rescaled(prior.squares(children), count)

    def rescaled(self, squares: Array, count: float) -> "Prior":
        """Return the prior with log-stds from Newton's method, each kept only if it lowers the cost."""
        old, above = self.log_std, self.log_std.prior
        if above is None:
            return self
        centre, precision = above.location.mean, above.precision

        def cost(m: Array, v: Array) -> Array:
            children = squares * np.exp(2 * (v - m)) / 2 + count * m
            return children + (precision * (np.square(m - centre) + v) - np.log(v)) / 2

        m, v = old.mean, old.variance
        for _ in range(_NEWTON_STEPS):
            pull = squares * np.exp(2 * (v - m))
            step = (pull - count - precision * (m - centre)) / (2 * pull + precision)
            step = np.maximum(step, self.min_log_std - m)
            m = m + np.minimum(np.maximum(step, -_LONGEST_NEWTON_STEP), _LONGEST_NEWTON_STEP)
            # The geometric mean of v and its fixed point, which on its own would oscillate.
            v, last = np.minimum(2 * v, np.sqrt(v / (2 * squares * np.exp(2 * (v - m)) + precision))), v
            if (np.abs(step) + np.abs(v - last)).max() < _NEWTON_TOLERANCE:
                break
        better = cost(m, v) <= cost(old.mean, old.variance)
        return replace(
            self, log_std=old.moved(np.where(better, m, old.mean), np.where(better, v, old.variance))
        )

    @cached_property
    def _cost_a_column(self) -> float:
        return float((self.log_std.mean + _LOG_2PI / 2).sum())


class PriorGroup(NamedTuple):
    """Unknowns that share a prior."""

    positions: Indices  # (P, n), as the prior wants its children
    prior: Prior


def fixed_prior(std: ArrayLike) -> Prior:
    """Return N(0, std^2), for one row or for each of several."""
    return Prior(_constant(0.0), _constant(np.log(std)))


def scale_prior(std: ArrayLike) -> Prior:
    """Return a prior with mean zero, and a learned log-std for each row, which start at `std`."""
    log_std = np.atleast_1d(np.log(std))
    return Prior(_constant(0.0), _unknown(log_std, vector_prior(log_std)))


def vector_prior(values: Array, unit: float = 1.0) -> Prior:
    """Return one learned mean and log-std for a vector of biases or log-stds, whose size is about `unit`.

    A single value has nothing to share them with, and takes the vague prior at the top of the hierarchy.
    """
    vague = fixed_prior(_VAGUE_STD * unit)
    if values.size == 1:
        return vague
    location = _unknown(np.atleast_1d(values.mean()), vague)
    return replace(scale_prior(max(float(values.std()), 1.0)), location=location)


def affine_steps(stack: Graph) -> Iterator[tuple[int, Affine]]:
    for step in stack.steps:
        if isinstance(op := stack.op(step), Affine):
            yield step, op


def weight_groups(
    stack: Graph, weights: Array, targets: Array, reads_sources: bool = False
) -> list[PriorGroup]:
    """Return the hierarchical prior, with each spread starting at the size of the weights that it governs.

    The weights leaving a hidden unit have a log-std of their own, so that the unit can switch off. The
    first kernel has one in all, or is N(0, 1) where it reads sources, whose own spread is learned instead.
    """
    groups = []
    unit = max(1.0, float(np.abs(weights).max()), float(np.abs(targets).max()))
    for step, op in affine_steps(stack):
        positions = stack.matrices[op.matrix].positions
        if positions is None:
            continue
        rows = positions.reshape(op.rows, -1)
        # A normalisation's scales are a vector like its offsets.
        kernel, vectors = np.split(rows, [0 if op.groups > 1 else op.rows - op.has_bias])
        groups += [PriorGroup(vector[None], vector_prior(weights[vector], unit)) for vector in vectors]
        if not kernel.size:
            continue
        spread = root_mean_square(weights[kernel]) or 1.0
        if step != stack.steps[0]:
            groups.append(PriorGroup(kernel, scale_prior(np.full(len(kernel), spread))))
        else:
            prior = fixed_prior(1.0) if reads_sources else scale_prior(spread)
            groups.append(PriorGroup(kernel.reshape(1, -1), prior))
    unused = np.setdiff1d(np.arange(len(weights)), np.concatenate([at for at, _ in groups], axis=None))
    return [*groups, PriorGroup(unused[None], fixed_prior(1.0))] if unused.size else groups


def root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _constant(value: ArrayLike) -> Hyperparameter:
    mean = np.array(value, np.float64, ndmin=1)
    return Hyperparameter(mean, np.zeros(mean.shape))


def _unknown(mean: Array, prior: Prior) -> Hyperparameter:
    return Hyperparameter(mean, np.full(mean.shape, FIRST_VARIANCE), prior)
