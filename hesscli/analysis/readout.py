"""The end of a network, from its logits on, and what it makes of Gaussian logits.

To first order a saturated softmax or sigmoid turns any spread into none, so this part is never linearised.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from hesscli.analysis.likelihood import Link
from hesscli.arrays import Array, tiles
from hesscli.engine.compute import Compute
from hesscli.engine.jacobian import unflattened
from hesscli.engine.passes import forward
from hesscli.network.activations import SIGMOID
from hesscli.network.graph import Graph, Network, Node
from hesscli.network.ops.base import Linear
from hesscli.network.ops.linear import Add, Concatenate
from hesscli.network.ops.softmax import Normalized, Softmax

LOGIT_DRAWS = 256  # which give the standard deviation of an uncertain probability to about 4%

_RARE = 2.3  # standard deviations, beyond which lie under three of those draws


class Readout(NamedTuple):
    """The part of a network that is not linearised."""

    tail: Graph  # its inputs are the logits, or else the output
    output: int
    probabilities: int | None  # the node of a classifier's

    @classmethod
    def of(cls, network: Network, index: int, link: Link | None) -> "Readout":
        """Return an output's. `link` is what its loss applies, if that takes the output for logits."""
        graph, output = network.graph, network.outputs[index].node
        ends, steps = {output}, list[int]()
        for step in range(output, -1, -1):
            if step in ends and isinstance(graph.nodes[step].op, Linear | Add | Concatenate):
                ends, steps = ends - {step} | set(graph.nodes[step].inputs), [step, *steps]
        ops = [graph.nodes[end].op for end in ends]
        if all(isinstance(op, Normalized) or op is SIGMOID for op in ops):
            logits, steps = (
                tuple(sorted({graph.nodes[end].inputs[0] for end in ends})),
                sorted([*ends, *steps]),
            )
            probabilities = output if all(isinstance(op, Softmax) or op is SIGMOID for op in ops) else None
        else:
            logits, steps, probabilities = (output,), [], None
        nodes = graph.nodes
        if probabilities is None and link is not None:
            shape, probabilities = nodes[output].shape, len(nodes)
            nodes += (Node(Softmax(-len(shape) - 1) if link == "softmax" else SIGMOID, (output,), shape),)
            steps.append(probabilities)
        return cls(Graph(nodes, (), logits, tuple(steps)), output, probabilities)

    @property
    def link(self) -> Link | None:
        """What turns the logits into probabilities, if one sigmoid or one softmax over channels does."""
        nodes = [self.tail.nodes[step] for step in self.tail.steps]
        if nodes and all(isinstance(n.op, Normalized) and n.op.axis == -len(n.shape) - 1 for n in nodes):
            return "softmax"
        return "sigmoid" if [node.op for node in nodes] == [SIGMOID] else None

    def __call__(self, logits: Array) -> list[Array]:
        """Return the output, and any other probabilities: (..., V', M) for logits (..., V, M)."""
        tail, lead, count = self.tail, logits.shape[:-2], logits.shape[-1]
        trace = forward(tail, unflattened(tail, tail.inputs, logits), {})
        ends = (trace.value(node) for node in sorted({self.output, self.probabilities or self.output}))
        return [np.moveaxis(end, len(lead), -2).reshape(*lead, -1, count) for end in ends]

    def variances(self, logits: Array, covariances: Array, seed: int) -> Array:
        """Return those of each, (1 or 2, N, V'), from draws of logits (N, V) with covariances (N, V, V)."""
        sizes, axes = np.linalg.eigh(np.nan_to_num(covariances))
        roots, normals = axes * np.sqrt(sizes.clip(min=0))[:, None], _normals(logits.shape[1], seed)
        parts = [
            [end.var(-1) for end in self(roots[some] @ normals + logits[some, :, None])]
            for some in tiles(0, len(logits), Compute.batch_values // 4 // normals.size)
        ]
        found = np.concatenate(parts, axis=1)
        with_leader = np.take_along_axis(covariances, self._leaders(logits)[..., None], -1)[..., 0]
        return self.with_rare_changes(found, logits, np.diagonal(covariances, axis1=1, axis2=2), with_leader)

    def with_rare_changes(
        self, found: Array, logits: Array, variances: Array, with_leader: Array | float
    ) -> Array:
        """Return sampled variances (1 or 2, N, V), raised for changes of class too rare to draw.

        A class that overtakes the likeliest one moves both probabilities by about 1, and so adds its chance
        to both variances. `with_leader` is each logit's covariance with the likeliest one's.
        """
        if self.link is None:
            return found
        margins, leaders = np.abs(logits), self._leaders(logits)
        if self.link == "softmax":
            margins = np.take_along_axis(logits, leaders, -1) - logits
            variances = variances + np.take_along_axis(variances, leaders, -1) - 2 * with_leader
        with np.errstate(all="ignore"):
            z = (margins + 1) / np.sqrt(variances)  # the square of a sigmoid is half-way up near 1
            chances = np.where(
                z > _RARE, np.exp(-z * z / 2) / np.sqrt(2 * np.pi) / (z + 1 / z), 0
            )  # Mills's ratio
        if self.link == "softmax":
            np.add.at(chances, (np.arange(len(logits))[:, None], leaders), chances.copy())
        return np.concatenate([found[:-1], np.maximum(found[-1:], chances)]) if self.probabilities else found

    def _leaders(self, logits: Array) -> Array:
        """Return for each of the logits (N, V) the place of the largest at its position."""
        channels = self.tail.nodes[self.tail.inputs[0]].shape[0] if self.link else 1
        largest = logits.reshape(len(logits), -1, channels).argmax(-1)
        return np.repeat(largest + np.arange(0, logits.shape[1], channels), channels, axis=1)


def probit(logits: Array, variances: Array) -> Array:
    """Return the logits whose sigmoid or softmax stands for the mean of those of N(logits, variances)."""
    return logits / np.sqrt(1 + np.pi / 8 * variances)


@cache
def _normals(size: int, seed: int) -> Array:
    """Return (size, LOGIT_DRAWS) in mirrored pairs. Where there are enough, their covariance is exactly I."""
    half = np.random.default_rng(seed).standard_normal((LOGIT_DRAWS // 2, size))
    half = np.linalg.qr(half).Q * np.sqrt(len(half)) if size <= len(half) else half
    return np.hstack([half.T, -half.T])
