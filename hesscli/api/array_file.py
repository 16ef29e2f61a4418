"""What `--save` writes: a command's main array alone as .npy, or as HDF5 with all that goes with it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import h5py
import numpy as np

from hesscli.api.load_options import as_path
from hesscli.api.outputs import Destination, destination
from hesscli.api.setting import Setting
from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.files import atomic_output

_HDF5_SUFFIXES = (".h5", ".hdf5")


def savable(
    save: object, command: str, main: str, values: int, inputs: Sequence[Path], force: bool
) -> Destination | None:
    """Where to save, if a path is given and can take so many values. A .npy file would hold `main`."""
    if save is None:
        return None
    path = as_path(save, "--save")
    if path.suffix.lower() not in (".npy", *_HDF5_SUFFIXES):
        raise InputError(
            f"cannot save to {path}: end the name in .npy for {main} alone, or .h5 for the rest too"
        )
    return destination(path, command, inputs, force, size=8 * values)


def save_arrays(
    output: Destination, arrays: Mapping[str, Array], setting: Setting, **attributes: object
) -> None:
    """The first array is the main one."""
    # Through a Python file, a full disk is an OSError; HDF5's own driver reports it in several other ways.
    with atomic_output(output.path) as temporary, temporary.open("r+b") as stream:
        if output.path.suffix.lower() not in _HDF5_SUFFIXES:
            np.save(stream, next(iter(arrays.values())))
            stream.write(output.npy_trailer)
            return
        with h5py.File(stream, "w") as file:
            file.update(arrays)
            file.attrs.update(attributes | output.hdf5_attributes, settings=json.dumps(asdict(setting)))
