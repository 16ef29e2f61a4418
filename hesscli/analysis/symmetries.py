"""Directions in which the graph leaves the loss level, whatever the data and the weights."""

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.lead_in import lead_in
from hesscli.engine.objective import Objective
from hesscli.network.losses import SoftmaxCrossEntropy
from hesscli.network.ops.softmax import LogSoftmax, Softmax
from hesscli.network.ops.weights import Affine


def count_symmetries(objective: Objective) -> int:
    """Each row of the weights under a softmax can be shifted. A piecewise-linear unit can be scaled up on
    its way in and down on its way out. A weight penalty breaks both.
    """
    shard = objective.shard
    graph, penalised = shard.graph, objective.network.penalty.curvature > 0
    logits = {term.node for term in shard.terms if isinstance(term.formula, SoftmaxCrossEntropy)}
    logits |= {graph.nodes[s].inputs[0] for s in graph.steps if isinstance(graph.op(s), Softmax | LogSoftmax)}

    def unpenalised_rows(step: int) -> Array:
        return np.logical_not(penalised[graph.matrices[graph.use(step).matrix].positions].any(axis=(1, 2)))

    count = 0
    for first, *others in graph.uses.values():
        if others or not isinstance(graph.use(first), Affine):
            continue
        lead = lead_in(shard, first)
        if first in logits:
            count += int(unpenalised_rows(first).sum())
        elif lead.mixer in graph.use_steps and not any(graph.op(step).curved for step in lead.steps):
            is_free = unpenalised_rows(first).all() and unpenalised_rows(lead.mixer).all()
            count += lead.units if is_free else 0
    return count
