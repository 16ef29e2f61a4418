"""Which hidden units a learned ensemble makes use of."""

from itertools import pairwise

import numpy as np

from hesscli.arrays import Array, Indices
from hesscli.engine.passes import Trace, pull_back
from hesscli.ensemble.cost import Ensemble
from hesscli.ensemble.rules import ratio
from hesscli.ensemble.start import affine_steps
from hesscli.network.layout import Layout

_MIN_EFFECT = 0.5  # nats: a shift of the outputs as large as the noise of one observation


def switched_off(ensemble: Ensemble, layout: Layout, seed: int) -> dict[str, Indices]:
    """By hidden dense layer, the units that a constant could replace without changing the outputs."""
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
    """For each unit z at the means: the least over constants c of sum_rows g^2 (z - c)^2 / 2.

    g^2 is the sum over outputs of precision (df/dz)^2. One backward pass with random signs on the outputs
    gives it exactly for one output, and without bias for several.
    """
    observations, scale = ensemble.observations, np.sqrt(ensemble.noise.precision)[:, None]

    def sums(trace: Trace, rows: slice) -> dict[int, Array]:
        signs = np.random.default_rng([seed, rows.start]).choice([-1, 1], observations.targets[:, rows].shape)
        found = {}
        for node, g in pull_back(trace, [(trace.graph.steps[-1], scale * signs)], nodes):
            if node in nodes:
                found[node] = np.array([(g * g * trace.value(node) ** power).sum(1) for power in range(3)])
        return found

    totals = {node: np.zeros((3, observations.stack.size(node))) for node in nodes}
    for found in observations.map_values(ensemble.unknowns.mean, sums):
        for node, part in found.items():
            totals[node] += part
    return {
        node: (second - first * ratio(first, weight)) / 2 for node, (weight, first, second) in totals.items()
    }
