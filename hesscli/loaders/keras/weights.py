"""Hang the stored arrays on a tree's leaves. Keras has two ways of laying them out."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.keras.layouts import in_tensorflow_layout
from hesscli.loaders.keras.tree import Leaf, Member, Placeholder, Tree, leaves
from hesscli.loaders.keras.writer import Writer
from hesscli.loaders.naming import Namer, snake_case
from hesscli.network.layers import is_trained, weight_names

NamedArrays = list[tuple[str, Array]]
Slot = tuple[Leaf, str]  # where an array goes: the leaf, and the weight's name


@dataclass(frozen=True)
class ListedWeights:
    """Whole-model HDF5 and Keras 2's `save_weights`: one list for each of the outermost model's layers."""

    groups: dict[str, NamedArrays]


@dataclass(frozen=True)
class WalkedWeights:
    """`.keras` and `.weights.h5`: arrays at paths like `layers/lstm_1/cell/vars/0`, named after classes."""

    arrays: dict[str, Array]


def attach_weights(tree: Tree, stored: ListedWeights | WalkedWeights, writer: Writer) -> None:
    if isinstance(stored, ListedWeights):
        _attach_listed(tree, stored.groups, writer)
    else:
        _Walker(stored.arrays, writer).attach(tree)
    for leaf in leaves(tree):
        leaf.layer = in_tensorflow_layout(leaf.layer, writer)


def _mismatch(what: str, expected: int, found: int) -> InputError:
    return InputError(
        f"{what} needs {expected} weight arrays, but {found} are stored for it:"
        " the weights belong to another architecture, or it is a user class with a built-in name"
    )


def _fill(leaf: Leaf, arrays: Sequence[Array]) -> None:
    leaf.layer = replace(leaf.layer, weights=dict(zip(weight_names(leaf.layer), arrays, strict=True)))


def _attach_listed(tree: Tree, groups: dict[str, NamedArrays], writer: Writer) -> None:
    """Keras pairs layers and lists by position. Where the names all agree, they are the better evidence."""
    members = [member for member in tree.members if any(weight_names(x.layer) for x in leaves(member.body))]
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
        leaf.tied = leaf.tied or _is_a_copy(leaf)


def _attach_list(member: Member, stored: NamedArrays, writer: Writer) -> None:
    trained, others = _slots(member.body, writer, outermost=True)
    slots = trained + others
    if len(slots) != len(stored):  # a layer that is met twice within one list is stored once
        within = set(leaves(member.body))
        for leaf in within:
            leaf.tied = leaf.twin in within
        slots = [slot for slot in slots if not slot[0].tied]
    if len(slots) != len(stored):
        raise _mismatch(f"layer {member.name!r}", len(slots), len(stored))
    owners = [leaf for leaf, _ in slots]
    arrays: defaultdict[Leaf, list[Array]] = defaultdict(list)
    for leaf, (_, array) in zip(_owners_by_name(owners, stored) or owners, stored, strict=True):
        arrays[leaf].append(array)
    for leaf, found in arrays.items():
        _fill(leaf, found)


def _slots(body: Leaf | Tree | Placeholder, writer: Writer, outermost: bool) -> tuple[list[Slot], list[Slot]]:
    """Keras's `trainable_weights` and `non_trainable_weights`, which a list holds in that order."""
    every = [(leaf, name) for leaf in leaves(body) for name in weight_names(leaf.layer)]
    if not isinstance(body, Tree) or writer.keras_3:
        frozen = outermost and isinstance(body, Tree) and not body.trainable
        trained = {slot for slot in every if is_trained(slot[0].layer, slot[1]) and not frozen}
        return [slot for slot in every if slot in trained], [slot for slot in every if slot not in trained]
    parts = [_slots(member.body, writer, outermost=False) for member in body.members]
    first, last = ([slot for part in parts for slot in part[side]] for side in (0, 1))
    return (first, last) if body.trainable else ([], first + last)


def _owners_by_name(owners: list[Leaf], stored: NamedArrays) -> list[Leaf] | None:
    """Each array's layer by the scope in its name, if that gives every layer its right number of arrays.

    The order of a nested model's list depends on what was frozen when it was saved, which an architecture
    saved at another time does not tell.
    """
    by_name = {leaf.layer.name: leaf for leaf in owners}
    found = []
    for name, _ in stored:
        found += [by_name[scope] for scope in name.split("/")[:-1] if scope in by_name][-1:]
    return found if sorted(map(id, found)) == sorted(map(id, owners)) else None


def _is_a_copy(leaf: Leaf) -> bool:
    """A layer that two nested models share is stored with each: the same name, config and random numbers."""
    if leaf.twin is None or leaf.twin.tied:
        return False
    mine, theirs = leaf.layer.weights, leaf.twin.layer.weights
    same = all(np.array_equal(array, theirs[name]) for name, array in mine.items())
    return same and any(np.any(array != array.flat[0]) for array in mine.values() if array.size)


class _Walker:
    """Walks the tree as Keras does when it saves: depth first, storing each object where first met."""

    def __init__(self, arrays: dict[str, Array], writer: Writer) -> None:
        self._writer = writer
        self._met: set[str] = set()
        self._below: defaultdict[str, list[tuple[list[str], Array]]] = defaultdict(list)
        self._unused = set(arrays)
        for path, array in arrays.items():
            parts = path.split("/")
            if starts := [index + 2 for index, part in enumerate(parts[:-2]) if part == "layers"]:
                self._below["/".join(parts[: starts[-1]])].append((parts[starts[-1] :], array))

    def attach(self, tree: Tree) -> None:
        self._visit(tree, "")
        if stray := sorted(path for path in self._unused if path.startswith(("layers/", "vars/"))):
            raise UnsupportedError(f"the weights hold {stray[0]!r}, which the architecture has no place for")

    def _visit(self, tree: Tree, prefix: str) -> None:
        numbered = Namer()
        for member in tree.members:
            met_before = member.marked_shared and member.name in self._met
            self._met.add(member.name)
            # Keras 3 spends a number on an object that it has already stored, and Keras 2 does not.
            skipped = met_before and not self._writer.keras_3
            group = f"{prefix}layers/{'' if skipped else numbered(snake_case(member.class_name))}"
            if isinstance(member.body, Tree):
                self._visit(member.body, f"{group}/{'layer/' * member.wrappers}")
            elif isinstance(member.body, Leaf) and weight_names(member.body.layer):
                self._take(member.body, group)

    def _take(self, leaf: Leaf, group: str) -> None:
        stored, names = self._below[group], weight_names(leaf.layer)
        if not stored and leaf.twin is not None:
            leaf.tied = True
            return
        self._unused -= {"/".join([group, *parts]) for parts, _ in stored}
        queues: defaultdict[str, deque[Array]] = defaultdict(deque)
        for parts, array in sorted(stored, key=lambda item: (len(item[0][-1]), item[0][-1])):  # as numbers
            queues[_sublayer(parts)].append(array)
        wanted = [name.rpartition("/")[0] for name in names]
        if sorted(wanted) != sorted(part for part, queue in queues.items() for _ in queue):
            raise _mismatch(f"layer {leaf.layer.name!r}", len(names), len(stored))
        _fill(leaf, [queues[part].popleft() for part in wanted])


def _sublayer(parts: list[str]) -> str:
    """The prefix of a weight's name, from the attributes on its path: `_query_dense/vars/0` gives `query`."""
    attributes = [part.lstrip("_") for part in parts[:-2] if part not in ("cell", "layer")]
    prefix = "/".join(name.removesuffix("_dense").removesuffix("_layer") for name in attributes)
    return "attention_output" if prefix == "output" else prefix
