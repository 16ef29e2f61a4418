"""What `exact` saves: the matrix alone as .npy, or as HDF5 with all that is needed to interpret it."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import h5py
import numpy as np

from hesscli.analysis.curvature import Curvature
from hesscli.api.setting import Setting
from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.files import atomic_output, require_writable
from hesscli.network.graph import Network

_HDF5_SUFFIXES = (".h5", ".hdf5")


def require_savable(path: Path, size: int, inputs: Iterable[Path]) -> None:
    if path.suffix.lower() not in (".npy", *_HDF5_SUFFIXES):
        raise InputError(
            f"cannot save to {path}: end the name in .npy for the matrix alone, or .h5 for labels too"
        )
    require_writable(path, inputs, size=8 * size**2)


def save_hessian(
    path: Path, matrix: Array, network: Network, gradient: Array, curvature: Curvature, setting: Setting
) -> None:
    # Through a Python file, a full disk is an OSError; HDF5's own driver reports it in several other ways.
    with atomic_output(path) as temporary, temporary.open("r+b") as stream:
        if path.suffix.lower() not in _HDF5_SUFFIXES:
            np.save(stream, matrix)
            return
        labels = np.array([label.encode(errors="backslashreplace") for label in network.layout.labels()])
        with h5py.File(stream, "w") as file:
            file["hessian"], file["gradient"], file["weights"] = matrix, gradient, network.weights
            file["labels"] = labels.astype(h5py.string_dtype(length=labels.itemsize))
            file["eigenvalues"] = curvature.eigenvalues
            file.attrs["eigenvalues_complete"] = curvature.complete
            file.attrs["settings"] = json.dumps(asdict(setting))
