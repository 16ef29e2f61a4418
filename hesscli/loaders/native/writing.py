"""From a model's records, and its data, to a native file."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hesscli.arrays import Array
from hesscli.files import atomic_output
from hesscli.loaders.data.storage import is_past_format_1, write_data
from hesscli.loaders.lowering import lower
from hesscli.loaders.naming import is_storable
from hesscli.loaders.native import spelling
from hesscli.network import torch_losses
from hesscli.network.loss_choice import OF_CLASSES, choose_loss
from hesscli.network.records import Call, Dataset, Layer, LossSpec, Model, Ref, find_all

_LONGEST_LIST = 1000  # HDF5 limits a numeric attribute to 64 KiB, and text not at all


def write_native(
    path: Path,
    model: Model,
    data: Dataset | None = None,
    extras: Mapping[str, Array] | None = None,
    remarks: Mapping[str, str | int] | None = None,
) -> None:
    """Write the whole file or nothing. `extras` are further arrays by path, such as "posterior/mean"."""
    # Through a Python file a full disk is an OSError, where HDF5's own driver crashes the process.
    with atomic_output(path) as temporary, temporary.open("r+b") as stream, h5py.File(stream, "w") as file:
        file.attrs["hesscli_format"] = format_needed(model, data)
        file.attrs.update(remarks or {}, origin=model.origin)
        if model.loss_refusal is not None:
            file.attrs["loss_refusal"] = model.loss_refusal
        file.attrs.update(_decay_attributes(model))
        if model.program is None:
            _write_layers(file, model)
        else:
            from hesscli.loaders.native.programs import write_program  # only it needs torch's reader

            write_program(file.create_group("program"), model)
        _write_outputs(file, model)
        if (optimizer := model.optimizer) and optimizer.name and (optimizer.groups or optimizer.refusal):
            from hesscli.loaders.native.optimizers import write_optimizer_state

            file.attrs["optimizer"] = optimizer.name
            write_optimizer_state(file.create_group(spelling.OPTIMIZER_STATE), optimizer)
        if data is not None:
            write_data(file, model, data)
        for name, array in (extras or {}).items():
            file[name] = array


def format_needed(model: Model, data: Dataset | None) -> int:
    """Return 2 for a file that a reader of format 1 would take for another function, and otherwise 1.

    Such a reader refuses the attributes, layers and losses that it does not know, but passes over arrays
    and groups. Each thing that needs format 2 has a line here, and one in docs/native-format.md.
    """
    needs_format_2 = [
        model.program is not None,
        data is not None and is_past_format_1(data),
        any(y.loss and y.loss.name in torch_losses.OPTIONS for y in model.outputs),
        bool(_decay_attributes(model)),
        data is not None and _has_squeezed_loss(model, data),
    ]
    return 2 if any(needs_format_2) else 1


def _decay_attributes(model: Model) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    if (decay := model.weight_decay).rate:
        attributes["weight_decay"] = decay.rate
        if decay.frozen_squares:
            attributes["frozen_squares"] = decay.frozen_squares
        if decay.excluded:
            attributes["exclude_from_weight_decay"] = list(decay.excluded)
        if decay.undecayed:
            attributes["undecayed"] = json.dumps(decay.undecayed)
    if (optimizer := model.optimizer) and optimizer.decoupled_decay:
        attributes["optimizer"], attributes["optimizer_momentum"] = optimizer.name, optimizer.momentum
        attributes["optimizer_weight_decay"] = optimizer.decoupled_decay
    if optimizer and optimizer.coupled_decay and not optimizer.decay_refusal:
        attributes["optimizer"] = optimizer.name
        attributes["optimizer_coupled_decay"] = optimizer.coupled_decay
    return attributes


def _has_squeezed_loss(model: Model, data: Dataset) -> bool:
    network = lower(model, [x.shape[1:] for x in data.inputs])
    losses = (choose_loss(y.loss, network, index, data) for index, y in enumerate(model.outputs) if y.loss)
    return any(loss.is_changed_by_squeezing for loss in losses)


def _write_layers(file: h5py.File, model: Model) -> None:
    for index, x in enumerate(model.inputs):
        shape = np.array([spelling.OPEN_SIZE if size is None else size for size in x.shape], np.int64)
        file.create_group(f"inputs/{index}").attrs.update(name=x.name, shape=shape)
    for index, (attributes, weights) in enumerate(_entries(model)):
        group = file.create_group(f"layers/{index}")
        group.attrs.update(attributes)
        group.update(weights)


def _write_outputs(file: h5py.File, model: Model) -> None:
    for index, output in enumerate(model.outputs):
        group = file.create_group(f"outputs/{index}")
        group.attrs.update(name=output.name, source=spelling.spell_tensor(output.tensor))
        if output.loss is not None:
            group.attrs.update(_loss_attributes(output.loss))
            if output.class_axis and output.loss.name in OF_CLASSES:
                group.attrs["class_axis"] = -1 if output.class_axis == -1 else 1


def _entries(model: Model) -> Iterator[tuple[dict[str, Any], Mapping[str, Array]]]:
    """Yield each layer with its first call, in the order of the weights; then the calls that share one."""
    layers = {layer.name: layer for layer in model.layers}
    is_ordered = any(layer.kind in ("MultiHeadAttention", "NestedInput") for layer in model.layers)
    attributes = {
        call.name: _call_attributes(call, layers[call.layer]) | ({"step": step} if is_ordered else {})
        for step, call in enumerate(model.calls)
    }
    for layer in model.layers:
        yield _layer_attributes(layer) | attributes[layer.name], layer.weights
    for call in model.calls:
        if call.name != call.layer:
            yield {"shares": call.layer} | attributes[call.name], {}


def _layer_attributes(layer: Layer) -> dict[str, Any]:
    attributes = {
        key: value
        for key, value in layer.options.items()
        if _suits_an_attribute(value) and key not in spelling.LAYER_ATTRIBUTES and not spelling.is_remark(key)
    }
    if rest := {key: value for key, value in layer.options.items() if key not in attributes}:
        attributes["options"] = json.dumps(rest)
    penalties = dict(layer.penalties)
    if layer.activity_penalty is not None:
        penalties["activity"] = layer.activity_penalty
        attributes["activity_reduction"] = layer.activity_reduction
    for name, penalty in penalties.items():
        attributes |= {f"{name}_l1": penalty.l1, f"{name}_l2": penalty.l2}
    return attributes | {"kind": layer.kind, "trainable": layer.trainable}


def _suits_an_attribute(value: Any) -> bool:
    """Return whether HDF5 gives the value back as it was."""
    if isinstance(value, list | tuple):
        return len(value) <= _LONGEST_LIST and {type(item) for item in value} in ({int}, {float})
    return is_storable(value) if isinstance(value, str) else isinstance(value, int | float)


def _call_attributes(call: Call, layer: Layer) -> dict[str, Any]:
    attributes: dict[str, Any] = {"name": call.name}
    inputs = find_all(call.arguments, Ref)
    arguments = spelling.spell_argument(call.arguments)
    if inputs and arguments == spelling.spell_argument(spelling.arguments_from_inputs(layer, inputs)):
        attributes["inputs"] = [spelling.spell_tensor(ref) for ref in inputs]
    else:
        attributes["arguments"] = json.dumps(arguments)
    if call.keywords:
        attributes["keywords"] = json.dumps(spelling.spell_argument(call.keywords))
    return attributes


def _loss_attributes(loss: LossSpec) -> dict[str, Any]:
    settings = {"loss": loss.name, "loss_weight": loss.weight, "reduction": loss.reduction, **loss.options}
    return {key: value for key, value in settings.items() if value is not None}
