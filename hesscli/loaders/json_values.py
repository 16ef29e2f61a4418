"""JSON from a file: parsed within limits, and each value's type tested before it is used."""

import json
import reprlib
from math import isfinite
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import InputError, LimitError
from hesscli.loaders import limits
from hesscli.loaders.archives import read_file

T = TypeVar("T")

_TYPE_WORDS: dict[type, str] = {
    str: "text",
    int: "a whole number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


def read_json(path: Path) -> Any:
    return parse_json(read_file(path, limits.MAX_JSON_BYTES + 1), str(path))


def parse_json(text: str | bytes, what: str) -> Any:
    limits.check_count(len(text), limits.MAX_JSON_BYTES, f"bytes in {what}")
    too_deep = LimitError(f"{what} nests deeper than the limit of {limits.MAX_DEPTH} levels")
    try:
        parsed = json.loads(text, parse_int=lambda digits: float(digits) if len(digits) > 18 else int(digits))
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"{what} is not valid JSON: {error}") from None
    level = [parsed]
    for _ in range(limits.MAX_DEPTH):
        containers = [node for node in level if isinstance(node, dict | list)]
        level = [
            child for node in containers for child in (node.values() if isinstance(node, dict) else node)
        ]
        if not level:
            return parsed
    raise too_deep


def typed(value: Any, expected: type[T], what: str) -> T:
    if type(value) is not expected:
        raise malformed(value, _TYPE_WORDS[expected], what)
    return value


def flag(value: Any, what: str) -> bool:
    """Return a truth value, which some writers store as 0 or 1."""
    if value not in (0, 1):
        raise malformed(value, "true or false", what)
    return bool(value)


def number(value: Any, what: str) -> float:
    if not isinstance(value, int | float) or not isfinite(value):
        raise malformed(value, "a finite number", what)
    return float(value)


def constant_array(value: Any, what: str) -> Array:
    try:
        array = np.array(value)
    except ValueError:  # ragged
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise malformed(value, "an array of numbers", what)
    return array


def malformed(value: Any, expected: str, what: str) -> InputError:
    if value is None:
        return InputError(f"{what} is missing; it should be {expected}")
    return InputError(f"{what} should be {expected}, not {reprlib.repr(value)}")
