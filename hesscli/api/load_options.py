"""The options that say what to load, and the checks on their types. Each is the flag of the same name."""

import os
from collections.abc import Iterable, Mapping, Sequence
from math import isfinite
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from hesscli.errors import InputError
from hesscli.loaders.data.in_memory import MemoryArray
from hesscli.loaders.data.options import DataOptions, Scale, split_list
from hesscli.loaders.data.rows import listed, number_in, quoted
from hesscli.network.loss_choice import canonical_name
from hesscli.network.records import Reduction

Names = str | int | Sequence[str | int]  # one, several, or several in one string with commas
Data = str | Path | ArrayLike | tuple[ArrayLike, ArrayLike] | Mapping[str, ArrayLike]


class RowOptions(TypedDict, total=False):
    """Those that need no model."""

    features: Names | None
    drop: Names | None
    split: str | None
    header: bool | None
    decimal: Literal[".", ","] | None
    encoding: str | None
    sheet: str | None
    standardize: bool
    scale: float | str | None
    rows: int | None
    seed: int | None


class LoadOptions(RowOptions, total=False):
    data: Data | None
    target: Names | Path | None
    classes: Names | Mapping[str, Names] | None
    reshape: Names | None
    synthetic: int | None
    loss: str | None
    reduction: Reduction | None
    architecture: str | Path | None
    layers: Names | None
    activations: Names | None
    weights: Names | None
    layout: Literal["in-out", "out-in"] | None


class Request(NamedTuple):
    """`LoadOptions` in one form each. None or empty: not given."""

    data: DataOptions
    seed: int | None
    loss: str | None
    reduction: Reduction | None
    architecture: Path | None
    layers: tuple[str, ...]
    activations: tuple[str, ...]
    weights: tuple[str, ...]
    layout: Literal["in-out", "out-in"] | None


def given_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that the command line passes for an absent flag."""
    return {
        name: value
        for name, value in options.items()
        if value is not None
        and not (isinstance(value, tuple | list) and not value)
        and not (name == "standardize" and value is False)
    }


def checked(options: Mapping[str, Any], known: Iterable[str] = LoadOptions.__annotations__) -> Request:
    for name in options.keys() - set(known):
        raise InputError(f"there is no option {name!r}; those for loading are {', '.join(sorted(known))}")
    given = given_options(options)
    data = DataOptions(
        data=_data(given.get("data")),
        target=_words(given, "target"),
        features=_words(given, "features"),
        drop=_words(given, "drop"),
        classes=_classes(given.get("classes")),
        split=_word(given, "split"),
        header=choice(given, "header", True, False),
        decimal=choice(given, "decimal", ".", ","),
        encoding=_word(given, "encoding"),
        sheet=_word(given, "sheet"),
        reshape=tuple(whole_number(size, "reshape", 1) for size in split_list(_words(given, "reshape"))),
        standardize=choice(given, "standardize", True),
        scale=_scale(given["scale"]) if "scale" in given else None,
        rows=whole_number(given["rows"], "rows", 1) if "rows" in given else None,
        synthetic=whole_number(given["synthetic"], "synthetic", 1) if "synthetic" in given else None,
    )
    loss = _word(given, "loss")
    return Request(
        data,
        seed=whole_number(given["seed"], "seed", 0) if "seed" in given else None,
        loss=None if loss is None else canonical_name(loss),
        reduction=choice(given, "reduction", "mean", "sum"),
        architecture=as_path(given["architecture"], "--architecture") if "architecture" in given else None,
        layers=_words(given, "layers"),
        activations=tuple(split_list(_words(given, "activations"))),
        weights=_words(given, "weights"),
        layout=choice(given, "layout", "in-out", "out-in"),
    )


def as_path(value: object, what: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{what} must be a file's path, not {type(value).__name__}")
    if "\0" in str(value):
        raise InputError(f"{what} holds a NUL, which no path can")
    return Path(value)


def _words(given: Mapping[str, Any], name: str) -> tuple[str, ...]:
    value = given.get(name, ())
    words = value if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
    words = list(words)
    if not all(
        isinstance(word, str | int | float | np.generic | os.PathLike) and str(word) for word in words
    ):
        raise InputError(f"--{name} takes a name, or several")
    return tuple(map(str, words))


def _word(given: Mapping[str, Any], name: str) -> str | None:
    words = _words(given, name)
    if len(words) > 1:
        raise InputError(f"--{name} takes one name, not {listed(words)}")
    return words[0] if words else None


def choice(given: Mapping[str, Any], name: str, *choices: Any) -> Any:
    value = given.get(name)
    if value is not None and not (isinstance(value, str | bool) and value in choices):
        raise InputError(f"--{name} takes {' or '.join(map(repr, choices))}, not {quoted(str(value))}")
    return value


def whole_number(value: Any, name: str, least: int) -> int:
    whole = isinstance(value, Integral | str) and str(value).isdecimal() and len(str(value)) < 40
    if not whole or int(value) < least:
        raise InputError(f"--{name} takes whole numbers from {least}, not {quoted(str(value))}")
    return int(value)


def _scale(value: object) -> Scale:
    parts = [number_in(part) for part in str(value).split("/")]
    numbers = [part for part in parts if part and isfinite(part)]
    if isinstance(value, bool) or len(parts) > 2 or len(numbers) < len(parts):
        raise InputError(
            f"--scale takes a factor other than 0, such as 0.01 or 1/255, not {quoted(str(value))}"
        )
    return Scale(*numbers)


def _classes(value: Any) -> dict[str | None, tuple[str, ...]]:
    """From a mapping, or words such as "a,b,c" or "output=a,b,c". Several plain words are one class each."""
    if value is None:
        return {}
    if isinstance(value, Mapping):
        return {
            str(output): _class_names(_words({"classes": names}, "classes"))
            for output, names in value.items()
        }
    words = _words({"classes": value}, "classes")
    pairs = [word.partition("=") for word in words]
    if all(
        equals and "," in names and output.replace("-", "_").isidentifier() for output, equals, names in pairs
    ):
        return {output: _class_names((names,)) for output, _, names in pairs}
    return {None: _class_names(words)}


def _class_names(words: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(split_list(words) if len(words) == 1 else words)


def _data(value: Any) -> Path | dict[str, MemoryArray] | None:
    if value is None:
        return None
    if isinstance(value, str | os.PathLike):
        return as_path(value, "--data")
    if isinstance(value, tuple):
        if len(value) != 2:
            raise InputError("data in memory must be (x, y), x alone, or a mapping from names to arrays")
        value = {"x": value[0]} if value[1] is None else {"x": value[0], "y": value[1]}
    arrays = value if isinstance(value, Mapping) else {"x": value}
    return {str(name): MemoryArray(arrays, name) for name in arrays}
