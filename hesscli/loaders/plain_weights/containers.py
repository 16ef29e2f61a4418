"""Every array of an HDF5, .npz or safetensors file, by name."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.archives import NpzArray, from_bfloat16, open_npz
from hesscli.loaders.data.stored import GROUP
from hesscli.loaders.hdf5 import arrays_in, open_hdf5, read_array
from hesscli.loaders.signatures import container_of, damaged, read_file

_SAFETENSORS_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "BOOL": "?"}


def read_arrays(path: Path) -> tuple[dict[str, Array], dict[str, InputError], str]:
    """The arrays of numbers, the fault of each other array, and the container's name."""
    match container_of(path):
        case "hdf5":
            with open_hdf5(path) as file:  # its /data is rows, not weights
                stored = {name: a for name, a in arrays_in(file).items() if not name.startswith(f"{GROUP}/")}
                return *_numeric(stored, read_array), "HDF5"
        case "safetensors":
            return _read_safetensors(path), {}, "safetensors"
        case _:
            with open_npz(path) as members:
                return *_numeric(members, NpzArray.read), ".npz"


def _numeric(
    stored: Mapping[str, Any], read: Callable[[Any], Array]
) -> tuple[dict[str, Array], dict[str, InputError]]:
    arrays: dict[str, Array] = {}
    faults: dict[str, InputError] = {}
    for name, each in stored.items():
        try:
            if (array := read(each)).dtype.kind == "U":
                raise UnsupportedError(f"the array {name!r} holds text, not real numbers")
            arrays[name] = array
        except UnsupportedError as fault:
            faults[name] = fault
    return arrays, faults


def _read_safetensors(path: Path) -> dict[str, Array]:
    import safetensors

    try:
        tensors = dict(safetensors.deserialize(read_file(path)))
        return {name: _tensor(name, tensors[name]) for name in sorted(tensors)}
    except (safetensors.SafetensorError, ValueError) as error:
        raise damaged(path, "safetensors file", error) from None


def _tensor(name: str, stored: dict[str, Any]) -> Array:
    if stored["dtype"] == "BF16":
        values = from_bfloat16(np.frombuffer(stored["data"], "<u2"))
    elif stored["dtype"] in _SAFETENSORS_TYPES:
        values = np.frombuffer(stored["data"], _SAFETENSORS_TYPES[stored["dtype"]])
    else:
        raise UnsupportedError(f"the array {name!r} is {stored['dtype']}; quantised weights are not read")
    return values.reshape(stored["shape"])
