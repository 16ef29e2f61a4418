"""What both kinds of learning report about a finished run."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

import numpy as np

from hesscli.arrays import Array, Indices, short_repr
from hesscli.engine.passes import Trace, pull_back
from hesscli.ensemble.cost import Ensemble
from hesscli.ensemble.priors import affine_steps, root_mean_square
from hesscli.ensemble.updates import Learned
from hesscli.network.layout import Layout
from hesscli.network.ops.base import OpState
from hesscli.spelling import flag
from hesscli.text import number
from hesscli.threads import accumulate

_HARMLESS_GAP = 3.0  # nats: odds of 20 to 1
_LATELY = 50  # sweeps, as in the test for convergence
_MAX_EFFECT = 0.5  # nats: a shift of the outputs as large as the noise of one observation


@short_repr
@dataclass(frozen=True, eq=False)
class Run:
    rule: str
    costs: Array  # in nats, after each sweep
    converged: bool
    sampled_cost: float  # the last cost again, estimated from draws of the posterior
    sampled_cost_error: float  # its standard error
    noise_stds: Array  # for each output
    switched_off: dict[str, Indices]  # units, by hidden layer

    @property
    def noise_std(self) -> float:
        return root_mean_square(self.noise_stds)

    @property
    def is_unfinished(self) -> bool:
        """Whether it was stopped while the cost was falling by amounts that matter."""
        return not self.converged and (
            len(self.costs) <= _LATELY or self.costs[-_LATELY] - self.costs[-1] > _HARMLESS_GAP
        )

    @property
    def moments_hold(self) -> bool:
        """Whether the cost agrees with its sampled value, as it would if the moments were exact."""
        return bool(abs(self.sampled_cost - self.costs[-1]) <= _HARMLESS_GAP + 3 * self.sampled_cost_error)

    def cautions(self) -> Iterator[str]:
        """Yield a sentence for each reason to distrust the run."""
        if not self.moments_hold:
            gap = abs(self.sampled_cost - self.costs[-1])
            yield (
                f"The cost (negative ELBO) is {number(gap)} nats from its Monte Carlo estimate, so the"
                " variances are rough."
            )
        if self.is_unfinished:
            yield f"The cost was still falling; raise {flag('sweeps')}."


def summarise(learned: Learned, layout: Layout, rule: str, seed: int, unit: Array | float = 1.0) -> Run:
    """Return the run in the data's own units. Learning saw them divided by `unit`, a number or (outputs,)."""
    ensemble = learned.ensemble
    change_of_units = ensemble.observations.targets.size * float(np.mean(np.log(unit)))
    sampled, error = ensemble.sampled_cost(np.random.default_rng(seed))
    return Run(
        rule=rule,
        costs=learned.costs + change_of_units,
        converged=learned.converged,
        sampled_cost=sampled + change_of_units,
        sampled_cost_error=error,
        noise_stds=np.exp(ensemble.noise.log_std.mean) * unit,
        switched_off=_switched_off(ensemble, layout, seed),
    )


def _switched_off(ensemble: Ensemble, layout: Layout, seed: int) -> dict[str, Indices]:
    """Return, by hidden dense layer, units that their means can replace all at once to no effect.

    Units are ranked by their own effects, to first order. The most that pass a trial together are taken.
    """
    observations, stack = ensemble.observations, ensemble.observations.stack
    dense = [
        (step, stack.matrices[op.matrix].positions) for step, op in affine_steps(stack) if op.groups == 1
    ]
    hidden = {
        layout.tensor_at(int(positions.flat[0])).layer: stack.nodes[reader].inputs[0]
        for (_, positions), (reader, _) in pairwise(dense)
        if positions is not None
    }
    if not hidden:
        return {}
    # A learned noise can be far above the errors, and would then excuse large changes.
    errors = observations.squared_errors(ensemble.unknowns.mean) / observations.count
    precision = np.maximum(ensemble.noise.precision, 1 / errors)
    means, effects = _means_and_effects(ensemble, frozenset(hidden.values()), precision, seed)
    limits = np.unique(np.concatenate([[-np.inf], *(x[x < _MAX_EFFECT] for x in effects.values())]))

    def is_harmful(limit: float) -> bool:
        constants = {node: np.where(x <= limit, means[node], np.nan) for node, x in effects.items()}
        return not precision @ _squared_changes(ensemble, constants) / 2 < _MAX_EFFECT

    limit = limits[bisect_left(limits, True, lo=1, key=is_harmful) - 1]
    return {layer: np.flatnonzero(effects[node] <= limit) for layer, node in hidden.items()}


def _means_and_effects(
    ensemble: Ensemble, nodes: frozenset[int], precision: Array, seed: int
) -> tuple[dict[int, Array], dict[int, Array]]:
    """Return each unit z's mean c over the rows, at the posterior means, and sum_rows g^2 (z - c)^2 / 2.

    g^2 is the sum over outputs of precision (df/dz)^2. One backward pass with random signs on the outputs
    gives it exactly for one output, and without bias for several.
    """
    observations, scale = ensemble.observations, np.sqrt(precision)[:, None]

    def total(work: Callable[[Trace, slice], dict[int, Array]]) -> dict[int, Array]:
        return reduce(accumulate, observations.map_values(ensemble.unknowns.mean, work))

    def shares(trace: Trace, rows: slice) -> dict[int, Array]:
        return {x: observations.weighted(trace.value(x), rows).sum(1) / observations.count for x in nodes}

    def effects(trace: Trace, rows: slice) -> dict[int, Array]:
        signs = np.random.default_rng([seed, rows.start]).choice([-1, 1], observations.targets[:, rows].shape)
        return {
            node: observations.weighted(np.square(g * (trace.value(node) - means[node][:, None])), rows).sum(
                1
            )
            / 2
            for node, g in pull_back(trace, [(trace.graph.steps[-1], scale * signs)], nodes)
            if node in nodes
        }

    means = total(shares)
    return means, total(effects)


def _squared_changes(ensemble: Ensemble, constants: dict[int, Array]) -> Array:
    """Return the sum over rows of each output's squared change, with units held at the constants not NaN."""
    observations = ensemble.observations

    def of_chunk(trace: Trace, rows: slice) -> Array:
        stack, value = trace.graph, trace.value(trace.graph.inputs[0])
        for step in stack.steps:
            state = OpState([value], stack.op(step).branch([value]), trace.states[step].matrix)
            value = stack.op(step).forward(state)
            if step in constants:
                value = np.where(np.isnan(held := constants[step][:, None]), value, held)
        return observations.weighted(np.square(value - trace.value(stack.steps[-1])), rows).sum(1)

    return np.sum(list(observations.map_values(ensemble.unknowns.mean, of_chunk)), axis=0)
