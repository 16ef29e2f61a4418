"""v^T H v from the tangents alone. For a v within one layer, that is a small part of a product's work.

v^T H v = R(a)^T M R(a)  +  sum over curved ops of  R(x)^T (their curvature) R(x)
                         +  2 sum over weight uses of  V . R(z) d^T
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.objective import Objective, require_finite
from hesscli.engine.optimised.replay import fast_shard
from hesscli.engine.passes import ByMatrix, ByNode, Trace, cross_terms, push_forward
from hesscli.engine.products import add_folding_curvature


def quadratic_forms(objective: Objective, spans: Sequence[slice], vector: Array) -> Array:
    """Return v^T H v, (spans,), for the part v of a vector (W,) in each span. All share one forward pass."""
    penalty = objective.network.penalty.curvature * vector**2
    forms = objective.total(_forms, spans, vector) + [penalty[span].sum() for span in spans]
    require_finite(forms, "Hessian")
    return forms


def curved_terms(trace: Trace, tangents: ByNode, steps: Sequence[int]) -> Iterator[tuple[int, Array]]:
    """Yield each input of some curved ops that has a tangent, with the op's second-order term towards it."""
    for step in steps:
        sources = trace.graph.nodes[step].inputs
        incoming = [tangents.get(source) for source in sources]
        for towards, source in enumerate(sources):
            if source in tangents:
                term = trace.graph.op(step).curvature(trace.states[step], incoming, towards)
                yield from () if term is None else [(source, term)]


def _forms(shard: Shard, spans: Sequence[slice], vector: Array) -> Array:
    fast, alongs, forms = fast_shard(shard, summed=True), [], []
    for span in spans:
        direction = fast.converted(np.pad(vector[span], (span.start, vector.size - span.stop))[None])
        along = {matrix: fast.graph.matrices[matrix].tangent(direction) for matrix in fast.graph.uses}
        alongs.append({matrix: tangent.copy() for matrix, tangent in along.items() if tangent.any()})
        add_folding_curvature(image := np.zeros_like(direction), fast, direction)
        forms.append(float((direction * image).sum()))
    return fast.sum(partial(_chunk_forms, alongs), "Rayleigh quotients") + forms


def _chunk_forms(alongs: Sequence[ByMatrix], chunk: Chunk) -> Array:
    trace, graph, forms = chunk.differentiated, chunk.trace.graph, []
    for along in alongs:
        initial = {
            step: graph.use(step).apply(tangent, trace.states[step].inputs)
            for matrix, tangent in along.items()
            for step in graph.uses[matrix]
        }
        tangents = push_forward(trace, initial)
        curved = [] if chunk.linearised else [step for step in tangents if graph.op(step).curved]
        terms = chain(chunk.loss_curvature(tangents), curved_terms(trace, tangents, curved))
        form = sum(float((tangents[node] * term).sum()) for node, term in terms)
        crossed = cross_terms(trace, tangents, frozenset(initial))
        # Winograd's matrix goes on past the kernel, which is all that is not zero in a cross term.
        forms.append(form + 2 * sum(float((along[m][..., : x.shape[-1]] * x).sum()) for m, x in crossed))
    return np.array(forms, float)
