"""The empirical Fisher: the outer products of the rows' own gradients, reduced as the loss is.

    E = sum_n p_n l_n        F = sum_n p_n g_n g_n^T        g_n = dl_n / dw

l_n is all of a row's loss, over its outputs and their positions. Its share p_n is 1/N of a plain mean and 1
of a sum, times its sample weight, so that a weight of k counts as k rows. With r_n = dE/da on row n,

    F = sum_n J_n^T (r_n r_n^T / p_n) J_n

which is the Gauss-Newton matrix with a curvature of rank one for each row, so no row's gradient is formed.
"""

import numpy as np

from hesscli.arrays import Array, matching, on_host
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.gauss_newton_diagonal import add_squared_gradients
from hesscli.engine.objective import Objective, require_finite
from hesscli.engine.optimised.replay import fast_shard
from hesscli.engine.passes import ByNode
from hesscli.engine.terms import row_weights


def row_divisor(objective: Objective) -> float:
    """Return a row's sample weight over its share p_n of the loss."""
    reductions = {loss.reduction for loss in objective.chosen_losses.values()}
    if reductions == {"sum"}:
        return 1.0
    given = objective.data.sample_weights if reductions == {"mean_with_sample_weight"} else {}
    weights = [None if term.output is None else given.get(term.output) for term in objective.shard.terms]
    means = [1.0 if u is None else u.mean(dtype=np.float64) for u in weights]
    return len(objective.data) * float(np.mean(means))


def fisher_curvature(divisor: float, chunk: Chunk, tangents: ByNode) -> list[tuple[int, Array]]:
    """Return each term's node and r_n (r_n . R(a)) / p_n there, (T, K, positions..., N)."""
    gradients = [
        (node, matching(state.gradient(state.prediction), tangents[node]))
        for state in chunk.terms
        if (node := state.term.node) in tangents
    ]
    slopes = sum(  # (T, N)
        (tangents[node] * r).reshape(len(tangents[node]), -1, len(chunk)).sum(1) for node, r in gradients
    )
    factors = slopes * _inverse_shares(divisor, chunk)
    return [
        (node, matching(factors, r).reshape(-1, *[1] * (r.ndim - 1), len(chunk)) * r) for node, r in gradients
    ]


def fisher_diagonal(objective: Objective, divisor: float) -> Array:
    """Return diag F, (W,), for the weights of dense layers: sum_n z^2 d^2 / p_n. The rest are zero."""
    diagonal = objective.varied(dtype=np.float64).total(_diagonal, divisor)
    require_finite(diagonal, "empirical Fisher")
    return diagonal


def _diagonal(shard: Shard, divisor: float) -> Array:
    uses = frozenset(shard.graph.dense_steps())
    if not uses:
        return np.zeros(shard.weights.size)
    fast = fast_shard(shard)
    return on_host(
        fast.sum_rows(lambda rows: _squares(fast, uses, divisor, fast.whole_chunk(rows)), "Diagonal")
    )


def _squares(shard: Shard, uses: frozenset[int], divisor: float, chunk: Chunk) -> Array:
    diagonal, roots = shard.converted(np.zeros(shard.weights.size)), _inverse_shares(divisor, chunk) ** 0.5
    add_squared_gradients(diagonal, chunk, [(x, (r * roots)[None]) for x, r in chunk.loss_gradients()], uses)
    return diagonal


def _inverse_shares(divisor: float, chunk: Chunk) -> Array | float:
    """Return 1 / p_n, (N,) or one for all. A row of no weight has no gradient, so any number serves it."""
    weights = row_weights(chunk)
    return divisor if weights is None else divisor / (weights + (weights == 0))
