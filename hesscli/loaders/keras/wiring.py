"""From a tree to flat records: each layer once under its own name, and nested models inlined as calls."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hesscli.errors import InputError
from hesscli.loaders import limits
from hesscli.loaders.assembly import checked_input
from hesscli.loaders.json_values import typed
from hesscli.loaders.keras.call_order import CallId, CallNumbering, in_keras_order
from hesscli.loaders.keras.layers.masks import makes_mask
from hesscli.loaders.keras.layers.registry import output_count
from hesscli.loaders.keras.serialized import Config, InboundNode, Port, flatten
from hesscli.loaders.keras.tree import Leaf, Member, Placeholder, Tree
from hesscli.loaders.keras.writer import Writer
from hesscli.loaders.naming import Namer
from hesscli.network.records import Call, Input, Layer, Model, Output, Ref, find_all, map_all

Result = str | list[Ref]  # the name of a layer's call, or all the tensors of a nested model or an input


def flattened(tree: Tree, writer: Writer, origin: str) -> Model:
    calls, connections = _inlined_size(tree)
    limits.check_count(calls, limits.MAX_LAYERS, "calls of layers in one model")
    limits.check_count(connections, limits.MAX_CONNECTIONS, "connections in one model")
    inputs = _inputs(tree)
    layers = _named_layers(tree, writer, [x.name for x in inputs])
    fresh = Namer([x.name for x in inputs] + [x.name for x in layers.values()])
    inliner = _Inliner(layers, writer, fresh, _has_masks(tree))
    tensors = inliner.inline(tree, [Ref(x.name) for x in inputs], {})
    # Keras names an output after the layer or nested model that gives it. Data go by these names.
    ends = [port.layer for port in tree.outputs.values()]
    names = ends if len(ends) == len(tensors) else ends * len(tensors)
    outputs = tuple(map(Output, map(Namer(x.name for x in inputs), names), tensors))
    for layer in layers.values():
        if layer.name not in inliner.called:
            raise InputError(f"layer {layer.name!r} is never called")
    return Model(inputs, (*layers.values(), *inliner.borders), tuple(inliner.calls), outputs, origin)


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
            within = unfrozen and (member.body.trainable or not writer.wrappers_freeze)
            yield from _walk(member.body, writer, (*parents, member.name), within)


class _Inliner:
    def __init__(self, layers: dict[Leaf, Layer], writer: Writer, fresh: Namer, masked: bool) -> None:
        self.calls: list[Call] = []
        self.called: set[str] = set()
        self.borders: list[Layer] = []  # see layers/nesting.py
        self._layers, self._writer, self._fresh, self._masked = layers, writer, fresh, masked

    def inline(self, tree: Tree, tensors: list[Ref], inherited: Config) -> list[Ref]:
        """Return a model's outputs for these tensors. `inherited` keywords go to each of its calls."""
        if not tree.sequential and len(tensors) != len(tree.inputs):
            raise InputError(f"a nested model takes {len(tree.inputs)} inputs, but is given {len(tensors)}")
        given = [tensors] if tree.sequential else [[tensor] for tensor in tensors]
        results: dict[CallId, Result] = {
            (port.layer, 0): value for port, value in zip(tree.inputs.values(), given, strict=True)
        }
        members = {member.name: member for member in tree.members}
        numbering = CallNumbering(tree, self._writer)
        nodes = {(m.name, index): node for m in tree.members for index, node in enumerate(m.nodes)}
        reads = {
            key: [
                numbering.call(port)
                for port in find_all([node.arguments, sorted(node.keywords.items())], Port)
            ]
            for key, node in nodes.items()
        }
        ends = [(numbering.end(port), port) for port in tree.outputs.values()]
        for key in in_keras_order(reads, [key for key, _ in ends]):
            if key in nodes:
                node = map_all(nodes[key], Port, lambda port: _tensor(results, numbering.call(port), port))
                results[key] = result = self._apply(member := members[key[0]], InboundNode(*node), inherited)
                if tree.sequential and isinstance(member.body, Leaf):  # it hands on all of a layer's outputs
                    results[key] = [Ref(str(result), at) for at in range(output_count(member.body.layer))]
        return find_all([_tensor(results, *end) for end in ends], Ref)

    def _apply(self, member: Member, node: InboundNode, inherited: Config) -> Result:
        if isinstance(member.body, Tree):
            return self._apply_model(member, member.body, node, inherited)
        if not isinstance(leaf := member.body, Leaf):
            raise InputError(f"the InputLayer {member.name!r} is in the middle of the model")
        layer = self._layers[leaf.twin if leaf.tied and leaf.twin else leaf].name
        keywords = {key: value for key, value in node.keywords.items() if value is not None}
        if member.wrappers:
            keywords["time_distributed"] = inherited.get("time_distributed", 0) + member.wrappers
            if self._masked and self._writer.keras_3:
                keywords["drops_step_masks"] = True
        name = self._fresh(f"{layer}_call") if layer in self.called else layer
        self.called.add(layer)
        self.calls.append(Call(name, layer, tuple(node.arguments), inherited | keywords))
        return name

    def _apply_model(self, member: Member, tree: Tree, node: InboundNode, outer: Config) -> list[Ref]:
        inner = dict(outer)
        if node.keywords.get("training") is not None:
            inner["training"] = node.keywords["training"]
        if member.wrappers:
            key = "within_steps" if self._masked else "time_distributed"
            inner[key] = outer.get(key, 0) + member.wrappers
        tensors, masks = _nested_inputs(member, tree, node)
        is_bordered = self._masked and member.wrappers > 0
        is_reset = any(masks) and not self._writer.keras_3
        inputs = [
            self._border("NestedInput", member, (x,), mask, outer) if mask or is_reset or is_bordered else x
            for x, mask in zip(tensors, masks, strict=True)
        ]
        outputs = self.inline(tree, inputs, inner)
        if is_bordered:
            return [self._border("NestedOutput", member, (tensors[0], y), masks[0], outer) for y in outputs]
        return outputs

    def _border(
        self, kind: str, member: Member, arguments: tuple[Ref, ...], mask: Ref | None, inherited: Config
    ) -> Ref:
        """Return the output of a new call, which gives a nested model's input or output its mask."""
        name = self._fresh(f"{member.name}_{kind.removeprefix('Nested').lower()}")
        options = {"keras_version": list(self._writer.version), "wrappers": member.wrappers}
        self.borders.append(Layer(name, kind, options))
        self.calls.append(Call(name, name, arguments, inherited | ({"mask": mask} if mask else {})))
        return Ref(name)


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


def _nested_inputs(member: Member, tree: Tree, node: InboundNode) -> tuple[list[Ref], list[Ref | None]]:
    """Return the tensors that a nested model is called on, and the mask that is given for each."""
    # A map of tensors goes by the keys of the model's inputs, or else by their names.
    keys = [
        path[0] if path and isinstance(path[0], str) else port.layer for path, port in tree.inputs.items()
    ]

    def by_input(argument: Any) -> list[Any]:
        if isinstance(argument, dict) and argument.keys() >= set(keys):
            argument = [argument[key] for key in dict.fromkeys(keys)]
        return list(flatten(argument).values())

    given = dict(zip(("inputs", "training", "mask"), node.arguments, strict=False)) | node.keywords
    tensors, masks = by_input(given.get("inputs")), by_input(given.get("mask"))
    if not tensors or not all(isinstance(x, Ref) for x in [*tensors, *(m for m in masks if m is not None)]):
        raise InputError(f"the nested model {member.name!r} is called on something other than tensors")
    return tensors, (masks + [None] * len(tensors))[: len(tensors)]


def _has_masks(tree: Tree) -> bool:
    """Return whether any layer makes a mask, or any call is given one."""
    return any(
        find_all([node.keywords.get("mask") for node in member.nodes], Port)
        or (isinstance(member.body, Tree) and _has_masks(member.body))
        or (isinstance(member.body, Leaf) and makes_mask(member.body.layer))
        for member in tree.members
    )
