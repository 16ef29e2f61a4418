"""Keras's JSON encodings of objects, arrays, slices and calls. An object is only ever read as data."""

import re
from typing import Any, NamedTuple

from hesscli.errors import UnsupportedError
from hesscli.loaders.json_values import constant_array, malformed, typed

Config = dict[str, Any]

LIVE_ADVICE = "load the model in Python with KERAS_BACKEND=torch, and pass it to `hesscli.from_keras`"
_KERAS_MODULE = re.compile(r"(tf_keras|keras|tensorflow)(\.|$)")


class Port(NamedTuple):
    """A tensor as a config names it: an output of one of a layer's calls."""

    layer: str
    call: int = 0
    output: int | None = None  # None: all that the call returns, as a Sequential passes it on


def is_object(value: Any) -> bool:
    return isinstance(value, dict) and "class_name" in value


def is_built_in(entry: Config) -> bool:
    """Return whether the class is Keras's own, as far as the file says. HDF5 files name no modules."""
    return "module" not in entry or bool(_KERAS_MODULE.match(str(entry["module"])))


def class_and_config(entry: Any, what: str) -> tuple[str, Config]:
    entry = typed(entry, dict, what)
    name = typed(entry.get("class_name"), str, f"the class_name of {what}")
    if not is_built_in(entry):
        raise user_code(what, f"the custom class {name!r}")
    return name, typed(entry.get("config"), dict, f"the config of {what}")


def function_name(entry: Any, what: str) -> str | None:
    """Return the name of a function stored as text or as an object; None for any other object."""
    if not is_object(entry):
        return typed(entry, str, what)
    if entry["class_name"] == "__lambda__":
        raise user_code(what, "a Python lambda")
    if entry["class_name"] != "function":
        return None
    name = typed(entry.get("config"), str, f"the function of {what}")
    if not is_built_in(entry) and entry["module"] != "builtins":  # where some versions put their own
        raise user_code(what, f"the custom function {name!r}")
    return name


def user_code(what: str, code: str) -> UnsupportedError:
    return UnsupportedError(f"{what} is {code}, and hesscli never runs code from a file; {LIVE_ADVICE}")


def is_port(value: Any) -> bool:
    return isinstance(value, list) and [type(item) for item in value[:3]] == [str, int, int]


def decoded(value: Any, arrays: bool = False) -> Any:
    """Return plain JSON, with a `Port` for each tensor. Constants stay lists unless `arrays` is set."""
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
    """Return the leaves of nested lists and maps by path, in Keras's order: a map's keys are sorted."""
    if isinstance(structure, list) and not is_port(structure):
        children: Any = enumerate(structure)
    elif isinstance(structure, dict) and not is_object(structure):
        children = ((key, structure[key]) for key in sorted(structure))
    else:
        return {path: structure}
    return {at: leaf for key, child in children for at, leaf in flatten(child, (*path, key)).items()}


class InboundNode(NamedTuple):
    arguments: list[Any]
    keywords: Config


def read_nodes(inbound: Any, what: str, is_operation: bool) -> list[InboundNode]:
    what = f"the inbound_nodes of {what}"
    return [_node(node, what, is_operation) for node in typed(inbound, list, what)]


def _node(node: Any, what: str, is_operation: bool) -> InboundNode:
    if isinstance(node, dict) and node.keys() == {"args", "kwargs"}:
        node = decoded(node, arrays=True)
        return InboundNode(typed(node["args"], list, what), typed(node["kwargs"], dict, what))
    # The old form holds the first argument alone, and each tensor in it repeats the keywords.
    keywords: Config = {}
    first = _first_argument(decoded(node), keywords, what)
    if isinstance(first, list) and len(first) == 1 and not is_operation:
        first = first[0]
    return InboundNode([first], {key: _with_ports(value) for key, value in keywords.items()})


def _first_argument(value: Any, keywords: Config, what: str) -> Any:
    if isinstance(value, dict):
        return {key: _first_argument(item, keywords, what) for key, item in value.items()}
    if not (typed(value, list, what) and isinstance(value[0], str)):
        return [_first_argument(item, keywords, what) for item in value]
    if len(value) > 3:
        keywords.update(typed(value[3] or {}, dict, what))
    if len(value) >= 3 and value[:2] == ["_CONSTANT_VALUE", -1]:
        return constant_array(value[2], what) if isinstance(value[2], list) else value[2]
    if not is_port(value):
        raise malformed(value, "[layer, call, output]", f"a tensor in {what}")
    return Port(*value[:3])


def _with_ports(value: Any) -> Any:
    if is_port(value):
        return Port(*value[:3])
    if isinstance(value, dict):
        return {key: _with_ports(item) for key, item in value.items()}
    return [_with_ports(item) for item in value] if isinstance(value, list) else value
