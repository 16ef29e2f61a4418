"""The stretch after a weight use in which each unit still moves only its own channel.

A change in unit j's pre-activation stays in channel j through activations, pooling and flattening,
until an op mixes the channels. Along that stretch one array serves all the units at once.
"""

from dataclasses import dataclass

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.chunks import Shard
from hesscli.engine.passes import ByNode, Trace, pull_back, push_forward
from hesscli.network.ops.weights import Affine, matrix_product


@dataclass(frozen=True)
class LeadIn:
    use: int
    steps: tuple[int, ...]  # a chain; channel c of its end belongs to unit c mod `units`
    units: int
    mixer: int | None  # the one reader of the end, if that is an ungrouped weight use with one input

    @property
    def end(self) -> int:
        return self.steps[-1] if self.steps else self.use

    def unit_tangents(self, trace: Trace) -> dict[int, Array]:
        """The joint tangents (1, C, ..., N) along the lead-in when every unit moves by one."""
        return push_forward(trace, {self.use: np.ones((1, *trace.value(self.use).shape))}, self.steps)

    def seeds(self, trace: Trace, joint: Array, units: slice) -> dict[int, Array]:
        """Where some units' separate tangents start, given their joint tangent (T, C, ..., N) at the end."""
        if self.mixer is None:
            return {self.end: self.spread(joint, units)}
        mixer = trace.graph.affine(self.mixer)
        return {self.mixer: self.mixed(mixer, trace.states[self.mixer].matrix, joint, units)}

    def curvature(self, trace: Trace, joint: ByNode) -> Array | None:
        """The share of R(d) at the use that is due to the lead-in's own ops. It too stays in its channel."""
        backward = pull_back(trace, [], frozenset([self.use]), joint, steps=self.steps)
        return dict(backward).get(self.use)

    def by_unit(self, values: Array, rank: int) -> Array:
        """(..., C, *positions, N) at the end, as (..., C / units, units, *positions, N)."""
        return values.reshape(*values.shape[: -rank - 1], -1, self.units, *values.shape[-rank:])

    def spread(self, joint: Array, units: slice) -> Array:
        """Take some units apart: (T, C, ..., N) at the end becomes (T * units, C, ..., N), mostly zeros."""
        chosen = np.arange(self.units)[units]
        source = self.by_unit(joint, joint.ndim - 2)
        apart = np.zeros((len(joint), len(chosen), *source.shape[1:]))
        apart[:, np.arange(len(chosen)), :, chosen] = np.moveaxis(source[:, :, units], 2, 0)
        return apart.reshape(-1, *joint.shape[1:])

    def mixed(self, mixer: Affine, matrix: Array, joint: Array, units: slice) -> Array:
        """What the mixer makes of `spread`, without forming the zeros: (T * units, K, *positions, N)."""
        kernel = matrix[mixer.spans[0], 0].reshape(-1, self.units, mixer.units)[:, units].transpose(1, 2, 0)
        source = self.by_unit(mixer.flat(joint), 1)[:, :, units].swapaxes(1, 2)
        product = matrix_product(kernel, source)  # (T, units, K, M)
        return mixer.unflat(product.reshape(-1, *product.shape[2:]))


def lead_in(shard: Shard, use: int) -> LeadIn:
    graph = shard.graph
    scored = {term.node for term in shard.terms}
    steps: list[int] = []
    end, mixer = use, None
    while end not in scored and len(graph.readers[end]) == 1:
        (reader,) = graph.readers[end]
        op = graph.op(reader)
        if not op.keeps_channels:
            mixer = reader if isinstance(op, Affine) and op.groups == 1 and len(op.spans) == 1 else None
            break
        steps.append(end := reader)
    return LeadIn(use, tuple(steps), graph.nodes[use].shape[0], mixer)
