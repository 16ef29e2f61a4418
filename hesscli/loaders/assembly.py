"""The last step of every model loader: put the calls in order, and refuse records that do not hold together."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from math import prod
from typing import Any

import numpy as np

from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders import limits
from hesscli.loaders.json_values import flag, malformed, number, typed
from hesscli.network.layers import weight_names
from hesscli.network.loss_choice import OPTIONS, canonical_name
from hesscli.network.records import Call, Input, Layer, LossSpec, Model, Reduction, Ref


def assembled(model: Model) -> Model:
    """The model with each call after those that it reads."""
    limits.check_count(max(len(model.layers), len(model.calls)), limits.MAX_LAYERS, "layers in one model")
    if not (model.inputs and model.outputs):
        raise InputError("the model has no inputs or no outputs")
    _check_names("layers", [layer.name for layer in model.layers])
    _check_names("inputs or layers", [x.name for x in model.inputs] + [call.name for call in model.calls])
    _check_names("outputs", [output.name for output in model.outputs])
    for layer in model.layers:
        _check_weights(layer)
    return replace(model, calls=_in_order(model))


def checked_input(name: str, shape: Any) -> Input:
    what = f"the shape of input {name!r}"
    sizes = typed(shape, list, what)
    if not all(size is None or (type(size) is int and size > 0) for size in sizes):
        raise malformed(shape, "a list of positive sizes", what)
    limits.check_count(len(sizes), limits.MAX_RANK, f"axes in input {name!r}")
    values = prod(size or 1 for size in sizes)
    limits.check_count(values, limits.MAX_INPUT_VALUES, f"values in one sample of input {name!r}")
    return Input(name, tuple(sizes))


def checked_loss(name: Any, options: Mapping[str, Any], weight: Any, reduction: Any) -> LossSpec:
    name = canonical_name(typed(name, str, "the loss"))
    checked: dict[str, Any] = {}
    for option, value in options.items():
        if option not in OPTIONS.get(name, {}):
            raise UnsupportedError(f"the loss {name} has the option {option!r}, which hesscli does not know")
        read = number if isinstance(OPTIONS[name][option], float) else flag
        checked[option] = read(value, f"the loss's {option}")
    if not (0 <= checked.get("label_smoothing", 0) <= 1 and checked.get("delta", 1) > 0):
        raise InputError("a loss's label_smoothing must be from 0 to 1, and its delta positive")
    reduction = None if reduction is None else checked_reduction(reduction, "the loss's reduction")
    return LossSpec(name, checked, number(weight, "the loss's weight"), reduction)


def checked_reduction(value: Any, what: str) -> Reduction:
    if value not in ("mean", "sum"):
        raise malformed(value, "mean or sum", what)
    return value


def map_refs(argument: Any, change: Callable[[Ref], Any]) -> Any:
    """A call's argument with each tensor in it replaced."""
    if isinstance(argument, Ref):
        return change(argument)
    if isinstance(argument, list | tuple):
        return [map_refs(item, change) for item in argument]
    if isinstance(argument, Mapping):
        return {key: map_refs(item, change) for key, item in argument.items()}
    return argument


def refs_in(argument: Any) -> list[Ref]:
    found: list[Ref] = []
    map_refs(argument, found.append)
    return found


def sorted_by_dependence(reads: Mapping[str, Iterable[str]]) -> Iterator[str]:
    """Each name after those that it reads."""
    try:
        return iter(list(TopologicalSorter(reads).static_order()))
    except CycleError as error:
        raise InputError(f"the graph has a cycle: {' -> '.join(map(repr, error.args[1][:8]))}") from None


def _in_order(model: Model) -> tuple[Call, ...]:
    calls = {call.name: call for call in model.calls}
    reads = {
        call.name: [ref.source for ref in refs_in([call.arguments, call.keywords])] for call in model.calls
    }
    known = calls.keys() | {x.name for x in model.inputs}
    readers = [*reads.items(), *((output.name, [output.tensor.source]) for output in model.outputs)]
    for reader, sources in readers:
        for source in sources:
            if source not in known:
                raise InputError(f"{reader!r} reads {source!r}, which is no layer or input of the model")
    return tuple(calls[name] for name in sorted_by_dependence(reads) if name in calls)


def _check_names(what: str, names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"two {what} are named {name!r}")
        if not name or not name.isprintable():
            raise InputError(f"the name {name!r} is empty or not printable")


def _check_weights(layer: Layer) -> None:
    expected = list(weight_names(layer))
    if set(expected) != layer.weights.keys():
        raise InputError(
            f"layer {layer.name!r} ({layer.kind}) needs the arrays {expected}, but holds {list(layer.weights)}"
        )
    for name, array in layer.weights.items():
        label = f"{layer.name}/{name}"
        if array.dtype.kind not in "iuf" or not array.size:
            raise InputError(f"the weights {label} are empty or not numbers")
        if not (finite := np.isfinite(array)).all():
            index = ",".join(map(str, np.unravel_index(np.argmin(finite), array.shape)))
            raise InputError(
                f"the weight {label}[{index}] is {'NaN' if np.isnan(array[~finite][0]) else 'infinite'}"
                f" ({np.count_nonzero(~finite):,} of {array.size:,} are not finite); did training diverge?"
            )
