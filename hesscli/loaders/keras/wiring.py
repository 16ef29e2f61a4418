"""From a tree to flat records: each layer once under its own name, and nested models inlined as calls."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hesscli.errors import InputError
from hesscli.loaders import limits
from hesscli.loaders.assembly import checked_input, sorted_by_dependence
from hesscli.loaders.json_values import typed
from hesscli.loaders.keras.serialized import Config, InboundNode, Port, flatten
from hesscli.loaders.keras.tree import Leaf, Member, Placeholder, Tree, leaves
from hesscli.loaders.keras.writer import Writer
from hesscli.loaders.naming import Namer
from hesscli.network.records import Call, Input, Layer, Model, Output, Ref, find_all, map_all

CallId = tuple[str, int]  # a member's name, and which of its nodes
Result = str | list[Ref]  # the name of a layer's call, or all the tensors of a nested model or an input


def flattened(tree: Tree, writer: Writer, origin: str) -> Model:
    calls, connections = _inlined_size(tree)
    limits.check_count(calls, limits.MAX_LAYERS, "calls of layers in one model")
    limits.check_count(connections, limits.MAX_CONNECTIONS, "connections in one model")
    inputs = _inputs(tree)
    layers = _named_layers(tree, writer, [x.name for x in inputs])
    inliner = _Inliner(layers, writer, Namer([x.name for x in inputs] + [x.name for x in layers.values()]))
    tensors = inliner.inline(tree, [Ref(x.name) for x in inputs], {})
    # Keras names an output after the layer or nested model that gives it.
    ends = [port.layer for port in tree.outputs.values()]
    names = ends if len(ends) == len(tensors) else ends * len(tensors)
    outputs = tuple(map(Output, map(Namer(), names), tensors))
    for layer in layers.values():
        if layer.name not in inliner.called:
            raise InputError(f"layer {layer.name!r} is never called")
    return Model(inputs, tuple(layers.values()), tuple(inliner.calls), outputs, origin)


def _inlined_size(tree: Tree) -> tuple[int, int]:
    """Return the counts of calls and connections, which can double with each level of nesting."""
    calls, connections = 0, len(tree.members) + len(tree.inputs) + len(tree.outputs)
    for member in tree.members:
        inner = _inlined_size(member.body) if isinstance(member.body, Tree) else (1, 0)
        calls += len(member.nodes) * inner[0]
        connections += len(member.nodes) * inner[1] + len(find_all(member.nodes, Port))
    return calls, connections


def _inputs(tree: Tree) -> tuple[Input, ...]:
    members = {member.name: member.body for member in tree.members}
    inputs = []
    for port in tree.inputs.values():
        if not isinstance(body := members.get(port.layer), Placeholder):
            raise InputError(f"the model's input {port.layer!r} is not one of its InputLayers")
        if body.batch_shape is None:
            return _implied_inputs(tree, port.layer)
        shape = typed(body.batch_shape, list, f"the shape of input {port.layer!r}")
        inputs.append(checked_input(port.layer, shape[1:]))
    return tuple(inputs)


def _implied_inputs(tree: Tree, name: str) -> tuple[Input, ...]:
    """Return the input of a Sequential that learnt its shape from a nested model, or from its first batch."""
    if tree.sequential and len(tree.members) > 1 and not (first := tree.members[1]).wrappers:
        if isinstance(first.body, Tree):
            return _inputs(first.body)
        if isinstance(first.body, Leaf) and first.body.layer.kind == "Dense":
            return (checked_input(name, list(first.body.layer.weights["kernel"].shape[:1])),)
    raise InputError(f"the shape of input {name!r} is not stored; begin the model with `Input`, and save it")


def _named_layers(tree: Tree, writer: Writer, taken: list[str]) -> dict[Leaf, Layer]:
    """Return the layers in the order of `trainable_weights`. A name that clashes takes its models' too."""
    found = [item for item in _walk(tree, writer, (), tree.trainable) if not item[0].tied]
    uses = Counter([*taken, *(leaf.layer.name for leaf, _, _ in found)])
    fresh = Namer(taken)
    layers = {}
    for leaf, parents, unfrozen in found:
        layer = leaf.layer
        name = fresh(layer.name if uses[layer.name] == 1 else "/".join([*parents, layer.name]))
        trainable = layer.trainable and unfrozen
        # Keras 3 puts no penalty on frozen weights.
        penalties = layer.penalties if trainable or not writer.keras_3 else {}
        layers[leaf] = replace(layer, name=name, trainable=trainable, penalties=penalties)
    return layers


def _walk(
    tree: Tree, writer: Writer, parents: tuple[str, ...], unfrozen: bool
) -> Iterator[tuple[Leaf, tuple[str, ...], bool]]:
    for member in tree.members:
        if isinstance(member.body, Leaf):
            yield member.body, parents, unfrozen
        elif isinstance(member.body, Tree):
            # In Keras 3 a layer can be thawed within a frozen nested model; in Keras 2 it cannot.
            within = unfrozen and (writer.keras_3 or member.body.trainable)
            yield from _walk(member.body, writer, (*parents, member.name), within)


class _Inliner:
    def __init__(self, layers: dict[Leaf, Layer], writer: Writer, fresh: Namer) -> None:
        self.calls: list[Call] = []
        self.called: set[str] = set()
        self._layers, self._writer, self._fresh = layers, writer, fresh

    def inline(self, tree: Tree, tensors: list[Ref], inherited: Config) -> list[Ref]:
        """Return a model's outputs for these tensors. `inherited` keywords go to each of its calls."""
        if not tree.sequential and len(tensors) != len(tree.inputs):
            raise InputError(f"a nested model takes {len(tree.inputs)} inputs, but is given {len(tensors)}")
        given = [tensors] if tree.sequential else [[tensor] for tensor in tensors]
        results: dict[CallId, Result] = {
            (port.layer, 0): value for port, value in zip(tree.inputs.values(), given, strict=True)
        }
        members = {member.name: member for member in tree.members}
        numbering = _CallNumbering(tree, self._writer)
        nodes = {(m.name, index): node for m in tree.members for index, node in enumerate(m.nodes)}
        reads = {key: [numbering.call(port) for port in find_all(node, Port)] for key, node in nodes.items()}
        for key in sorted_by_dependence(reads, lambda key: key[0]):
            if key in nodes:
                node = map_all(nodes[key], Port, lambda port: _tensor(results, numbering.call(port), port))
                results[key] = self._apply(members[key[0]], InboundNode(*node), inherited)
        ends = [_tensor(results, numbering.end(port), port) for port in tree.outputs.values()]
        return find_all(ends, Ref)

    def _apply(self, member: Member, node: InboundNode, inherited: Config) -> Result:
        inherited = dict(inherited)
        if member.wrappers:
            inherited["time_distributed"] = inherited.get("time_distributed", 0) + member.wrappers
        if isinstance(member.body, Tree):
            if node.keywords.get("training") is not None:
                inherited["training"] = node.keywords["training"]
            return self.inline(member.body, _nested_inputs(member, member.body, node), inherited)
        if not isinstance(leaf := member.body, Leaf):
            raise InputError(f"the InputLayer {member.name!r} is in the middle of the model")
        layer = self._layers[leaf.twin if leaf.tied and leaf.twin else leaf].name
        keywords = {key: value for key, value in node.keywords.items() if value is not None}
        if member.wrappers:
            keywords.pop("mask", None)  # masks travel with the tensors
        name = self._fresh(f"{layer}_call") if layer in self.called else layer
        self.called.add(layer)
        self.calls.append(Call(name, layer, tuple(node.arguments), inherited | keywords))
        return name


class _CallNumbering:
    """Which of a layer's stored calls a port means.

    The first call of a nested model is number 0 or 1, by version and by how the model was built, and
    Keras 3.0 also counts calls made outside the model. But a config keeps only the calls that something
    reads, in order, so the k-th smallest number in use is the k-th call.
    """

    def __init__(self, tree: Tree, writer: Writer) -> None:
        self._members = {member.name: member for member in tree.members}
        self._keras_3 = writer.keras_3
        self._miswritten = not writer.keras_3 and any(leaf.twin for leaf in leaves(tree))
        used: defaultdict[str, set[int]] = defaultdict(set)
        ends = [self._as_inner(port) for port in tree.outputs.values()]
        for port in [*find_all([member.nodes for member in tree.members], Port), *ends]:
            used[port.layer].add(port.call)
        self._index = {name: {n: i for i, n in enumerate(sorted(numbers))} for name, numbers in used.items()}

    def call(self, port: Port) -> CallId:
        if port.layer not in self._members:
            cause = "; Keras 2 miswrites a layer that two Functional models share" if self._miswritten else ""
            raise InputError(f"the model reads {port.layer!r}, which is not one of its layers{cause}")
        stored, index = len(self._members[port.layer].nodes), self._index[port.layer]
        if stored > 1 and len(index) != stored:
            raise InputError(f"layer {port.layer!r} has {stored} calls, but the model reads {len(index)}")
        return port.layer, index[port.call] if stored > 1 else 0

    def end(self, port: Port) -> CallId:
        port = self._as_inner(port)
        key = self.call(port)
        if self._keras_3 and len(self._members[port.layer].nodes) > 1 and key[1] != port.call:
            raise InputError(f"the calls of layer {port.layer!r} are numbered inconsistently")
        return key

    def _as_inner(self, port: Port) -> Port:
        """Return the port counted from 0. In `output_layers`, Keras 3 counts a nested Functional's from 1."""
        member = self._members.get(port.layer)
        shifted = self._keras_3 and member is not None and member.class_name == "Functional"
        return port._replace(call=port.call - shifted)


def _tensor(results: dict[CallId, Result], key: CallId, port: Port) -> Ref | list[Ref]:
    if key not in results:
        raise InputError(f"the model reads {port.layer!r}, which is not connected to its inputs")
    result = results[key]
    if isinstance(result, str):
        return Ref(result, port.output or 0)
    if port.output is None:
        return result[0] if len(result) == 1 else result
    if not 0 <= port.output < len(result):
        raise InputError(f"{port.layer!r} has no output number {port.output}")
    return result[port.output]


def _nested_inputs(member: Member, tree: Tree, node: InboundNode) -> list[Ref]:
    argument: Any = node.arguments[0] if node.arguments else node.keywords.get("inputs")
    # A map of tensors goes by the keys of the model's inputs, or else by their names.
    keys = [
        path[0] if path and isinstance(path[0], str) else port.layer for path, port in tree.inputs.items()
    ]
    if isinstance(argument, dict) and argument.keys() >= set(keys):
        argument = [argument[key] for key in dict.fromkeys(keys)]
    tensors = list(flatten(argument).values())
    if not tensors or not all(isinstance(tensor, Ref) for tensor in tensors):
        raise InputError(f"the nested model {member.name!r} is called on something other than tensors")
    return tensors
