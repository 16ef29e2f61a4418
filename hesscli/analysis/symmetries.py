"""Directions in which the graph leaves the loss level, whatever the data."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array, Indices
from hesscli.engine.channelwise import channelwise_prefix
from hesscli.engine.objective import Objective
from hesscli.network.ops.softmax import LogSoftmax, Softmax
from hesscli.network.ops.weights import Affine


class Directions(NamedTuple):
    """K sparse directions, no two of which move the same weight."""

    positions: Indices  # (K, M)
    values: Array  # (K, M)


def symmetries(objective: Objective) -> Iterator[Directions]:
    """Yield each layer's level directions. A penalised, tied or frozen weight breaks both kinds.

    Each row of the weights under a softmax can be shifted. A piecewise-linear unit can be scaled up on its
    way in and down on its way out.
    """
    shard, network = objective.shard, objective.network
    graph, penalty = shard.graph, network.penalty
    entries = np.zeros(objective.size)  # how many entries of the matrices each weight fills
    for matrix, positions in graph.positions.items():
        graph.matrices[matrix].add_into(entries, np.ones(positions.shape))
    is_free = np.append((entries == 1) & (penalty.l1 + penalty.l2 == 0), False)  # the last is for position -1
    logits = {term.node for term in shard.terms if term.formula.is_of_softmax}
    logits |= {graph.nodes[s].inputs[0] for s in graph.steps if isinstance(graph.op(s), Softmax | LogSoftmax)}
    used_once = {
        uses[0]: positions.reshape(len(positions), -1)  # (inputs, units)
        for matrix, positions in graph.positions.items()
        if len(uses := graph.uses[matrix]) == 1 and isinstance(graph.use(uses[0]), Affine)
    }
    for step, positions in used_once.items():
        prefix = channelwise_prefix(shard, step)
        if step in logits:
            values = np.ones(positions.shape)
        elif prefix.next_linear in used_once and not any(graph.op(step).curved for step in prefix.steps):
            outgoing = used_once[prefix.next_linear][graph.affine(prefix.next_linear).spans[0]]
            outgoing = prefix.by_unit(outgoing, 1).swapaxes(0, 1).reshape(prefix.units, -1)
            values = np.hstack([network.weights[positions.T], -network.weights[outgoing]])
            positions = np.hstack([positions.T, outgoing])
        else:
            continue
        if (is_level := values.any(1) & is_free[positions].all(1)).any():
            yield Directions(positions[is_level], values[is_level])
