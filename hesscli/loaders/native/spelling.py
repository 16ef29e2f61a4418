"""What reader and writer agree on: the reserved attributes, and how tensors and arguments are spelt."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from hesscli.loaders.json_values import constant_array, typed
from hesscli.loaders.keras.layers import kind_of
from hesscli.network.records import Layer, Ref, map_all

FORMATS = (1, 2)  # all are read alike; `writing.format_needed` says which a file gets
OPEN_SIZE = -1  # in a shape: the data decide
OPTIMIZER_STATE = "optimizer_state"  # a group at the root

CALL_ATTRIBUTES = frozenset({"name", "inputs", "arguments", "keywords", "step"})
LAYER_ATTRIBUTES = CALL_ATTRIBUTES | {"kind", "shares", "trainable", "options", "activity_reduction"}
ROOT_ATTRIBUTES = frozenset({"hesscli_format", "input_shape", "loss_refusal"})
ROOT_ATTRIBUTES |= {
    "weight_decay",
    "exclude_from_weight_decay",
    "frozen_squares",
    "optimizer_weight_decay",
    "optimizer_coupled_decay",
    "undecayed",
    "optimizer_momentum",
}

_REMARKS = {"author", "comment", "created", "created_by", "date", "description", "license", "origin"}
# What people record at the root about a model and its training. None of it can change the function.
RECORDS = frozenset({"name", "title", "version", "source", "dataset", "framework", "seed", "optimizer"})
RECORDS |= {"epoch", "epochs", "steps", "batch_size", "learning_rate", "lr"}
RECORDS |= {"accuracy", "final_loss", "val_loss"}


def is_remark(attribute: str) -> bool:
    """Return whether an attribute is only for people to read."""
    return attribute in _REMARKS or attribute.startswith(("note", "_"))


def spell_tensor(ref: Ref) -> str:
    return f"{ref.source}:{ref.output}" if ref.output else ref.source


def read_tensor(text: Any, names: Collection[str]) -> Ref:
    """Return the tensor named. `lstm:1` is the second output of `lstm`, unless something has that name."""
    source, _, output = typed(text, str, "a tensor's name").rpartition(":")
    if text not in names and source and output.isdecimal() and len(output) < 10:
        return Ref(source, int(output))
    return Ref(text)


def arguments_from_inputs(layer: Layer, inputs: Sequence[Ref]) -> list[Any]:
    """Return the inputs as one list, as for Add, unless the layer needs them apart, as attention does."""
    operands = list(inspect.signature(kind_of(layer).lower).parameters.values())[2:]
    required = [p for p in operands if p.kind != p.VAR_KEYWORD and p.default is p.empty]
    return list(inputs) if len(inputs) == 1 or len(required) > 1 else [list(inputs)]


def spell_argument(argument: Any) -> Any:
    spelt = map_all(argument, Ref, lambda ref: {"tensor": spell_tensor(ref)})
    return map_all(spelt, (np.ndarray, np.generic), lambda array: {"array": array.tolist()})


def read_argument(value: Any, names: Collection[str]) -> Any:
    if isinstance(value, list):
        return [read_argument(item, names) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"tensor"}:
        return read_tensor(value["tensor"], names)
    if value.keys() == {"array"}:
        return constant_array(value["array"], "a constant argument")
    return {key: read_argument(item, names) for key, item in value.items()}
