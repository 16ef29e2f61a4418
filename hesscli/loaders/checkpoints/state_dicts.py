"""Finds the one state dict among all that a checkpoint holds."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders import limits
from hesscli.loaders.checkpoints.files import CheckpointFile
from hesscli.loaders.checkpoints.pickles import Opaque
from hesscli.loaders.data.rows import listed, quoted
from hesscli.loaders.other_formats import needs_export
from hesscli.loaders.torch.tensors import StoredTensor
from hesscli.spelling import option

Entries = dict[str, StoredTensor | Opaque]  # an `Opaque` is a tensor of a kind that is not read

_OTHER_TENSORS = ("torch._utils._rebuild", "torch._tensor._rebuild", "safetensors.")


class StateDict(NamedTuple):
    """The tensors of one dict in a checkpoint, or those among them that have a prefix."""

    place: str  # the keys that lead to the dict, joined by dots
    entries: Entries  # all of the dict's
    prefix: str = ""  # such as "module."

    @property
    def label(self) -> str:
        return _joined(self.place, self.prefix.rstrip(".")) or "."

    @property
    def own(self) -> Entries:
        return {name: entry for name, entry in self.entries.items() if name.startswith(self.prefix)}


def lone_state(file: CheckpointFile, key: str | None) -> StateDict:
    """Return the state dict that `key` names, or else the only one with a matrix in it."""
    found = list(tensor_dicts(file))
    if key is not None:
        within = [each._replace(prefix=_rest(key, each.place)) for each, _ in found]
        chosen = [each for each in within if each.label == key and each.own]
        return the_only(chosen, [each for each, _ in found], key)
    with_matrix = [(each, pure) for each, pure in found if any(map(_has_two_axes, each.entries.values()))]
    chosen = [each for each, pure in with_matrix if pure] or [each for each, _ in with_matrix]
    return the_only(chosen or [each for each, _ in found], [], None)


def readable(name: str, entry: StoredTensor | Opaque) -> StoredTensor:
    if isinstance(entry, Opaque):
        raise UnsupportedError(
            f"the array {name!r} is stored as {quoted(entry.name.rpartition('.')[2])}: quantised, sparse,"
            " complex and sharded tensors are not read"
        )
    return entry


def refuse_ties(entries: Entries, consequence: str) -> None:
    """Refuse two parameters that begin at one byte, since taking them as two would give another Hessian."""
    first: dict[tuple[str | None, int], str] = {}
    for name, entry in entries.items():
        if isinstance(entry, Opaque) or 0 in entry.shape:
            continue
        if (other := first.setdefault((entry.member, entry.start), name)) != name:
            raise UnsupportedError(f"{other!r} and {name!r} are tied, {consequence}")


def notes_on(state: StateDict | None, unused: Sequence[str]) -> tuple[str, ...]:
    notes = (
        [] if state is None or state.label == "." else [f"The weights are those under {quoted(state.label)}."]
    )
    return (*notes, f"Arrays that are not used as weights: {listed(unused)}.") if unused else tuple(notes)


def tensor_dicts(file: CheckpointFile) -> Iterator[tuple[StateDict, bool]]:
    """Yield each dict that holds tensors, but for an optimiser's, and whether it holds nothing else."""
    waiting: deque[tuple[str, Any]] = deque([("", file.contents)])
    seen, tensors, has_module, has_matrix = set(), 0, False, False
    while waiting:
        place, node = waiting.popleft()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, Opaque):
            has_module |= isinstance(node.state, dict) and "_parameters" in node.state
            node = node.entries
        if not isinstance(node, dict | list | tuple) or (isinstance(node, dict) and "param_groups" in node):
            continue
        entries: Entries = {}
        for name, value in node.items() if isinstance(node, dict) else enumerate(node):
            if _is_tensor(value) and isinstance(name, str):
                limits.check_count(len(name), limits.MAX_NAME_LENGTH, "characters in a tensor's name")
                if not name.isprintable():
                    raise InputError(f"the name {quoted(name)} is not valid text")
                entries[name] = value
            elif value and isinstance(value, dict | list | tuple | Opaque):
                waiting.append((_joined(place, str(name)[:100])[:200], value))
        limits.check_count(tensors := tensors + len(entries), limits.MAX_ENTRIES, "tensors in a checkpoint")
        if entries:
            has_matrix |= any(map(_has_two_axes, entries.values()))
            yield StateDict(place, entries), len(entries) == len(node)
    if has_module and not has_matrix:
        raise needs_export(
            "it is a whole pickled module, from `torch.save(model)`, which cannot be read without running"
            " its code"
        )
    if not tensors:
        raise InputError("it holds no state dict; save one with `torch.save(model.state_dict(), path)`")


def the_only(chosen: Sequence[StateDict], known: Sequence[StateDict], key: str | None) -> StateDict:
    """Return the one that was chosen. Several that hold the very same tensors count as one."""
    if not chosen:
        labels = listed(quoted(each.label) for each in known)
        raise InputError(f"{option('state_dict', key)} names no state dict in it; it has {labels}")
    first, tensors = chosen[0], list(chosen[0].own.values())
    if any(list(other.own.values()) != tensors for other in chosen[1:10]) or len(chosen) > 10:
        raise InputError(
            f"it holds several state dicts ({listed(quoted(each.label) for each in chosen)}); choose one,"
            f" as with {option('state_dict', first.label)}"
        )
    return first


def _joined(place: str, rest: str) -> str:
    return f"{place}.{rest}" if place and rest else place or rest


def _rest(key: str, place: str) -> str:
    """Return the prefix that, within the dict at `place`, the key would stand for."""
    rest = key.removeprefix(place).strip(".")
    return rest and f"{rest}."


def _is_tensor(value: object) -> bool:
    return isinstance(value, StoredTensor) or (
        isinstance(value, Opaque) and value.name.startswith(_OTHER_TENSORS)
    )


def _has_two_axes(entry: StoredTensor | Opaque) -> bool:
    return isinstance(entry, Opaque) or len(entry.shape) >= 2
