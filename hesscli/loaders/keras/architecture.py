"""From a model's config to its tree."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

from hesscli.errors import InputError
from hesscli.loaders import limits
from hesscli.loaders.json_values import malformed, typed
from hesscli.loaders.keras import layer_config
from hesscli.loaders.keras.operations import read_operation
from hesscli.loaders.keras.serialized import (
    Config,
    InboundNode,
    Port,
    class_and_config,
    decoded,
    flatten,
    is_built_in,
    is_port,
    read_nodes,
    user_code,
)
from hesscli.loaders.keras.tree import Leaf, Member, Path, Placeholder, Tree, leaves
from hesscli.loaders.keras.writer import Writer
from hesscli.loaders.naming import Namer

_MODEL_CLASSES = ("Sequential", "Functional", "Model")


def read_architecture(entry: Any, writer: Writer) -> Tree:
    entry = typed(entry, dict, "the architecture")
    if "class_name" not in entry and "layers" in entry:  # what `get_config` returns
        entry = {"class_name": "Functional" if "input_layers" in entry else "Sequential", "config": entry}
    tree = _tree(entry, "the model", writer, depth=0)
    found = list(leaves(tree))
    limits.check_count(len(found), limits.MAX_LAYERS, "layers in one model")
    _note_twins(found)
    return tree


def _tree(entry: Config, what: str, writer: Writer, depth: int) -> Tree:
    limits.check_count(depth, limits.MAX_NESTING, "models and wrappers within one another")
    class_name = typed(entry.get("class_name"), str, f"the class_name of {what}")
    config = entry.get("config")
    if isinstance(config, list):  # a Sequential, before Keras 2.2.3
        config = {"layers": config}
    if class_name not in _MODEL_CLASSES or not is_built_in(entry) or config in (None, {}):
        raise user_code(what, f"a subclassed model ({class_name!r})")
    config = typed(config, dict, f"the config of {what}")
    entries = typed(config.get("layers"), list, f"the list of layers of {what}")
    limits.check_count(len(entries), limits.MAX_LAYERS, "layers in one model")
    members = [_member(item, f"layer {index} of {what}", writer, depth) for index, item in enumerate(entries)]
    if not members or len({member.name for member in members}) < len(members):
        raise InputError(f"{what} has no layers, or two with the same name")
    trainable = layer_config.is_trainable(config, what)
    if class_name == "Sequential":
        return _chained(members, _declared_shape(entry, config, entries[0]), trainable)
    ends = (_ports(config.get(key), f"the {key} of {what}") for key in ("input_layers", "output_layers"))
    return Tree(members, next(ends), next(ends), False, trainable)


def _chained(members: list[Member], batch_shape: object, trainable: bool) -> Tree:
    if not isinstance(members[0].body, Placeholder):
        name = Namer(member.name for member in members)(f"{members[0].name}_input")
        members = [Member(name, "", Placeholder(batch_shape)), *members]
    for previous, member in pairwise(members):
        member.nodes = [InboundNode([Port(previous.name)], {})]
    return Tree(members, {(): Port(members[0].name)}, {(): Port(members[-1].name)}, True, trainable)


def _declared_shape(entry: Config, config: Config, first: Config) -> object:
    """Return the input's shape of a Sequential without an InputLayer. Later layers' shapes are stale."""
    built = entry.get("build_config")
    on_first = _batch_shape(first["config"]) if isinstance(first["config"], dict) else None
    at_build = config.get("build_input_shape") or (
        built.get("input_shape") if isinstance(built, dict) else None
    )
    return on_first or decoded(at_build)


def _batch_shape(config: Config) -> object:
    return decoded(config.get("batch_shape") or config.get("batch_input_shape"))


def _ports(structure: Any, what: str) -> dict[Path, Port]:
    ports = flatten(decoded(structure))
    if not ports or not all(map(is_port, ports.values())):
        raise malformed(structure, "a list of [layer, call, output]", what)
    return {path: Port(*port[:3]) for path, port in ports.items()}


def _member(entry: Any, position: str, writer: Writer, depth: int) -> Member:
    entry = typed(entry, dict, position)
    class_name = typed(entry.get("class_name"), str, f"the class_name of {position}")
    config = entry.get("config")
    own_name = config.get("name") if isinstance(config, dict) else None
    name = typed(entry.get("name") or own_name or position, str, f"the name of {position}")
    what = f"layer {name!r}"
    if operation := read_operation(name, entry, writer):
        return operation
    if class_name == "InputLayer":
        return Member(name, class_name, Placeholder(_batch_shape(class_and_config(entry, what)[1])))
    body, wrappers = _body(name, entry, writer, depth)
    nodes = read_nodes(entry.get("inbound_nodes", []), what, is_operation=False)
    return Member(name, class_name, body, nodes, wrappers)


def _body(name: str, entry: Any, writer: Writer, depth: int) -> tuple[Leaf | Tree, int]:
    """Return a layer or a nested model, and the number of TimeDistributed wrappers around it."""
    what = f"layer {name!r}"
    limits.check_count(depth, limits.MAX_NESTING, "models and wrappers within one another")
    if typed(entry, dict, what).get("class_name") in _MODEL_CLASSES:
        return _tree(entry, what, writer, depth + 1), 0
    class_name, config = class_and_config(entry, what)
    if class_name != "TimeDistributed":
        layer = layer_config.read_layer(name, class_name, config, writer, depth)
        return Leaf(layer, str(config.get("name", name))), 0
    if config.get("activity_regularizer"):
        raise layer_config.activity_refusal(what)
    body, wrappers = _body(name, config.get("layer"), writer, depth + 1)
    trainable = layer_config.is_trainable(config, what)
    if isinstance(body, Tree):  # in Keras 3, this only orders the arrays of an HDF5 list
        body.trainable = trainable and (writer.keras_3 or body.trainable)
    elif not trainable and writer.wrappers_freeze:
        body.layer = replace(body.layer, trainable=False)
    return body, wrappers + 1


def _note_twins(found: list[Leaf]) -> None:
    """Link the leaves with one config. Keras repeats a shared layer's, and marks only some as shared."""
    first: dict[str, Leaf] = {}
    for leaf in found:
        earlier = first.setdefault(repr(replace(leaf.layer, name=leaf.own_name)), leaf)
        leaf.twin = None if earlier is leaf else earlier
