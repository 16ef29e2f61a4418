"""A live Keras model: its records, from a file that it saves or from an export, and its own results."""

import importlib
import json
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import InputError, UnsupportedError
from hesscli.live.agreement import TOLERANCES, failing_as
from hesscli.live.batches import as_array, bytes_as_reals, in_memory, is_batched, single_or_all
from hesscli.loaders.keras.containers import Saved
from hesscli.loaders.keras.model import keras_model
from hesscli.loaders.keras.optimizer_state import with_stored_state
from hesscli.loaders.keras.serialized import LIVE_ADVICE
from hesscli.loaders.keras.vocabulary import input_vocabularies
from hesscli.loaders.lowering import weight_layout
from hesscli.loaders.model import contents_of
from hesscli.network.records import Model
from hesscli.spelling import option

_ADVICE_FOR_FILES = re.compile(rf" \(to use built-in |, and hesscli never runs |; {re.escape(LIVE_ADVICE)}")
_SWITCH = (
    "Such a model is read only on the torch back end of Keras 3: save its weights, start Python again with"
    " KERAS_BACKEND=torch, build it and load them. Its code must use `keras.ops`"
)


class LiveKerasModel:
    """`model` is what was read of it, and `data` is what `load` takes."""

    def __init__(self, live: Any, example: Any, data: Any, loss: Any) -> None:
        packages = (
            base.__module__.partition(".")[0] for base in type(live).__mro__ if base.__name__ == "Model"
        )
        if (package := next((name for name in packages if name in ("keras", "tf_keras")), None)) is None:
            raise InputError(f"from_keras takes a keras.Model, not {type(live).__name__}; `load` takes files")
        if not (live.built and live.trainable_weights):
            raise InputError("the model has no trainable weights; if it is not built yet, call it once")
        self.live, self.keras = live, importlib.import_module(package)
        self.is_keras_3 = hasattr(live, "stateless_call")
        self.backend = self.keras.backend.backend()
        if self.backend not in _PULL_BACKS:
            raise UnsupportedError(
                f"the {self.backend} back end has no gradient to compare; save the model, and `load` it"
            )
        self.tree = self.keras.tree if self.is_keras_3 else importlib.import_module("tensorflow").nest
        if is_batched(example) and data is None:
            example, data = None, example
        example, data = in_memory(example), in_memory(data)
        self.declared = self._declared("input")  # None for a subclassed model
        if example is None and isinstance(data, tuple | np.ndarray):
            example = bytes_as_reals(data[0] if isinstance(data, tuple) else data)
        self.example = self._in_order(example, self.declared)
        self.compiled = live.get_compile_config() or {}
        if loss is not None:
            self.compiled = self.compiled | {
                "loss": self.tree.map_structure(self._serialized, loss),
                "loss_weights": None,
            }
        self.model = self._read(json.loads(json.dumps(self.compiled, default=str)))
        if (optimizer := getattr(live, "optimizer", None)) is not None:
            self.model = self._with_state(optimizer)
        if loss is None and type(live).compute_loss is not self.keras.Model.compute_loss:
            self.model = replace(
                self.model, loss_refusal="the model computes its loss in its own `compute_loss`"
            )
        if isinstance(data, tuple):
            ends = (self.declared, self._declared("output"), self._declared("output"), None)
            data = tuple(map(self._in_order, data, ends))
        self.data, self._loss = data, getattr(live, "loss", None) if loss is None else loss
        self.precision = self._precision()
        self.looks_up_tokens = bool(input_vocabularies(self.model))

    def _declared(self, end: str) -> Any:
        """Return the symbolic inputs or outputs of a Functional or Sequential model, in their structure."""
        if not (tensors := getattr(self.live, f"{end}s", None)):
            return None
        return (
            single_or_all(tensors)
            if isinstance(self.live, self.keras.Sequential)
            else getattr(self.live, end)
        )

    def _in_order(self, arrays: Any, declared: Any) -> Any:
        """Return a dict with the keys of the model's own, or a list of one array, as `load` takes them."""
        if isinstance(arrays, Mapping) and isinstance(declared, Mapping) and declared.keys() <= arrays.keys():
            return single_or_all(self.tree.flatten({key: arrays[key] for key in declared}))
        is_of_one = (
            isinstance(arrays, list | tuple) and len(arrays) == 1 and isinstance(arrays[0], np.ndarray)
        )
        return arrays[0] if is_of_one and declared is not None else arrays

    def _serialized(self, loss: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):  # of a lambda, which is then refused
            return self.keras.utils.serialize_keras_object(loss)

    def _read(self, compiled: Any) -> Model:
        try:
            with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
                with failing_as("Keras cannot save the model"):
                    self.live.save(path := Path(folder) / "model.keras")
                saved = contents_of(path)
            assert isinstance(saved, Saved)
            saved = saved._replace(container="live", backend=self.backend, compiled=compiled)
            return keras_model(saved, lambda: self.live.trainable_weights)
        except InputError as error:
            if self.backend != "torch":
                cause = _ADVICE_FOR_FILES.split(str(error))[0]
                raise (
                    UnsupportedError(f"{cause}. {_SWITCH}") if isinstance(error, UnsupportedError) else error
                ) from None
        from hesscli.live.keras_export import exported_model

        return exported_model(self.live, self._example_inputs(), compiled)

    def _with_state(self, optimizer: Any) -> Model:
        variables = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
        compiled = json.loads(json.dumps({"optimizer": self._serialized(optimizer)}, default=str))
        saved = Saved("live", {}, compiled=compiled, optimizer_state=tuple(map(as_array, variables)))
        return with_stored_state(self.model, saved)

    def _example_inputs(self) -> Any:
        """Return rows in the structure and the types that the model takes."""
        if self.declared is None:
            if self.example is None:
                raise InputError(
                    f"a subclassed model needs an example of its inputs, or {option('data')} as arrays"
                )
            return self.example
        declared = self.tree.flatten(self.declared)
        given = self.example
        if isinstance(given, Mapping):
            given = [given.get(x.name) for x in declared]
        given = (
            list(given) if len(declared) > 1 and isinstance(given, list | tuple) else [given] * len(declared)
        )
        rows = []
        for x, array in zip(declared, given, strict=False):
            shape = np.shape(array)[1:] if None in x.shape[1:] else x.shape[1:]
            if len(shape) != len(x.shape) - 1:
                raise InputError(
                    f"the input {x.name!r} has variable sizes; pass an example of the model's inputs"
                )
            rows.append(np.zeros((2, *shape), x.dtype.replace("bfloat16", "float32")))
        return self.tree.pack_sequence_as(self.declared, rows)

    def _precision(self) -> str:
        """Return the narrowest type of its layers. Keras has float32 constants even in a float64 model."""
        types = {str(layer.compute_dtype) for layer in self.live._flatten_layers()} | {"float32"}
        variable = self.live.trainable_weights[0]
        if "cpu" not in str((variable.value if self.is_keras_3 else variable).device).lower():
            types.add("tensorfloat32")
        return max(types & TOLERANCES.keys(), key=TOLERANCES.__getitem__)

    def outputs_and_gradients(
        self, inputs: Sequence[Array], cotangents: Mapping[str, Array]
    ) -> tuple[list[Array], dict[str, Array]]:
        def outputs_at(values: Sequence[Any] = ()) -> list[Any]:
            with self._unchanging(values):
                return self.tree.flatten(self._called(inputs))

        with failing_as(f"the model fails on {len(inputs[0])} rows"):
            outputs, gradients = _PULL_BACKS[self.backend](
                outputs_at, self.live.trainable_weights, list(cotangents.values())
            )
        tensors = weight_layout(self.model).tensors
        if [tensor.size for tensor in tensors] != [gradient.size for gradient in gradients]:
            raise UnsupportedError("the weights that were read are not the model's `trainable_weights`")
        return list(map(as_array, outputs)), {t.label: g for t, g in zip(tensors, gradients, strict=True)}

    def loss(self, inputs: Sequence[Array], targets: Sequence[Array] | None) -> float:
        """Return Keras's own penalties, and with `targets` its loss too, as `evaluate` would on one batch."""
        # The model's own loss would build and update its metrics, so a model without layers stands in.
        with failing_as("Keras cannot compute the model's loss"):
            with self._unchanging():
                predictions = self._called(inputs)
                total = sum(float(as_array(term).sum()) for term in self.live.losses)
            if targets is None:
                return total
            scorer = type("Scorer", (self.keras.Model,), {})(name="scorer")
            scorer.output_names = getattr(self.live, "output_names", None)
            scorer.compile("sgd", self._loss, loss_weights=self.compiled.get("loss_weights"))
            structured = self.tree.pack_sequence_as(predictions, list(map(self._tensor, targets)))
            return total + float(as_array(scorer.compute_loss(None, structured, predictions)))

    def _unchanging(self, values: Sequence[Any] = ()) -> Any:
        """Return a scope in which no variable changes, and the trainable ones have any `values` given."""
        if not self.is_keras_3:
            return nullcontext()
        variables = self.live.trainable_weights
        mapping = list(zip(variables, values or [v.value for v in variables], strict=True))
        return self.keras.StatelessScope(mapping, collect_losses=True)

    def _called(self, inputs: Sequence[Array]) -> Any:
        like = self.example if self.declared is None else self.declared
        types = (getattr(x.dtype, "name", x.dtype) for x in self.tree.flatten(like))
        tensors = [self._tensor(rows, dtype) for rows, dtype in zip(inputs, types, strict=True)]
        return self.live(self.tree.pack_sequence_as(like, tensors), training=False)

    def _tensor(self, rows: Array, dtype: str = "float32") -> Any:
        dtype = dtype if dtype != "float64" or self.live.dtype == dtype else "float32"
        if self.is_keras_3:
            return self.keras.ops.cast(self.keras.ops.convert_to_tensor(np.array(rows)), dtype)
        return self.keras.backend.cast(rows, dtype)


Outputs = Callable[..., list[Any]]


def _on_torch(
    outputs_at: Outputs, variables: Sequence[Any], cotangents: Sequence[Array]
) -> tuple[Any, list[Array]]:
    from hesscli.live.torch_module import differentiable, pulled_back

    with differentiable(variables[0].value):
        outputs = outputs_at()
        return outputs, pulled_back(outputs, cotangents, [v.value for v in variables])


def _on_tensorflow(
    outputs_at: Outputs, variables: Sequence[Any], cotangents: Sequence[Array]
) -> tuple[Any, list[Array]]:
    import tensorflow as tf

    with tf.GradientTape() as tape:
        outputs = outputs_at()
    given = [tf.cast(c, y.dtype) for y, c in zip(outputs, cotangents, strict=True)]
    gradients = tape.gradient(outputs, list(variables), given, unconnected_gradients="zero")
    return outputs, [as_array(tf.convert_to_tensor(gradient)) for gradient in gradients]


def _on_jax(
    outputs_at: Outputs, variables: Sequence[Any], cotangents: Sequence[Array]
) -> tuple[Any, list[Array]]:
    import jax

    outputs, pull_back = jax.vjp(outputs_at, [v.value for v in variables])
    (gradients,) = pull_back([c.astype(y.dtype) for y, c in zip(outputs, cotangents, strict=True)])
    return outputs, list(map(as_array, gradients))


_PULL_BACKS = {"torch": _on_torch, "tensorflow": _on_tensorflow, "jax": _on_jax}
