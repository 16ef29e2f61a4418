"""A Keras model with code of its own, exported on the torch back end.

Exported as it is, its variables would enter the graph as constants. So a module holds them as parameters, and
calls the model in a scope that maps each variable to its parameter.
"""

import inspect
import keyword
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, groupby
from typing import Any

import keras
import numpy as np
import torch

from hesscli.errors import UnsupportedError
from hesscli.live.agreement import failing_as
from hesscli.live.batches import rows_to_export
from hesscli.live.torch_module import exported, inference_settings, read_program
from hesscli.loaders.keras.model import as_compiled
from hesscli.loaders.keras.writer import identify_writer
from hesscli.loaders.naming import Namer
from hesscli.loaders.torch.keras_program import with_keras_parts
from hesscli.network.records import Model


def exported_model(live: Any, example: Any, compiled: Any) -> Model:
    writer = identify_writer(None, compiled, keras.__version__, "torch")
    leaves = keras.tree.flatten_with_path(example)
    rows = rows_to_export([np.asarray(x) for _, x in leaves])
    tensors = tuple(keras.ops.convert_to_tensor(x, live.dtype if x.dtype.kind == "f" else None) for x in rows)
    call = _KerasCall(live, example, "sum" if writer.sums_activity_penalties else "mean")
    names = _input_names(live, [path for path, _ in leaves])
    with inference_settings(live, call.layers):
        module, sizes = call.as_module(names), _SizesInTensors()
        with failing_as("the model fails on the example"), torch.no_grad(), sizes:
            module(*tensors)
        with sizes.replayed():
            program = exported(module, tensors, {}, dynamic=not sizes.values)
    model = with_keras_parts(read_program(program), call.parts)
    origin = f"Keras {writer.label}, live, through torch"
    return as_compiled(replace(model, origin=origin), call.paths, compiled, writer)


class _SizesInTensors(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Records the sizes that a real call reads back from tensors, and gives them to a trace, which cannot.

    A causal mask is often tiled by a tensor that holds the batch's size.
    """

    def __init__(self) -> None:
        super().__init__()
        self.values: list[Any] = []
        self._replay: Iterator[Any] | None = None

    def replayed(self) -> "_SizesInTensors":
        self._replay = cycle(self.values)
        return self

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is not torch.Tensor.numpy or arguments[0].ndim != 1 or arguments[0].dtype != torch.int32:
            return function(*arguments, **keywords or {})
        if self._replay is None:
            self.values.append(function(*arguments))
        return self.values[-1] if self._replay is None else next(self._replay)


class _KerasCall:
    """A call of the model. Tracing it fills in the `parts` of a `KerasProgram`, and the outputs' `paths`."""

    def __init__(self, live: Any, example: Any, activity_reduction: str) -> None:
        self.live, self.example, self.activity_reduction = live, example, activity_reduction
        self.layers = live._flatten_layers()  # each before those within it
        self.parts: dict[str, Any] = {"kinds": {}, "penalties": {}, "activities": []}
        self.paths: list[tuple[str | int, ...]] = []
        self._activities: list[tuple[dict[str, Any], Any]] = []

    def as_module(self, input_names: Sequence[str]) -> Any:
        """Return the module. It changes attributes of the layers, which the caller must restore."""
        module, variables = torch.nn.Module(), {}
        trained = {id(variable) for variable in self.live.trainable_weights}
        for layer, name, variable in _named_weights(self.live, self.layers):
            variables[name], trains = variable, id(variable) in trained
            module.register_parameter(name, torch.nn.Parameter(variable.value.detach(), trains))
            self.parts["kinds"][name.rpartition("/")[0]] = type(layer).__name__
            if trains and variable.regularizer is not None:
                self.parts["penalties"][name] = _penalty(variable.regularizer, name)
        for layer in self.layers:
            if layer.activity_regularizer is not None:
                self._record_activity(layer)

        def forward(*inputs: Any) -> list[Any]:
            return self._run([(v, getattr(module, name)) for name, v in variables.items()], inputs)

        named = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in input_names]
        vars(forward)["__signature__"] = inspect.Signature(named)  # the graph's inputs are named after it
        module.forward = forward
        return module

    def _record_activity(self, layer: Any) -> None:
        """Have the layer give up its outputs in place of their penalty, which is a sum over the batch."""
        name, call = (layer.path or layer.name).replace(".", "_"), layer.call
        self.parts["kinds"].setdefault(name, type(layer).__name__)
        penalty = _penalty(layer.activity_regularizer, f"the activity of {name}")
        entry = {"layer": name, "penalty": penalty, "reduction": self.activity_reduction}

        def recording(*arguments: Any, **keywords: Any) -> Any:
            outputs = call(*arguments, **keywords)
            self._activities += [(entry, y) for y in keras.tree.flatten(outputs) if torch.is_tensor(y)]
            return outputs

        layer.activity_regularizer, vars(layer)["call"] = None, recording

    def _run(self, mapping: list[tuple[Any, Any]], inputs: Sequence[Any]) -> list[Any]:
        """Return the outputs, their masks, and the penalised activities."""
        self._activities = []
        with keras.StatelessScope(mapping, collect_losses=True) as scope:
            outputs = self.live(keras.tree.pack_sequence_as(self.example, list(inputs)), training=False)
        if scope.losses:
            raise UnsupportedError("the model calls `add_loss`, and such terms are not read")
        self.paths = [path for path, _ in keras.tree.flatten_with_path(outputs)]
        tensors = keras.tree.flatten(outputs)
        self.parts["outputs"] = list(_outputs(tensors, _output_names(self.live, self.paths)))
        numbered = enumerate(self._activities, len(tensors))
        self.parts["activities"] = [entry | {"tensor": index} for index, (entry, _) in numbered]
        tensors += [y for _, y in self._activities]
        return [y if y.is_floating_point() else y.float() for y in tensors]


def _named_weights(live: Any, layers: Sequence[Any]) -> Iterator[tuple[Any, str, Any]]:
    """Yield each weight with its layer and its path, the trainable ones in Keras's order."""
    owners = {
        id(variable): layer for layer in layers for variable in layer.weights
    }  # the last is the deepest
    runs = [
        list(run) for _, run in groupby(live.trainable_weights, lambda variable: id(owners[id(variable)]))
    ]
    by_owner = {id(owners[id(run[0])]): run for run in runs}
    for variable in live.non_trainable_weights:
        if not (run := by_owner.setdefault(id(owners[id(variable)]), [])):
            runs.append(run)
        run.append(variable)
    fresh_layer = Namer()
    for run in runs:
        owner, fresh = owners[id(run[0])], Namer()
        layer = fresh_layer(run[0].path.rpartition("/")[0] or owner.name)
        for variable in run:
            yield owner, f"{layer}/{fresh(variable.name)}".replace(".", "_"), variable


def _penalty(regularizer: Any, what: str) -> list[float]:
    if type(regularizer) not in (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2):
        name = getattr(regularizer, "__name__", type(regularizer).__name__)
        raise UnsupportedError(f"the regularizer of {what} is {name!r}; hesscli reads L1, L2 and L1L2")
    return [float(getattr(regularizer, key, 0)) for key in ("l1", "l2")]


def _outputs(tensors: list[Any], names: Sequence[str]) -> Iterator[Mapping[str, Any]]:
    """Yield the record of each output, and add its mask to the tensors."""
    for index, (name, y) in enumerate(zip(names, list(tensors), strict=True)):
        if (mask := getattr(y, "_keras_mask", None)) is not None:
            if mask.shape[1:] not in (y.shape[1:-1], (*y.shape[1:-1], 1)):
                raise UnsupportedError(
                    f"the mask of the output {name!r} has rows of shape {tuple(mask.shape[1:])}, and its"
                    f" loss has terms of {tuple(y.shape[1:-1])}; a layer that pools the steps must"
                    " end the mask in `compute_mask`"
                )
            tensors.append(mask if mask.ndim == y.ndim else mask[..., None])
        place = None if mask is None else len(tensors) - 1
        yield {"name": name, "tensor": index, "mask": place, "has_logits": hasattr(y, "_keras_logits")}


def _input_names(live: Any, paths: Sequence[tuple[Any, ...]]) -> list[str]:
    names = [x.name for x in getattr(live, "inputs", None) or ()] or _spelt(paths, "x")
    return _unique([re.sub(r"\W|^(?=\d)", "_", name) + "_" * keyword.iskeyword(name) for name in names])


def _output_names(live: Any, paths: Sequence[tuple[Any, ...]]) -> list[str]:
    return _unique(getattr(live, "output_names", None) or _spelt(paths, "output"))


def _spelt(paths: Sequence[tuple[Any, ...]], stem: str) -> list[str]:
    return ["_".join(key for key in path if isinstance(key, str)) or stem for path in paths]


def _unique(names: Sequence[str]) -> list[str]:
    return list(map(Namer(), names))
