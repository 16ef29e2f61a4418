"""Nonlinear factor analysis: each row is B tanh(U s + a) + b plus noise, and the sources s are unknown."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hesscli import progress
from hesscli.arrays import Array
from hesscli.ensemble.cost import Ensemble, Group, Observations
from hesscli.ensemble.moments import Gaussians
from hesscli.ensemble.priors import scale_prior
from hesscli.ensemble.rules import RULES
from hesscli.ensemble.start import root_mean_square, weight_groups
from hesscli.ensemble.summary import Run, summarise
from hesscli.ensemble.updates import Schedule, learn
from hesscli.ensemble.usage import sources_in_use
from hesscli.network.graph import Network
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
    rule: str = "gauss-hermite"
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


def factor_analysis(rows: Array, settings: Settings) -> Factors:
    """For rows of shape (N, columns)."""
    # One unit for all the columns: scaling each on its own can ruin the principal components as a start.
    centre = rows.mean(0)
    unit = root_mean_square(rows - centre)
    targets = np.ascontiguousarray((rows - centre).T / unit)
    scores, pca_errors = _principal_components(targets, settings.sources)

    schedule = Schedule(settings.sweeps, True, _HOLD_HYPERPARAMETERS, _HOLD_SOURCES)
    best, restart_costs = None, []
    with progress.task("Factor analysis", settings.restarts * schedule.sweeps) as advance:
        for restart in range(settings.restarts):
            network = _random_decoder(len(targets), settings, np.random.default_rng([settings.seed, restart]))
            learned = learn(starting_ensemble(network, targets, scores, settings.rule), schedule, advance)
            restart_costs.append(learned.ensemble.cost)
            if best is None or learned.ensemble.cost < best.ensemble.cost:
                best = learned
    assert best is not None

    run = summarise(best, network.layout, settings.rule, settings.seed, unit)
    observations, unknowns = best.ensemble.observations, best.ensemble.unknowns
    weights = _in_data_units(observations.weights_of(unknowns), network, centre, unit)
    return Factors(
        run=run,
        restart_costs=np.array(restart_costs) - best.ensemble.cost + run.costs[-1],
        decoder=_decoder(*(tensor.of(weights.mean) for tensor in network.layout.tensors)),
        weights=weights,
        sources=Gaussians(*(part.T for part in observations.sources_of(unknowns))),
        in_use=sources_in_use(best.ensemble),
        reconstruction_errors=observations.squared_errors(unknowns.mean) / len(rows) * unit**2,
        pca_errors=pca_errors * unit**2,
    )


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


def _in_data_units(weights: Gaussians, network: Network, centre: Array, unit: float) -> Gaussians:
    *_, output_kernel, output_bias = network.layout.tensors
    scale = np.where(np.arange(network.layout.size) < output_kernel.start, 1, unit)
    mean = weights.mean * scale
    mean[output_bias.span] += centre
    return Gaussians(mean, weights.variance * scale**2)
