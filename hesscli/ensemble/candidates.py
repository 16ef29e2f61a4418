"""The models that factor analysis compares, each as learning first sees it. Targets are (columns, N)."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array
from hesscli.ensemble.cost import Ensemble, RegressionObservations
from hesscli.ensemble.decoder import DecoderObservations
from hesscli.ensemble.gauss_newton import equation_count
from hesscli.ensemble.joint import JointSweeps
from hesscli.ensemble.moments import Gaussians
from hesscli.ensemble.priors import (
    FIRST_VARIANCE,
    Prior,
    PriorGroup,
    fixed_prior,
    scale_prior,
    vector_prior,
    weight_groups,
)
from hesscli.ensemble.rules import DEFAULT_RULE, RULES
from hesscli.ensemble.updates import Learned, Schedule, Sweeps
from hesscli.loaders.keras.lowering import lower
from hesscli.network.graph import Network
from hesscli.network.layout import Layout
from hesscli.network.records import LossSpec, Model, dense_stack

SWEEPS, RESTARTS, HIDDEN = 1000, 2, 10  # defaults: enough for the helices of benchmarks/ensemble_survey.py

# Sweeps in which a random decoder learns to fit the principal components, before its sources move. This is
# the paper's number: after 20, the decoder cannot yet follow a helix, and the sources fold to suit it.
_HOLD_SOURCES = 50
_HOLD_PRIORS, _JOINT_HOLD_PRIORS = 100, 55  # sweeps before they can prune it
_MAX_EQUATIONS = 600  # of a joint sweep, which then takes as long as 10 plain ones, and 26 at 950
_COARSE_STEP = 0.1  # between a column's values, over its deviation
_FIRST_NOISE_STD = _FIRST_OUTPUT_SCALE = 0.1  # of the data's spread: a start at 1 would call it all noise
_LINEAR_GAIN = 0.2  # tanh is within 5% of linear out to two standard deviations of a source
_LINEAR_BIAS_STD = 1e-3  # below any posterior deviation of note, so that these biases cost next to nothing


class FactorSettings(NamedTuple):
    sources: int  # at most
    hidden: int
    restarts: int = RESTARTS  # the random starts for each number of sources
    rule: str = DEFAULT_RULE
    sweeps: int = SWEEPS
    seed: int = 0


class Candidate(NamedTuple):
    sources: int
    layout: Layout
    schedule: Schedule
    learned: Learned
    sweeps: Sweeps
    bias: float = 0.0  # nats by which draws of the posterior show the cost to be too low

    @property
    def cost(self) -> float:
        return self.learned.ensemble.cost + self.bias


def without_sources(targets: Array, rule: str) -> Candidate:
    """Return the decoder's output bias and noise alone, under the same priors. The bias multiplies ones."""
    columns, rows = targets.shape
    network = lower(dense_stack([(np.zeros((1, columns)), None, "linear")], LossSpec("mse")), [(1,)])
    observations = RegressionObservations(network.graph, RULES[rule], columns, targets, np.ones((1, rows)))
    bias = Gaussians(network.weights, targets.var(1) / rows)
    groups = (PriorGroup(np.arange(columns)[None], vector_prior(bias.mean, float(np.abs(targets).max()))),)
    ensemble = Ensemble(observations, bias, groups, scale_prior(targets.std(1)), observations.misfit(bias))
    # It is quick, and what the others are held against, so it is never cut short.
    return Candidate(0, network.layout, Schedule(SWEEPS, move_means=False), Learned(ensemble), Sweeps())


def with_sources(targets: Array, sources: int, settings: FactorSettings) -> Iterator[Candidate]:
    """Yield `restarts` random decoders of `hidden` units, and a nearly linear one with a unit a source."""
    _, hidden, restarts, rule, sweeps, seed = settings
    scores, _ = principal_components(targets, sources)
    for restart in range(restarts):
        network = _random_decoder(len(targets), sources, hidden, np.random.default_rng([seed, restart]))
        ensemble = starting_ensemble(network, targets, scores, rule)
        method = _sweeps_for(sources, hidden, targets.shape[1])
        hold_priors = _JOINT_HOLD_PRIORS if isinstance(method, JointSweeps) else _HOLD_PRIORS
        schedule = Schedule(sweeps, True, hold_priors, _HOLD_SOURCES)
        yield Candidate(sources, network.layout, schedule, Learned(ensemble), method)
    if sources <= hidden:
        yield _nearly_linear(targets, sources, rule, sweeps)


def _sweeps_for(sources: int, hidden: int, rows: int) -> Sweeps:
    return JointSweeps(rows) if equation_count(sources, hidden) <= _MAX_EQUATIONS else Sweeps()


def _nearly_linear(targets: Array, sources: int, rule: str, sweeps: int) -> Candidate:
    """Return the decoder that finds weak sources, starting at the noise that principal components leave.

    It pays for no spare unit, and learns no prior that the others make redundant: each costs about 7 nats.
    """
    spreads = targets.std(1)
    scores, _ = principal_components(targets / spreads[:, None], sources)
    loadings = scores @ targets.T / targets.shape[1]
    noise = np.maximum((targets - loadings.T @ scores).std(1), _FIRST_NOISE_STD * spreads)
    model = decoder(np.eye(sources), np.zeros(sources), loadings / _LINEAR_GAIN, np.zeros(len(targets)))
    network = lower(model, [(sources,)])
    start = starting_ensemble(network, targets, _LINEAR_GAIN * scores, rule, noise)
    bias, kernel, output_bias, output_kernel, source_group = start.groups
    groups = (
        bias._replace(prior=fixed_prior(_LINEAR_BIAS_STD)),
        kernel,
        output_bias,
        output_kernel._replace(prior=fixed_prior(np.full(sources, 1 / _LINEAR_GAIN))),
        source_group._replace(prior=fixed_prior(np.full(sources, _LINEAR_GAIN))),
    )
    learned, method = Learned(replace(start, groups=groups)), _sweeps_for(sources, sources, targets.shape[1])
    return Candidate(sources, network.layout, Schedule(sweeps), learned, method)


def starting_ensemble(
    network: Network,
    targets: Array,
    sources: Array,
    rule: str,
    noise_stds: Array | float = _FIRST_NOISE_STD,
) -> Ensemble:
    """Return the ensemble at the decoder's weights and at the sources (K, N), with tiny variances."""
    weights = network.weights
    observations = DecoderObservations(network.graph, RULES[rule], weights.size, targets)
    mean = np.concatenate([weights, sources.ravel()])
    unknowns = Gaussians(mean, np.full(mean.size, FIRST_VARIANCE))
    positions = np.arange(weights.size, mean.size).reshape(sources.shape)
    # The first weights say nothing yet about the priors, which start at a spread of 1.
    groups = weight_groups(network.graph, np.zeros(weights.size), targets, reads_sources=True)
    groups.append(PriorGroup(positions, scale_prior(np.ones(len(sources)))))
    noise = _noise_prior(targets, noise_stds)
    return Ensemble(observations, unknowns, tuple(groups), noise, observations.misfit(unknowns))


def _noise_prior(targets: Array, stds: Array | float) -> Prior:
    """Return the noise, starting at these deviations, and held above rounding in flags and small counts.

    A saturated unit can fit such a column exactly, and its density then has no bound, nor the cost a minimum.
    Rounding to steps of q adds the variance q^2 / 12. For a rare flag that is more than its own variance, so
    the bound is at most half a column's deviation.
    """
    gaps, spreads = np.diff(np.sort(targets)), targets.std(1)
    steps = gaps.min(1, where=gaps > 0, initial=np.inf)
    least = np.minimum(steps / np.sqrt(12), spreads / 2) * (steps >= _COARSE_STEP * spreads)
    bounds = np.log(least, out=np.full(len(least), -np.inf), where=least > 0)
    return replace(scale_prior(np.maximum(stds, least)), min_log_std=bounds)


def principal_components(centred: Array, count: int) -> tuple[Array, Array]:
    """Return scores of unit variance, (count, N), and the mean squared error left in each column."""
    directions, sizes, scores = np.linalg.svd(centred, full_matrices=False)
    rows = centred.shape[1]
    errors = np.square(directions[:, count:] * sizes[count:]).sum(1) / rows
    # LAPACK's choice of sign differs between builds, and would change which minimum is found.
    signs = np.sign(directions[np.abs(directions[:, :count]).argmax(0), np.arange(count)])
    return scores[:count] * signs[:, None] * np.sqrt(rows), errors


def decoder(kernel: Array, bias: Array, output_kernel: Array, output_bias: Array) -> Model:
    return dense_stack([(kernel, bias, "tanh"), (output_kernel, output_bias, "linear")], LossSpec("mse"))


def _random_decoder(columns: int, sources: int, hidden: int, rng: np.random.Generator) -> Network:
    model = decoder(
        rng.normal(size=(sources, hidden)) / np.sqrt(sources),
        rng.normal(size=hidden),
        rng.normal(size=(hidden, columns)) / np.sqrt(hidden) * _FIRST_OUTPUT_SCALE,
        np.zeros(columns),
    )
    return lower(model, [(sources,)])
