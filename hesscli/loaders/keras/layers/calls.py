"""Applies a layer to the arguments of one call, after checking that they are the ones that it takes."""

import inspect
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from types import UnionType
from typing import Any, get_args, get_origin

from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.keras.layers.activation import activate
from hesscli.loaders.keras.layers.axes import require_rank
from hesscli.loaders.keras.layers.masks import with_given_mask
from hesscli.loaders.keras.layers.nesting import leaving_steps, with_mask_over_steps
from hesscli.loaders.keras.layers.registry import KINDS, BoundLayer, layer_kind
from hesscli.loaders.keras.options import is_integer, listed
from hesscli.network.builder import Builder
from hesscli.network.compositions import scale_and_shift, stack, take
from hesscli.network.records import find_all, map_all
from hesscli.network.tensor import MAX_AXES, ShapeError, Tensor

_signature = cache(inspect.signature)


def apply_layer(
    builder: Builder, layer: BoundLayer, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> list[Tensor]:
    """Return the call's outputs. Every kind takes the keyword `mask`, and these.

    time_distributed  The count of TimeDistributed wrappers around the layer.
    drops_step_masks  Whether they drop a mask that the layer makes within the steps, as Keras 3's do.
    within_steps      The count of those around the models that hold it, which leave its masks alone.
    """
    lower = KINDS[layer.kind].lower
    keywords = {name: value for name, value in keywords.items() if any(v is not None for v in listed(value))}
    for name, unwrap in (("within_steps", _at_each_step), ("time_distributed", _time_distributed)):
        if not is_integer(depth := keywords.pop(name, 0), least=0) or depth > MAX_AXES:
            raise InputError(f"{name} must count the wrappers around the layer")
        if depth:
            return unwrap(builder, layer, arguments, {**keywords, name: depth - 1})
    keywords.pop("drops_step_masks", None)
    if "mask" in keywords and arguments and "mask" not in _signature(lower).parameters:
        arguments = [_under_mask(builder, arguments[0], keywords.pop("mask")), *arguments[1:]]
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
    if (
        is_first
        and layer.options.get("adds_by_size")
        and "bias" in layer.positions
        and y.shape[-2] == y.shape[-1]
    ):
        y = _with_bias_along_the_width(builder, layer, x)
    y = builder.transpose(y, [len(y.shape) - 1, *range(len(y.shape) - 1)]) if is_first else y.masked_by(None)
    return activate(builder, layer, y) if "activation" in layer.options else y


def _with_bias_along_the_width(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    """Return a convolution as Keras 3.7 to 3.15 do it on TensorFlow, if it is as wide as it has filters."""
    kernels = {name: positions for name, positions in layer.positions.items() if name != "bias"}
    (y,) = listed(KINDS[layer.kind].lower(builder, replace(layer, positions=kernels), x))
    return scale_and_shift(builder, y, [len(y.shape) - 2], None, layer.positions["bias"])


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


def _time_distributed(
    builder: Builder, layer: BoundLayer, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> list[Tensor]:
    """Return the outputs of the layer in a TimeDistributed, under the masks that the wrapper gives them."""
    keywords = dict(keywords)
    if (mask := keywords.pop("mask", None)) is not None:
        x = next(iter(arguments), None)
        if not (isinstance(x, Tensor) and isinstance(mask, Tensor)):
            raise UnsupportedError("hesscli gives a mask to TimeDistributed only with a single input")
        arguments = [with_mask_over_steps(builder, x, mask, 1), *arguments[1:]]
    outputs = _at_each_step(builder, layer, arguments, keywords)
    x = find_all([arguments, keywords], Tensor)[0]
    # A native file may spell a nested model as a run of such calls, so a mask within the steps goes on.
    return [
        y
        if y.mask and len(y.shape) > 2 and not keywords.get("drops_step_masks")
        else leaving_steps(builder, layer, x, y)
        for y in outputs
    ]


def _at_each_step(
    builder: Builder, layer: BoundLayer, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> list[Tensor]:
    """Return the layer's outputs at each step of its inputs' first axis, stacked with their masks."""
    tensors = find_all([arguments, keywords], Tensor)
    if len({x.shape[:1] for x in tensors}) != 1 or not tensors[0].shape:
        raise ShapeError("TimeDistributed needs inputs with one number of steps")
    if KINDS[layer.kind].positionwise and layer.options.get("axis", -1) == -1 and len(tensors[0].shape) > 1:
        return [y.with_logits(None) for y in apply_layer(builder, layer, arguments, keywords)]
    steps = [
        apply_layer(builder, layer, *map_all([arguments, keywords], Tensor, partial(_at, builder, time)))
        for time in range(tensors[0].shape[0])
    ]
    return [_stacked(builder, parts) for parts in zip(*steps, strict=True)]


def _at(builder: Builder, time: int, x: Tensor) -> Tensor:
    mask = take(builder, x.mask, 0, time) if x.mask is not None and len(x.shape) > 1 else None
    return take(builder, x, 0, time).masked_by(mask)


def _stacked(builder: Builder, steps: Sequence[Tensor]) -> Tensor:
    masks = [step.mask for step in steps if step.mask is not None]
    return stack(builder, steps).masked_by(stack(builder, masks) if masks else None)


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
