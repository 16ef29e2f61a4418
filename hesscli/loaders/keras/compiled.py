"""The losses that a model was compiled with."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.assembly import checked_loss
from hesscli.loaders.json_values import typed
from hesscli.loaders.keras.lowering import lower_at_any_length
from hesscli.loaders.keras.serialized import Config, decoded, flatten, function_name, is_built_in, is_object
from hesscli.loaders.keras.tree import Path
from hesscli.loaders.keras.writer import Writer
from hesscli.network import torch_losses
from hesscli.network.graph import Network
from hesscli.network.loss_choice import (
    BINARY,
    BINARY_FOCAL,
    CATEGORICAL,
    CATEGORICAL_FOCAL,
    COSINE,
    GAUSSIANS,
    HINGES,
    OF_LABELS,
    OPTIONS,
    SPARSE,
    canonical_name,
    choose_loss,
    final_activation,
)
from hesscli.network.records import LossSpec, Model, Output

_MEANS = ("auto", "sum_over_batch_size", "mean")
_REMARKS = ("name", "dtype", "fn", "reduction")
_BARE_ACTIVATIONS = ("tf.nn.softmax", "tf.math.sigmoid")  # Keras 2 finds their logits only in the graph
# By the version of Keras.
_ADDED = {BINARY_FOCAL: (2, 8), CATEGORICAL_FOCAL: (2, 13)}
_REMOVED = {"huber_loss": (3, 0), "cosine": (2, 4), "cosine_proximity": (2, 4)}


def with_losses(model: Model, paths: list[Path], compiled: Any, writer: Writer) -> Model:
    """Return the model with its losses, or with why they are unusable: the user may yet name another."""
    try:
        config = typed(decoded(compiled or {}), dict, "the compile config")
        losses = _by_output(config.get("loss"), model, paths, "loss")
        _refuse_mispaired(config, model, paths, writer)
        weights = _by_output(_loss_weights(config, paths, writer), model, paths, "loss_weights")
        lowered = cache(partial(_lowered, model))
        outputs = tuple(
            output if loss is None else replace(output, loss=_loss(loss, weight, lowered, index, writer))
            for index, (output, loss, weight) in enumerate(zip(model.outputs, losses, weights, strict=True))
        )
    except InputError as error:
        return replace(model, loss_refusal=str(error))
    if any(layer.kind in _BARE_ACTIVATIONS for layer in model.layers):
        with suppress(InputError):  # no fault of the loss's
            outputs = tuple(_after_function(y, lowered(), index) for index, y in enumerate(outputs))
    return replace(model, outputs=outputs)


def _after_function(output: Output, network: Network, index: int) -> Output:
    """Return the output with its logits hidden, if it is from a bare function that does not suit its loss."""
    spec, end = output.loss, network.outputs[index]
    if spec is None or not spec.options.get("shortcut"):
        return output
    is_suited = final_activation(network.graph, end) == ("sigmoid" if spec.name in OF_LABELS else "softmax")
    if is_suited or network.graph.nodes[end.node].layer.kind not in _BARE_ACTIVATIONS:
        return output
    return replace(output, loss=replace(spec, options={**spec.options, "hides_logits": True}))


def _lowered(model: Model) -> Network:
    program = model.program
    return program.lower(model, program.example_shapes, None) if program else lower_at_any_length(model)


def _by_output(setting: Any, model: Model, paths: list[Path], what: str) -> list[Any]:
    """Return each output's entry, from one for all, a structure like the outputs', a map or a list."""
    given = flatten(setting)
    if given.keys() <= {()}:
        return [given.get(())] * len(model.outputs)
    names: list[Path] = [(output.name,) for output in model.outputs]
    could_be_structured = len(paths) == len(names) and not isinstance(setting, list)
    for keys in (paths, names) if could_be_structured else (names,):
        if given.keys() <= set(keys):
            return [given.get(key) for key in keys]
    if isinstance(setting, list) and len(given) == len(names):
        return list(given.values())
    raise UnsupportedError(f"the stored {what} does not pair up with the outputs {[n for (n,) in names]}")


def _loss_weights(config: Config, paths: list[Path], writer: Writer) -> Any:
    """Return the weights as Keras pairs them with the losses.

    From 3.5 that is by position, with a map's keys sorted, whatever they name. The exception, from 3.7, is a
    map of losses for a list of outputs, which is first put in the outputs' order, as is a map of weights.
    """
    loss, weights = config.get("loss"), config.get("loss_weights")
    losses, values = flatten(loss), list(flatten(weights).values())
    if writer.version < (3, 5) or not isinstance(weights, list | dict) or len(losses) != len(values):
        return weights
    if not isinstance(loss, dict) or is_object(loss):
        return values
    if any(len(path) > 1 for path in losses) or _is_list(paths):
        return weights
    return dict(zip(sorted(loss), values, strict=True))


def _is_list(paths: list[Path]) -> bool:
    return all(isinstance(at, int) for path in paths for at in path)


def _refuse_mispaired(config: Config, model: Model, paths: list[Path], writer: Writer) -> None:
    """Refuse a map that Keras 3.5 or 3.6 gave to a list of outputs in alphabetical order, not by name."""
    loss = config.get("loss")
    if writer.version not in ((3, 5), (3, 6)) or not _is_list(paths):
        return
    for key, setting in (("loss", loss), ("loss_weights", _loss_weights(config, paths, writer))):
        by_name, in_order = _by_output(setting, model, paths, key), list(flatten(setting).values())
        if len(in_order) == len(by_name) and in_order != by_name:
            raise UnsupportedError(
                f"Keras {writer.label} paired the stored {key} with the outputs in alphabetical order, not by"
                " name, so training minimised something else; save it from a later Keras to pair them by name"
            )


def _loss(entry: Any, weight: Any, lowered: Callable[[], Network], index: int, writer: Writer) -> LossSpec:
    config: Config = {}
    try:
        name = function_name(entry, "the stored loss")
    except UnsupportedError:  # its advice is for layers
        what = (
            f"the custom function {entry['config']!r}"
            if entry["class_name"] == "function"
            else "a Python lambda"
        )
        raise UnsupportedError(f"the stored loss is {what}") from None
    if name is None:
        name = typed(entry["class_name"], str, "the stored loss's class")
        config = typed(entry.get("config"), dict, "the stored loss's config")
        if not is_built_in(entry):
            raise UnsupportedError(f"the stored loss is the custom class {name!r}")
    if name in ("crossentropy", "ce"):
        name = BINARY if lowered().outputs[index].shape[-1:] == (1,) else CATEGORICAL
    name = _built_in(name, writer)
    reduction = config.get("reduction", "auto")
    if reduction not in (*_MEANS, "sum", "mean_with_sample_weight"):
        raise UnsupportedError(f"the stored loss has the reduction {reduction!r}, so it is not one number")
    options = {key: value for key, value in config.items() if key not in _REMARKS}
    if options.get("ignore_class") is None:
        options.pop("ignore_class", None)
    if (axis := options.pop("axis", -1)) != -1 and axis != len(lowered().outputs[index].shape):
        raise UnsupportedError(
            f"the stored loss has the option 'axis' at {axis!r}, and only the last axis is read"
        )
    options = _with_habits(name, options, writer)
    spec = checked_loss(
        name, options, 1 if weight is None else weight, None if reduction in _MEANS else reduction
    )
    _require_reproducible(spec, lowered, index)
    return spec


def _require_reproducible(spec: LossSpec, lowered: Callable[[], Network], index: int) -> None:
    """Refuse a loss whose value on this output we cannot tell. The usual losses need no lowering for that."""
    may_mix = spec.loss == BINARY_FOCAL or (spec.loss == SPARSE and spec.options.get("label_smoothing"))
    adds_rows_or_values = (spec.reduction == "sum") != (spec.loss == "kl_divergence")
    if not (may_mix or adds_rows_or_values):
        return
    try:
        network = lowered()
    except InputError:  # no fault of the loss's: it is reported, or goes away, with the data's sizes
        return
    choose_loss(spec, network, index)  # it refuses a mixture of the output and its logits
    if adds_rows_or_values and not network.outputs[index].shape:
        raise UnsupportedError(
            "an output has shape (N,), so Keras reduces the stored loss in one way for targets of shape"
            " (N,), and in another for (N, 1)"
        )


def _has_loss_classes(writer: Writer) -> bool:
    """Return whether it has the classes that brought today's reductions: from 2.3, or from 2.2.4-tf."""
    return writer.version >= ((2, 3) if writer.standalone else (2, 2))


def _built_in(name: str, writer: Writer) -> str:
    """Return the canonical name. One that this Keras did not have is a user's function, and is refused."""
    try:
        canonical = canonical_name(name)
    except UnsupportedError:
        raise UnsupportedError(
            f"the stored loss {name!r} is a custom function, or one that hesscli does not read"
        ) from None
    if (
        canonical in ("sse", *GAUSSIANS, *torch_losses.OPTIONS)
        or (canonical == "huber" and not _has_loss_classes(writer))
        or writer.version < _ADDED.get(canonical, (2, 0))
        or writer.version >= _REMOVED.get(name, (4, 0))
    ):
        raise UnsupportedError(
            f"the stored loss {name!r} is a custom function, not one of Keras {writer.label}"
        )
    return canonical


def _with_habits(name: str, options: Config, writer: Writer) -> Config:
    """Return the options with this Keras's defaults, and the ways in which it differs from others."""
    habits: Config = {}
    if writer.version < (2, 11):
        habits["counts_masked" if _has_loss_classes(writer) else "skips_zero_weights"] = True
    if name == "huber":  # Keras 3.0 to 3.15 do not store it, and load it as 1; the report shows it
        options = {"delta": 1.0} | options
    if name in HINGES:
        habits["converts_labels"] = _has_loss_classes(writer)
    if name == COSINE and not writer.keras_3:
        habits["epsilon"] = 1e-6  # the root of `l2_normalize`'s
    if "from_logits" not in OPTIONS[name]:
        return options | habits
    options = {"from_logits": False} | options
    from_tensorflow = writer.backend == "tensorflow" and not (writer.standalone and writer.version < (2, 3))
    # Keras 3's focal losses apply their own softmax or sigmoid, and look beneath no other.
    is_own = name == CATEGORICAL_FOCAL or (name == BINARY_FOCAL and options["from_logits"])
    # Before 2.4, it found the logits only in the graph, beneath the activation that suits the loss.
    habits["shortcut"] = from_tensorflow and writer.version >= (2, 4) and not (writer.keras_3 and is_own)
    if name == SPARSE and writer.backend == "tensorflow" and not habits["shortcut"]:
        habits["clips_first"] = True
    if name in OF_LABELS:
        habits["second_epsilon"] = from_tensorflow and not writer.keras_3
        habits["clips_in_float32"] = not writer.in_float64
    if not from_tensorflow or ("ignore_class" in options and writer.keras_3):
        habits["hides_logits"] = True
    return options | habits
