"""The arrays of whole-model HDF5 and of Keras 2's `save_weights`: a list for each outermost layer."""

from collections import defaultdict

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.loaders.keras.containers import NamedArrays
from hesscli.loaders.keras.tree import Leaf, Member, Placeholder, Tree, leaves, wrong_array_count
from hesscli.loaders.keras.writer import Writer
from hesscli.network.layers import is_trained, weight_names

Slot = tuple[Leaf, str]  # where an array goes: the leaf, and the weight's name


def attach_listed(tree: Tree, groups: dict[str, NamedArrays], writer: Writer) -> None:
    """Keras pairs layers and lists by position. Where the names all agree, they are the better evidence."""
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
        raise wrong_array_count(f"layer {member.name!r}", len(slots), len(stored))
    owners = [leaf for leaf, _ in slots]
    arrays: defaultdict[Leaf, list[Array]] = defaultdict(list)
    for leaf, (_, array) in zip(_owners_by_name(owners, stored) or owners, stored, strict=True):
        arrays[leaf].append(array)
    for leaf, found in arrays.items():
        leaf.fill(found)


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
