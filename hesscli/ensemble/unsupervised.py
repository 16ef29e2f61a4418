"""Nonlinear factor analysis: each row is B tanh(U s + a) + b plus noise, and the sources s are unknown.

Each source must lower the cost against the best model with fewer. A spare one seldom switches itself off: it
takes over one column's noise, which is a local minimum, so every number of sources has starts of its own. A
wide decoder can also gain hundreds of nats from wrong moments, so costs are corrected by sampling.
"""

from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

import numpy as np

from hesscli import progress
from hesscli.arrays import Array, short_repr
from hesscli.ensemble.candidates import (
    Candidate,
    FactorSettings,
    decoder,
    principal_components,
    with_sources,
    without_sources,
)
from hesscli.ensemble.cost import Ensemble
from hesscli.ensemble.independence import columns_depend
from hesscli.ensemble.moments import Gaussians
from hesscli.ensemble.priors import root_mean_square
from hesscli.ensemble.summary import Run, summarise
from hesscli.ensemble.updates import learn
from hesscli.network.records import Model
from hesscli.progress import Advance

_EXCERPT_ROWS, _EXCERPT_COLUMNS = 3000, 3  # as many as a plot can show
_MAX_SHARED_SPREAD = 10  # the largest column's deviation over the smallest's, for columns that share a unit
MIN_GAIN = 3.0  # nats a source: odds of 20 to 1
_FORESIGHT = 8  # rounds for which a candidate is taken to keep its pace
_SAMPLED_PAIRS = 32  # after each round, at about a tenth of its time
_MARKOV_ODDS = 20  # a sample of positive values is over so many times their mean once in as many
_MAX_FRUITLESS = 2  # further numbers of sources to try, past the best so far


@short_repr
@dataclass(frozen=True, eq=False)
class Factors:
    """The model with the sources in use, in the data's own units.

    Its arrays have the K sources and H units of the settings. Those that it lacks have weights of zero.
    """

    run: Run
    restart_costs: Array  # where each start with that many sources stopped, corrected by sampling
    costs_by_sources: Array  # the lowest with none, with one, and so on as far as was tried
    dependent: bool  # whether the columns are shown to depend on one another; if not, no source is tried
    decided: bool  # False if more sweeps might change the number in use
    decoder: Model  # at the posterior means
    weights: Gaussians  # (W,), in the order of the decoder's layout
    sources: Gaussians  # (N, K); N(0, 1) where not in use
    in_use: Array  # (K,)
    reconstruction_errors: Array  # the mean squared error of each column, at the posterior means
    pca_errors: Array  # the same for as many principal components as sources in use, on the same scaling
    noise_at_floor: Array  # a mask of the columns whose noise is held up at that of their rounding
    column_stds: Array  # exactly 0 for a constant one
    excerpt: Array  # for plots: rows evenly spaced, of the K sources' means and then the data's first columns

    @property
    def data_std(self) -> float:
        return root_mean_square(self.column_stds)

    @property
    def best_determined(self) -> Array:
        """The sources (K,), from that whose posterior variance is the least share of its whole variance."""
        mean, variance = self.sources
        return np.argsort(variance.mean(0) / (mean.var(0) + variance.mean(0)))


class _Units(NamedTuple):
    """From what is learned back to the data. Constant columns are left out, as their noise would be zero."""

    varying: Array  # a mask of the columns
    scales: Array  # of those that vary

    def restored(self, values: Array, power: int) -> Array:
        """Return means (power 1) or variances (2), with zeros for constant columns along the last axis."""
        wide = np.zeros((*values.shape[:-1], len(self.varying)))
        wide[..., self.varying] = values * self.scales**power
        return wide


def factor_analysis(rows: Array, settings: FactorSettings) -> Factors:
    """Return the best model with at most `settings.sources`, for rows of shape (N, columns)."""
    varying = np.ptp(rows, axis=0) > 0
    centre = np.where(varying, rows.mean(0), rows[0])
    centred = np.ascontiguousarray((rows - centre).T[varying])
    units = _Units(varying, _column_scales(centred))
    targets = centred / units.scales[:, None]
    dependent = columns_depend(targets, settings.seed)
    most = settings.sources if dependent else 0
    sweeps = max(most, 1) * (settings.restarts + 1) * settings.sweeps
    with progress.task("Factor analysis", sweeps, usual=sweeps / 12) as advance:
        best, candidates, decided = _select(targets, settings, most, advance)

    observations, unknowns = best.learned.ensemble.observations, best.learned.ensemble.unknowns
    means = _tensors(best, unknowns.mean, settings, units, 1)
    variances = _tensors(best, unknowns.variance, settings, units, 2)
    means[-1] += centre
    run = summarise(best.learned, best.layout, settings.rule, settings.seed, units.scales)
    lacking = np.arange(best.layout.tensors[1].size if best.sources else 0, settings.hidden)
    off = np.concatenate([*run.switched_off.values(), lacking])
    costs = np.array([one.cost for one in candidates]) - best.learned.ensemble.cost + run.costs[-1]
    counts = np.array([one.sources for one in candidates])
    sources, spare = observations.sources_of(unknowns), ((0, 0), (0, settings.sources - best.sources))
    source_means, some = np.pad(sources.mean.T, spare), slice(None, None, 1 + len(rows) // _EXCERPT_ROWS)
    return Factors(
        run=replace(run, noise_stds=units.restored(run.noise_stds, 0), switched_off={"dense": off}),
        restart_costs=costs[counts == best.sources],
        costs_by_sources=np.array([costs[counts == count].min() for count in range(counts.max() + 1)]),
        dependent=dependent,
        decided=decided,
        decoder=decoder(*means),
        weights=Gaussians(np.concatenate(means, axis=None), np.concatenate(variances, axis=None)),
        sources=Gaussians(source_means, np.pad(sources.variance.T, spare, constant_values=1)),
        in_use=np.arange(settings.sources) < best.sources,
        reconstruction_errors=units.restored(observations.squared_errors(unknowns.mean) / len(rows), 2),
        pca_errors=units.restored(principal_components(targets, best.sources)[1], 2),
        noise_at_floor=units.restored(best.learned.ensemble.noise.at_floor, 0) > 0,
        column_stds=(rows - rows[0]).std(0),
        excerpt=np.hstack([source_means[some], rows[some, :_EXCERPT_COLUMNS]]),
    )


def _column_scales(centred: Array) -> Array:
    """Return one unit for columns of like size, and otherwise each column's own standard deviation.

    Like sizes carry information: standardising a helix makes its first principal component a poor start.
    """
    largest = np.abs(centred).max(1)
    spreads = largest * (centred / largest[:, None]).std(1)
    is_shared = spreads.max() <= _MAX_SHARED_SPREAD * spreads.min()
    return np.full(len(centred), root_mean_square(spreads)) if is_shared else spreads


def _tensors(
    best: Candidate, flat: Array, settings: FactorSettings, units: _Units, power: int
) -> list[Array]:
    """Return U, a, B and b at the settings' sizes: means (power 1) without the centre, or variances (2)."""
    sources, hidden = settings.sources, settings.hidden
    *inner, output_bias = (tensor.of(flat) for tensor in best.layout.tensors)
    kernel, bias = np.zeros((sources, hidden)), np.zeros(hidden)
    output_kernel = np.zeros((hidden, output_bias.size))
    for whole, part in zip((kernel, bias, output_kernel), inner, strict=False):
        whole[tuple(map(slice, part.shape))] = part
    return [kernel, bias, units.restored(output_kernel, power), units.restored(output_bias.ravel(), power)]


def _select(
    targets: Array, settings: FactorSettings, max_sources: int, advance: Advance
) -> tuple[Candidate, list[Candidate], bool]:
    """Return the best model of (columns, N) targets, all that were tried, and whether the choice is decided.

    They learn in rounds, and one that could not catch the leader even at its present pace stops early. The
    choice is undecided if the sweeps ran out while another number of sources was catching up.
    """
    baseline, seed = without_sources(targets, settings.rule), settings.seed
    field = [_continued(baseline, baseline.schedule.sweeps, seed, lambda _: None)]
    for sources in range(1, max_sources + 1):
        if sources <= _MAX_FRUITLESS + min(field, key=_score).sources:
            starts = with_sources(targets, sources, settings)
            field += [_continued(start, 2, seed, advance) for start in starts]
    while racing := _racing(field):
        for place in racing:
            field[place] = _continued(field[place], 1, seed, advance)
    best = min(field, key=_score)
    return best, field, not any(_may_overtake(rival, best) for rival in field)


def _racing(field: list[Candidate]) -> list[int]:
    """Return the places of the candidates with sweeps left that would soon lead, at their last pace."""
    lead = min(map(_score, field))

    def is_racing(candidate: Candidate) -> bool:
        (_, costs, converged), length = candidate.learned, candidate.sweeps.round
        if converged or len(costs) >= candidate.schedule.sweeps:
            return False
        return _score(candidate) - _FORESIGHT * (costs[-length - 1] - costs[-1]) <= lead

    return [place for place, candidate in enumerate(field) if is_racing(candidate)]


def _continued(candidate: Candidate, rounds: int, seed: int, advance: Advance) -> Candidate:
    """Return the candidate after so many more rounds, counted from its hyperparameters' release."""
    (ensemble, costs, _), schedule = candidate.learned, candidate.schedule
    end = max(len(costs), schedule.hold_hyperparameters) + rounds * candidate.sweeps.round
    learned = learn(
        ensemble, replace(schedule, sweeps=min(end, schedule.sweeps)), advance, costs, candidate.sweeps
    )
    return candidate._replace(learned=learned, bias=_bias(learned.ensemble, seed))


def _bias(ensemble: Ensemble, seed: int) -> float:
    """Return the nats by which draws of the posterior show its cost to be too low, at the least.

    One huge draw makes the standard error as large as the gap. Markov's inequality still bounds the misfit.
    """
    sampled, error = ensemble.sampled_cost(np.random.default_rng(seed), _SAMPLED_PAIRS)
    gap, misfit = sampled - ensemble.cost, float(ensemble.misfit @ ensemble.noise.precision) / 2
    return max(gap - 2 * error, (misfit + gap) / _MARKOV_ODDS - misfit, 0.0)


def _score(candidate: Candidate, sweeps: int = 0) -> float:
    """Return the cost after so many more sweeps at the present pace, plus what its sources must gain."""
    _, costs, converged = candidate.learned
    pace = candidate.schedule.pace(costs) if sweeps and not converged else 0.0
    return candidate.cost - pace * sweeps + MIN_GAIN * candidate.sources


def _may_overtake(rival: Candidate, best: Candidate) -> bool:
    """Return whether another number of sources ran out of sweeps, and would lead after as many again."""
    sweeps = rival.schedule.sweeps
    if rival.sources == best.sources or rival.learned.converged or len(rival.learned.costs) < sweeps:
        return False
    return _score(rival, sweeps) == -inf or _score(rival, sweeps) < _score(best, sweeps)
