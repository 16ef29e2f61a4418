"""Every model loader's last step: put the calls in order, and refuse records that do not hold together."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from math import prod
from typing import Any, TypeVar, get_args

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders import limits
from hesscli.loaders.json_values import flag, malformed, number, typed
from hesscli.loaders.keras.lowering import check_model
from hesscli.loaders.naming import is_storable
from hesscli.network.loss_choice import CATEGORICAL_FOCAL, OPTIONS, canonical_name
from hesscli.network.records import Call, Input, LossSpec, Model, Reduction, Ref, find_all

T = TypeVar("T")


def assembled(model: Model) -> Model:
    """Return the model with each call after those that it reads."""
    limits.check_count(max(len(model.layers), len(model.calls)), limits.MAX_LAYERS, "layers in one model")
    _check_names(model)
    for layer in model.layers:
        for name, array in layer.weights.items():
            _check_finite(f"{layer.name}/{name}", array)
    if model.program is not None:
        return model
    check_model(model)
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
        if option not in OPTIONS[name]:
            raise UnsupportedError(f"the loss {name} has the option {option!r}, which hesscli does not know")
        checked[option] = _loss_option(name, option, value)
    if not (
        0 <= checked.get("label_smoothing", 0) <= 1 and checked.get("gamma", checked.get("beta", 0)) >= 0
    ):
        raise InputError("a loss's label_smoothing must be from 0 to 1, and its gamma or beta not negative")
    if not (checked.get("delta", 1) > 0 and checked.get("epsilon", 1) > 0):
        raise InputError("a loss's delta and epsilon must be positive")
    reduction = (
        None
        if reduction is None
        else checked_reduction(reduction, "the loss's reduction", get_args(Reduction))
    )
    return LossSpec(name, checked, number(weight, "the loss's weight"), reduction)


def _loss_option(loss: str, option: str, value: Any) -> Any:
    what = f"the loss's {option}"
    if option in ("ignore_class", "spread_output"):
        if not (abs(number(value, what)) < 2**53 and value == int(value)):
            raise malformed(value, "a whole number", what)
        return int(value)
    if isinstance(OPTIONS[loss][option], list):
        weights = [number(weight, what) for weight in (value if isinstance(value, list) else [value])]
        if not weights or min(weights) < 0:
            raise malformed(value, "numbers that are not negative", what)
        return weights
    if (loss, option) == (CATEGORICAL_FOCAL, "alpha") and isinstance(value, list):
        return [number(alpha, what) for alpha in value]
    return number(value, what) if isinstance(OPTIONS[loss][option], float) else flag(value, what)


def checked_reduction(value: Any, what: str, known: Sequence[Reduction] = ("mean", "sum")) -> Reduction:
    if value not in known:
        raise malformed(value, " or ".join(known), what)
    return value


def sorted_by_dependence(reads: Mapping[T, Iterable[T]], name_of: Callable[[T], str] = str) -> list[T]:
    """Return each key after those that it reads."""
    try:
        return list(TopologicalSorter(reads).static_order())
    except CycleError as error:
        cycle = " -> ".join(repr(name_of(key)) for key in error.args[1][:8])
        raise InputError(f"the graph has a cycle: {cycle}") from None


def _in_order(model: Model) -> tuple[Call, ...]:
    calls = {call.name: call for call in model.calls}
    reads = {
        call.name: [ref.source for ref in find_all([call.arguments, call.keywords], Ref)]
        for call in model.calls
    }
    known = calls.keys() | {x.name for x in model.inputs}
    readers = [*reads.items(), *((output.name, [output.tensor.source]) for output in model.outputs)]
    for reader, sources in readers:
        for source in sources:
            if source not in known:
                raise InputError(f"{reader!r} reads {source!r}, which is no layer or input of the model")
    places = {name: index for index, name in enumerate(calls)}
    if all(places.get(source, -1) < places[name] for name, sources in reads.items() for source in sources):
        return model.calls  # their order can decide which masks they see
    return tuple(calls[name] for name in sorted_by_dependence(reads) if name in calls)


def _check_names(model: Model) -> None:
    outputs = [output.name for output in model.outputs]
    if len(set(outputs)) < len(outputs):
        raise InputError("two outputs have the same name")
    for name in (*outputs, *(x.name for x in model.inputs), *(call.name for call in model.calls)):
        if not is_storable(name):
            raise InputError(f"the name {name!r} is empty or is not valid text")


def _check_finite(label: str, array: Array) -> None:
    if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
        index = np.unravel_index(np.argmin(finite), array.shape)
        value = "NaN" if np.isnan(array[index]) else "infinite"
        raise InputError(
            f"the weight {label}[{','.join(map(str, index))}] is {value} ({np.count_nonzero(~finite):,} of"
            f" {array.size:,} there are not finite); did training diverge?"
        )
