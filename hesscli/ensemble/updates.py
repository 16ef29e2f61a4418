"""Sweeps that lower the cost: the variances, then the means, then the hyperparameters.

Equations 27 to 29 of Lappalainen and Honkela each assume that nothing else moves. Taken together and
undamped they diverge, so every step here is tried first, and kept only if the cost does not rise.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array
from hesscli.ensemble.cost import Ensemble
from hesscli.ensemble.moments import Gaussians
from hesscli.ensemble.priors import PriorGroup
from hesscli.progress import Advance

# Learning stops when so many sweeps have gained less than this, on average. Moving means cross plateaus.
_PATIENCE, _PATIENCE_WITH_HELD_MEANS = 50, 10
_MIN_GAIN = 2e-4  # nats a sweep

_VARIANCE_STEPS = (1.0, 0.5, 0.25, 0.125)  # backtracking by halves
_LINE_SEARCH_TRIES, _WIDEST_STEP_CHANGE = 8, 10.0  # together they reach across eight decades of length
_NO_COSTS = np.empty(0)


@dataclass(frozen=True)
class Schedule:
    sweeps: int  # at most
    move_means: bool = True
    hold_hyperparameters: int = 0  # sweeps before they first move
    hold_sources: int = 0

    def pace(self, costs: Array | list[float]) -> float:
        """Return the recent gain a sweep, in nats. It is infinite until all has been free for long enough."""
        patience = _PATIENCE if self.move_means else _PATIENCE_WITH_HELD_MEANS
        if len(costs) <= self.hold_hyperparameters + patience:
            return np.inf
        return (costs[-patience - 1] - costs[-1]) / patience


class Learned(NamedTuple):
    ensemble: Ensemble
    costs: Array = _NO_COSTS  # after each sweep
    converged: bool = False


class _LastStep(NamedTuple):
    """What conjugate gradients remember of the last step."""

    gradient: Array
    newton: Array
    direction: Array
    length: float


class Sweeps:
    """The sweeps of one run, with what each remembers of those before it."""

    round = 100  # enough of them to show the run's pace

    def __init__(self) -> None:
        self.last: _LastStep | None = None

    def next(self, ensemble: Ensemble, schedule: Schedule, done: int) -> Ensemble:
        """Return the ensemble after the sweep that follows `done` others."""
        is_weight = np.arange(len(ensemble.unknowns.mean)) < ensemble.observations.weight_count
        ensemble = self.moved(ensemble, is_weight | (done >= schedule.hold_sources), schedule.move_means)
        return update_hyperparameters(ensemble) if done >= schedule.hold_hyperparameters else ensemble

    def moved(self, ensemble: Ensemble, free: Array | bool, move_means: bool) -> Ensemble:
        """Return the ensemble after a step in the variances, and then the means, of the `free` unknowns."""
        ensemble, gradient = _update_variances(ensemble, free, move_means)
        if move_means:
            ensemble, self.last = _update_means(ensemble, gradient * free, self.last)
        return ensemble


@np.errstate(all="ignore")  # a trial that overflows has no finite cost, and is rejected like any other rise
def learn(
    ensemble: Ensemble,
    schedule: Schedule,
    advance: Advance,
    earlier: Array = _NO_COSTS,
    sweeps: Sweeps | None = None,
) -> Learned:
    """Return the ensemble once the cost settles, after any `earlier` costs. `advance` gets each sweep."""
    costs: list[float] = earlier.tolist()
    sweeps = sweeps or Sweeps()
    while len(costs) < schedule.sweeps and schedule.pace(costs) >= _MIN_GAIN:
        ensemble = sweeps.next(ensemble, schedule, len(costs))
        costs.append(ensemble.cost)
        advance(1)
    advance(schedule.sweeps - len(costs))
    return Learned(ensemble, np.array(costs), schedule.pace(costs) < _MIN_GAIN)


def variance_factors(variance: Array, to_variance: Array, prior_precision: Array) -> Array:
    """Return what equation 27 multiplies each variance by, given dC_p/dv.

    Its aim, 1 / (2 dC_p/dv), can be negative, so none aims above its prior's, or more than doubles.
    """
    return np.minimum(1 / (np.maximum(2 * to_variance, prior_precision) * variance), 2)


def _update_variances(ensemble: Ensemble, free: Array | bool, with_gradient: bool) -> tuple[Ensemble, Array]:
    """Return the ensemble after equation 27's step in ln v, and dC/dm: at the new variances if asked."""
    mean, variance = ensemble.unknowns
    _, gradient = ensemble.at_with_gradient(ensemble.unknowns)
    factor = np.where(free, variance_factors(variance, gradient.variance, ensemble.prior_moments()[1]), 1)
    for step in _VARIANCE_STEPS:
        unknowns = Gaussians(mean, variance * factor**step)
        trial, there = (
            ensemble.at_with_gradient(unknowns) if with_gradient else (ensemble.at(unknowns), gradient)
        )
        if trial.cost <= ensemble.cost:
            return trial, there.mean
    return ensemble, gradient.mean


def _update_means(
    ensemble: Ensemble, gradient: Array, last: _LastStep | None
) -> tuple[Ensemble, _LastStep | None]:
    """Return a step of Polak-Ribiere conjugate gradients, preconditioned as in equation 29 by -v dC/dm."""
    direction = newton = -ensemble.unknowns.variance * gradient
    if last is not None:
        conjugate = newton + last.direction * max(
            newton @ (gradient - last.gradient) / (last.newton @ last.gradient), 0
        )
        direction = conjugate if conjugate @ gradient < 0 else newton
    moved, length = _line_search(ensemble, direction, direction @ gradient, last.length if last else 1.0)
    return moved, _LastStep(gradient, newton, direction, length) if length else None


def _line_search(start: Ensemble, direction: Array, slope: float, length: float) -> tuple[Ensemble, float]:
    """Return the best trial and its length: `length`, then the lowest point of each trial's parabola.

    A trial that is held short of that point does not end the search: conjugate gradients need the minimum.
    """
    mean, variance = start.unknowns
    best, best_length, is_lowest_point = start, 0.0, False
    for _ in range(_LINE_SEARCH_TRIES):
        if start.cost + slope * length == start.cost:  # any gain would be lost in round-off
            break
        trial = start.at(Gaussians(mean + length * direction, variance))
        if trial.cost < best.cost:
            best, best_length = trial, length
        if is_lowest_point and best_length:
            break
        quadratic = np.nan_to_num(trial.cost - start.cost - slope * length, nan=np.inf)
        change = -slope * length / (2 * quadratic) if quadratic > 0 else np.inf
        allowed = min(max(change, 1 / _WIDEST_STEP_CHANGE), _WIDEST_STEP_CHANGE)
        length, is_lowest_point = length * allowed, allowed == change
    return best, best_length


def update_hyperparameters(ensemble: Ensemble) -> Ensemble:
    """Return the ensemble with refitted priors. They change no moment, so no row is read."""
    groups = tuple(PriorGroup(at, prior.updated(ensemble.unknowns.take(at))) for at, prior in ensemble.groups)
    noise = ensemble.noise.rescaled(ensemble.misfit, ensemble.observations.count)
    trial = replace(ensemble, groups=groups, noise=noise)
    return trial if trial.cost <= ensemble.cost else ensemble
