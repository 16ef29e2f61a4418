"""Which arrays are kernels, which bias goes with each, and in which orders and layouts the layers fit."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.loaders.data.rows import listed, quoted
from hesscli.spelling import option

Role = Literal["kernel", "bias"]
Key = tuple[str | int, ...]
KernelLayout = Literal["in-out", "out-in"]

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("w", "weight", "weights", "kernel", "coef", "coefs"), "kernel"),
    **dict.fromkeys(("b", "bias", "biases", "intercept", "intercepts"), "bias"),
}
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]{1,9}|[^\W\d_]+")
_MAX_STEPS = 20_000  # in the search for an order: some milliseconds


class Pair(NamedTuple):
    kernel: str
    bias: str | None = None
    key: Key = ()  # the words and numbers that the two names share

    @property
    def names(self) -> list[str]:
        return [self.kernel] if self.bias is None else [self.kernel, self.bias]


class Chain(NamedTuple):
    pairs: tuple[Pair, ...]
    layout: KernelLayout


def paired_by_name(arrays: Mapping[str, Array]) -> tuple[list[Pair], list[str]]:
    """Return the layers, in no particular order, and the arrays that belong to none."""
    parsed = {name: _parse(name) for name in arrays}
    if _are_numbered_alternately(arrays):
        names = [f"arr_{index}" for index in range(len(arrays))]
        return [Pair(names[index], names[index + 1], (index,)) for index in range(0, len(names), 2)], []
    pairs: dict[Key, Pair] = {}
    for name, (role, key) in parsed.items():
        if role == "kernel" and arrays[name].ndim == 2:
            pairs.setdefault(key, Pair(name, key=key))
    for name, (role, key) in parsed.items():
        if role == "bias" and _is_vector(arrays[name]) and key in pairs and pairs[key].bias is None:
            pairs[key] = pairs[key]._replace(bias=name)
    used = {name for pair in pairs.values() for name in pair.names}
    return list(pairs.values()), [name for name in arrays if name not in used]


def paired_as_listed(names: Sequence[str], arrays: Mapping[str, Array], layers: int) -> list[Pair]:
    """Return each of the named kernels, with the bias that follows it. `layers` counts the activations."""
    weights = option("weights")
    for name in names:
        if name not in arrays:
            raise InputError(f"{weights} {quoted(name)} is not among the arrays: {described(arrays)}")
    if len(set(names)) < len(names):
        raise InputError(f"{weights} lists an array twice; tied weights need a Keras or native file")
    matrices_are_kernels = sum(arrays[name].ndim == 2 for name in names) == layers
    pairs: list[Pair] = []
    for name in names:
        array, role = arrays[name], _parse(name)[0]
        awaits_bias = bool(pairs) and pairs[-1].bias is None
        could_be_bias = awaits_bias and _is_vector(array)
        if could_be_bias and (array.ndim < 2 or role == "bias" or not (role or matrices_are_kernels)):
            pairs[-1] = pairs[-1]._replace(bias=name)
        elif array.ndim == 2:
            pairs.append(Pair(name))
        else:
            raise InputError(
                f"{weights} must list each layer's kernel, a matrix, and then its bias; {name!r} has shape"
                f" {array.shape}"
            )
    return pairs


def runs_by_number(pairs: Sequence[Pair]) -> list[list[Pair]]:
    """Return the runs of names that differ only in their numbers, such as fc2 and fc10, in that order."""
    runs: dict[tuple[str, ...], list[Pair]] = {}
    for pair in sorted(pairs, key=lambda pair: [part for part in pair.key if isinstance(part, int)]):
        runs.setdefault(tuple(part for part in pair.key if isinstance(part, str)), []).append(pair)
    return list(runs.values())


def chains(
    runs: Sequence[Sequence[Pair]], arrays: Mapping[str, Array], layout: KernelLayout
) -> list[Chain] | None:
    """Return up to two ways to interleave the runs so that shapes chain; None if too many need trying."""
    pairs = [pair for run in runs for pair in run]
    sizes = {pair: in_out(arrays[pair.kernel], layout).shape for pair in pairs}
    if any(pair.bias is not None and arrays[pair.bias].size != sizes[pair][1] for pair in pairs):
        return []
    found: list[Chain] = []
    waiting: list[tuple[tuple[Pair, ...], tuple[int, ...]]] = [((), (0,) * len(runs))]
    steps = 0
    while waiting and len(found) < 2:
        chain, taken = waiting.pop()
        if len(chain) == len(pairs):
            found.append(Chain(chain, layout))
        if (steps := steps + len(runs)) > _MAX_STEPS:
            return None
        for index, (run, count) in enumerate(zip(runs, taken, strict=True)):
            if count < len(run) and (not chain or sizes[chain[-1]][1] == sizes[run[count]][0]):
                waiting.append(((*chain, run[count]), (*taken[:index], count + 1, *taken[index + 1 :])))
    return found


def in_out(kernel: Array, layout: KernelLayout) -> Array:
    """Return the kernel as (inputs, outputs)."""
    return kernel if layout == "in-out" else kernel.T


def has_role(name: str) -> bool:
    return _parse(name)[0] is not None or name.startswith("arr_")


def described(arrays: Mapping[str, Array]) -> str:
    return listed((f"{name} {array.shape}" for name, array in arrays.items()), most=40)


def _parse(name: str) -> tuple[Role | None, Key]:
    """Return ("kernel", ("fc", 1)) for fc1.weight, and ("bias", (2,)) for b2."""
    words = [word.lower() for word in _WORDS.findall(name.removesuffix(":0"))]
    places = [index for index, word in enumerate(words) if word in _ROLES]
    role = _ROLES[words.pop(places[-1])] if places else None
    return role, tuple(int(word) if word.isdecimal() else word for word in words)


def _is_vector(array: Array) -> bool:
    return array.ndim < 2 or (array.ndim == 2 and 1 in array.shape)


def _are_numbered_alternately(arrays: Mapping[str, Array]) -> bool:
    """Return whether they are matrix, vector, ..., as `np.savez(file, *model.get_weights())` leaves them."""
    in_order = [arrays.get(f"arr_{index}") for index in range(len(arrays))]
    return len(arrays) % 2 == 0 and all(
        array is not None and array.ndim == 2 - index % 2 for index, array in enumerate(in_order)
    )
