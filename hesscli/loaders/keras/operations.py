"""Arithmetic on tensors, which Keras records as layers without weights in three different ways."""

from typing import Any

from hesscli.errors import UnsupportedError
from hesscli.loaders.json_values import constant_array, malformed, typed
from hesscli.loaders.keras.layer_config import read_layer
from hesscli.loaders.keras.layers import KINDS
from hesscli.loaders.keras.options import listed
from hesscli.loaders.keras.serialized import Config, InboundNode, class_and_config, read_nodes
from hesscli.loaders.keras.tree import Leaf, Member
from hesscli.loaders.keras.writer import Writer

# The graph operations that tf.keras recorded up to TensorFlow 2.3: the function that later versions record
# for each, and its keywords for the operands after the first.
_GRAPH_OPERATIONS = {
    **{op: (f"math.{op.lower()}",) for op in ("Abs", "Square", "Sqrt", "Exp", "Log", "Tanh", "Sigmoid")},
    **{op: (f"math.{op.lower()}", "y") for op in ("Add", "Pow", "Maximum", "Minimum")},
    **{op: (f"math.reduce_{op.lower()}", "axis") for op in ("Sum", "Mean", "Max", "Min")},
    "AddV2": ("math.add", "y"),
    "Sub": ("math.subtract", "y"),
    "Mul": ("math.multiply", "y"),
    "RealDiv": ("math.truediv", "y"),
    "Neg": ("math.negative",),
    "Relu": ("nn.relu",),
    "Softmax": ("nn.softmax",),
    "ExpandDims": ("expand_dims", "axis"),
    "Reshape": ("reshape", "shape"),
    "Transpose": ("compat.v1.transpose", "perm"),
    "ConcatV2": ("concat", "axis"),
}


def read_operation(name: str, entry: Config, writer: Writer) -> Member | None:
    """Return the member for a bare operation, or None if the entry is a layer or a model."""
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
        op = str(definition.get("op"))
        function, *names = _GRAPH_OPERATIONS.get(op, (f"raw_ops.{op}",))
        kind = f"tf.{function}"
        if kind in KINDS:
            constants = config.get("constants", {})
            nodes = [_graph_node(node, definition, constants, names, what) for node in nodes]
    else:
        kind = f"tf.{config.get('function')}"
    if kind not in KINDS:
        raise UnsupportedError(
            f"{what} is the tensor operation {kind!r}, which hesscli does not read; see docs/layers.md"
        )
    layer = read_layer(name, kind, {} if in_keras_2 else config, writer)
    return Member(name, class_name, Leaf(layer, name), nodes)


def _is_keras_3_operation(entry: Config) -> bool:
    """Return whether it is one. HDF5 names no modules, but there only a layer has a `trainable` flag."""
    if "module" in entry:
        return str(entry["module"]).startswith(("keras.src.ops", "keras.ops"))
    config = entry.get("config")
    return f"ops.{entry['class_name']}" in KINDS and isinstance(config, dict) and "trainable" not in config


def _graph_node(
    node: InboundNode, definition: Config, constants: Any, names: list[str], what: str
) -> InboundNode:
    """Return the call with its constant operands, which are stored apart and keyed by their positions."""
    constants = typed(constants, dict, f"the constants of {what}")
    tensors = [x for argument in node.arguments for x in listed(argument)]
    operands = []
    for position in range(len(tensors) + len(constants)):
        if str(position) in constants or not tensors:
            operands.append(constant_array(constants.get(str(position)), f"a constant of {what}").tolist())
        else:
            operands.append(tensors.pop(0))
    if definition.get("op") == "ConcatV2" and operands:
        operands = [operands[:-1], operands[-1]]
    if len(operands) != 1 + len(names):
        raise malformed(len(operands), str(1 + len(names)), f"the number of operands of {what}")
    keywords = dict(zip(names, operands[1:], strict=True))
    if typed(definition.get("attr", {}), dict, f"the attr of {what}").get("keep_dims") == {"b": True}:
        keywords["keepdims"] = True
    return InboundNode(operands[:1], keywords)
