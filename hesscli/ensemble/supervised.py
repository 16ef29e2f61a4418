"""Ensemble learning of a regression network's weights, from known inputs and targets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hesscli import progress
from hesscli.arrays import Array
from hesscli.engine.diagonal import exact_diagonal
from hesscli.engine.objective import Objective
from hesscli.ensemble.cost import Ensemble, Group, Observations
from hesscli.ensemble.moments import Gaussians
from hesscli.ensemble.priors import fixed_prior, scale_prior
from hesscli.ensemble.rules import DEFAULT_RULE, RULES
from hesscli.ensemble.stack import stack_inputs
from hesscli.ensemble.start import affine_steps, root_mean_square, weight_groups
from hesscli.ensemble.summary import Run, summarise
from hesscli.ensemble.updates import Schedule, learn
from hesscli.errors import InputError
from hesscli.network.activations import TANH
from hesscli.network.graph import Graph, Network, Node, to_stored
from hesscli.network.ops.elementwise import Elementwise
from hesscli.network.ops.linear import Scale
from hesscli.network.records import LossSpec

SWEEPS = 1500
WELL_DETERMINED = 100  # a weight's precision over its prior's

_FIRST_VARIANCE = 1e-6
_FIRST_NOISE_SHARE = 0.1  # of the targets' spread
_HOLD_HYPERPARAMETERS = 20


class Settings(NamedTuple):
    fit: bool = False
    alpha: float | None = None  # the prior precision of every weight; None: hierarchical priors
    beta: float | None = None  # the noise precision; None: learned for each output
    rule: str = DEFAULT_RULE
    sweeps: int = SWEEPS
    seed: int = 0


@dataclass(frozen=True, eq=False)
class WeightPosterior:
    """Arrays are (W,), in the order of the layout."""

    run: Run
    mean: Array
    variance: Array
    prior_precision: Array
    curvature: Array  # A_ii: the exact Hessian's diagonal, of noise-weighted error plus prior, at the means
    ensemble: Ensemble
    well_determined: Array | None = None  # a mask, which takes marginal variances and a finished run

    @property
    def ratios(self) -> Array:
        """v_i A_ii, which equation 28 says is 1."""
        return self.variance * self.curvature

    @property
    def conditionally_determined(self) -> Array:
        """Return a mask of the weights that would be well determined if all the others were known."""
        return self.curvature > WELL_DETERMINED * self.prior_precision

    def predict(self, network: Network, inputs: Sequence[Array]) -> Gaussians:
        """The moments of the network's output, without the noise: (N, outputs)."""
        learned = self.ensemble.observations
        features = stack_inputs(network, learned.stack, inputs)
        rows = replace(learned, inputs=features, targets=np.empty((0, features.shape[1])))
        outputs = rows.map(self.ensemble.unknowns, lambda passed, _: passed.output)
        return Gaussians(*np.concatenate(list(outputs), -1).mT)


def weight_posterior(objective: Objective, stack: Graph, settings: Settings) -> WeightPosterior:
    schedule = Schedule(settings.sweeps, settings.fit, _HOLD_HYPERPARAMETERS)
    with progress.task("Ensemble learning", schedule.sweeps) as advance:
        learned = learn(starting_ensemble(objective, stack, settings), schedule, advance)
    ensemble = learned.ensemble
    mean, variance = ensemble.unknowns
    _, prior_precision = ensemble.prior_moments()
    diagonal, _ = exact_diagonal(_noise_weighted(objective.at(mean), ensemble))
    run = summarise(learned, objective.network.layout, settings.rule, settings.seed)
    return WeightPosterior(run, mean, variance, prior_precision, diagonal + prior_precision, ensemble)


def starting_ensemble(objective: Objective, stack: Graph, settings: Settings) -> Ensemble:
    """At the saved weights, with tiny variances and the noise that the network leaves."""
    if settings.rule == "taylor":
        _require_tanh(stack)
    network, (targets,) = objective.network, objective.data.targets
    assert targets is not None
    weights, features = network.weights, stack_inputs(network, stack, objective.data.inputs)
    observations = Observations(stack, RULES[settings.rule], weights.size, to_stored(targets), features)
    variance = np.full(weights.size, _FIRST_VARIANCE)
    # Large inputs would turn even that variance into saturated units.
    _, first = next(affine_steps(stack))
    first_weights = stack.matrices[first.matrix].positions
    variance[first_weights] /= max(root_mean_square(features), 1) ** 2
    if settings.alpha is None:
        groups = weight_groups(observations, weights)
    else:
        groups = [Group(np.arange(weights.size)[None], fixed_prior(settings.alpha**-0.5))]
    if settings.beta is None:
        noise = scale_prior(_first_noise_std(observations, weights, settings.fit))
    else:
        noise = fixed_prior(np.full(len(observations.targets), settings.beta**-0.5))
    unknowns = Gaussians(weights, variance)
    return Ensemble(observations, unknowns, tuple(groups), noise, observations.misfit(unknowns))


def _first_noise_std(observations: Observations, weights: Array, fit: bool) -> Array:
    """That of the errors. A poor network would then learn that all is noise, so a fit starts lower."""
    errors = np.sqrt(observations.squared_errors(weights) / observations.rows)
    ceiling = _FIRST_NOISE_SHARE * observations.targets.std(1)
    return np.where(fit & (ceiling > 0), np.minimum(errors, ceiling), errors)


def _require_tanh(stack: Graph) -> None:
    for op in map(stack.op, stack.steps):
        if isinstance(op, Elementwise) and op.name != TANH.name:
            raise InputError(f"--moments taylor is for tanh alone, and the model has {op.name}")


def _noise_weighted(objective: Objective, ensemble: Ensemble) -> Objective:
    """sum over outputs of precision (f - t)^2 / 2, as the sse of scaled outputs and scaled targets."""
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
