"""The losses that a model was compiled with."""

from dataclasses import replace
from typing import Any

from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.assembly import checked_loss
from hesscli.loaders.json_values import typed
from hesscli.loaders.keras.lowering import lower_at_any_length
from hesscli.loaders.keras.serialized import Config, decoded, flatten, function_name, is_built_in
from hesscli.loaders.keras.tree import Path
from hesscli.loaders.keras.writer import Writer
from hesscli.network.loss_choice import BINARY, CATEGORICAL, OPTIONS, canonical_name
from hesscli.network.records import LossSpec, Model

_MEANS = ("auto", "sum_over_batch_size", "mean")
_DEFAULTS = {"axis": -1, "ignore_class": None}  # of options that we reproduce only at these values
_REMARKS = ("name", "dtype", "fn", "reduction")


def with_losses(model: Model, paths: list[Path], compiled: Any, writer: Writer) -> Model:
    """Return the model with its losses, or with why they are unusable: the user may yet name another."""
    try:
        config = typed(decoded(compiled or {}), dict, "the compile config")
        losses = _by_output(config.get("loss"), model, paths, "loss")
        _refuse_mispaired(config, model, paths, writer)
        weights = _by_output(config.get("loss_weights"), model, paths, "loss_weights")
        outputs = tuple(
            output if loss is None else replace(output, loss=_loss(loss, weight, model, index, writer))
            for index, (output, loss, weight) in enumerate(zip(model.outputs, losses, weights, strict=True))
        )
    except InputError as error:
        return replace(model, loss_refusal=str(error))
    return replace(model, outputs=outputs)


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


def _refuse_mispaired(config: Config, model: Model, paths: list[Path], writer: Writer) -> None:
    """Refuse a map that Keras 3.5 or 3.6 gave to a list of outputs in alphabetical order, not by name."""
    if writer.version not in ((3, 5), (3, 6)) or not all(
        isinstance(at, int) for path in paths for at in path
    ):
        return
    for key in ("loss", "loss_weights"):
        by_name = _by_output(config.get(key), model, paths, key)
        in_order = list(flatten(config.get(key)).values())
        if len(in_order) == len(by_name) and in_order != by_name:
            raise UnsupportedError(
                f"Keras {writer.label} paired the stored {key} with the outputs in alphabetical order, not by"
                " name, so training minimised something else; save it from a later Keras to pair them by name"
            )


def _loss(entry: Any, weight: Any, model: Model, index: int, writer: Writer) -> LossSpec:
    config: Config = {}
    if (name := function_name(entry, "the stored loss")) is None:
        name = typed(entry["class_name"], str, "the stored loss's class")
        config = typed(entry.get("config"), dict, "the stored loss's config")
        if not is_built_in(entry):
            raise UnsupportedError(f"the stored loss is the user class {name!r}")
    if name in ("crossentropy", "ce"):
        name = BINARY if lower_at_any_length(model).outputs[index].shape[-1:] == (1,) else CATEGORICAL
    name = _built_in(name, writer)
    reduction = config.get("reduction", "auto")
    if reduction not in (*_MEANS, "sum", "mean_with_sample_weight"):
        raise UnsupportedError(f"the stored loss has the reduction {reduction!r}, so it is not one number")
    options = {
        key: value
        for key, value in config.items()
        if key not in _REMARKS and not (key in _DEFAULTS and value == _DEFAULTS[key])
    }
    if "from_logits" in OPTIONS[name]:
        options = {"from_logits": False} | options | _cross_entropy_habits(name, writer)
    if name == "huber":  # Keras 3.0 to 3.15 do not store it, and load it as 1; the report shows which is used
        options.setdefault("delta", 1.0)
    if writer.version < (2, 11):
        options["counts_masked" if _has_loss_classes(writer) else "skips_zero_weights"] = True
    return checked_loss(
        name, options, 1 if weight is None else weight, None if reduction in _MEANS else reduction
    )


def _has_loss_classes(writer: Writer) -> bool:
    """Return whether it has the classes that brought today's reductions: from 2.3, or from 2.2.4-tf."""
    return writer.version >= ((2, 3) if writer.standalone else (2, 2))


def _built_in(name: str, writer: Writer) -> str:
    """Return the canonical name. One that this Keras did not have is a user's function, and is refused."""
    canonical = canonical_name(name)
    if (
        canonical == "sse"
        or (canonical == "huber" and not _has_loss_classes(writer))
        or (name == "huber_loss" and writer.keras_3)
    ):
        raise UnsupportedError(
            f"the stored loss {name!r} is a user function, not one of Keras {writer.label}"
        )
    return canonical


def _cross_entropy_habits(name: str, writer: Writer) -> Config:
    from_tensorflow = writer.backend == "tensorflow" and not (writer.standalone and writer.version < (2, 3))
    habits = {"shortcut": from_tensorflow}
    return habits | {"second_epsilon": from_tensorflow and not writer.keras_3} if name == BINARY else habits
