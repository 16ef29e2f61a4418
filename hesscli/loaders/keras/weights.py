"""Puts the stored arrays on a tree's leaves: from lists or by path, and in TensorFlow's layout."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.keras.assets import ADAPTED, attach_state
from hesscli.loaders.keras.containers import NamedArrays
from hesscli.loaders.keras.layers import is_trained, weight_names
from hesscli.loaders.keras.tree import Leaf, Member, Placeholder, Tree, leaves
from hesscli.loaders.keras.writer import Writer
from hesscli.loaders.naming import Namer, snake_case
from hesscli.loaders.stored_arrays import follows
from hesscli.network.records import Layer

_PLAIN_CONVOLUTIONS = ("Conv1D", "Conv2D", "Conv3D")
Slot = tuple[Leaf, str]  # where an array goes: the leaf, and the weight's name


def attach_listed(tree: Tree, groups: dict[str, NamedArrays], writer: Writer) -> None:
    """Fill the leaves from a list for each outermost layer: by name if all agree, and else by position."""
    members = [member for member in tree.members if member.has_weights]
    names = [name for name, arrays in groups.items() if arrays]
    if len(names) != len(members):
        raise InputError(
            f"the architecture has {len(members)} layers with weights, but the file has {len(names)}"
        )
    if set(names) == {member.name for member in members}:
        names = [member.name for member in members]
    for member, name in zip(members, names, strict=True):
        _attach_list(member, groups[name], writer)
    for leaf in leaves(tree):
        if not leaf.tied and leaf.twin and _is_a_copy(leaf):
            leaf.tied = True
            for name, copy in leaf.layer.weights.items():
                follows(copy, leaf.twin.layer.weights[name].view)


def _attach_list(member: Member, stored: NamedArrays, writer: Writer) -> None:
    trained, others = _slots(member.body, writer, outermost=True)
    slots = trained + others
    if len(slots) != len(stored):  # a layer that is met twice within one list is stored once
        within = set(leaves(member.body))
        for leaf in within:
            leaf.tied = leaf.twin in within
        slots = [slot for slot in slots if not slot[0].tied]
    if len(slots) != len(stored):
        raise _wrong_array_count(f"layer {member.name!r}", len(slots), len(stored))
    owners = [leaf for leaf, _ in slots]
    arrays: defaultdict[Leaf, list[Array]] = defaultdict(list)
    for leaf, (_, array) in zip(_owners_by_name(owners, stored) or owners, stored, strict=True):
        arrays[leaf].append(array)
    for leaf, found in arrays.items():
        leaf.fill(found)


def _slots(body: Leaf | Tree | Placeholder, writer: Writer, outermost: bool) -> tuple[list[Slot], list[Slot]]:
    """Return Keras's `trainable_weights` and `non_trainable_weights`, which a list holds in that order."""
    every = [(leaf, name) for leaf in leaves(body) for name in weight_names(leaf.layer)]
    if not isinstance(body, Tree) or writer.keras_3:
        frozen = outermost and isinstance(body, Tree) and not body.trainable
        trained = {slot for slot in every if is_trained(slot[0].layer, slot[1]) and not frozen}
        return [slot for slot in every if slot in trained], [slot for slot in every if slot not in trained]
    parts = [_slots(member.body, writer, outermost=False) for member in body.members]
    first, last = ([slot for part in parts for slot in part[side]] for side in (0, 1))
    return (first, last) if body.trainable else ([], first + last)


def _owners_by_name(owners: list[Leaf], stored: NamedArrays) -> list[Leaf] | None:
    """Return each array's layer by the scope in its name, if every layer then has its count of arrays.

    The order of a nested model's list depends on what was frozen when it was saved, which an architecture
    saved at another time does not tell.
    """
    by_name = {leaf.layer.name: leaf for leaf in owners}
    found = []
    for name, _ in stored:
        found += [by_name[scope] for scope in name.split("/")[:-1] if scope in by_name][-1:]
    return found if sorted(map(id, found)) == sorted(map(id, owners)) else None


def _is_a_copy(leaf: Leaf) -> bool:
    """Return whether it is a layer that two nested models share: the same name, config and random numbers."""
    if leaf.twin is None or leaf.twin.tied:
        return False
    mine, theirs = leaf.layer.weights, leaf.twin.layer.weights
    same = all(np.array_equal(array, theirs[name]) for name, array in mine.items())
    return same and any(np.any(array != array.flat[0]) for array in mine.values() if array.size)


def attach_walked(tree: Tree, arrays: dict[str, Array], assets: Mapping[str, bytes], writer: Writer) -> None:
    """Fill the leaves from `.keras` or `.weights.h5`, with paths like `layers/lstm_1/cell/vars/0`.

    Keras walks the model depth first, and stores each object where it first meets it. A group is named after
    the layer's class and numbered among its siblings; the layer's own name plays no part.
    """
    walker = _Walker(arrays, assets, writer)
    walker.visit(tree, "")
    if stray := sorted(path for path in walker.unused if path.startswith(("layers/", "vars/"))):
        raise UnsupportedError(f"the weights hold {stray[0]!r}, which the architecture has no place for")


class _Walker:
    def __init__(self, arrays: dict[str, Array], assets: Mapping[str, bytes], writer: Writer) -> None:
        self.unused = set(arrays)
        self._assets, self._writer = assets, writer
        self._met: set[tuple[str, str]] = set()
        self._groups: set[str] = set()  # of layers and nested models that hold any array
        self._below: defaultdict[str, list[tuple[list[str], Array]]] = defaultdict(list)
        for path, array in arrays.items():
            parts = path.split("/")
            ends = [index + 2 for index, part in enumerate(parts[:-2]) if part == "layers"]
            self._groups.update("/".join(parts[:end]) for end in ends)
            if ends:
                self._below["/".join(parts[: ends[-1]])].append((parts[ends[-1] :], array))

    def visit(self, tree: Tree, prefix: str) -> None:
        # Keras 3 spends a number on an object that it has already stored, and Keras 2 does not.
        repeats = set() if self._writer.keras_3 else self._repeats(tree, prefix)
        numbered = Namer()
        for member in tree.members:
            self._met.add((member.class_name, member.name))
            name = "" if member.name in repeats else numbered(snake_case(member.class_name))
            group = f"{prefix}layers/{name}"
            if isinstance(member.body, Tree):
                self.visit(member.body, f"{group}/{'layer/' * member.wrappers}")
            elif isinstance(member.body, Leaf) and member.has_weights:
                self._take(member.body, group)
            elif isinstance(member.body, Leaf) and member.body.layer.kind in ADAPTED:
                stored = self._below[group]
                self.unused -= {"/".join([group, *parts]) for parts, _ in stored}
                asset = self._assets.get(group + "/layer" * member.wrappers)
                attach_state(member.body, asset, {parts[-1]: array for parts, array in stored})

    def _repeats(self, tree: Tree, prefix: str) -> set[str]:
        """Return the members that look like earlier objects, where the count of groups shows they are."""
        met = set(self._met)
        counts = Counter(member.class_name for member in tree.members)
        alike: defaultdict[str, set[str]] = defaultdict(set)
        for member in tree.members:
            same = (member.class_name, member.name) in met and all(x.twin for x in leaves(member.body))
            if same and member.has_weights:
                alike[member.class_name].add(member.name)
            met.update(_mentions(member))
        repeats: set[str] = set()
        for class_name, names in alike.items():
            numbered, stem = Namer(), snake_case(class_name)
            stored = [f"{prefix}layers/{numbered(stem)}" in self._groups for _ in range(counts[class_name])]
            if not any(stored[-len(names) :]):
                repeats |= names
            elif not stored[-1]:
                raise UnsupportedError(
                    f"the file does not tell which of {sorted(names)} are shared with another nested model;"
                    " give different layers different names, or save the model as HDF5"
                )
        return repeats

    def _take(self, leaf: Leaf, group: str) -> None:
        stored, names = self._below[group], weight_names(leaf.layer)
        if not stored and leaf.twin is not None:
            leaf.tied = True
            return
        self.unused -= {"/".join([group, *parts]) for parts, _ in stored}
        queues: defaultdict[str, deque[Array]] = defaultdict(deque)
        for parts, array in sorted(stored, key=lambda item: (len(item[0][-1]), item[0][-1])):  # as numbers
            queues[_sublayer(parts)].append(array)
        wanted = [name.rpartition("/")[0] for name in names]
        if sorted(wanted) != sorted(part for part, queue in queues.items() for _ in queue):
            raise _wrong_array_count(f"layer {leaf.layer.name!r}", len(names), len(stored))
        leaf.fill([queues[part].popleft() for part in wanted])


def _sublayer(parts: list[str]) -> str:
    """Return the prefix of a weight's name, from its path: `_query_dense/vars/0` gives `query`."""
    attributes = [part.lstrip("_") for part in parts[:-2] if part not in ("cell", "layer")]
    prefix = "/".join(name.removesuffix("_dense").removesuffix("_layer") for name in attributes)
    return "attention_output" if prefix == "output" else prefix


def _mentions(member: Member) -> list[tuple[str, str]]:
    inner = member.body.members if isinstance(member.body, Tree) else []
    return [(member.class_name, member.name), *(mention for x in inner for mention in _mentions(x))]


def _wrong_array_count(what: str, expected: int, found: int) -> InputError:
    return InputError(
        f"{what} needs {expected} weight arrays, but {found} are stored for it: the weights belong to"
        " another architecture, or it is a custom class with a built-in name"
    )


def in_tensorflow_layout(layer: Layer, writer: Writer) -> Layer:
    """Return the layer with the arrays that cuDNN or Theano laid out as Keras loads them on TensorFlow."""
    if writer.keras_3:
        return layer
    weights = dict(layer.weights)
    for name in layer.weights:
        if name.endswith("recurrent_kernel"):
            weights |= _from_cudnn(layer, name.removesuffix("recurrent_kernel"))
    if writer.backend == "theano":
        weights |= _from_theano(layer)
    return replace(layer, weights=weights)


def _from_cudnn(layer: Layer, prefix: str) -> dict[str, Array]:
    """Return the arrays relaid if they are cuDNN's, whose bias has a half for the input and for the state."""
    names = [prefix + name for name in ("kernel", "recurrent_kernel", "bias")]
    if not all(name in layer.weights for name in names):
        return {}
    kernel, recurrent, bias = (layer.weights[name] for name in names)
    if recurrent.ndim != 2 or not recurrent.size or kernel.shape[1:] != recurrent.shape[1:]:
        return {}
    units, columns = recurrent.shape
    if columns not in (3 * units, 4 * units) or bias.shape != (2 * columns,):
        return {}
    is_lstm = columns == 4 * units
    if is_lstm and names[2] in layer.penalties:
        raise UnsupportedError(
            f"layer {layer.name!r} penalises cuDNN's two biases, which are read as their sum"
        )

    def relaid(matrix: Array) -> Array:
        """Return it with each gate's (rows, units) block read as a (units, rows) matrix in C order."""
        gates = np.hsplit(matrix, columns // units)
        return np.hstack([gate.reshape(units, len(matrix)).T for gate in gates])

    halves = bias.reshape(2, columns)
    arrays = relaid(kernel), relaid(recurrent), halves.sum(0) if is_lstm else halves

    def as_stored(matrix: Array) -> Array:
        return np.hstack([gate.T.reshape(gate.shape) for gate in np.hsplit(matrix, columns // units)])

    follows(kernel, lambda: as_stored(arrays[0]))
    follows(recurrent, lambda: as_stored(arrays[1]))
    if is_lstm:
        follows(halves[0], lambda: halves[0] + (arrays[2] - halves.sum(0)))
    return dict(zip(names, arrays, strict=True))


def _from_theano(layer: Layer) -> dict[str, Array]:
    """Return the kernel mirrored, as Theano convolves. Its `same` padding is read only where centred."""
    plain = layer.kind in _PLAIN_CONVOLUTIONS and "kernel" in layer.weights
    taps = layer.weights["kernel"].shape[:-2] if plain else ()
    centred = plain and all(size % 2 for size in taps) and layer.options.get("strides") == [1] * len(taps)
    if ("Conv" in layer.kind and not plain) or (layer.options.get("padding") == "same" and not centred):
        raise UnsupportedError(
            f"layer {layer.name!r} is a {layer.kind} from the Theano backend, whose arithmetic for it is not"
            " reproduced; load the model in Keras 2 on TensorFlow, check its accuracy, and save it again"
        )
    return {"kernel": np.flip(layer.weights["kernel"], tuple(range(len(taps))))} if plain else {}
