"""The objective as a function of one layer's weights, whose Hessian is that layer's diagonal block."""

from dataclasses import replace

from hesscli.arrays import Array
from hesscli.engine.objective import Objective
from hesscli.network.graph import Graph, WeightMatrix, WeightPenalty
from hesscli.network.layout import Layout


def restricted(objective: Objective, layer: str) -> Objective:
    """Freeze the other layers, so that derivative passes skip all that lies before this one.

    The frozen weights' penalty, a constant, is left out of the loss.
    """
    network = objective.network
    graph, span = network.graph, network.layout.layer_spans()[layer]
    matrices = tuple(_within(matrix, span, network.weights) for matrix in graph.matrices)
    network = replace(
        network,
        graph=Graph(graph.nodes, matrices, graph.inputs, graph.steps),
        layout=Layout.of((t.layer, t.name, t.shape) for t in network.layout.tensors if t.layer == layer),
        weights=network.weights[span],
        penalty=WeightPenalty(network.penalty.l1[span], network.penalty.l2[span]),
    )
    return replace(objective, network=network)


def _within(matrix: WeightMatrix, span: slice, weights: Array) -> WeightMatrix:
    if matrix.positions is not None and span.start <= matrix.positions.flat[0] < span.stop:
        return WeightMatrix(matrix.positions - span.start)
    return WeightMatrix(None, matrix.values(weights))
