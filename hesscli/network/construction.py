"""Makes a `Network`, whatever file it comes from: the order of its weights, its graph and its penalties."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array, Indices, truncated
from hesscli.network.builder import Builder
from hesscli.network.graph import ActivityPenalty, Graph, Network, NetworkInput, NetworkOutput, WeightPenalty
from hesscli.network.layout import Layout
from hesscli.network.ops.base import Elementwise
from hesscli.network.ops.linear import Rearrange, Slice
from hesscli.network.ops.selection import Fixed, TokenIds
from hesscli.network.records import Penalty
from hesscli.network.tensor import Tensor, stored_order


class Parameter(NamedTuple):
    layer: str
    name: str
    values: Array
    trainable: bool = True
    penalty: Penalty = Penalty()


class NetworkBuilder(Builder):
    """The trainable parameters, in the order given, are the weights. Each layer's must come together."""

    def __init__(self, parameters: Sequence[Parameter], qualified: bool = False) -> None:
        parameters = sorted(parameters, key=lambda parameter: not parameter.trainable)
        stored = Layout.of(((p.layer, p.name, p.values.shape) for p in parameters), qualified)
        self.layout = Layout(stored.tensors[: sum(p.trainable for p in parameters)])
        super().__init__(np.empty(stored.size), self.layout.size)
        self.positions: defaultdict[str, dict[str, Indices]] = defaultdict(dict)  # by layer, then by name
        self.activity_penalties: list[ActivityPenalty] = []
        self._l1, self._l2 = np.zeros(stored.size), np.zeros(stored.size)
        for tensor, parameter in zip(stored.tensors, parameters, strict=True):
            tensor.of(self.values)[...] = parameter.values
            self.positions[tensor.layer][tensor.name] = tensor.of(self.numbers)
            if parameter.penalty != Penalty():
                self._l1[tensor.span], self._l2[tensor.span] = parameter.penalty.l1, parameter.penalty.l2

    def network(self, input_names: Sequence[str], outputs: Mapping[str, Tensor]) -> Network:
        """Return the network from the inputs, named in the order that they were made, to these outputs."""
        ends = tuple(
            NetworkOutput(name, y.shape, self._output_node(y), self._node(y.mask), self._node(y.logits))
            for name, y in outputs.items()
        )
        graph, size = self.graph(), self.trainable
        inputs = tuple(
            NetworkInput(name, x.shape, None if sizes is None else sizes.swapaxes(0, -1).reshape(x.shape))
            for name, x, sizes in zip(input_names, self.inputs, _vocabularies(graph), strict=True)
        )
        weights, frozen = np.split(self.values, [size])
        constant = WeightPenalty(self._l1[size:], self._l2[size:]).value(frozen, np.sign(frozen))
        penalty = WeightPenalty(self._l1[:size], self._l2[:size], float(constant))
        return Network(graph, self.layout, weights, inputs, ends, penalty, tuple(self.activity_penalties))

    def _node(self, x: Tensor | None) -> int | None:
        return None if x is None else self.arranged(x).node

    def _output_node(self, y: Tensor) -> int:
        """Return y's node in the default order. A final activation stays last, for `final_activation`."""
        node, made = self.nodes[y.node], self.tensors[y.node]
        if not isinstance(node.op, Elementwise) or made.order == stored_order(len(made.shape)):
            return self.arranged(y).node
        logits = self.arranged(replace(y, node=node.inputs[0]))
        return y.node if logits.node == node.inputs[0] else self.apply(node.op, logits).node


def _vocabularies(graph: Graph) -> list[Indices | None]:
    """Return for each entry of each input the size of the smallest table that looks it up, or else 0.

    Each is (channel, positions..., 1), or None without ids. The walk passes ops that only move values.
    """
    inverse_sizes: dict[int, Array] = {}  # 1 / size, so that the zeros of a transpose stand for no table
    for step in reversed(graph.steps):
        op, sources = graph.op(step), graph.nodes[step].inputs
        if isinstance(op, Fixed) and isinstance(op.function, TokenIds):
            found = np.full((*graph.nodes[step].shape, 1), 1 / op.function.vocabulary)
        elif step not in inverse_sizes:
            continue
        elif isinstance(op, Rearrange | Slice):
            found = op.apply_transpose(inverse_sizes.pop(step))
        elif isinstance(op, Fixed) and op.function in (np.trunc, truncated):
            found = inverse_sizes.pop(step)
        else:
            continue
        inverse_sizes[sources[0]] = np.maximum(found, inverse_sizes.get(sources[0], 0))
    sizes = {node: np.divide(1, x, out=np.zeros(x.shape), where=x > 0) for node, x in inverse_sizes.items()}
    return [sizes[node].round().astype(np.int64) if node in sizes else None for node in graph.inputs]
