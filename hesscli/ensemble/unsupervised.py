"""Nonlinear factor analysis: each row is B tanh(U s + a) + b plus noise, and the sources s are unknown."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hesscli import progress
from hesscli.arrays import Array
from hesscli.ensemble.cost import Ensemble, Group, Observations
from hesscli.ensemble.moments import Gaussians
from hesscli.ensemble.priors import scale_prior
from hesscli.ensemble.rules import DEFAULT_RULE, RULES
from hesscli.ensemble.start import root_mean_square, weight_groups
from hesscli.ensemble.summary import Run, summarise
from hesscli.ensemble.updates import Learned, Schedule, learn
from hesscli.ensemble.usage import sources_in_use
from hesscli.network.graph import Network
from hesscli.network.layout import Layout
from hesscli.network.lowering import lower
from hesscli.network.records import LossSpec, Model
from hesscli.network.stacks import dense_stack

SWEEPS = 1000
RESTARTS = 2
HIDDEN = 10

_HOLD_SOURCES = 50
_HOLD_HYPERPARAMETERS = 100
_FIRST_VARIANCE = 1e-4
_FIRST_NOISE_STD = 0.1
_FIRST_OUTPUT_SCALE = 0.1


class Settings(NamedTuple):
    sources: int
    hidden: int
    restarts: int = RESTARTS  # the starts in all
    rule: str = DEFAULT_RULE
    sweeps: int = SWEEPS
    seed: int = 0


@dataclass(frozen=True, eq=False)
class Factors:
    """Everything is in the data's own units."""

    run: Run  # the start that ended lowest
    restart_costs: Array
    decoder: Model  # at the posterior means
    weights: Gaussians  # (W,), in the order of the decoder's layout
    sources: Gaussians  # (N, K)
    in_use: Array  # (K,)
    reconstruction_errors: Array  # the mean squared error of each column, at the posterior means
    pca_errors: Array  # the same for as many principal components as sources


class _Units(NamedTuple):
    """From what is learned back to the data. Constant columns are left out, as their noise would be zero.

    All columns share one unit: scaling each on its own can ruin the principal components as a start.
    """

    varying: Array  # a mask of the columns
    centre: Array
    unit: float

    def widened(self, values: Array) -> Array:
        """With zeros for the constant columns, along the last axis."""
        wide = np.zeros((*values.shape[:-1], len(self.varying)))
        wide[..., self.varying] = values
        return wide

    def tensors(self, flat: Array, layout: Layout, power: int) -> list[Array]:
        """The decoder's four arrays of means (power 1) or of variances (power 2), without the centre."""
        kernel, bias, *output = (tensor.of(flat) for tensor in layout.tensors)
        return [kernel, bias, *(self.widened(array) * self.unit**power for array in output)]


def factor_analysis(rows: Array, settings: Settings) -> Factors:
    """For rows of shape (N, columns)."""
    varying = np.ptp(rows, axis=0) > 0
    centre = np.where(varying, rows.mean(0), rows[0])
    centred = np.ascontiguousarray((rows - centre).T[varying])
    units = _Units(varying, centre, root_mean_square(centred))
    targets = centred / units.unit
    scores, pca_errors = _principal_components(targets, settings.sources)
    best, layout, restart_costs = _best_start(targets, scores, settings)

    run = summarise(best, layout, settings.rule, settings.seed, units.unit)
    observations, unknowns = best.ensemble.observations, best.ensemble.unknowns
    means, variances = units.tensors(unknowns.mean, layout, 1), units.tensors(unknowns.variance, layout, 2)
    means[-1] += centre
    errors = observations.squared_errors(unknowns.mean) / len(rows)
    return Factors(
        run=replace(run, noise_stds=units.widened(run.noise_stds)),
        restart_costs=restart_costs - best.ensemble.cost + run.costs[-1],
        decoder=_decoder(*means),
        weights=Gaussians(np.concatenate(means, axis=None), np.concatenate(variances, axis=None)),
        sources=Gaussians(*(part.T for part in observations.sources_of(unknowns))),
        in_use=sources_in_use(best.ensemble),
        reconstruction_errors=units.widened(errors) * units.unit**2,
        pca_errors=units.widened(pca_errors) * units.unit**2,
    )


def _best_start(targets: Array, scores: Array, settings: Settings) -> tuple[Learned, Layout, Array]:
    """The run that ends lowest, the order of its weights, and where each run ended."""
    schedule = Schedule(settings.sweeps, True, _HOLD_HYPERPARAMETERS, _HOLD_SOURCES)
    best, costs = None, []
    with progress.task("Factor analysis", settings.restarts * schedule.sweeps) as advance:
        for restart in range(settings.restarts):
            network = _random_decoder(len(targets), settings, np.random.default_rng([settings.seed, restart]))
            learned = learn(starting_ensemble(network, targets, scores, settings.rule), schedule, advance)
            costs.append(learned.ensemble.cost)
            if best is None or learned.ensemble.cost < best.ensemble.cost:
                best = learned
    assert best is not None
    return best, network.layout, np.array(costs)


def starting_ensemble(decoder: Network, targets: Array, sources: Array, rule: str) -> Ensemble:
    weights = decoder.weights
    observations = Observations(decoder.graph, RULES[rule], weights.size, targets)
    mean = np.concatenate([weights, sources.ravel()])
    unknowns = Gaussians(mean, np.full(mean.size, _FIRST_VARIANCE))
    source_group = Group(
        np.arange(weights.size, mean.size).reshape(sources.shape), scale_prior(np.ones(len(sources)))
    )
    # The random weights say nothing yet about the priors, which start at a spread of 1.
    groups = (*weight_groups(observations, np.zeros(weights.size)), source_group)
    noise = scale_prior(np.full(len(targets), _FIRST_NOISE_STD))
    return Ensemble(observations, unknowns, groups, noise, observations.misfit(unknowns))


def _principal_components(centred: Array, count: int) -> tuple[Array, Array]:
    """Scores of unit variance, (count, N), and the mean squared error that they leave in each column."""
    directions, sizes, scores = np.linalg.svd(centred, full_matrices=False)
    rows = centred.shape[1]
    errors = np.square(directions[:, count:] * sizes[count:]).sum(1) / rows
    # LAPACK's choice of sign differs between builds, and would change which minimum is found.
    signs = np.sign(directions[np.abs(directions[:, :count]).argmax(0), np.arange(count)])
    return scores[:count] * signs[:, None] * np.sqrt(rows), errors


def _random_decoder(columns: int, settings: Settings, rng: np.random.Generator) -> Network:
    sources, hidden = settings.sources, settings.hidden
    model = _decoder(
        rng.normal(size=(sources, hidden)) / np.sqrt(sources),
        rng.normal(size=hidden),
        rng.normal(size=(hidden, columns)) / np.sqrt(hidden) * _FIRST_OUTPUT_SCALE,
        np.zeros(columns),
    )
    return lower(model, [(sources,)])


def _decoder(kernel: Array, bias: Array, output_kernel: Array, output_bias: Array) -> Model:
    return dense_stack([(kernel, bias, "tanh"), (output_kernel, output_bias, "linear")], LossSpec("mse"))
