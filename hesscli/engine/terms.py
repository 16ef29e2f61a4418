"""How much each term of a loss counts, as Keras weighs, masks and averages them."""

from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.chunks import Chunk, Shard, Term
from hesscli.network.graph import Network
from hesscli.network.loss_choice import ChosenLoss
from hesscli.network.losses import activity_penalty
from hesscli.network.records import Dataset


def loss_term(rows: Shard, index: int, loss: ChosenLoss, mask: int | None) -> Term:
    """Return the term of output `index`, scaled for all the rows as one batch.

    With terms l, masks m and sample weights u, the loss is sum(m u l) over this divisor:

        sum                       1
        mean                      sum(m), so that u changes the size of the loss
        mean_with_sample_weight   sum(m u); without a mask, the sum of u as it is given, by row or by step
    """
    term = Term(loss.formula, loss.node, 1.0, index, mask, loss.smoothing, loss.classes)
    given = rows.data.sample_weights.get(index)
    unmasked = total = weighted = every = float(len(rows.data) * prod(rows.graph.nodes[loss.node].shape[1:]))
    if mask is not None:
        masks = replace(rows, graph=rows.graph.pruned([mask]))
        unmasked, total = map(float, masks.sum(partial(_totals, term, rows.data), "Masks"))
        weighted = total
    elif given is not None:
        weighted = float(given.sum(dtype=np.float64))
        total = weighted * every / given.size
    count = every if loss.counts_masked else unmasked
    if loss.skips_zero_weights and given is not None:
        count *= np.count_nonzero(given) / given.size
    divisor = {"sum": 1.0, "mean": count, "mean_with_sample_weight": weighted}[loss.reduction]
    return replace(term, scale=loss.weight / (divisor or 1.0), total=total)


def _totals(term: Term, data: Dataset, chunk: Chunk) -> Array:
    """Return sum(m) and sum(m u) over a chunk's terms."""
    mask, weights = term.factors(chunk.trace, data.take(chunk.rows))
    mask = np.broadcast_to(mask, (*chunk.trace.graph.nodes[term.node].shape[1:], len(chunk)))
    return np.array(
        [float(x.sum(dtype=np.float64)) for x in (mask, mask * (1 if weights is None else weights))]
    )


def activity_terms(network: Network, rows: int) -> list[Term]:
    """Return the activity penalties, which neither masks nor sample weights touch."""
    return [
        Term(
            activity_penalty(activity.penalty),
            activity.node,
            1 / rows if activity.reduction == "mean" else 1.0,
            total=rows * prod(network.graph.nodes[activity.node].shape[1:]),
        )
        for activity in network.activity_penalties
    ]


def row_weights(chunk: Chunk) -> Array | None:
    """Return each row's sample weight (N,), averaged over its steps and the terms; None without any."""
    given = [state.sample_weights for state in chunk.terms if state.sample_weights is not None]
    if not given:
        return None
    unweighted = len(chunk.terms) - len(given)
    return sum((u.reshape(-1, len(chunk)).mean(0) for u in given), unweighted) / len(chunk.terms)  # type: ignore[return-value]
