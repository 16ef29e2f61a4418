"""JSON that every parser reads: a number that is not finite becomes null."""

import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from math import isfinite
from pathlib import PurePath
from typing import Any

import numpy as np

SCHEMA = 1


def render(command: str, keys: Mapping[str, Any]) -> str:
    return json.dumps({"schema": SCHEMA, "command": command, **_plain(keys)}, allow_nan=False)


def _plain(value: Any) -> Any:
    match value:
        case np.ndarray() | np.generic():
            return _plain(value.tolist())
        case float():
            return value if isfinite(value) else None
        case Mapping():
            return {key: _plain(item) for key, item in value.items()}
        case tuple() if hasattr(value, "_asdict"):
            return _plain(value._asdict())
        case list() | tuple():
            return [_plain(item) for item in value]
        case PurePath():
            return str(value)
        case _ if is_dataclass(value):
            return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    return value
