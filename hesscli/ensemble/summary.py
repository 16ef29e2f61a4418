"""What both kinds of learning report about a finished run."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from hesscli.arrays import Array, Indices, short_repr
from hesscli.engine.passes import Trace, pull_back
from hesscli.ensemble.cost import Ensemble
from hesscli.ensemble.priors import affine_steps, root_mean_square
from hesscli.ensemble.rules import ratio
from hesscli.ensemble.updates import Learned
from hesscli.network.layout import Layout
from hesscli.spelling import flag
from hesscli.text import number

_HARMLESS_GAP = 3.0  # nats: odds of 20 to 1
_LATELY = 50  # sweeps, as in the test for convergence
_MIN_EFFECT = 0.5  # nats: a shift of the outputs as large as the noise of one observation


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
            yield f"The cost is {number(gap)} nats from its sampled value, so the variances are rough."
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
    """Return, by hidden dense layer, the units that a constant could replace to no effect."""
    stack = ensemble.observations.stack
    dense = [
        (step, stack.matrices[op.matrix].positions) for step, op in affine_steps(stack) if op.groups == 1
    ]
    hidden = {
        layout.tensor_at(int(positions.flat[0])).layer: stack.nodes[reader].inputs[0]
        for (_, positions), (reader, _) in pairwise(dense)
        if positions is not None
    }
    effects = _effects(ensemble, frozenset(hidden.values()), seed)
    return {layer: np.flatnonzero(effects[node] < _MIN_EFFECT) for layer, node in hidden.items()}


def _effects(ensemble: Ensemble, nodes: frozenset[int], seed: int) -> dict[int, Array]:
    """Return for each unit z, at the means, the least over constants c of sum_rows g^2 (z - c)^2 / 2.

    g^2 is the sum over outputs of precision (df/dz)^2. One backward pass with random signs on the outputs
    gives it exactly for one output, and without bias for several.
    """
    observations, scale = ensemble.observations, np.sqrt(ensemble.noise.precision)[:, None]

    def sums(trace: Trace, rows: slice) -> dict[int, Array]:
        signs = np.random.default_rng([seed, rows.start]).choice([-1, 1], observations.targets[:, rows].shape)
        found = {}
        for node, g in pull_back(trace, [(trace.graph.steps[-1], scale * signs)], nodes):
            if node in nodes:
                squares = observations.weighted(g * g, rows)
                found[node] = np.array([(squares * trace.value(node) ** power).sum(1) for power in range(3)])
        return found

    chunks = list(observations.map_values(ensemble.unknowns.mean, sums))
    totals = {node: np.sum([found[node] for found in chunks], axis=0) for node in nodes}
    return {
        node: (second - first * ratio(first, weight)) / 2 for node, (weight, first, second) in totals.items()
    }
