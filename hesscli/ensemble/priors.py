"""Hierarchical priors: their share of the cost, and the updates of their hyperparameters.

A prior says that its children x are Gaussian with mean mu and standard deviation exp(r). Children come as
(P, n): all share one mu, and each of the P rows has its own r. Both mu and r are constants, or unknowns
with Gaussian posteriors and priors of their own. Each child costs

    [(m(x) - m(mu))^2 + v(x) + v(mu)] exp(2 v(r) - 2 m(r)) / 2 + m(r) + ln(2 pi) / 2,

and `squares` is the sum of that square bracket along a row.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import log, pi

import numpy as np
from numpy.typing import ArrayLike

from hesscli.arrays import Array
from hesscli.ensemble.moments import Gaussians

_LOG_2PI = log(2 * pi)
_VAGUE_STD = 100.0
_FIRST_VARIANCE = 1e-4
_NEWTON_STEPS = 30
_NEWTON_TOLERANCE = 1e-4
_LONGEST_NEWTON_STEP = 0.5


def entropy(variance: Array) -> float:
    """Of independent Gaussians: minus their share of C_q."""
    return float(np.log(variance).sum() + variance.size * (1 + _LOG_2PI)) / 2


@dataclass(frozen=True, eq=False)
class Hyperparameter:
    mean: Array  # (P,)
    variance: Array
    prior: "Prior | None" = None  # None for a constant

    @property
    def as_children(self) -> Gaussians:
        return Gaussians(self.mean[None], self.variance[None])

    @cached_property
    def cost(self) -> float:
        """Its own terms of C_q and C_p, and those of everything above it."""
        return 0.0 if self.prior is None else self.prior.cost(self.as_children) - entropy(self.variance)

    def moved(self, mean: Array, variance: Array) -> "Hyperparameter":
        """With a new posterior, and its own prior updated to suit."""
        assert self.prior is not None
        return Hyperparameter(mean, variance, self.prior.updated(Gaussians(mean[None], variance[None])))


@dataclass(frozen=True, eq=False)
class Prior:
    location: Hyperparameter  # mu
    log_std: Hyperparameter  # r

    @cached_property
    def precision(self) -> Array:
        """The expectation of exp(-2 r): (P,)."""
        return np.exp(2 * (self.log_std.variance - self.log_std.mean))

    def squares(self, children: Gaussians) -> Array:
        offsets = children.mean - self.location.mean
        return (offsets * offsets + children.variance).sum(1) + offsets.shape[1] * self.location.variance

    def cost(self, children: Gaussians) -> float:
        return self.cost_of(self.squares(children), children.mean.shape[1])

    def cost_of(self, squares: Array, count: int) -> float:
        """The terms of `count` children a row, and of the hyperparameters."""
        return float(squares @ self.precision) / 2 + count * self._cost_a_column + self._own_cost

    def updated(self, children: Gaussians) -> "Prior":
        """The mean first, in closed form, and then the log-std."""
        prior, above, count = self, self.location.prior, children.mean.shape[1]
        if above is not None:
            variance = 1 / (count * self.precision.sum() + above.precision)
            mean = variance * (self.precision @ children.mean.sum(1) + above.precision * above.location.mean)
            prior = replace(self, location=self.location.moved(mean, variance))
        return prior if prior.log_std.prior is None else prior.rescaled(prior.squares(children), count)

    def rescaled(self, squares: Array, count: int) -> "Prior":
        """Solve for the log-stds by Newton's method. Each keeps its old posterior unless the cost falls."""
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

    @property
    def _own_cost(self) -> float:
        return self.location.cost + self.log_std.cost


def fixed_prior(std: ArrayLike) -> Prior:
    """N(0, std^2), for one row or for each of several."""
    return Prior(_constant(0.0), _constant(np.log(std)))


def scale_prior(std: ArrayLike) -> Prior:
    """Mean zero, and a learned log-std for each row, which start at `std`."""
    log_std = np.atleast_1d(np.log(std))
    return Prior(_constant(0.0), _unknown(log_std, _FIRST_VARIANCE, vector_prior(log_std)))


def vector_prior(values: Array, unit: float = 1.0) -> Prior:
    """One learned mean and log-std for a vector of biases or of log-stds, whose size is about `unit`.

    A single value has nothing to share them with, and takes the vague prior at the top of the hierarchy.
    """
    vague = fixed_prior(_VAGUE_STD * unit)
    if values.size == 1:
        return vague
    location = _unknown(np.atleast_1d(values.mean()), _FIRST_VARIANCE, vague)
    return replace(scale_prior(max(float(values.std()), 1.0)), location=location)


def _constant(value: ArrayLike) -> Hyperparameter:
    mean = np.array(value, np.float64, ndmin=1)
    return Hyperparameter(mean, np.zeros(mean.shape))


def _unknown(mean: Array, variance: float, prior: Prior) -> Hyperparameter:
    return Hyperparameter(mean, np.full(mean.shape, variance), prior)
