"""Which parameter each entry of a torch optimiser stands for. Its state dict only numbers them.

The names settle it, if the optimiser was given `named_parameters()`, and so do shapes that differ. Otherwise
each group is taken to list its parameters in the model's order, as any filter of `parameters()` does, and
to be one run of them if it can be, as a backbone and a head are. That must leave one way to deal them out.
Groups that differ only in their weight decay are first taken to sort the parameters by their roles.
"""

from collections.abc import Collection, Sequence
from itertools import product
from typing import NamedTuple

from hesscli.arrays import Shape
from hesscli.errors import InputError
from hesscli.loaders.lowering import weight_layout
from hesscli.loaders.torch.program import TorchProgram
from hesscli.network.records import Model

_MAX_WAYS = 1000  # kept open at once. Only many groups of equal shapes reach it, and those are ambiguous.
_MAX_ROLE_GROUPS = 3  # matrices, gains and biases
_NAME_THEM = "give the optimiser `named_parameters()`, so that its state dict holds their names"

Candidates = Sequence[Sequence[Collection[str]]]  # for each entry of each group, the parameters that fit it


class Entry(NamedTuple):
    name: str | None
    shape: Shape | None  # None for one without a state


def parameter_names(
    groups: Sequence[Sequence[Entry]], model: Model, decayed: Sequence[bool] = ()
) -> tuple[list[list[str]], tuple[str, ...]]:
    """Return the parameter of each entry of each group, and a note if their order had to be assumed.

    `decayed` tells which groups have a weight decay, if nothing else sets them apart.
    """
    assert isinstance(model.program, TorchProgram)
    shapes = {name: values.shape for layer in model.layers for name, values in layer.weights.items()}
    aliases = {name: name for name in shapes} | dict(model.program.ties)
    fitting = {entry: _fitting(entry, shapes, aliases) for group in groups for entry in dict.fromkeys(group)}
    if stray := next((entry for entry in fitting if not fitting[entry]), None):
        described = " ".join(str(part) for part in stray if part is not None)
        raise InputError(f"its state does not fit: the model has no parameter {described}")
    if all(len(names) == 1 for names in fitting.values()):
        sole = [[min(fitting[entry]) for entry in group] for group in groups]
        if len({name for group in sole for name in group}) == sum(map(len, groups)):
            return sole, ()

    # An entry without a state is first taken for a frozen parameter, which the optimiser may hold or not.
    trained = [tensor.label for tensor in weight_layout(model).tensors]
    frozen = shapes.keys() - set(trained)
    candidates = [[fitting[entry] for entry in group] for group in groups]
    strict = [
        [fitting[entry] & frozen if entry.shape is None else fitting[entry] for entry in group]
        for group in groups
    ]
    count, every = sum(map(len, groups)), list(shapes)
    whole = [
        (allowed, names) for allowed, names in ((strict, every), (candidates, trained)) if len(names) == count
    ]
    if any(decayed) and not all(decayed) and len(groups) <= _MAX_ROLE_GROUPS:
        held = trained if len(trained) == count else every
        if found := _dealt_by_role(candidates, held, shapes, decayed):
            return found, (
                "Its parameter groups were identified as weights, normalisation scales and biases.",
            )
    attempts = [(*each, in_runs) for each in whole for in_runs in (True, False)]
    for allowed, names, in_runs in (*attempts, (candidates, every, False)):
        if found := _dealt(allowed, names, in_runs):
            is_plain = len(groups) == 1 and len(names) == count
            return found, () if is_plain else (
                "Its groups were matched to the parameters by order and shape.",
            )
    raise InputError(
        f"its state does not fit the model's parameters in their order; if it is this model's, {_NAME_THEM}"
    )


def _fitting(entry: Entry, shapes: dict[str, Shape], aliases: dict[str, str]) -> frozenset[str]:
    """Return the parameters of the entry's shape and name. Either name may have a wrapper's prefix."""
    names = {name for name, shape in shapes.items() if entry.shape in (None, shape)}
    if entry.name is None:
        return frozenset(names)
    given = f".{entry.name.replace('_orig_mod.', '')}"
    own = {f".{alias.replace('_orig_mod.', '')}": name for alias, name in aliases.items() if name in names}
    if ends := [alias for alias in own if given.endswith(alias)]:
        return frozenset([own[max(ends, key=len)]])
    return frozenset(name for alias, name in own.items() if alias.endswith(given))


def _role(name: str, shapes: dict[str, Shape]) -> str:
    """Return matrix or bias, or a normalisation's gain or shift, which goes with the gains or the biases."""
    if len(shapes[name]) > 1:
        return "matrix"
    if "bias" not in name.rpartition(".")[2]:
        return "gain"
    return "shift" if len(shapes.get(name.removesuffix("bias") + "weight", ())) == 1 else "bias"


def _dealt_by_role(
    candidates: Candidates, names: Sequence[str], shapes: dict[str, Shape], decayed: Sequence[bool]
) -> list[list[str]] | None:
    """Return the one way to fill the groups with whole roles, and the matrices decayed; None if not one."""
    roles, places = {name: _role(name, shapes) for name in names}, range(len(candidates))
    ways = set[tuple[tuple[str, ...], ...]]()
    for matrix, gain, bias, shift in product(places, repeat=4):
        if not decayed[matrix] or shift not in (gain, bias):
            continue
        homes = {"matrix": matrix, "gain": gain, "shift": shift, "bias": bias}
        way = tuple(tuple(name for name in names if homes[roles[name]] == place) for place in places)
        if all(
            len(own) == len(group) and all(name in fitting for name, fitting in zip(own, group, strict=True))
            for own, group in zip(way, candidates, strict=True)
        ):
            ways.add(way)
    return [*map(list, ways.pop())] if len(ways) == 1 else None


def _dealt(candidates: Candidates, names: Sequence[str], in_runs: bool) -> list[list[str]] | None:
    """Return the one way to fill the groups from the names in order, less any surplus; None if none."""
    surplus = len(names) - sum(map(len, candidates))
    # By how full each group is: the groups that the names so far went to, or None if several ways lead there.
    ways: dict[tuple[int, ...], tuple[int, ...] | None] = {(0,) * len(candidates): ()}
    for done, name in enumerate(names):
        following: dict[tuple[int, ...], tuple[int, ...] | None] = {}
        for filled, way in ways.items():
            moves = {-1: filled} if done - sum(filled) < surplus else {}
            is_within_run = in_runs and any(0 < n < len(x) for n, x in zip(filled, candidates, strict=True))
            for index, (group, count) in enumerate(zip(candidates, filled, strict=True)):
                if count < len(group) and name in group[count] and (count or not is_within_run):
                    moves[index] = (*filled[:index], count + 1, *filled[index + 1 :])
            for index, after in moves.items():
                following[after] = None if way is None or after in following else (*way, index)
        ways = following
        if len(ways) > _MAX_WAYS:
            break
    else:
        if (full := tuple(map(len, candidates))) not in ways:
            return None
        if (only := ways[full]) is not None:
            return [
                [name for name, to in zip(names, only, strict=True) if to == index]
                for index in range(len(full))
            ]
    raise InputError(f"the file does not tell which parameters its groups hold; {_NAME_THEM}")
