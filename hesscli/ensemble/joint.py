"""Sweeps that move a decoder's weights and sources together. Like those of updates.py, none raises the cost.

1. The means take a Levenberg-Marquardt step, and the weights' variances that of equation 27.
2. Each row's sources settle under the new weights. The valley is curved, so a step that still gains too
   little is followed by shorter ones back to its floor before it is judged.
3. The priors are refitted, and the sources rescaled against the kernel (Luttinen and Ilin, 2010).
4. Now and then a pattern search carries on the change of the last sweeps (Honkela, Valpola and Karhunen,
   2003), since noise levels, priors and the variances under them can only creep after one another.

The constants were tuned on scikit-learn's tables and on the problems of benchmarks/ensemble_survey.py.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array, Indices
from hesscli.ensemble.cost import Ensemble
from hesscli.ensemble.decoder import DecoderPass
from hesscli.ensemble.gauss_newton import ReducedSystem, decoder_of, source_blocks
from hesscli.ensemble.moments import Gaussians
from hesscli.ensemble.priors import Hyperparameter, Prior, PriorGroup
from hesscli.ensemble.updates import Schedule, Sweeps, update_hyperparameters, variance_factors

_FIRST_DAMPING, _MIN_DAMPING, _MAX_DAMPING = 0.1, 1e-9, 10.0  # as shares of equation 29's curvature
_CORRECTIONS = 2
_CORRECTION_DAMPING, _MIN_CORRECTION_DAMPING = 30.0, 1e-3  # the first is a multiple of the step's own
_SHORTER_STEPS = (0.4, 0.15, 0.05)  # shares of a row's step, tried all in one pass
_SUFFICIENT_GAIN = 0.25  # of what the slope promises, so that a row does not swing about its minimum
_ROUND_OFF = 1e-10  # nats, in a row's cost
_PATTERN_SWEEPS, _MIN_STRIDE = 3, 0.5
_MAX_PATTERN_CHANGE = 1.0  # in a mean or a logarithm


class _Iterate(NamedTuple):
    ensemble: Ensemble
    rates: Array  # the share of its last step that each row could take: (N,)

    @property
    def cost(self) -> float:
        return self.ensemble.cost


class JointSweeps(Sweeps):
    """The sweeps of one decoder. They are plain ones while its sources are held."""

    round = 15

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.damping, self.stride, self.rates = _FIRST_DAMPING, 1.0, np.ones(rows)
        self.anchor: Ensemble | None = None  # where the last pattern search began

    def next(self, ensemble: Ensemble, schedule: Schedule, done: int) -> Ensemble:
        if done < schedule.hold_sources:
            return super().next(ensemble, schedule, done)
        start = _Iterate(ensemble, self.rates)
        point = self._levenberg_marquardt(start)
        if point is start:  # so the cost never settles where equations 27 to 29 would lower it
            self.last = None
            plain = _Iterate(self.moved(ensemble, True, True), self.rates)
            point = _lowest(plain, _with_sources_updated(plain.ensemble))
        if done >= schedule.hold_hyperparameters:
            point = _refitted(point)
            if done % _PATTERN_SWEEPS == 0:
                point = self._pattern_search(point)
        self.rates = point.rates
        return point.ensemble

    def _levenberg_marquardt(self, start: _Iterate) -> _Iterate:
        """Return the lowest point on the way, and adapt the damping to its share of the predicted gain."""
        trial, gain = _stepped(start, self.damping)
        goal, trials = start.cost - gain / 2, [trial]
        while len(trials) <= _CORRECTIONS and goal < trial.cost < np.inf:
            if len(trials) > 1 and trial.cost - goal > (trials[-2].cost - goal) / 3:
                break  # too slow an approach for one more to arrive
            trials.append(trial := self._corrected(trial))
        best = _lowest(start, *trials)
        if best is start:
            factor = 8.0
        elif best.cost > start.cost - gain / 4:
            factor = 3.0
        else:
            factor = (1 / 3, 1 / 2, 1.0)[len(trials) - 1] if best.cost <= goal else 1.0
        self.damping = min(max(self.damping * factor, _MIN_DAMPING), _MAX_DAMPING)
        return best

    def _corrected(self, point: _Iterate) -> _Iterate:
        return _stepped(point, max(self.damping * _CORRECTION_DAMPING, _MIN_CORRECTION_DAMPING))[0]

    def _pattern_search(self, start: _Iterate) -> _Iterate:
        """Return the point `stride` times the change since the last search further on, if it is lower."""
        anchor, self.anchor = self.anchor, start.ensemble
        if anchor is None:
            return start
        trial = _with_sources_updated(_extrapolated(start.ensemble, anchor, self.stride))
        trial = _refitted(self._corrected(trial))
        if not trial.cost < start.cost:
            self.stride = max(self.stride / 2, _MIN_STRIDE)
            return start
        if start.cost - trial.cost > self.stride * (anchor.cost - start.cost) / 2:
            self.stride *= 2
        return trial


def _lowest(first: _Iterate, *others: _Iterate) -> _Iterate:
    """Return the point with the lowest cost. No other wins by a tie, or with NaN."""
    return min(first, *others, key=lambda point: point.cost)


def _stepped(start: _Iterate, damping: float) -> tuple[_Iterate, float]:
    """Return the point after a Gauss-Newton step and the sources' update, and the step's predicted gain."""
    system = ReducedSystem(*start)
    try:
        change, gain = system.step(damping)
    except np.linalg.LinAlgError:  # from a trial that overflowed
        return start, 0.0
    mean, variance = start.ensemble.unknowns.mean + change, start.ensemble.unknowns.variance.copy()
    factors = variance_factors(system.weights.variance, system.gradient.variance, system.precision)
    variance[: len(factors)] *= factors ** (1 / (1 + damping))
    return _with_sources_updated(replace(start.ensemble, unknowns=Gaussians(mean, variance))), gain


def _with_sources_updated(ensemble: Ensemble) -> _Iterate:
    """Return the point after a Newton step in each row's means, with equation 27's in its variances.

    Given the weights the rows are independent, so each backtracks alone. The ensemble's misfit is not read.
    """
    decoder, precision = decoder_of(ensemble)
    unknowns = Gaussians(*map(np.copy, ensemble.unknowns))
    updated, rates = ensemble.observations.sources_of(unknowns), np.empty(ensemble.observations.rows)

    def costs(passed: DecoderPass) -> Array:
        return (
            passed.row_costs()
            + (precision * passed.s_squared[:-1] - np.log(passed.sources.variance)).sum(0) / 2
        )

    def of_chunk(passed: DecoderPass, rows: slice) -> Array:
        blocks, (mean, variance), before = source_blocks(passed, precision), passed.sources, costs(passed)
        step = -blocks.solved(blocks.gradient.mean)
        log_step = np.log(variance_factors(variance, blocks.gradient.variance, precision))
        slope = (step * blocks.gradient.mean + log_step * (blocks.gradient.variance * variance - 0.5)).sum(0)

        def tried(shares: Array | float, some: Indices | slice = slice(None)) -> tuple[DecoderPass, Array]:
            """Return some rows' pass after these shares of their steps, and whether each gains enough."""
            means, variances = mean[:, some] + shares * step[:, some], np.exp(shares * log_step[:, some])
            there = DecoderPass(
                decoder, Gaussians(means, variance[:, some] * variances), passed.targets[:, some]
            )
            return there, costs(there) - before[some] <= _SUFFICIENT_GAIN * shares * slope[some] + _ROUND_OFF

        moved, gains = tried(1.0)
        taken, left = 1.0 * gains, np.flatnonzero(~gains)
        if len(left):
            shares = np.repeat(_SHORTER_STEPS, len(left))
            _, gains = tried(shares, np.tile(left, len(_SHORTER_STEPS)))
            taken[left] = (shares * gains).reshape(-1, len(left)).max(0)
            moved, _ = tried(taken)
        (updated.mean[:, rows], updated.variance[:, rows]), rates[rows] = moved.sources, taken
        return moved.misfit()

    misfit = decoder.sum(of_chunk) + ensemble.observations.round_off
    return _Iterate(replace(ensemble, unknowns=unknowns, misfit=misfit), rates)


def _refitted(point: _Iterate) -> _Iterate:
    ensemble = update_hyperparameters(point.ensemble)
    return _lowest(_Iterate(ensemble, point.rates), _Iterate(_rescaled(ensemble), point.rates))


def _rescaled(ensemble: Ensemble) -> Ensemble:
    """Return the ensemble with each source and its prior times e^t, and its weights over e^t.

    That changes no moment of y. The weights, under N(0, 1), cost least at a mean square of 1, with the
    curvature 2 H in t. The prior of the sources' log-stds opposes only the differences between the t.
    """
    *groups, (at_sources, prior) = ensemble.groups
    log_std, (mean, variance) = prior.log_std, ensemble.unknowns
    if log_std.prior is None:
        return ensemble
    at_kernel = decoder_of(ensemble)[0].observations.positions[0][:-1]
    aim = np.log((mean[at_kernel] ** 2 + variance[at_kernel]).mean(1)) / 2
    curvature, precision = 2 * at_kernel.shape[1], log_std.prior.precision
    pull = curvature * (aim - aim.mean()) - precision * (log_std.mean - log_std.mean.mean())
    t = aim.mean() + pull / (curvature + precision)
    factors = np.ones(len(mean))
    factors[at_sources], factors[at_kernel] = np.exp(t)[:, None], np.exp(-t)[:, None]
    sources = PriorGroup(
        at_sources, replace(prior, log_std=log_std.moved(log_std.mean + t, log_std.variance))
    )
    return replace(
        ensemble, unknowns=Gaussians(mean * factors, variance * factors**2), groups=(*groups, sources)
    )


def _extrapolated(now: Ensemble, then: Ensemble, stride: float) -> Ensemble:
    """Return `now` plus `stride` times its change since `then` in each mean and ln v. Its misfit is stale."""

    def further(new: Gaussians | Hyperparameter, old: Gaussians | Hyperparameter) -> Gaussians:
        changes = stride * np.array([new.mean - old.mean, np.log(new.variance / old.variance)])
        change, log_change = np.clip(changes, -_MAX_PATTERN_CHANGE, _MAX_PATTERN_CHANGE)
        return Gaussians(new.mean + change, new.variance * np.exp(log_change))

    def hyperparameter(new: Hyperparameter, old: Hyperparameter) -> Hyperparameter:
        if new.prior is None or old.prior is None:
            return new
        return Hyperparameter(*further(new, old), prior(new.prior, old.prior))

    def prior(new: Prior, old: Prior) -> Prior:
        log_std = hyperparameter(new.log_std, old.log_std)
        log_std = replace(log_std, mean=np.maximum(log_std.mean, new.min_log_std))
        return replace(new, location=hyperparameter(new.location, old.location), log_std=log_std)

    pairs = zip(now.groups, then.groups, strict=True)
    groups = tuple(PriorGroup(new.positions, prior(new.prior, old.prior)) for new, old in pairs)
    unknowns = further(now.unknowns, then.unknowns)
    return replace(now, unknowns=unknowns, groups=groups, noise=prior(now.noise, then.noise))
