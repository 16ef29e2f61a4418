"""Finds the stack of dense layers that ensemble learning works on, or says why there is none.

It goes by the lowered graph, where Dropout has vanished and an Activation layer is like any activation.
Whatever comes before the first trainable weights is a fixed function of the data, and may be any graph.
"""

from collections.abc import Sequence
from dataclasses import replace

from hesscli.arrays import Array
from hesscli.engine.evaluation import predict
from hesscli.engine.objective import Objective
from hesscli.errors import UnsupportedError
from hesscli.network.graph import Graph, Network, NetworkOutput, to_stored
from hesscli.network.ops.base import Elementwise
from hesscli.network.ops.linear import Scale
from hesscli.network.ops.softmax import Normalized
from hesscli.network.ops.weights import Affine


class NotAStackError(UnsupportedError):
    """Ensemble learning does not apply. The message says why."""


def regression_stack(objective: Objective) -> Graph:
    """Return the ops from the first trainable layer to the output, as a graph with one input."""
    network = objective.network
    if len(network.outputs) > 1:
        raise NotAStackError(
            f"the model has {len(network.outputs)} output layers, so it is not a stack of dense layers"
        )
    (spec,), (loss,) = objective.losses, objective.chosen_losses.values()
    if spec is not None and loss.formula.noise != "gaussian":
        raise NotAStackError(
            f"it assumes constant Gaussian noise, which means squared error, and the loss is {spec.name}"
        )

    graph = network.graph
    uncertain = graph.downstream(graph.use_steps)
    steps: list[int] = []
    node = network.outputs[0].node
    while node in uncertain:
        if fault := _fault(graph, node):
            raise NotAStackError(f"{graph.nodes[node].layer} {fault}")
        steps.append(node)
        (node,) = graph.nodes[node].inputs
    if not steps:
        raise NotAStackError("the output depends on no trainable weight")
    if network.outputs[0].mask is not None:
        raise NotAStackError("the output is masked")
    return Graph(graph.nodes, graph.matrices, (node,), tuple(reversed(steps)))


def stack_inputs(network: Network, stack: Graph, inputs: Sequence[Array]) -> Array:
    """Return what the stack reads for these rows of the model's inputs: (features, N)."""
    (node,) = stack.inputs
    if node in network.graph.inputs:
        return to_stored(inputs[network.graph.inputs.index(node)])
    features = NetworkOutput("features", (stack.size(node),), node)
    return to_stored(predict(replace(network, outputs=(features,)), inputs)[0])


def _fault(graph: Graph, step: int) -> str | None:
    node = graph.nodes[step]
    if len(node.inputs) > 1:
        return "merges several inputs, so the model is not a stack of dense layers"
    if isinstance(node.op, Normalized):
        return "applies a softmax, which couples its units"
    if not isinstance(node.op, Affine | Elementwise | Scale):
        return "is neither a dense layer nor an elementwise activation"
    if len(node.shape) > 1:
        return "works on a sequence or an image, not on one vector per row"
    if isinstance(node.op, Affine) and len(graph.uses.get(node.op.matrix, ())) > 1:
        return "uses its weights more than once"
    if isinstance(node.op, Affine) and node.op.matrix in graph.tied:
        return "has weights that are tied or partly frozen"
    return None
