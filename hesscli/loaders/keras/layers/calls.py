"""Applies a layer to the arguments of one call, after checking that they are the ones that it takes."""

import inspect
import reprlib
from collections.abc import Mapping, Sequence
from functools import cache, partial
from types import UnionType
from typing import Any, get_args, get_origin

from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.keras.layers.activation import activate
from hesscli.loaders.keras.layers.axes import require_rank
from hesscli.loaders.keras.layers.masks import any_along, passes_masks_on, with_given_mask
from hesscli.loaders.keras.layers.registry import KINDS, BoundLayer, layer_kind
from hesscli.loaders.keras.options import is_integer, listed
from hesscli.network.builder import Builder
from hesscli.network.compositions import stack, take
from hesscli.network.records import find_all, map_all
from hesscli.network.tensor import MAX_AXES, ShapeError, Tensor

_signature = cache(inspect.signature)


def apply_layer(
    builder: Builder, layer: BoundLayer, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> list[Tensor]:
    """Return the call's outputs. The keywords `mask` and `time_distributed` serve every kind."""
    lower = KINDS[layer.kind].lower
    keywords = {name: value for name, value in keywords.items() if any(v is not None for v in listed(value))}
    depth = keywords.pop("time_distributed", 0)
    if not is_integer(depth, least=0) or depth > MAX_AXES:
        raise InputError("time_distributed must count the wrappers around the layer")
    if "mask" in keywords and arguments and (depth or "mask" not in _signature(lower).parameters):
        arguments = [_under_mask(builder, arguments[0], keywords.pop("mask")), *arguments[1:]]
    if depth:
        return _over_time(builder, layer, arguments, {**keywords, "time_distributed": depth - 1})
    try:
        bound = _signature(lower).bind(builder, layer, *arguments, **keywords)
    except TypeError as error:
        raise UnsupportedError(f"it is called in a way that hesscli does not read ({error})") from None
    for name, value in bound.arguments.items():
        if not _suits(value, bound.signature.parameters[name].annotation):
            raise InputError(f"its argument {name!r} cannot be {_described(value)}")
    if "data_format" in layer.options:
        return [_in_data_format(*bound.args)]
    return listed(lower(*bound.args, **bound.kwargs))


def _in_data_format(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    """Return the output of a layer with a `data_format`, whose own function sees the channels last."""
    if layer.kind != "Flatten":
        require_rank(x, layer.rank + 1)
    is_first = layer["data_format"] == "channels_first" and len(x.shape) > 1
    if is_first:
        x = builder.arranged(builder.transpose(x, [*range(1, len(x.shape)), 0])).masked_by(x.mask)
    (y,) = listed(KINDS[layer.kind].lower(builder, layer, x))
    y = builder.transpose(y, [len(y.shape) - 1, *range(len(y.shape) - 1)]) if is_first else y.masked_by(None)
    return activate(builder, layer, y) if "activation" in layer.options else y


def _suits(value: Any, annotation: Any) -> bool:
    if isinstance(annotation, UnionType):
        return any(_suits(value, alternative) for alternative in get_args(annotation))
    if get_origin(annotation) is list:
        return (
            isinstance(value, list) and bool(value) and all(_suits(v, *get_args(annotation)) for v in value)
        )
    return annotation is Any or isinstance(value, annotation)


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return "a single tensor"
    return f"this list of {len(value)}" if isinstance(value, list) else " ".join(reprlib.repr(value).split())


def _under_mask(builder: Builder, inputs: Any, masks: Any) -> Any:
    """Return the first argument, a tensor or a list of them, under the masks that the call was given."""
    tensors, masks = listed(inputs), listed(masks)
    if not (
        _suits(tensors, list[Tensor]) and _suits(masks, list[Tensor | None]) and len(masks) <= len(tensors)
    ):
        raise InputError("its masks do not match its inputs")
    for index, mask in enumerate(masks):
        tensors[index] = with_given_mask(builder, tensors[index], mask)
    return tensors if isinstance(inputs, list) else tensors[0]


def _over_time(
    builder: Builder, layer: BoundLayer, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> list[Tensor]:
    """Return TimeDistributed's outputs: those of the layer at each step of its inputs' first axis."""
    tensors = find_all([arguments, keywords], Tensor)
    if len({x.shape[:1] for x in tensors}) != 1 or not tensors[0].shape:
        raise ShapeError("TimeDistributed needs inputs with one number of steps")
    if KINDS[layer.kind].positionwise and layer.options.get("axis", -1) == -1 and len(tensors[0].shape) > 1:
        outputs = apply_layer(builder, layer, arguments, keywords)
    else:
        steps = [
            apply_layer(builder, layer, *map_all([arguments, keywords], Tensor, partial(_at, builder, time)))
            for time in range(tensors[0].shape[0])
        ]
        outputs = [_stacked(builder, parts, tensors[0].mask) for parts in zip(*steps, strict=True)]
    # A mask within each step belongs to a nested model, and goes on to its next layer.
    outputs = [y if passes_masks_on(layer) or len(y.shape) > 2 else y.masked_by(None) for y in outputs]
    return [y.with_logits(None) for y in outputs]


def _at(builder: Builder, time: int, x: Tensor) -> Tensor:
    mask = take(builder, x.mask, 0, time) if x.mask is not None and len(x.shape) > 1 else None
    return take(builder, x, 0, time).masked_by(mask)


def _stacked(builder: Builder, steps: Sequence[Tensor], input_mask: Tensor | None) -> Tensor:
    """Return the steps as one tensor, under their own masks or else where any part of the input counts."""
    y = stack(builder, steps)
    if masks := [step.mask for step in steps if step.mask is not None]:
        return y.masked_by(stack(builder, masks))
    if input_mask is None or len(y.shape) != 2:
        return y
    counted = any_along(builder, input_mask, range(1, len(input_mask.shape)))
    return y.masked_by(builder.reshape(counted, (y.shape[0], 1)))


# The TensorFlow functions that Keras 2 records as layers, each read as the like operation of Keras 3.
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
def tensorflow_function(builder: Builder, layer: BoundLayer, first: Any, **keywords: Any) -> list[Tensor]:
    kind = f"ops.{_OPERATIONS[layer.kind]}"
    if keywords.get("data_format") == "NHWC":  # a bias along the last axis, as an addition broadcasts it
        del keywords["data_format"]
    # A switch that is off, such as `transpose_b=False`, is the function's default.
    given = {
        _KEYWORDS.get(k, k): value for k, value in keywords.items() if k != "name" and value is not False
    }
    options = {name: given.pop(name) for name in KINDS[kind].options if name in given}
    return apply_layer(builder, layer.as_kind(kind, options), [first], given)
