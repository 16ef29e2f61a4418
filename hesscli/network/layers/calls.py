"""Applies a layer to the arguments of one call, after checking that they are the ones that it takes."""

import inspect
import reprlib
from collections.abc import Mapping, Sequence
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin

from hesscli.errors import InputError, UnsupportedError
from hesscli.network.builder import Builder, ShapeError, Tensor
from hesscli.network.layers.limits import MOST_AXES
from hesscli.network.layers.masks import any_along, passes_masks_on, with_given_mask
from hesscli.network.layers.options import is_integer, listed
from hesscli.network.layers.registry import KINDS, BoundLayer
from hesscli.network.layers.tensors import stack, take

_signature = cache(inspect.signature)


def apply_layer(
    graph: Builder, layer: BoundLayer, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> list[Tensor]:
    """The call's outputs. The keywords `mask` and `time_distributed` serve every kind."""
    lower = KINDS[layer.kind].lower
    keywords = {name: value for name, value in keywords.items() if any(v is not None for v in listed(value))}
    depth = keywords.pop("time_distributed", 0)
    if not is_integer(depth, least=0) or depth > MOST_AXES:
        raise InputError("time_distributed must count the wrappers around the layer")
    if "mask" in keywords and arguments and (depth or "mask" not in _signature(lower).parameters):
        arguments = [_under_mask(graph, arguments[0], keywords.pop("mask")), *arguments[1:]]
    if depth:
        return _over_time(graph, layer, arguments, {**keywords, "time_distributed": depth - 1})
    try:
        bound = _signature(lower).bind(graph, layer, *arguments, **keywords)
    except TypeError as error:
        raise UnsupportedError(f"it is called in a way that hesscli does not read ({error})") from None
    for name, value in bound.arguments.items():
        if not _suits(value, bound.signature.parameters[name].annotation):
            raise InputError(f"its argument {name!r} cannot be {_described(value)}")
    return listed(lower(*bound.args, **bound.kwargs))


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


def _under_mask(graph: Builder, inputs: Any, masks: Any) -> Any:
    """The first argument, a tensor or a list of them, under the masks that the call was given."""
    tensors, masks = listed(inputs), listed(masks)
    if not (
        _suits(tensors, list[Tensor]) and _suits(masks, list[Tensor | None]) and len(masks) <= len(tensors)
    ):
        raise InputError("its masks do not match its inputs")
    for index, mask in enumerate(masks):
        tensors[index] = with_given_mask(graph, tensors[index], mask)
    return tensors if isinstance(inputs, list) else tensors[0]


def _over_time(
    graph: Builder, layer: BoundLayer, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> list[Tensor]:
    """TimeDistributed: the same layer at each step of its inputs' first axis."""
    tensors = [
        x for value in (*arguments, *keywords.values()) for x in listed(value) if isinstance(x, Tensor)
    ]
    if len({x.shape[:1] for x in tensors}) != 1 or not tensors[0].shape:
        raise ShapeError("TimeDistributed needs inputs with one number of steps")
    if KINDS[layer.kind].positionwise and layer.options.get("axis", -1) == -1 and len(tensors[0].shape) > 1:
        outputs = apply_layer(graph, layer, arguments, keywords)
    else:
        steps = [
            apply_layer(
                graph,
                layer,
                [_at_step(graph, value, time) for value in arguments],
                {name: _at_step(graph, value, time) for name, value in keywords.items()},
            )
            for time in range(tensors[0].shape[0])
        ]
        outputs = [_stacked(graph, parts, tensors[0].mask) for parts in zip(*steps, strict=True)]
    # A mask within each step belongs to a nested model, and goes on to its next layer.
    return [y if passes_masks_on(layer) or len(y.shape) > 2 else y.masked_by(None) for y in outputs]


def _at_step(graph: Builder, value: Any, time: int) -> Any:
    if isinstance(value, list):
        return [_at_step(graph, item, time) for item in value]
    if not isinstance(value, Tensor):
        return value
    mask = take(graph, value.mask, 0, time) if value.mask is not None and len(value.shape) > 1 else None
    return take(graph, value, 0, time).masked_by(mask)


def _stacked(graph: Builder, steps: Sequence[Tensor], input_mask: Tensor | None) -> Tensor:
    """A step counts as the inner layer says or, if that returns no mask, when any part of its input does."""
    y = stack(graph, steps)
    if masks := [step.mask for step in steps if step.mask is not None]:
        return y.masked_by(stack(graph, masks))
    if input_mask is None or len(y.shape) != 2:
        return y
    counted = any_along(graph, input_mask, range(1, len(input_mask.shape)))
    return y.masked_by(graph.reshape(counted, (y.shape[0], 1)))
