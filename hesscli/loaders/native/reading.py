"""From a native file to a model's records."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import h5py

from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders import limits
from hesscli.loaders.assembly import checked_input, checked_loss, checked_reduction
from hesscli.loaders.hdf5 import arrays_in, read_array, read_attribute, read_attributes
from hesscli.loaders.json_values import flag, malformed, number, parse_json, typed
from hesscli.loaders.keras.layers import kind_of
from hesscli.loaders.keras.options import listed
from hesscli.loaders.naming import Namer, activation_name, snake_case
from hesscli.loaders.native import spelling
from hesscli.network.loss_choice import OPTIONS
from hesscli.network.optimizer import Optimizer
from hesscli.network.records import (
    CLASS_AXES,
    Call,
    Input,
    Layer,
    LossSpec,
    Model,
    Output,
    Penalty,
    Ref,
    WeightDecay,
)

Attributes = dict[str, Any]

_LOSS_OPTIONS = frozenset(option for options in OPTIONS.values() for option in options)
_LOSS_ATTRIBUTES = _LOSS_OPTIONS | {"loss", "loss_weight", "reduction"}


def is_native(file: h5py.File) -> bool:
    return "hesscli_format" in file.attrs


def read_native(file: h5py.File, with_state: bool = False) -> Model:
    model = _model(file)
    if not isinstance(stored := file.get(spelling.OPTIMIZER_STATE), h5py.Group):
        return model
    optimizer = model.optimizer or Optimizer(str(read_attribute(file, "optimizer")))
    if with_state:
        from hesscli.loaders.native.optimizers import with_native_state

        optimizer = with_native_state(optimizer, stored)
    return replace(model, optimizer=optimizer)


def _model(file: h5py.File) -> Model:
    _check_format(read_attribute(file, "hesscli_format"))
    root = _attributes(file, _LOSS_ATTRIBUTES | spelling.ROOT_ATTRIBUTES | spelling.RECORDS)
    ends = [
        _attributes(g, _LOSS_ATTRIBUTES | {"name", "source", "class_axis"})
        for g in _numbered(file, "outputs")
    ]
    if "program" in file:
        return _with_decay(_program(file["program"], ends, root), root)
    groups = _numbered(file, "layers")
    if not groups:
        raise InputError("it has no layers: they are the groups /layers/0, /layers/1, ...")
    entries = _with_names([_entry(group) for group in groups])
    layers = {
        entry["name"]: _layer(group, entry)
        for group, entry in zip(groups, entries, strict=True)
        if "shares" not in entry
    }
    inputs = _inputs(file, root, next(iter(layers.values()), None), [entry["name"] for entry in entries])
    names = {x.name for x in inputs} | {entry["name"] for entry in entries}
    sources = [inputs[0].name, *(entry["name"] for entry in entries)]
    calls = [_call(entry, layers, source, names) for entry, source in zip(entries, sources, strict=False)]
    steps = {entry["name"]: number(entry.get("step", 0), "a layer's step") for entry in entries}
    calls.sort(key=lambda call: steps[call.name])
    outputs, refusal = _outputs(ends or [{"source": sources[-1]}], root, names)
    return _with_decay(Model(inputs, tuple(layers.values()), tuple(calls), outputs, "native", refusal), root)


def _with_decay(model: Model, root: Attributes) -> Model:
    """Return the model with its weight decay, and with its optimiser if that has one."""
    rate, frozen, momentum, decoupled = (
        number(root.get(name, 0), name)
        for name in ("weight_decay", "frozen_squares", "optimizer_momentum", "optimizer_weight_decay")
    )
    excluded = root.get("exclude_from_weight_decay", [])
    words = tuple(typed(word, str, "exclude_from_weight_decay") for word in listed(excluded))
    labels = parse_json(typed(root.get("undecayed", "[]"), str, "undecayed"), "undecayed")
    undecayed = tuple(typed(label, str, "undecayed") for label in typed(labels, list, "undecayed"))
    coupled = number(root.get("optimizer_coupled_decay", 0), "optimizer_coupled_decay")
    if decoupled or coupled:
        name = typed(root.get("optimizer"), str, "optimizer")
        model = replace(model, optimizer=Optimizer(name, momentum, decoupled, coupled, undecayed))
    return replace(model, weight_decay=WeightDecay(rate, words, frozen, undecayed))


def _program(group: h5py.Group, ends: list[Attributes], root: Attributes) -> Model:
    from hesscli.loaders.native.programs import read_program  # only it needs torch's reader

    model = read_program(group)
    outputs, refusal = _outputs(ends, root, ())
    if not outputs or {(y.name, y.tensor) for y in outputs} - {(y.name, y.tensor) for y in model.outputs}:
        raise InputError("/outputs must list outputs of /program")
    return replace(model, outputs=outputs, loss_refusal=refusal)


def _check_format(version: Any) -> None:
    if any(version in (known, str(known), [known]) for known in spelling.FORMATS):
        return
    known = " or ".join(map(str, spelling.FORMATS))
    if number(version, "hesscli_format") > max(spelling.FORMATS):
        raise UnsupportedError(
            f"it is in native format {version}, and this hesscli reads {known}; upgrade hesscli"
        )
    raise malformed(version, known, "hesscli_format")


def _attributes(node: h5py.Group, allowed: Collection[str] | None = None) -> Attributes:
    found = {name: value for name, value in read_attributes(node).items() if not spelling.is_remark(name)}
    for name in found:
        if allowed is not None and name not in allowed:
            raise UnsupportedError(
                f"{node.name} has the attribute {name!r}, which hesscli does not know;"
                " if it is only a remark, begin its name with `note`"
            )
    return found


def _numbered(file: h5py.File, name: str) -> list[h5py.Group]:
    """Return the groups /name/0, /name/1, ..., in numerical order."""
    if name not in file:
        return []
    parent = file[name]
    if not isinstance(parent, h5py.Group):
        raise InputError(f"/{name} should be a group")
    _attributes(parent, ())
    limits.check_count(len(parent), limits.MAX_LAYERS, f"{name} in one model")
    groups: dict[int, h5py.Group] = {}
    for key in parent:
        group = parent[key]
        if not (isinstance(key, str) and key.isdecimal() and len(key) < 10 and isinstance(group, h5py.Group)):
            raise InputError(f"/{name} should hold only groups named 0, 1, ..., but holds {key!r}")
        if groups.setdefault(int(key), group) is not group:
            raise InputError(f"/{name} has two groups numbered {int(key)}")
    return [groups[index] for index in sorted(groups)]


def _entry(group: h5py.Group) -> Attributes:
    entry = _attributes(group)
    if "shares" in entry and (extra := {*entry, *arrays_in(group)} - spelling.CALL_ATTRIBUTES - {"shares"}):
        raise InputError(f"{group.name} shares another layer, so it cannot set {min(extra)!r} for itself")
    return entry


def _with_names(entries: list[Attributes]) -> list[Attributes]:
    given = [typed(entry["name"], str, "a layer's name") for entry in entries if "name" in entry]
    if len(set(given)) < len(given):
        raise InputError(f"two layers are named {next(n for n in given if given.count(n) > 1)!r}")
    fresh = Namer(given)
    for entry in entries:
        if "name" not in entry:
            entry["name"] = fresh(snake_case(str(entry.get("shares", entry.get("kind", "Dense")))))
    return entries


def _layer(group: h5py.Group, entry: Attributes) -> Layer:
    name = entry["name"]
    layer = Layer(name, typed(entry.get("kind", "Dense"), str, f"the kind of layer {name!r}"))
    weights = {key: read_array(dataset) for key, dataset in arrays_in(group).items()}
    options = {key: value for key, value in entry.items() if key not in spelling.LAYER_ATTRIBUTES}
    penalties = {
        key: Penalty(
            *(number(options.pop(a, 0), f"{a} of layer {name!r}") for a in (f"{key}_l1", f"{key}_l2"))
        )
        for key in (*weights, "activity")
        if f"{key}_l1" in options or f"{key}_l2" in options
    }
    activity_penalty = penalties.pop("activity", None)
    options |= _json_attribute(entry, "options", dict)
    if isinstance(options.get("activation"), str):
        options["activation"] = activation_name(options["activation"])
    if layer.kind == "Dense" and "bias" in weights and weights["bias"].shape[:-1] == (1,):
        weights["bias"] = weights["bias"][0]  # a row, as NumPy code often keeps it
    if "use_bias" in kind_of(layer).options:
        options.setdefault("use_bias", any(key.rpartition("/")[2] == "bias" for key in weights))
    return replace(
        layer,
        options=options,
        weights=weights,
        trainable=flag(entry.get("trainable", True), f"trainable of layer {name!r}"),
        penalties=penalties,
        activity_penalty=activity_penalty,
        activity_reduction=checked_reduction(entry.get("activity_reduction", "mean"), "activity_reduction"),
    )


def _json_attribute(entry: Attributes, key: str, expected: type[Any]) -> Any:
    if key not in entry:
        return expected()
    what = f"{key} of layer {entry['name']!r}"
    return typed(parse_json(typed(entry[key], str, what), what), expected, what)


def _call(entry: Attributes, layers: Mapping[str, Layer], previous: str, names: Collection[str]) -> Call:
    name = entry["name"]
    owner = typed(entry.get("shares", name), str, f"shares of layer {name!r}")
    if owner not in layers:
        raise InputError(f"layer {name!r} shares the weights of {owner!r}, which is no layer with its own")
    if "arguments" in entry and "inputs" in entry:
        raise InputError(f"layer {name!r} has both inputs and arguments; give one")
    if "arguments" in entry:
        arguments = spelling.read_argument(_json_attribute(entry, "arguments", list), names)
    else:
        inputs = entry.get("inputs", previous)
        refs = [spelling.read_tensor(x, names) for x in (inputs if isinstance(inputs, list) else [inputs])]
        arguments = spelling.arguments_from_inputs(layers[owner], refs)
    keywords = _json_attribute(entry, "keywords", dict)
    return Call(
        name, owner, tuple(arguments), {k: spelling.read_argument(v, names) for k, v in keywords.items()}
    )


def _inputs(file: h5py.File, root: Attributes, first: Layer | None, taken: list[str]) -> tuple[Input, ...]:
    declared = [_attributes(group, ("name", "shape")) for group in _numbered(file, "inputs")]
    if declared and "input_shape" in root:
        raise InputError("it has both /inputs and input_shape; give one")
    if not declared:
        declared = [{"shape": root["input_shape"] if "input_shape" in root else _implied_shape(file, first)}]
    fresh = Namer(taken)
    inputs = []
    for entry in declared:
        shape = entry.get("shape")
        sizes = [shape] if type(shape) is int else typed(shape, list, "an input's shape")
        name = typed(entry.get("name") or fresh("input"), str, "an input's name")
        inputs.append(checked_input(name, [None if size == spelling.OPEN_SIZE else size for size in sizes]))
    return tuple(inputs)


def _implied_shape(file: h5py.File, first: Layer | None) -> list[int]:
    """Return the shape of /data/x, unless a first dense layer says otherwise and the rows may be reshaped."""
    rows = file.get("data/x")
    stored = list(rows.shape[1:]) if isinstance(rows, h5py.Dataset) and rows.shape else None
    if first is not None and first.kind == "Dense":
        if "kernel" not in first.weights or first.weights["kernel"].ndim != 2:
            raise InputError(f"layer {first.name!r} needs a `kernel` array of shape (in, out)")
        width = len(first.weights["kernel"])
        return stored if stored and stored[-1] == width else [width]
    if stored is None:
        raise InputError("the input's shape is not known: set the attribute input_shape, or store /data/x")
    return stored


def _outputs(
    entries: list[Attributes], root: Attributes, names: Collection[str]
) -> tuple[tuple[Output, ...], str | None]:
    outputs = []
    for entry in entries:
        tensor: Ref = spelling.read_tensor(entry.get("source", entry.get("name")), names)
        name = typed(entry.get("name", entry.get("source")), str, "an output's name")
        if (axis := entry.get("class_axis")) not in (None, *CLASS_AXES.values()):
            raise InputError("an output's class_axis must be 1 or -1")
        outputs.append(Output(name, tensor, class_axis=axis))
    try:
        losses = [_loss(entry if "loss" in entry else root | entry) for entry in entries]
    except UnsupportedError as error:
        return tuple(outputs), str(error)
    refusal = typed(root["loss_refusal"], str, "loss_refusal") if "loss_refusal" in root else None
    return tuple(replace(output, loss=loss) for output, loss in zip(outputs, losses, strict=True)), refusal


def _loss(settings: Attributes) -> LossSpec | None:
    if "loss" not in settings:
        if orphans := settings.keys() & _LOSS_ATTRIBUTES:
            raise InputError(f"it sets {min(orphans)} but no loss")
        return None
    options = {key: value for key, value in settings.items() if key in _LOSS_OPTIONS}
    return checked_loss(settings["loss"], options, settings.get("loss_weight", 1), settings.get("reduction"))
