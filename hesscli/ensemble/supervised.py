"""Ensemble learning of a regression network's weights, from known inputs and targets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hesscli import progress
from hesscli.analysis import planner
from hesscli.analysis.laplace import Gaussian
from hesscli.arrays import Array, short_repr
from hesscli.engine import cost
from hesscli.engine.objective import Objective
from hesscli.engine.operators import Hessian
from hesscli.ensemble.cost import Ensemble, Observations, RegressionObservations
from hesscli.ensemble.moments import Gaussians
from hesscli.ensemble.priors import (
    PriorGroup,
    affine_steps,
    fixed_prior,
    root_mean_square,
    scale_prior,
    weight_groups,
)
from hesscli.ensemble.rules import DEFAULT_RULE, RULES
from hesscli.ensemble.stack import NotAStackError, stack_inputs
from hesscli.ensemble.summary import Run, summarise
from hesscli.ensemble.updates import Schedule, learn
from hesscli.errors import InputError
from hesscli.network.activations import TANH
from hesscli.network.graph import Graph, Network, Node, to_stored
from hesscli.network.layout import Layout
from hesscli.network.ops.base import Elementwise
from hesscli.network.ops.linear import Scale
from hesscli.network.records import LossSpec
from hesscli.spelling import flag, option
from hesscli.text import counted

SWEEPS = 1500  # twice the most that benchmarks/ensemble_survey.py needs
WELL_DETERMINED = 100  # a weight's precision over its prior's

_USUAL_SWEEPS = 150  # with the means held. Sampling the cost takes as long as some thirty more.
_FAR_FROM_ONE = 2  # a factor in equation 28. In the survey, sharply curved weights stay within 1.15.
_FIRST_VARIANCE = 1e-6  # too little to blur a trained network
_FIRST_NOISE_SHARE = 0.1  # of the targets' spread
_HOLD_HYPERPARAMETERS = 20  # sweeps, in which that variance can double its way to 1


class PosteriorSettings(NamedTuple):
    fit: bool = False
    alpha: float | None = None  # the prior precision of every weight; None: hierarchical priors
    beta: float | None = None  # the noise precision; None: learned for each output
    rule: str = DEFAULT_RULE
    sweeps: int = SWEEPS
    seed: int = 0


class EnsembleLayer(NamedTuple):
    name: str
    weights: int
    posterior_std: float  # this and the next two are medians
    prior_std: float
    median_ratio: float
    well_determined: int | None


@short_repr
@dataclass(frozen=True, eq=False)
class WeightPosterior:
    """Arrays are (W,), in the order of the layout."""

    run: Run
    mean: Array
    variance: Array
    prior_precision: Array
    curvature: Array  # A_ii: the exact Hessian's diagonal, of noise-weighted error plus prior, at the means
    layout: Layout
    well_determined: Array | None = None  # a mask, which takes marginal variances and a finished run

    @property
    def log_evidence(self) -> float:
        """A lower bound on it: minus the cost, or minus the sampled cost if that is higher."""
        return -max(float(self.run.costs[-1]), self.run.sampled_cost)

    @property
    def ratios(self) -> Array:
        """v_i A_ii, which equation 28 says is 1."""
        return self.variance * self.curvature

    @property
    def conditionally_determined(self) -> Array:
        """A mask of the weights that would be well determined if all the others were known."""
        return self.curvature > WELL_DETERMINED * self.prior_precision

    @property
    def astray(self) -> int:
        """The count of conditionally determined weights for which equation 28 is far from holding."""
        ratios = self.ratios[self.conditionally_determined]
        return int(np.count_nonzero((ratios > _FAR_FROM_ONE) | (ratios < 1 / _FAR_FROM_ONE)))

    @property
    def layers(self) -> list[EnsembleLayer]:
        columns = np.array([np.sqrt(self.variance), self.prior_precision**-0.5, self.ratios])
        layers = []
        for name, span in self.layout.layer_spans().items():
            std, prior_std, ratio = np.median(columns[:, span], axis=1).tolist()
            well = None if self.well_determined is None else int(self.well_determined[span].sum())
            layers.append(EnsembleLayer(name, span.stop - span.start, std, prior_std, ratio, well))
        return layers

    def cautions(self) -> Iterator[str]:
        """Yield a sentence for each reason to distrust the variances."""
        yield from self.run.cautions()
        if self.astray:
            weights = counted(self.astray, "sharply curved weight")
            yield (
                f"For {weights}, ensemble learning's variance and the exact curvature disagree by a factor"
                f" over {_FAR_FROM_ONE}."
            )

    def with_marginals(self, marginal: Gaussian, scales: Array) -> "WeightPosterior":
        """Return it with `well_determined`: where Laplace's variance is under a hundredth of the prior's.

        The prior is the narrowest of Laplace's, ensemble learning's, and the latter on inputs of one size.
        A tensor's weights share a prior, which is far too wide for those that read a raw column.
        """
        precision = self.prior_precision.copy()
        for tensor in self.layout.tensors:
            weights, s = self.mean[tensor.span], scales[tensor.span]
            if scaled_norm := np.linalg.norm(s * weights):
                precision[tensor.span] *= np.maximum(s * np.linalg.norm(weights) / scaled_norm, 1) ** 2
        is_narrow = WELL_DETERMINED * marginal.variance * np.maximum(precision, marginal.alpha) < 1
        return replace(self, well_determined=self.conditionally_determined & is_narrow)

    def predict(self, network: Network, stack: Graph, inputs: Sequence[Array]) -> Gaussians:
        """Return the moments of the network's output, without the noise: (N, outputs)."""
        features = stack_inputs(network, stack, inputs)
        rows = RegressionObservations(stack, RULES[self.run.rule], self.mean.size, features[:0], features)
        outputs = rows.map(Gaussians(self.mean, self.variance), lambda passed, _: passed.output)
        return Gaussians(*np.concatenate(list(outputs), -1).mT)


def affordable_sweeps(objective: Objective, stack: Graph, fit: bool, is_needed: bool) -> int:
    """Return the most sweeps by default. Unless it `is_needed`, refuse a run that would take long."""
    each = cost.sweep_cost(stack, len(objective.data), objective.size) * (3 if fit else 1)
    if not is_needed and _USUAL_SWEEPS * each > planner.MAX_FLOPS / 4:
        raise NotAStackError(f"it would take long at this size; {flag('sweeps', SWEEPS)} runs it anyway")
    return int(
        np.clip(planner.MAX_FLOPS * (2 if is_needed else 0.5) / each, 2 * _HOLD_HYPERPARAMETERS, SWEEPS)
    )


def weight_posterior(objective: Objective, stack: Graph, settings: PosteriorSettings) -> WeightPosterior:
    """Return the posterior of the weights of `stack`, the trainable part of the objective's network."""
    if not (has_weight := objective.data.has_weight()).all():  # or such rows would set the priors' units
        objective = replace(objective, data=objective.data.take(has_weight))
    schedule = Schedule(settings.sweeps, settings.fit, _HOLD_HYPERPARAMETERS)
    with progress.task("Ensemble learning", schedule.sweeps) as advance:
        learned = learn(starting_ensemble(objective, stack, settings), schedule, advance)
    ensemble, layout = learned.ensemble, objective.network.layout
    mean, variance = ensemble.unknowns
    _, prior_precision = ensemble.prior_moments()
    diagonal, _ = Hessian(_noise_weighted(objective.at(mean), ensemble)).diagonal()
    run = summarise(learned, layout, settings.rule, settings.seed)
    return WeightPosterior(run, mean, variance, prior_precision, diagonal + prior_precision, layout)


def starting_ensemble(objective: Objective, stack: Graph, settings: PosteriorSettings) -> Ensemble:
    """Return the ensemble at the saved weights, with tiny variances and the noise that the network leaves."""
    if settings.rule == "taylor":
        _require_tanh(stack)
    network, (targets,) = objective.network, objective.data.targets
    assert targets is not None
    weights, features = network.weights, stack_inputs(network, stack, objective.data.inputs)
    observations = RegressionObservations(
        stack, RULES[settings.rule], weights.size, to_stored(targets), features
    )
    if (sample_weights := objective.data.sample_weights.get(0)) is not None:
        observations = replace(observations, sample_weights=sample_weights.ravel().astype(np.float64))
    variance = np.full(weights.size, _FIRST_VARIANCE)
    # Large inputs would turn even that variance into saturated units.
    _, first = next(affine_steps(stack))
    first_weights = stack.matrices[first.matrix].positions
    variance[first_weights] /= max(root_mean_square(features), 1) ** 2
    if settings.alpha is None:
        groups = weight_groups(stack, weights, observations.targets)
    else:
        groups = [PriorGroup(np.arange(weights.size)[None], fixed_prior(settings.alpha**-0.5))]
    if settings.beta is None:
        noise = scale_prior(_first_noise_std(observations, weights, settings.fit))
    else:
        noise = fixed_prior(np.full(len(observations.targets), settings.beta**-0.5))
    unknowns = Gaussians(weights, variance)
    return Ensemble(observations, unknowns, tuple(groups), noise, observations.misfit(unknowns))


def _first_noise_std(observations: Observations, weights: Array, fit: bool) -> Array:
    """Return the errors' std, (outputs,). A fit starts lower, or a poor network would learn only noise."""
    errors = np.sqrt(observations.squared_errors(weights) / observations.count)
    ceiling = _FIRST_NOISE_SHARE * observations.targets.std(1)
    return np.where(fit & (ceiling > 0), np.minimum(errors, ceiling), errors)


def _require_tanh(stack: Graph) -> None:
    for op in map(stack.op, stack.steps):
        if isinstance(op, Elementwise) and op.name != TANH.name:
            raise InputError(f"{option('moments', 'taylor')} is for tanh alone, and the model has {op.name}")


def _noise_weighted(objective: Objective, ensemble: Ensemble) -> Objective:
    """Return the sum over outputs of precision (f - t)^2 / 2, as the sse of scaled outputs and targets."""
    network, scale = objective.without_penalties().network, np.sqrt(ensemble.noise.precision)[:, None]
    graph, (output,) = network.graph, network.outputs
    node, scaled = len(graph.nodes), Node(Scale(scale, None), (output.node,), graph.nodes[output.node].shape)
    graph = Graph((*graph.nodes, scaled), graph.matrices, graph.inputs, (*graph.steps, node))
    return replace(
        objective,
        network=replace(network, graph=graph, outputs=(replace(output, node=node),)),
        data=replace(objective.data, targets=((ensemble.observations.targets * scale).T,)),
        losses=(LossSpec("sse"),),
    )
