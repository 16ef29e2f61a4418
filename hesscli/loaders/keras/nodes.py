"""A layer's `inbound_nodes`: the arguments of each of its calls, in the old form or the new."""

from typing import Any, NamedTuple

from hesscli.loaders.json_values import constant_array, malformed, typed
from hesscli.loaders.keras.serialized import Config, Port, decoded, is_port


class Node(NamedTuple):
    arguments: list[Any]
    keywords: Config


def read_nodes(inbound: Any, what: str, is_operation: bool) -> list[Node]:
    what = f"the inbound_nodes of {what}"
    return [_node(node, what, is_operation) for node in typed(inbound, list, what)]


def _node(node: Any, what: str, is_operation: bool) -> Node:
    if isinstance(node, dict) and node.keys() == {"args", "kwargs"}:
        node = decoded(node, arrays=True)
        return Node(typed(node["args"], list, what), typed(node["kwargs"], dict, what))
    # The old form holds the first argument alone, and each tensor in it repeats the keywords.
    keywords: Config = {}
    first = _first_argument(decoded(node), keywords, what)
    if isinstance(first, list) and len(first) == 1 and not is_operation:
        first = first[0]
    return Node([first], {key: _with_ports(value) for key, value in keywords.items()})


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
