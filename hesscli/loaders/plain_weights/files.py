"""The arrays of a plain weight file, from any of its containers."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hesscli.arrays import Array
from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.archives import NpzArray, container_of, open_npz
from hesscli.loaders.checkpoints.files import read_checkpoint
from hesscli.loaders.checkpoints.state_dicts import StateDict, lone_state, readable
from hesscli.loaders.data.storage import GROUP
from hesscli.loaders.hdf5 import arrays_in, open_hdf5, read_array
from hesscli.loaders.model import naming_files
from hesscli.loaders.torch.tensors import StoredTensor
from hesscli.spelling import option

T = TypeVar("T")


class PlainFile(NamedTuple):
    arrays: dict[str, Array]  # those of numbers
    faults: dict[str, InputError]  # for each other array
    container: str  # for reports
    state: StateDict | None = None  # where they lie, in a file of `torch.save` or safetensors

    @property
    def is_of_a_module(self) -> bool:
        """Whether it is a state dict with the names that torch.nn gives."""
        return self.state is not None and any(name.rpartition(".")[2] == "weight" for name in self.arrays)


def read_arrays(path: Path, state_dict: str | None) -> PlainFile:
    """Return the file's arrays, or those of the state dict so named."""
    with naming_files(path):
        if checkpoint := read_checkpoint(path):
            state = lone_state(checkpoint, state_dict)
            tensors, faults = _sorted_out(state.own, _unquantised)
            return PlainFile(checkpoint.read(tensors), faults, checkpoint.container, state)
    if state_dict is not None:
        raise InputError(f"{option('state_dict')} is for PyTorch's checkpoints, and {path} is not one")
    if container_of(path) == "hdf5":
        with open_hdf5(path) as file:  # its /data is rows, not weights
            stored = {name: a for name, a in arrays_in(file).items() if not name.startswith(f"{GROUP}/")}
            return PlainFile(*_sorted_out(stored, _numbers), "HDF5")
    with open_npz(path) as members:
        return PlainFile(*_sorted_out(members, _numbers), ".npz")


def _sorted_out(
    stored: Mapping[str, Any], read: Callable[[str, Any], T]
) -> tuple[dict[str, T], dict[str, InputError]]:
    """Return what `read` makes of each array, and the fault of each that it refuses."""
    found: dict[str, T] = {}
    faults: dict[str, InputError] = {}
    for name, each in stored.items():
        try:
            found[name] = read(name, each)
        except UnsupportedError as fault:
            faults[name] = fault
    return found, faults


def _numbers(name: str, stored: Any) -> Array:
    array = stored.read() if isinstance(stored, NpzArray) else read_array(stored)
    if array.dtype.kind == "U":
        raise UnsupportedError(f"the array {name!r} holds text, not real numbers")
    return array


def _unquantised(name: str, entry: Any) -> StoredTensor:
    if (tensor := readable(name, entry)).dtype in ("int8", "uint8", "int16"):
        raise UnsupportedError(f"the array {name!r} is {tensor.dtype}; quantised weights are not read")
    return tensor
