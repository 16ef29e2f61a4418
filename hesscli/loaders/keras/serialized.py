"""Keras's JSON encodings of objects, tuples, arrays and slices. An object is only ever read as data."""

import re
from typing import Any, NamedTuple

from hesscli.errors import UnsupportedError
from hesscli.loaders.json_values import constant_array, malformed, typed

Config = dict[str, Any]

_KERAS_MODULE = re.compile(r"(tf_keras|keras|tensorflow)(\.|$)")


class Port(NamedTuple):
    """A tensor as a config names it: an output of one of a layer's calls."""

    layer: str
    call: int = 0
    output: int | None = None  # None: all that the call returns, as a Sequential passes it on


def is_object(value: Any) -> bool:
    return isinstance(value, dict) and "class_name" in value


def is_built_in(entry: Config) -> bool:
    """Whether the class is Keras's own, as far as the file says. HDF5 files name no modules."""
    return "module" not in entry or bool(_KERAS_MODULE.match(str(entry["module"])))


def class_and_config(entry: Any, what: str) -> tuple[str, Config]:
    entry = typed(entry, dict, what)
    name = typed(entry.get("class_name"), str, f"the class_name of {what}")
    if not is_built_in(entry):
        raise user_code(what, f"the user class {name!r}")
    return name, typed(entry.get("config"), dict, f"the config of {what}")


def function_name(entry: Any, what: str) -> str | None:
    """The name of a function stored as text or as an object; None for any other object."""
    if not is_object(entry):
        return typed(entry, str, what)
    if entry["class_name"] == "__lambda__":
        raise user_code(what, "a Python lambda")
    if entry["class_name"] != "function":
        return None
    name = typed(entry.get("config"), str, f"the function of {what}")
    if not is_built_in(entry) and entry["module"] != "builtins":  # where some versions put their own
        raise user_code(what, f"the user function {name!r}")
    return name


def user_code(what: str, code: str) -> UnsupportedError:
    return UnsupportedError(
        f"{what} is {code}, and hesscli never runs code from a file;"
        " rebuild the model from Keras's own parts, copy the weights with `set_weights`, and save that"
    )


def is_port(value: Any) -> bool:
    return isinstance(value, list) and [type(item) for item in value[:3]] == [str, int, int]


def decoded(value: Any, arrays: bool = False) -> Any:
    """Plain JSON, with a `Port` for each tensor. Constants stay lists unless `arrays` is set."""
    if isinstance(value, list):
        return [decoded(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    config = value.get("config")
    match value.get("class_name"):
        case "__tuple__" | "TensorShape":
            items = value.get("items", config)
            return decoded(items.get("value") if isinstance(items, dict) else items, arrays)
        case "__tensor__" | "__numpy__":
            numbers = typed(config, dict, "a constant").get("value")
            return constant_array(numbers, "a constant") if arrays else numbers
        case "__slice__":
            return decoded(config, arrays)
        case "__ellipsis__":
            return "..."
        case "__keras_tensor__" if arrays:
            history = decoded(typed(config, dict, "a tensor").get("keras_history"))
            if not is_port(history):
                raise malformed(history, "[layer, call, output]", "a tensor's keras_history")
            return Port(*history[:3])
    return {key: decoded(item, arrays) for key, item in value.items()}


def flatten(structure: Any, path: tuple[str | int, ...] = ()) -> dict[tuple[str | int, ...], Any]:
    """The leaves of nested lists and maps, by their paths, in Keras's order: a map's keys are sorted."""
    if isinstance(structure, list) and not is_port(structure):
        children: Any = enumerate(structure)
    elif isinstance(structure, dict) and not is_object(structure):
        children = ((key, structure[key]) for key in sorted(structure))
    else:
        return {path: structure}
    return {at: leaf for key, child in children for at, leaf in flatten(child, (*path, key)).items()}
