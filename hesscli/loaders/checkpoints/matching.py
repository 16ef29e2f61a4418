"""Puts a checkpoint's parameters and buffers into a graph from elsewhere, as `load_state_dict` would."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array, Shape
from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders import limits
from hesscli.loaders.checkpoints.files import CheckpointFile
from hesscli.loaders.checkpoints.state_dicts import (
    StateDict,
    notes_on,
    readable,
    refuse_ties,
    tensor_dicts,
    the_only,
)
from hesscli.loaders.data.rows import listed
from hesscli.loaders.stored_arrays import follows
from hesscli.loaders.torch.program import TorchProgram, with_state
from hesscli.loaders.torch.tensors import StoredTensor
from hesscli.network.records import Model
from hesscli.spelling import flag

_MAX_PREFIX_PARTS = 8


class Needed(NamedTuple):
    """A parameter or buffer of a graph."""

    names: tuple[str, ...]  # several for a tie
    shape: Shape
    is_parameter: bool
    is_required: bool = True


class Match(NamedTuple):
    state: StateDict
    names: dict[Needed, list[str]]  # the entries that stand for each tensor that it has

    @property
    def size(self) -> int:
        return sum(each.is_required for each in self.names)


def with_checkpoint(graph: Model, file: CheckpointFile, key: str | None) -> tuple[Model, tuple[str, ...]]:
    """Return the model with the values of the state dict that fits it, and notes on where that was found."""
    needed = _needed(graph)
    shared = _shared_prefix([name for each in needed if each.is_required for name in each.names])
    owners = {_uncompiled(name).removeprefix(shared): each for each in needed for name in each.names}
    dicts = [each for each, _ in tensor_dicts(file)]
    if not (matches := [match for each in dicts for match in _matches(each, owners)]):
        held = listed(max(dicts, key=lambda each: len(each.entries)).entries, 4)
        raise InputError(
            f"it holds none of the architecture's tensors, such as {listed(owners, 4)}; it has {held}"
        )
    chosen = _fullest(matches, key)
    state = chosen.state

    # A second copy of the model, such as its running average, may lie beside it under a longer prefix.
    copies = [m for m in matches if m.state.entries is state.entries and m.size >= chosen.size]
    used = {name for copy in copies for tied in copy.names.values() for name in tied}
    scope = state if key else state._replace(prefix=state.prefix.removesuffix(shared))
    _require_same_tensors(chosen, needed, [name for name in scope.own if name not in used])

    values = _values(file, chosen)
    model = with_state(graph, {each.names[0]: values[tied[0]] for each, tied in chosen.names.items()})
    origin = f"{file.container} and {flag('architecture')}, {graph.origin}"
    return replace(model, origin=origin), notes_on(state, [n for n in state.entries if n not in values])


def _needed(graph: Model) -> list[Needed]:
    program = graph.program
    assert isinstance(program, TorchProgram)
    weights = {name: values for layer in graph.layers for name, values in layer.weights.items()}
    names = {name: [name] for name in weights}
    for name, first in program.ties.items():
        names[first].append(name)
    # No graph reads BatchNorm's count of batches, and torch too loads a state dict without it.
    saved = {name for name in program.graph.persistent if not name.endswith("num_batches_tracked")}
    return [
        *(Needed(tuple(names[name]), values.shape, True) for name, values in weights.items()),
        *(Needed((name,), values.shape, False, name in saved) for name, values in program.constants.items()),
    ]


def _matches(state: StateDict, owners: Mapping[str, Needed]) -> list[Match]:
    """Return a match for each prefix under which the dict has some of the needed tensors."""
    by_prefix: dict[str, dict[Needed, list[str]]] = {}
    for name in state.entries:
        parts = name.split(".")
        for cut in range(min(len(parts), _MAX_PREFIX_PARTS)):
            prefix, rest = "".join(f"{part}." for part in parts[:cut]), ".".join(parts[cut:])
            if not prefix.endswith("_orig_mod.") and (owner := owners.get(_uncompiled(rest))):
                by_prefix.setdefault(prefix, {}).setdefault(owner, []).append(name)
        limits.check_count(len(by_prefix), limits.MAX_LAYERS, "prefixes in a state dict")
    return [Match(state._replace(prefix=prefix), names) for prefix, names in by_prefix.items()]


def _fullest(matches: Sequence[Match], key: str | None) -> Match:
    """Return the match with the most tensors, among those at or under the key."""
    named = [each for each in matches if key in (None, each.state.label)]
    named = named or [each for each in matches if each.state.label.startswith(f"{key}.")]
    most = max((each.size for each in named), default=0)
    fullest = [each for each in named if each.size == most]
    the_only([each.state for each in fullest], [each.state for each in matches], key)
    return fullest[0]


def _require_same_tensors(match: Match, needed: Sequence[Needed], surplus: Sequence[str]) -> None:
    missing = [each.names[0] for each in needed if each.is_required and each not in match.names]
    misshapen = [
        f"{name} {entry.shape} instead of {each.shape}"
        for each, tied in match.names.items()
        for name in tied
        if isinstance(entry := match.state.entries[name], StoredTensor) and entry.shape != each.shape
    ]
    faults = {"it lacks": missing, "the architecture has no": surplus, "it has": misshapen}
    if found := [f"{words} {listed(some, 6)}" for words, some in faults.items() if some]:
        raise InputError(f"the state dict does not fit the architecture: {'; '.join(found)}")


def _values(file: CheckpointFile, match: Match) -> dict[str, Array]:
    """Return the matched entries' values, once they are known to be tied as the graph ties them."""
    entries = match.state.entries
    parameters = {tied[0]: entries[tied[0]] for each, tied in match.names.items() if each.is_parameter}
    refuse_ties(parameters, "but the architecture does not tie them")
    values = file.read(
        {name: readable(name, entries[name]) for tied in match.names.values() for name in tied}
    )
    for first, *others in match.names.values():
        if first in parameters and values[first].dtype.kind != "f":
            raise UnsupportedError(f"{first!r} holds {values[first].dtype}; quantised weights are not read")
        if differing := [name for name in others if not np.array_equal(values[name], values[first], True)]:
            raise InputError(f"{first!r} and {differing[0]!r} differ, and the architecture ties them")
        for name in others:
            follows(values[name], values[first].view)
    return values


def _shared_prefix(names: Sequence[str]) -> str:
    """Return the leading modules that all names share, as a wrapper adds, short of a tensor's own module."""
    parts = zip(*(_uncompiled(name).split(".")[:-2] for name in names), strict=False)
    prefix = ""
    for column in parts:
        if len(set(column)) > 1:
            break
        prefix += f"{column[0]}."
    return prefix


def _uncompiled(name: str) -> str:
    return name.replace("_orig_mod.", "")  # `torch.compile` adds it, to a whole model or to a part
