"""Which arrays are kernels, and which bias goes with each."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.loaders.data.rows import listed, quoted

Role = Literal["kernel", "bias"]
Key = tuple[str | int, ...]

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("w", "weight", "weights", "kernel", "coef", "coefs"), "kernel"),
    **dict.fromkeys(("b", "bias", "biases", "intercept", "intercepts"), "bias"),
}
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]{1,9}|[^\W\d_]+")


@dataclass(frozen=True)
class Pair:
    kernel: str
    bias: str | None = None
    key: Key = ()  # the words and numbers that the two names share

    @property
    def names(self) -> list[str]:
        return [self.kernel] if self.bias is None else [self.kernel, self.bias]


def paired_by_name(arrays: Mapping[str, Array]) -> tuple[list[Pair], list[str]]:
    """The layers, in no particular order, and the arrays that belong to none."""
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
            pairs[key] = replace(pairs[key], bias=name)
    used = {name for pair in pairs.values() for name in pair.names}
    return list(pairs.values()), [name for name in arrays if name not in used]


def paired_as_listed(names: Sequence[str], arrays: Mapping[str, Array], layers: int) -> list[Pair]:
    """Each kernel of `--weights`, with the bias that follows it. `layers` counts the activations."""
    for name in names:
        if name not in arrays:
            raise InputError(f"--weights {quoted(name)} is not among the arrays: {described(arrays)}")
    if len(set(names)) < len(names):
        raise InputError("--weights lists an array twice; tied weights need a Keras or native file")
    matrices_are_kernels = sum(arrays[name].ndim == 2 for name in names) == layers
    pairs: list[Pair] = []
    for name in names:
        array, role = arrays[name], _parse(name)[0]
        awaits_bias = bool(pairs) and pairs[-1].bias is None
        could_be_bias = awaits_bias and _is_vector(array)
        if could_be_bias and (array.ndim < 2 or role == "bias" or not (role or matrices_are_kernels)):
            pairs[-1] = replace(pairs[-1], bias=name)
        elif array.ndim == 2:
            pairs.append(Pair(name))
        else:
            raise InputError(
                f"--weights must list each layer's kernel, a matrix, and then its bias; {name!r} has shape"
                f" {array.shape}"
            )
    return pairs


def is_named_as_weights(name: str) -> bool:
    return _parse(name)[0] is not None or name.startswith("arr_")


def described(arrays: Mapping[str, Array]) -> str:
    return listed((f"{name} {array.shape}" for name, array in arrays.items()), most=40)


def _parse(name: str) -> tuple[Role | None, Key]:
    """The name fc1.weight gives ("kernel", ("fc", 1)), and b2 gives ("bias", (2,))."""
    words = [word.lower() for word in _WORDS.findall(name.removesuffix(":0"))]
    places = [index for index, word in enumerate(words) if word in _ROLES]
    role = _ROLES[words.pop(places[-1])] if places else None
    return role, tuple(int(word) if word.isdecimal() else word for word in words)


def _is_vector(array: Array) -> bool:
    return array.ndim < 2 or (array.ndim == 2 and 1 in array.shape)


def _are_numbered_alternately(arrays: Mapping[str, Array]) -> bool:
    """As `np.savez(file, *model.get_weights())` leaves them: matrix, vector, matrix, vector."""
    in_order = [arrays.get(f"arr_{index}") for index in range(len(arrays))]
    return len(arrays) % 2 == 0 and all(
        array is not None and array.ndim == 2 - index % 2 for index, array in enumerate(in_order)
    )
