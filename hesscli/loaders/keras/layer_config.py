"""From one layer's config to its record, without arrays. The table of kinds says what each class takes."""

from dataclasses import replace
from typing import Any

from hesscli.errors import UnsupportedError
from hesscli.loaders import limits
from hesscli.loaders.json_values import flag, number
from hesscli.loaders.keras.layers import KINDS, weight_names
from hesscli.loaders.keras.serialized import (
    LIVE_ADVICE,
    Config,
    class_and_config,
    decoded,
    function_name,
    user_code,
)
from hesscli.loaders.keras.writer import Writer
from hesscli.network.records import Layer, Penalty, Reduction
from hesscli.spelling import option

# Keys that any layer may have, and that leave its function alone. Constraints act only after a training step.
_COMMON_KEYS = {"name", "trainable", "dtype", "autocast", "dynamic", "input_dtype", "lora_alpha"}
_COMMON_KEYS |= {"batch_input_shape", "batch_shape", "input_shape"}

# Names that people often give their own classes, each with a key that Keras's class always writes.
_HALLMARKS = {
    "Attention": "use_scale",
    "AdditiveAttention": "use_scale",
    "MultiHeadAttention": "key_dim",
    "GroupNormalization": "groups",
    "LayerNormalization": "axis",
    "Normalization": "axis",
    "RMSNormalization": "axis",
    "Embedding": "input_dim",
    "Dense": "units",
}
_CUDNN_ACTIVATIONS = {"activation": "tanh", "recurrent_activation": "sigmoid"}


def read_layer(name: str, class_name: str, config: Config, writer: Writer, depth: int = 0) -> Layer:
    limits.check_count(depth, limits.MAX_NESTING, "models and wrappers within one another")
    what = f"layer {name!r}"
    kind, config = _in_keras_3_spelling(what, class_name, config, writer)
    _refuse_unreadable(what, kind, config)
    options: dict[str, Any] = {"keras_version": list(writer.version)}
    wrapped: dict[str, Layer] = {}
    for key, value in config.items():
        if key in ("layer", "backward_layer") and value is not None:
            wrapped[key] = read_layer(
                name, *class_and_config(value, f"the {key} of {what}"), writer, depth + 1
            )
            options[key] = _as_option(wrapped[key])
        elif key in KINDS[kind].options:
            is_activation = key.endswith("activation") and value is not None
            options[key] = _activation(name, value, writer, depth) if is_activation else decoded(value)
        elif not (value is None or _is_common(key) or KINDS[kind].ignores(key)):
            options[key] = value  # `weight_names` refuses it by name
    if "backend" in KINDS[kind].options:
        options |= _backend(what, options, writer)
    if (
        writer.adds_by_size
        and "adds_by_size" in KINDS[kind].options
        and options.get("data_format") != "channels_last"
    ):
        options["adds_by_size"] = True
    layer = Layer(name, kind, options, trainable=is_trainable(config, what))
    penalties = {
        weight: penalty
        for weight in weight_names(layer)
        if (penalty := _penalty(config.get(_regularizer_key(weight)), what))
    }
    layer = replace(layer, penalties=penalties)
    if activity := _penalty(config.get("activity_regularizer"), what):
        reduction: Reduction = "sum" if writer.sums_activity_penalties else "mean"
        layer = replace(layer, activity_penalty=activity, activity_reduction=reduction)
    if wrapped:
        return _with_directions(
            replace(layer, trainable=layer.trainable or not writer.wrappers_freeze), wrapped
        )
    return layer


def _backend(what: str, options: Config, writer: Writer) -> Config:
    """Return the option `backend`, unless it is TensorFlow 2 or resizes as that does."""
    if writer.keras_3 and writer.backend != "tensorflow":
        return {"backend": "torch" if writer.backend == "torch" else "jax"}
    if options.get("interpolation") != "bilinear":
        return {}
    if writer.early_tensorflow or (writer.standalone and writer.backend != "tensorflow"):
        raise UnsupportedError(
            f"{what} interpolates bilinearly, which Theano, CNTK and the releases of TensorFlow 1 each do in"
            " their own way; load the model in TensorFlow 2, check its accuracy, and save it again"
        )
    return {"backend": "tensorflow_1"} if writer.standalone else {}


def _is_common(key: str) -> bool:
    return key in _COMMON_KEYS or key.endswith(("_initializer", "_constraint", "_regularizer"))


def is_trainable(config: Config, what: str) -> bool:
    return flag(config.get("trainable", True), f"trainable of {what}")


def activity_refusal(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{what} is a wrapper with an activity_regularizer, which Keras's versions apply differently;"
        " put an ActivityRegularization layer after it instead"
    )


def _in_keras_3_spelling(what: str, class_name: str, config: Config, writer: Writer) -> tuple[str, Config]:
    match class_name:
        case "RNN":
            cell, cell_config = class_and_config(config.get("cell"), f"the cell of {what}")
            if cell not in ("SimpleRNNCell", "GRUCell", "LSTMCell"):
                raise UnsupportedError(
                    f"{what} has a {cell!r} cell; use one SimpleRNN, GRU or LSTM per layer"
                )
            trainable = is_trainable(cell_config, what) and (
                is_trainable(config, what) or not writer.wrappers_freeze
            )
            merged = cell_config | config | {"cell": None, "trainable": trainable}
            return _in_keras_3_spelling(what, cell.removesuffix("Cell"), merged, writer)
        case "GRU":
            return class_name, {"reset_after": False} | config
        case "CuDNNGRU":
            return "GRU", config | _CUDNN_ACTIVATIONS | {"reset_after": True}
        case "CuDNNLSTM":
            return "LSTM", config | _CUDNN_ACTIVATIONS
        case "LeakyReLU" if "alpha" in config:
            return class_name, config | {"negative_slope": config["alpha"], "alpha": None}
        case "TFDConcat" | "TFDIdentity":  # FeatureSpace's own forms of these layers
            return {"TFDConcat": "Concatenate", "TFDIdentity": "Identity"}[class_name], config
        case "TextVectorization" if any(isinstance(config.get(k), dict) for k in ("standardize", "split")):
            raise user_code(f"the standardize or split of {what}", "a custom function")
        case "Masking" if "float64" in str(config.get("dtype")):
            return class_name, config | {"in_float64": True}
        case "BatchNormalizationV1" | "BatchNormalizationV2":
            return "BatchNormalization", config
        case "ActivityRegularization":
            penalty = {"class_name": "L1L2", "config": {key: config.get(key) for key in ("l1", "l2")}}
            return class_name, config | {"activity_regularizer": penalty}
    return class_name, config


def _refuse_unreadable(what: str, kind: str, config: Config) -> None:
    if kind == "Lambda":
        route = f"to use built-in layers in its place, give that model as {option('architecture')}"
        raise user_code(what, f"a Lambda ({route})")
    if kind not in KINDS:
        raise UnsupportedError(
            f"{what} is of the class {kind!r}, a custom class or a part of Keras that hesscli does not read;"
            f" {LIVE_ADVICE}"
        )
    if kind in _HALLMARKS and _HALLMARKS[kind] not in config:
        raise user_code(what, f"a custom class named {kind!r} (Keras's own would store {_HALLMARKS[kind]!r})")
    if config.get("lora_rank"):
        raise UnsupportedError(
            f"{what} has LoRA weights; load them into the model without LoRA, and save that"
        )
    policy = config.get("dtype")
    if config.get("quantization_config") or any(mark in str(policy) for mark in ("Quantized", "_from_")):
        raise UnsupportedError(f"{what} has quantised weights; use the model as it was before `quantize`")
    if "complex" in str(policy):
        raise UnsupportedError(f"{what} computes in complex numbers, which hesscli does not")


def _activation(name: str, value: Any, writer: Writer, depth: int) -> Any:
    what = f"the activation of layer {name!r}"
    if (function := function_name(value, what)) is not None:
        return "softmax" if function == "softmax_v2" else function
    layer = read_layer(name, *class_and_config(value, what), writer, depth + 1)
    if weight_names(layer) or layer.activity_penalty:
        raise UnsupportedError(
            f"{what} is a {layer.kind} with weights or a penalty; make it a layer of its own"
        )
    return _as_option(layer)


def _as_option(layer: Layer) -> Config:
    return {"kind": layer.kind, "options": layer.options}


def _with_directions(layer: Layer, wrapped: dict[str, Layer]) -> Layer:
    """Return a Bidirectional with the penalties of the layers that it wraps, and frozen if they are."""
    forward = wrapped["layer"]
    directions = {"forward": forward, "backward": wrapped.get("backward_layer", forward)}
    if any(inner.activity_penalty for inner in directions.values()):
        raise activity_refusal(f"layer {layer.name!r}")
    if layer.trainable and forward.trainable != directions["backward"].trainable:
        raise UnsupportedError(
            f"layer {layer.name!r} is frozen in one direction only; freeze both or neither"
        )
    penalties = {
        f"{direction}/{weight}": penalty
        for direction, inner in directions.items()
        for weight, penalty in inner.penalties.items()
    }
    return replace(layer, trainable=layer.trainable and forward.trainable, penalties=penalties)


def _regularizer_key(weight: str) -> str:
    return weight.rpartition("/")[2].removesuffix("_kernel") + "_regularizer"


def _penalty(entry: Any, what: str) -> Penalty | None:
    if entry is None:
        return None
    what = f"a regularizer of {what}"
    if (function := function_name(entry, what)) is not None:
        raise UnsupportedError(f"{what} is the custom function {function!r}; hesscli reads L1, L2 and L1L2")
    class_name, config = class_and_config(entry, what)
    if class_name not in ("L1", "L2", "L1L2"):
        raise UnsupportedError(f"{what} is of the class {class_name!r}; hesscli reads L1, L2 and L1L2")
    penalty = Penalty(*(number(decoded(config.get(key)) or 0, f"{key} in {what}") for key in ("l1", "l2")))
    return None if penalty == Penalty() else penalty
