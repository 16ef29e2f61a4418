"""What right code may lose to round-off, block by block and in scaled units, over its machine epsilon.

The ordinary error is that of any summation. Saturation adds to it in code that takes 1 - tanh^2 or p (1 - p).
"""

import numpy as np

from hesscli.analysis.gate.rule.ladder import random_direction
from hesscli.arrays import Array
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.objective import Objective
from hesscli.engine.passes import push_forward
from hesscli.engine.products import hessian_product

FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
# Ordinary error is at most so many epsilons of a block's terms, or of its values. In float32 both are well
# below a 0.1% fault.
OF_TERMS, OF_VALUES = 20, 2000
_NUDGE = 4 * float(np.finfo(float).eps)  # of each number: just enough to change how sums of them round
_DIRECTIONS = 2  # in each tensor
_MIN_GAIN = 1e-290  # keeps a sum of their inverses within a float


def term_sizes(largest: Array) -> Array:
    """Return sqrt(c_i c_j), (T, T), from each block's largest value, where c is the diagonal of those.

    By Cauchy-Schwarz it is about the most that the terms of block (i, j) come to, however far they cancel.
    """
    own = np.sqrt(largest.diagonal())
    return np.outer(own, own)


def measured_terms(objective: Objective, scales: Array, seed: int) -> Array:
    """Return (T, T): the change in H v, over the relative size of a nudge to the weights and to v.

    It is far above a block's values where their terms cancel, and not where the block is merely small.
    """
    rng, tensors = np.random.default_rng(seed), objective.network.layout.tensors
    directions = np.zeros((len(tensors) * _DIRECTIONS, objective.size))
    for index, direction in enumerate(directions):
        tensor = tensors[index // _DIRECTIONS]
        direction[tensor.span] = random_direction(rng, tensor.size) / scales[tensor.span]
    weights, moved = (
        x * (1 + _NUDGE * rng.normal(size=x.shape)) for x in (objective.network.weights, directions)
    )
    changes = hessian_product(objective.at(weights), moved) - hessian_product(objective, directions)
    by_row = np.abs(changes / scales).reshape(len(tensors), _DIRECTIONS, -1).max(1)
    by_block = np.maximum.reduceat(by_row, [tensor.start for tensor in tensors], axis=1)
    return np.maximum(by_block, by_block.T) / np.finfo(float).eps


def amplifications(objective: Objective) -> Array:
    """Return A, (T,): 1 + the sum of 1 / gain over the activations after each tensor, and over the losses.

    A gain is an activation's mean absolute slope, or a loss's mean curvature. Formed as a difference of
    numbers near 1 it errs by epsilon, which is epsilon / gain of itself.
    """
    shard, layout = objective.shard, objective.network.layout
    graph = shard.graph
    curved = [s for s in graph.steps if graph.op(s).curved and len(graph.nodes[s].inputs) == 1]
    sums, counts = objective.total(_gain_sums, curved)
    gains = np.divide(sums, counts, out=np.zeros(len(sums)), where=counts > 0)
    inverses = np.where(gains > 0, 1 / np.maximum(gains, _MIN_GAIN), 0)  # a gain of zero is exact
    nodes, by_weight = [*curved, *(term.node for term in shard.terms)], np.ones(layout.size)
    for matrix, uses in graph.uses.items():
        after = graph.downstream(frozenset(uses))
        by_weight[graph.matrices[matrix].positions] += inverses[[node in after for node in nodes]].sum()
    return np.maximum.reduceat(by_weight, [tensor.start for tensor in layout.tensors])


def _gain_sums(shard: Shard, curved: list[int]) -> Array:
    """Return (2, ops + terms): for random signs r, the sums of |f' r| or r^T M r, and their weights."""

    def of_chunk(chunk: Chunk) -> Array:
        rng, trace, sums = np.random.default_rng(0), chunk.trace, []
        for step in curved:
            (source,) = shard.graph.nodes[step].inputs
            signs = rng.choice([-1.0, 1.0], (1, *trace.value(source).shape))
            sums.append((np.abs(push_forward(trace, {source: signs}, [step])[step]).sum(), signs.size))
        for state in chunk.terms:
            signs = rng.choice([-1.0, 1.0], (1, *state.prediction.shape))
            curvature = abs(np.vdot(signs, state.times_curvature(signs))) if state.times_curvature else 0
            sums.append((curvature, np.broadcast_to(abs(state.weight), signs.shape[2:]).sum()))
        return np.array(sums, float).T

    return shard.sum(of_chunk, "Saturation", keep=True)
