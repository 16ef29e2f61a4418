"""How far a network's outputs have moved from those that it gave at first, as an objective of its own.

    D(w) = sum_n u_n d(a(x_n, w), a(x_n, w0))

For a cross-entropy of logits, d is that of the two softened distributions (Hinton, Vinyals and Dean, 2015),
and for any other loss it is the squared error. Rows and steps keep their weights u. D reads no label, and is
least at w0. Its Gauss-Newton matrix is never zero or indefinite, as that of an absolute error or a hinge is.
"""

from dataclasses import replace

import numpy as np

from hesscli import threads
from hesscli.engine.objective import Objective
from hesscli.engine.optimised.replay import direct_shard
from hesscli.network import losses
from hesscli.network.activations import sigmoid
from hesscli.network.graph import Graph, NetworkOutput, Node
from hesscli.network.ops.linear import Scale
from hesscli.network.ops.softmax import softmax
from hesscli.network.records import Dataset, LossSpec

# At 1, a confident classifier has curvature on only a few rows. From 2 to 3, pruned networks did about alike.
_TEMPERATURE = 2.0


def distillation(objective: Objective) -> Objective:
    """Return D on the objective's rows, with its weights as w0. It holds the outputs of every row."""
    graph, direct = objective.shard.graph, direct_shard(objective.shard)
    by_chunk = threads.parallel_map(direct.term_states, *direct.split)
    outputs, specs, targets, weights = [], [], [], {}
    for place, (index, loss) in enumerate(objective.chosen_losses.items()):
        states, output = [chunk[place] for chunk in by_chunk], objective.network.outputs[index]
        target = np.concatenate([state.prediction for state in states], -1)  # (K, positions..., N)
        weight = np.concatenate([np.broadcast_to(s.weight, s.prediction.shape[1:]) for s in states], -1)
        formula, node, noise = losses.without_options("mse"), loss.node, loss.formula.noise
        if noise in ("categorical", "bernoulli") and (loss.from_logits or node != output.node):
            graph, node = _with_softened(graph, node), len(graph.nodes)
            logits, weight = target / _TEMPERATURE, weight * _TEMPERATURE**2
            if noise == "categorical":
                formula, target = losses.SoftmaxCrossEntropy(), softmax(logits, -logits.ndim)
            else:
                formula, target = losses.sigmoid_cross_entropy(), sigmoid(logits)
        targets.append(target.swapaxes(0, -1))
        outputs.append(NetworkOutput(output.name, targets[-1].shape[1:], node))
        specs.append(LossSpec(formula, reduction="sum"))
        weights[place] = np.abs(np.moveaxis(weight, -1, 0))
    network = replace(objective.network, graph=graph, outputs=tuple(outputs))
    data = Dataset(objective.data.inputs, tuple(targets), sample_weights=weights)
    return Objective(network, data, tuple(specs), compute=objective.compute).without_penalties()


def _with_softened(graph: Graph, logits: int) -> Graph:
    """Return the graph with one more node: the logits over the temperature."""
    node = Node(Scale(np.array([1 / _TEMPERATURE]), None), (logits,), graph.nodes[logits].shape)
    return Graph((*graph.nodes, node), graph.matrices, graph.inputs, (*graph.steps, len(graph.nodes)))
