"""Nonlinear factor analysis: each row is B tanh(U s + a) + b plus noise, and the sources s are unknown."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hesscli import progress
from hesscli.arrays import Array
from hesscli.ensemble.candidates import (
    Candidate,
    decoder,
    principal_components,
    with_sources,
    without_sources,
)
from hesscli.ensemble.independence import columns_depend
from hesscli.ensemble.moments import Gaussians
from hesscli.ensemble.rules import DEFAULT_RULE
from hesscli.ensemble.selection import Selection, select
from hesscli.ensemble.start import root_mean_square
from hesscli.ensemble.summary import Run, summarise
from hesscli.network.records import Model

SWEEPS = 1000
RESTARTS = 2
HIDDEN = 10

_MAX_SHARED_SPREAD = 10  # the largest column's deviation over the smallest's, for columns that share a unit


class Settings(NamedTuple):
    sources: int  # at most
    hidden: int
    restarts: int = RESTARTS  # the random starts for each number of sources
    rule: str = DEFAULT_RULE
    sweeps: int = SWEEPS
    seed: int = 0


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


class _Units(NamedTuple):
    """From what is learned back to the data. Constant columns are left out, as their noise would be zero."""

    varying: Array  # a mask of the columns
    scales: Array  # of those that vary

    def restored(self, values: Array, power: int) -> Array:
        """Return means (power 1) or variances (2), with zeros for constant columns along the last axis."""
        wide = np.zeros((*values.shape[:-1], len(self.varying)))
        wide[..., self.varying] = values * self.scales**power
        return wide


def factor_analysis(rows: Array, settings: Settings) -> Factors:
    """Return the best model with at most `settings.sources`, for rows of shape (N, columns)."""
    varying = np.ptp(rows, axis=0) > 0
    centre = np.where(varying, rows.mean(0), rows[0])
    centred = np.ascontiguousarray((rows - centre).T[varying])
    units = _Units(varying, _column_scales(centred))
    targets = centred / units.scales[:, None]
    dependent = columns_depend(targets, settings.seed)
    best, candidates, decided = _selection(targets, settings, settings.sources if dependent else 0)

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
    return Factors(
        run=replace(run, noise_stds=units.restored(run.noise_stds, 0), switched_off={"dense": off}),
        restart_costs=costs[counts == best.sources],
        costs_by_sources=np.array([costs[counts == count].min() for count in range(counts.max() + 1)]),
        dependent=dependent,
        decided=decided,
        decoder=decoder(*means),
        weights=Gaussians(np.concatenate(means, axis=None), np.concatenate(variances, axis=None)),
        sources=Gaussians(
            np.pad(sources.mean.T, spare), np.pad(sources.variance.T, spare, constant_values=1)
        ),
        in_use=np.arange(settings.sources) < best.sources,
        reconstruction_errors=units.restored(observations.squared_errors(unknowns.mean) / len(rows), 2),
        pca_errors=units.restored(principal_components(targets, best.sources)[1], 2),
    )


def _column_scales(centred: Array) -> Array:
    """Return one unit for columns of like size, and otherwise each column's own standard deviation.

    Like sizes carry information: standardising a helix makes its first principal component a poor start.
    """
    largest = np.abs(centred).max(1)
    spreads = largest * (centred / largest[:, None]).std(1)
    is_shared = spreads.max() <= _MAX_SHARED_SPREAD * spreads.min()
    return np.full(len(centred), root_mean_square(spreads)) if is_shared else spreads


def _selection(targets: Array, settings: Settings, max_sources: int) -> Selection:
    _, hidden, restarts, rule, sweeps, seed = settings

    def starts(sources: int) -> Iterator[Candidate]:
        return with_sources(targets, sources, hidden, restarts, rule, sweeps, seed)

    # The model without sources is quick, and what the others are held against, so it is never cut short.
    baseline = without_sources(targets, rule, SWEEPS)
    with progress.task("Factor analysis", max(max_sources, 1) * (restarts + 1) * sweeps) as advance:
        return select(baseline, starts, max_sources, seed, advance)


def _tensors(best: Candidate, flat: Array, settings: Settings, units: _Units, power: int) -> list[Array]:
    """Return U, a, B and b at the settings' sizes: means (power 1) without the centre, or variances (2)."""
    sources, hidden = settings.sources, settings.hidden
    *inner, output_bias = (tensor.of(flat) for tensor in best.layout.tensors)
    kernel, bias = np.zeros((sources, hidden)), np.zeros(hidden)
    output_kernel = np.zeros((hidden, output_bias.size))
    for whole, part in zip((kernel, bias, output_kernel), inner, strict=False):
        whole[tuple(map(slice, part.shape))] = part
    return [kernel, bias, units.restored(output_kernel, power), units.restored(output_bias.ravel(), power)]
