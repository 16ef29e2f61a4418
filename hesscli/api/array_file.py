"""What `--save` writes: a command's main array alone as .npy, or as HDF5 with all that goes with it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path

import h5py
import numpy as np

from hesscli.api.load_options import as_path
from hesscli.api.setting import Setting
from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.files import atomic_output, require_writable

_HDF5_SUFFIXES = (".h5", ".hdf5")


def savable(save: object, main: str, values: int, inputs: Iterable[Path]) -> Path | None:
    """The path, if one is given and can take so many values. `main` names what a .npy file would hold."""
    if save is None:
        return None
    path = as_path(save, "--save")
    if path.suffix.lower() not in (".npy", *_HDF5_SUFFIXES):
        raise InputError(
            f"cannot save to {path}: end the name in .npy for {main} alone, or .h5 for the rest too"
        )
    require_writable(path, inputs, size=8 * values)
    return path


def save_arrays(path: Path, arrays: Mapping[str, Array], setting: Setting, **attributes: object) -> None:
    """The first array is the main one."""
    # Through a Python file, a full disk is an OSError; HDF5's own driver reports it in several other ways.
    with atomic_output(path) as temporary, temporary.open("r+b") as stream:
        if path.suffix.lower() not in _HDF5_SUFFIXES:
            np.save(stream, next(iter(arrays.values())))
            return
        with h5py.File(stream, "w") as file:
            file.update(arrays)
            file.attrs.update(attributes, settings=json.dumps(asdict(setting)))
