"""Arithmetic on tensors, which Keras records as layers without weights in three different ways."""

from typing import Any, NamedTuple

from hesscli.errors import UnsupportedError
from hesscli.loaders.json_values import constant_array, typed
from hesscli.loaders.keras.layer_config import read_layer
from hesscli.loaders.keras.nodes import Node, read_nodes
from hesscli.loaders.keras.serialized import Config, class_and_config
from hesscli.loaders.keras.writer import Writer
from hesscli.network.layers import KINDS
from hesscli.network.records import Layer

# The graph operations of TensorFlow 1.13 to 2.3 whose operands are those of a later `tf.` function.
_GRAPH_OPERATIONS = {
    "Add": "math.add",
    "AddV2": "math.add",
    "Sub": "math.subtract",
    "Mul": "math.multiply",
    "RealDiv": "math.truediv",
    "Neg": "math.negative",
    "Abs": "math.abs",
    "Square": "math.square",
    "Sqrt": "math.sqrt",
    "Exp": "math.exp",
    "Log": "math.log",
    "Pow": "math.pow",
    "Maximum": "math.maximum",
    "Minimum": "math.minimum",
    "Tanh": "math.tanh",
    "Sigmoid": "math.sigmoid",
    "Relu": "nn.relu",
    "Softmax": "nn.softmax",
    "Sum": "math.reduce_sum",
    "Mean": "math.reduce_mean",
    "Max": "math.reduce_max",
    "ExpandDims": "expand_dims",
    "Reshape": "reshape",
    "Transpose": "compat.v1.transpose",
    "ConcatV2": "concat",
}


class Operation(NamedTuple):
    layer: Layer
    nodes: list[Node]


def read_operation(name: str, entry: Config, writer: Writer) -> Operation | None:
    """None if the entry is a layer or a model."""
    class_name, what = entry["class_name"], f"layer {name!r}"
    in_keras_2 = class_name in ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")
    if not (in_keras_2 or (writer.keras_3 and _is_keras_3_operation(entry))):
        return None
    config = class_and_config(entry, what)[1]
    nodes = read_nodes(entry.get("inbound_nodes"), what, is_operation=True)
    if not in_keras_2:
        kind = f"ops.{class_name}"
    elif class_name == "TensorFlowOpLayer":
        definition = typed(config.get("node_def"), dict, f"the node_def of {what}")
        operation = str(definition.get("op"))
        kind = f"tf.{_GRAPH_OPERATIONS.get(operation, operation)}"
        nodes = [_graph_node(node, definition, config.get("constants", {}), what) for node in nodes]
    else:
        kind = f"tf.{config.get('function')}"
    if kind not in KINDS:
        raise UnsupportedError(
            f"{what} is the tensor operation {kind!r}, which hesscli does not read; see docs/layers.md"
        )
    return Operation(read_layer(name, kind, {} if in_keras_2 else config, writer), nodes)


def _is_keras_3_operation(entry: Config) -> bool:
    """HDF5 names no modules, but there the Add layer has a `trainable` flag and the addition has none."""
    if "module" in entry:
        return str(entry["module"]).startswith(("keras.src.ops", "keras.ops"))
    config = entry.get("config")
    return f"ops.{entry['class_name']}" in KINDS and isinstance(config, dict) and "trainable" not in config


def _graph_node(node: Node, definition: Config, constants: Any, what: str) -> Node:
    """The tensors are stored apart from the constant operands, which are keyed by their positions."""
    constants = typed(constants, dict, f"the constants of {what}")
    tensors = [
        x for argument in node.arguments for x in (argument if isinstance(argument, list) else [argument])
    ]
    operands = []
    for position in range(len(tensors) + len(constants)):
        if str(position) in constants or not tensors:
            operands.append(constant_array(constants.get(str(position)), f"a constant of {what}").tolist())
        else:
            operands.append(tensors.pop(0))
    if definition.get("op") == "ConcatV2" and operands:
        operands = [operands[:-1], operands[-1]]
    keep = typed(definition.get("attr", {}), dict, f"the attr of {what}").get("keep_dims")
    return Node(operands, {"keepdims": True} if keep == {"b": True} else {})
