"""Which hidden units and sources a learned ensemble makes use of."""

from itertools import pairwise

import numpy as np

from hesscli.arrays import Array, Indices
from hesscli.ensemble.cost import Ensemble
from hesscli.ensemble.moments import Propagation
from hesscli.ensemble.start import affine_steps
from hesscli.network.layout import Layout

_ROUND_OFF = 1e-14  # of a variance, relative to the mean square that it was taken from


def switched_off(ensemble: Ensemble, layout: Layout) -> dict[str, Indices]:
    """By hidden dense layer, the units that carry no signal.

    Either a unit's value changes less from row to row than it is uncertain, or the weights that leave it
    lie within their own uncertainty of zero.
    """
    observations, (mean, variance) = ensemble.observations, ensemble.unknowns
    stack, found = observations.stack, {}
    dense = [(step, stack.matrices[op.matrix], op) for step, op in affine_steps(stack) if op.groups == 1]
    for (_, matrix, _), (step, reader, op) in pairwise(dense):
        if matrix.positions is None:
            continue
        off = ~_varies(ensemble, stack.nodes[step].inputs[0])
        if reader.positions is not None:
            leaving = reader.positions[op.spans[0], 0]
            off |= np.square(mean[leaving]).sum(1) <= variance[leaving].sum(1)
        found[layout.tensor_at(int(matrix.positions.flat[0])).layer] = np.flatnonzero(off)
    return found


def sources_in_use(ensemble: Ensemble) -> Array:
    """For each source, whether it changes more from row to row than it is uncertain."""
    return _varies(ensemble, ensemble.observations.stack.inputs[0])


def _varies(ensemble: Ensemble, node: int) -> Array:
    def sums(passed: Propagation, rows: slice) -> Array:
        mean, variance = passed.at(node)
        return np.array([mean.sum(1), np.square(mean).sum(1), variance.sum(1)])

    observations = ensemble.observations
    mean, square, variance = np.sum(list(observations.map(ensemble.unknowns, sums)), 0) / observations.rows
    return square - mean * mean > variance + _ROUND_OFF * square
