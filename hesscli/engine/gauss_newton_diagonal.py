"""The diagonal of the Gauss-Newton matrix for any layer, in about the time of two or three products.

With each row's output curvature M_n = sum_r l_r l_r^T,   diag G = sum_n sum_r (J_n^T l_r)^2.

- A dense layer's J_n^T l is z d^T, so that its squares sum to z^2 (d^2)^T. A stack of them with few outputs
  pulls back every l_r, and is exact.
- Any other network pulls back one l = sum_r e_r l_r for each row, with random signs e, so that E[l l^T] = M.
- Where a row uses a weight many times, J_n^T l is summed over a group of rows before it is squared. The rows'
  signs are independent, so that the cross terms have mean zero.
"""

from math import ceil

import numpy as np

from hesscli import threads
from hesscli.arrays import Array, matching, tiles
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.jacobian import loss_values, root_cotangents
from hesscli.engine.objective import Objective, require_finite
from hesscli.engine.optimised.replay import fast_shard
from hesscli.engine.passes import pull_back
from hesscli.engine.sample_gradients import Cotangents

_MAX_EXACT_OUTPUTS = 16  # each takes a backward pass
_GROUPS = 32  # an entry's relative error is then about sqrt(2 / 32), or 25%


def gauss_newton_diagonal(objective: Objective, seed: int) -> Array:
    """Return diag G or an unbiased estimate of it, (W,), for a loss that is convex in the outputs.

    The passes are in the objective's dtype, and the weight penalty is left out.
    """
    diagonal = objective.total(_diagonal, seed).astype(np.float64)
    require_finite(diagonal, "Gauss-Newton matrix")
    return diagonal


def _diagonal(shard: Shard, seed: int) -> Array:
    dense = frozenset(shard.graph.dense_steps())
    draws = None if dense == shard.graph.use_steps and loss_values(shard) <= _MAX_EXACT_OUTPUTS else 1

    def of_chunk(chunk: Chunk) -> Array:
        diagonal = np.zeros(shard.weights.size, chunk.compute.dtype)
        for roots in root_cotangents(chunk, _MAX_EXACT_OUTPUTS, draws, seed):
            initial = [(node, matching(root, diagonal)) for node, root in roots]
            add_squared_gradients(diagonal, chunk, initial, dense, ceil(len(shard.data) / _GROUPS))
        return diagonal

    return fast_shard(shard).sum(of_chunk, "Diagonal")


def add_squared_gradients(
    diagonal: Array, chunk: Chunk, initial: Cotangents, dense: frozenset[int], group_rows: int | None = None
) -> None:
    """Add the squares of each row's J^T l to (W,), for cotangents l (T, ..., N), at the `dense` steps.

    With `group_rows` the other uses add those of sums over so many rows, and then T must be 1.
    """
    trace, graph, reused = chunk.trace, chunk.trace.graph, []
    uses = graph.use_steps if group_rows else dense
    for step, d in pull_back(trace, initial, uses):
        if step in dense:
            use = graph.use(step)
            squares = use.weight_diagonal(trace.states[step].inputs, np.square(d).sum(0))
            graph.matrices[use.matrix].add_into(diagonal, squares)
        elif step in uses:
            reused.append((graph.use(step), trace.states[step].inputs, d[0]))
    for rows in tiles(0, len(chunk), group_rows) if group_rows and reused else ():
        gradient = np.zeros_like(diagonal)
        terms = threads.sums_by_key(
            (use.matrix, use.weight_gradient([z[..., rows] for z in inputs], d[..., rows]))
            for use, inputs, d in reused
        )
        for matrix, term in terms.items():
            graph.matrices[matrix].add_into(gradient, term)
        diagonal += np.square(gradient, out=gradient)
