"""Finds the layer with the greatest share of dead units, from a gradient that is already there."""

from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.objective import Objective
from hesscli.network.loss_choice import CATEGORICAL_HINGE, HINGES

_SHIFTS = ("bias", "beta")  # one for each unit. A kernel's gradient is also zero for an unused input.
_MIN_ROWS = 100  # fewer leave many sound units inactive
_NEARLY_ALL = 0.75  # of a layer's units. Sound training often leaves half of a small layer dead.


class DeadUnits(NamedTuple):
    layer: str
    dead: int
    units: int

    @property
    def share(self) -> float:
        return self.dead / self.units

    @property
    def are_nearly_all(self) -> bool:
        return self.share > _NEARLY_ALL

    @property
    def sentence(self) -> str:
        return f"In layer {self.layer}, {self.dead:,} of {self.units:,} units are dead on these rows."


def mostly_dead_layer(objective: Objective, gradient: Array) -> DeadUnits | None:
    """Return the worst of the layers in which most biases get no gradient from the rows, but some do.

    Where none does, the cause may lie elsewhere: a perfect fit, or an output that has no loss.
    """
    network, data = objective.network, objective.data
    if data.source == "synthetic" or np.count_nonzero(data.has_weight()) < _MIN_ROWS:
        return None
    if any(loss.name in (*HINGES, CATEGORICAL_HINGE) for loss in objective.chosen_losses.values()):
        return None  # a row beyond the margin gives no unit a gradient
    if 2 * np.count_nonzero(network.weights) < network.weights.size:
        return None  # pruning cuts units off on purpose
    is_dead = gradient == network.penalty.gradient(network.weights, np.sign(network.weights))
    layers = [
        DeadUnits(tensor.layer, int(is_dead[tensor.span].sum()), tensor.size)
        for tensor in network.layout.tensors
        if tensor.name.rpartition(".")[2] in _SHIFTS
    ]
    return max((one for one in layers if 0.5 < one.share < 1), key=lambda one: one.share, default=None)
