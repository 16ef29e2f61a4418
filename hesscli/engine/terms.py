"""How much each term of a loss counts, as Keras weighs, masks and averages them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.chunks import Chunk, Shard, Term
from hesscli.network import torch_losses
from hesscli.network.graph import Graph, Network, Node
from hesscli.network.loss_choice import OF_LABELS, ChosenLoss
from hesscli.network.losses import activity_penalty
from hesscli.network.ops.linear import Concatenate
from hesscli.network.records import Dataset, LossSpec


def loss_term(rows: Shard, index: int, loss: ChosenLoss, mask: int | None) -> Term:
    """Return the term of output `index`, scaled for all the rows as one batch.

    With terms l, sample weights u, and masks m that also cover the ignored class, it is sum(m u l) over:

        sum                       1
        mean                      sum(m), so that u changes the size of the loss
        mean_with_sample_weight   sum(m u); without a mask, the sum of u as it is given, by row or by step

    torch's cross-entropy of labels divides its mean by sum(m u w), with the weight w of each label's class.
    """
    options, given = loss.options, rows.data.sample_weights.get(index)
    smoothing, classes = options.get("label_smoothing", 0.0), 2 if loss.name in OF_LABELS else loss.channels
    term = Term(loss.formula, loss.node, 1.0, index, mask, smoothing, classes, options.get("ignore_class"))
    total = terms = float(len(rows.data) * prod(rows.graph.nodes[loss.node].shape[1:]))
    labelled = unmasked = weighted = total / loss.squeezed
    if mask is not None or term.ignored is not None:
        masks = replace(rows, graph=rows.graph.pruned([] if mask is None else [mask]))
        labelled, unmasked, weighted = map(float, masks.sum(partial(_totals, term, rows.data), "Masks"))
        total = weighted
    elif given is not None:
        weighted = float(given.sum(dtype=np.float64))
        total *= weighted / given.size
    count = labelled if options["counts_masked"] else unmasked
    labels = rows.data.targets[index]
    if loss.name in torch_losses.OF_CLASSES and labels is not None and labels.size == terms:
        if len(by_class := np.array(options["weight"])) > 1:
            each = by_class[labels.clip(0, len(by_class) - 1).astype(np.intp)]
            data = replace(rows.data, sample_weights={index: each if given is None else (each.T * given.T).T})
            weighted = float(masks.sum(partial(_totals, term, data), "Class weights")[2])
        count = weighted = weighted * (by_class[0] if len(by_class) == 1 else 1)
    if options["skips_zero_weights"] and given is not None:
        count *= np.count_nonzero(given) / given.size
    divisor = {"sum": 1.0, "mean": count, "mean_with_sample_weight": weighted}[loss.reduction]
    steps = 1 if loss.formula.summed else loss.squeezed  # the formula averages over the channels alone
    return replace(term, scale=loss.weight / steps / (divisor or 1.0), total=total)


def _totals(term: Term, data: Dataset, chunk: Chunk) -> Array:
    """Return over a chunk's terms the count that are not ignored, sum(m) and sum(m u)."""
    data, shape = data.take(chunk.rows), chunk.trace.graph.nodes[term.node].shape
    mask, weights = term.factors(chunk.trace, data)
    labelled = 1 if term.ignored is None else term.is_labelled(data, shape)
    factors = (labelled, mask, mask if weights is None else mask * weights)
    return np.array([np.broadcast_to(x, (*shape[1:], len(chunk))).sum(dtype=np.float64) for x in factors])


def with_spreads(network: Network, losses: Sequence[LossSpec | None]) -> Network:
    """Return the network with each output of means joined to the output of its spreads, for one loss."""
    graph, outputs = network.graph, list(network.outputs)
    for index, spec in enumerate(losses):
        if spec is not None and (spread := spec.options.get("spread_output")) is not None:
            parts, node = (network.outputs[index].node, network.outputs[spread].node), len(graph.nodes)
            channels, *positions = graph.nodes[parts[0]].shape
            shape = (2 * channels, *positions)
            joined = Node(Concatenate(shape, -len(shape) - 1, [channels] * 2), parts, shape)
            graph = Graph((*graph.nodes, joined), graph.matrices, graph.inputs, (*graph.steps, node))
            outputs[index] = replace(outputs[index], node=node)
    return replace(network, graph=graph, outputs=tuple(outputs))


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
