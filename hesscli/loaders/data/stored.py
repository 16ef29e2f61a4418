"""The /data group of a model's file: the rows, and beneath /data/preparation what was done to them."""

from collections.abc import Iterable, Mapping

import h5py
import numpy as np

from hesscli.errors import InputError
from hesscli.loaders.data.records import Preparation, PreparedData
from hesscli.loaders.data.scaling import Scaling
from hesscli.loaders.hdf5 import arrays_in, read_array
from hesscli.network.records import Dataset, Model

GROUP = "data"
_RECORD = "preparation/"
_NAME_LISTS = ("features", "target", "columns", "input_arrays", "target_arrays")  # fields of `Preparation`


def write_data(file: h5py.File, model: Model, data: Dataset) -> None:
    group = file.create_group(GROUP)
    ends = [x.name for x in model.inputs] + [y.name for y in model.outputs]
    for end, array in zip(["x", "y"] if len(ends) == 2 else ends, (*data.inputs, *data.targets), strict=True):
        if array is not None:
            group[end] = array
    done = data.preparation if isinstance(data, PreparedData) else Preparation()
    texts = {"notes": data.notes} | {name: getattr(done, name) for name in _NAME_LISTS}
    texts |= {f"classes/{index}": names for index, names in done.classes.items()}
    for name, words in texts.items():
        if words:
            group[_RECORD + name] = np.array(_storable(words), h5py.string_dtype())
    if done.reshape:
        group[f"{_RECORD}reshape"] = done.reshape
    for index, scaling in done.scalings.items():
        group[f"{_RECORD}scaling/{index}"] = np.stack([scaling.offset, scaling.divisor])


def stored_arrays(file: h5py.File) -> dict[str, h5py.Dataset]:
    """Everything under /data, unread."""
    group = file.get(GROUP)
    return arrays_in(group) if isinstance(group, h5py.Group) else {}


def rows_among(arrays: Mapping[str, h5py.Dataset]) -> dict[str, h5py.Dataset]:
    return {name: array for name, array in arrays.items() if not name.startswith(_RECORD)}


def read_preparation(
    arrays: Mapping[str, h5py.Dataset], inputs: int, outputs: int
) -> tuple[Preparation, tuple[str, ...]]:
    """The record among `stored_arrays`, and its notes, for a model with so many inputs and outputs."""

    def words(name: str) -> tuple[str, ...]:
        stored = arrays.get(_RECORD + name)
        return () if stored is None else tuple(map(str, read_array(stored).ravel().tolist()))

    reshape = tuple(int(size) for size in words("reshape") if size.isdecimal())
    classes = {index: names for index in range(outputs) if (names := words(f"classes/{index}"))}
    scalings = {
        index: _scaling(arrays[name])
        for index in range(inputs)
        if (name := f"{_RECORD}scaling/{index}") in arrays
    }
    lists = {name: words(name) for name in _NAME_LISTS}
    return Preparation(reshape=reshape, classes=classes, scalings=scalings, **lists), words("notes")


def _scaling(stored: h5py.Dataset) -> Scaling:
    pair = read_array(stored)
    if pair.dtype.kind != "f" or pair.shape[:1] != (2,):
        raise InputError(f"{stored.name} is not an offset and a divisor")
    return Scaling(np.asarray(pair[0]), np.asarray(pair[1]))


def _storable(words: Iterable[str]) -> list[bytes]:
    """HDF5's strings end at a NUL, and a file's name need not be UTF-8."""
    return [word.replace("\0", " ").encode(errors="replace") for word in words]
