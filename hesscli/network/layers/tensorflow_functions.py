"""The TensorFlow functions that Keras 2 records as layers, each read as the like operation of Keras 3."""

from typing import Any

from hesscli.network.builder import Builder, Tensor
from hesscli.network.layers.calls import apply_layer
from hesscli.network.layers.registry import KINDS, BoundLayer, layer_kind

_OPERATIONS = {
    "tf.__operators__.add": "Add",
    "tf.__operators__.getitem": "GetItem",
    "tf.math.truediv": "Divide",
    "tf.math.abs": "Absolute",
    "tf.math.pow": "Power",
    "tf.math.reduce_sum": "Sum",
    "tf.math.reduce_mean": "Mean",
    "tf.math.reduce_max": "Max",
    "tf.math.reduce_min": "Min",
    "tf.linalg.matmul": "Matmul",
    "tf.clip_by_value": "Clip",
    "tf.concat": "Concatenate",
    "tf.compat.v1.transpose": "Transpose",
    "tf.compat.v1.squeeze": "Squeeze",
    "tf.nn.bias_add": "Add",
    "tf.nn.relu": "Relu",
    "tf.nn.softmax": "Softmax",
} | {
    f"{module}.{name}": name.title().replace("_", "")
    for module, names in {
        "tf": ("cast", "reshape", "expand_dims", "stack"),
        "tf.math": (
            *("add", "subtract", "multiply", "negative", "maximum", "minimum", "square"),
            *("sqrt", "exp", "log", "tanh", "sigmoid", "equal", "not_equal", "greater", "less"),
        ),
    }.items()
    for name in names
}
_KEYWORDS = {
    "y": "x2",
    "b": "x2",
    "bias": "x2",
    "slice_spec": "key",
    "shape": "newshape",
    "perm": "axes",
    "clip_value_min": "x_min",
    "clip_value_max": "x_max",
}


@layer_kind(*_OPERATIONS)
def tensorflow_function(graph: Builder, layer: BoundLayer, first: Any, **keywords: Any) -> list[Tensor]:
    kind = f"ops.{_OPERATIONS[layer.kind]}"
    if keywords.get("data_format") == "NHWC":  # a bias along the last axis, as an addition broadcasts it
        del keywords["data_format"]
    # A switch that is off, such as `transpose_b=False`, is the function's default.
    given = {
        _KEYWORDS.get(k, k): value for k, value in keywords.items() if k != "name" and value is not False
    }
    options = {name: given.pop(name) for name in KINDS[kind].options if name in given}
    return apply_layer(graph, layer.as_kind(kind, options), [first], given)
