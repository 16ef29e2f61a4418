"""Which weights may be pruned, how many of them are zero, and which are the next to go."""

from math import ceil
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.objective import Objective
from hesscli.network.layout import Layout
from hesscli.network.ops.selection import Fixed
from hesscli.network.ops.weights import Affine


class TensorSparsity(NamedTuple):
    label: str
    size: int
    sparsity: float
    magnitude_sparsity: float  # under pruning by magnitude to the same total


def prunable_weights(objective: Objective) -> Array:
    """Return a mask (W,) of the kernels and tables that the loss depends on.

    The graph decides, since torch's names are the author's own. A tensor of two or more axes is prunable if
    it is looked up, or mixes channels or taps. That leaves out biases, a gain for each channel, and weights
    that are used as values: a class token, added positions, or the parts of a kernel that is computed.
    """
    graph, mixing = (
        objective.shard.graph,
        np.zeros(objective.size + 1, bool),
    )  # the last is for frozen entries
    for step in graph.use_steps:
        use, source = graph.use(step), graph.nodes[graph.nodes[step].inputs[0]]
        rows = use.rows - (isinstance(use, Affine) and use.has_bias)
        if rows > 1 or (use.units > 1 and not isinstance(source.op, Fixed)):
            mixing[graph.positions[use.matrix][:rows]] = True
    prunable = np.zeros(objective.size, bool)
    for tensor in objective.network.layout.tensors:
        prunable[tensor.span] = len(tensor.shape) > 1 and mixing[tensor.span].any()
    return prunable


def sparsity_of(weights: Array, prunable: Array) -> float:
    """Return the share of the prunable weights that are exactly zero."""
    return float(np.mean(weights[prunable] == 0))


def survivors(weights: Array, prunable: Array, saliencies: Array, sparsity: float) -> Array:
    """Return a mask (W,) of what is left once the least salient reach this sparsity. Zeros stay removed."""
    kept, places = ~prunable | (weights != 0), np.flatnonzero(prunable)
    count = ceil(round(sparsity * len(places), 6))  # 0.7 * 10 is a little over 7
    if count:
        order = np.argpartition(np.where(kept, saliencies, -np.inf)[places], count - 1)
        kept[places[order[:count]]] = False
    return kept


def sparsity_by_tensor(
    layout: Layout, prunable: Array, weights: Array, by_magnitude: Array
) -> tuple[TensorSparsity, ...]:
    """Return each prunable tensor's share of zeros in two sets of weights (W,)."""
    return tuple(
        TensorSparsity(t.label, t.size, *(float(np.mean(w[t.span] == 0)) for w in (weights, by_magnitude)))
        for t in layout.tensors
        if prunable[t.start]
    )
