"""The ops after a weight use that act on each channel alone, so that their Jacobian is block diagonal.

A tangent of unit j's pre-activation stays in channel j through activations, pooling and flattening, until
an op mixes the channels. Along this prefix of the later ops, one joint tangent serves all the units at once.
"""

from dataclasses import dataclass

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.chunks import Shard
from hesscli.engine.passes import ByNode, Trace, pull_back, push_forward
from hesscli.network.ops.weights import Affine, matrix_product


@dataclass(frozen=True)
class ChannelwisePrefix:
    use: int
    steps: tuple[int, ...]  # a chain; channel c of its end belongs to unit c mod `units`
    units: int
    next_linear: int | None  # the one reader of the end, if that is an ungrouped `Affine` with one input

    @property
    def end(self) -> int:
        return self.steps[-1] if self.steps else self.use

    @property
    def entry(self) -> int:
        """The node from which each unit needs a tangent of its own."""
        return self.end if self.next_linear is None else self.next_linear

    def unit_tangents(self, trace: Trace) -> dict[int, Array]:
        """Return the joint tangents (1, C, ..., N) at each node, for a tangent of one in every unit."""
        return push_forward(
            trace, {self.use: np.ones_like(trace.value(self.use), order="C")[None]}, self.steps
        )

    def separate(self, trace: Trace, joint: Array, units: slice) -> Array:
        """Return some units' own tangents (T * units, *shape, N) at the entry, from their joint one."""
        if self.next_linear is None:  # each is zero outside its own channels
            chosen = np.arange(self.units)[units]
            source = self.by_unit(joint, joint.ndim - 2)
            apart = np.zeros((len(joint), len(chosen), *source.shape[1:]), like=joint)
            apart[:, np.arange(len(chosen)), :, chosen] = np.moveaxis(source[:, :, units], 2, 0)
            return apart.reshape(-1, *joint.shape[1:])
        # The linear op's image of those, without forming the zeros.
        linear, matrix = trace.graph.affine(self.entry), trace.states[self.entry].matrix
        kernel = matrix[linear.spans[0], 0].reshape(-1, self.units, linear.units)[:, units].transpose(1, 2, 0)
        source = self.by_unit(linear.flat(joint), 1)[:, :, units].swapaxes(1, 2)
        product = matrix_product(kernel, source)  # (T, units, K, M)
        return linear.unflat(product.reshape(-1, *product.shape[2:]))

    def curvature(self, trace: Trace, joint: ByNode) -> Array | None:
        """Return the share of R(d) at the use, (T, units, ..., N), that is due to the prefix's own ops."""
        backward = pull_back(trace, [], frozenset([self.use]), joint, steps=self.steps)
        return dict(backward).get(self.use)

    def by_unit(self, values: Array, rank: int) -> Array:
        """Return (..., C, *positions, N) at the end as (..., C / units, units, *positions, N)."""
        return values.reshape(*values.shape[: -rank - 1], -1, self.units, *values.shape[-rank:])


def channelwise_prefix(shard: Shard, use: int) -> ChannelwisePrefix:
    """Return the longest chain of channelwise ops after a use, whose output is (units, positions..., N).

    It ends at the first value that the loss reads, that has several readers, or whose reader mixes channels.
    """
    graph = shard.graph
    scored = {term.node for term in shard.terms}
    steps: list[int] = []
    end, linear = use, None
    while end not in scored and len(graph.readers[end]) == 1:
        (reader,) = graph.readers[end]
        op = graph.op(reader)
        if not op.keeps_channels:
            linear = reader if isinstance(op, Affine) and op.groups == 1 and len(op.spans) == 1 else None
            break
        steps.append(end := reader)
    return ChannelwisePrefix(use, tuple(steps), graph.nodes[use].shape[0], linear)
