"""Data as found and as prepared, with a record that lets new rows be prepared alike.

A model's file keeps its rows in the group /data, and that record beneath /data/preparation.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from hesscli.arrays import Array, Indices, Shape
from hesscli.errors import InputError
from hesscli.loaders.archives import container_of
from hesscli.loaders.data.options import ScaleFactor
from hesscli.loaders.data.rows import Rows, shape_text
from hesscli.loaders.hdf5 import arrays_in, open_hdf5, read_array
from hesscli.network.records import Dataset, DataSource, Model

GROUP = "data"
_RECORD = "preparation/"
_NAME_LISTS = ("features", "target", "columns", "input_arrays", "target_arrays")  # fields of `Preparation`


class Scaling(NamedTuple):
    """x becomes (x - offset) / divisor. Both are scalars, or have a row's shape."""

    offset: Array
    divisor: Array

    @property
    def factor(self) -> ScaleFactor | None:
        """The common factor that does the same; None for a standardization."""
        divisors = np.unique(self.divisor[self.divisor != 1])
        spares_tokens = not self.offset.any() and len(divisors) <= 1 and (self.divisor == 1).any()
        if self.offset.ndim and not spares_tokens:
            return None
        return ScaleFactor(1, float(divisors[0]) if len(divisors) else 1)

    def sparing(self, vocabulary: Indices | None) -> "Scaling":
        """Return the same, except on the entries that are token ids."""
        if vocabulary is None:
            return self
        return Scaling(np.where(vocabulary, 0.0, self.offset), np.where(vocabulary, 1.0, self.divisor))

    def applied(self, rows: Rows) -> Rows:
        """Return the rows scaled, in place if they are float64 and ours. The caller's arrive read-only."""
        x = rows.values
        if self.offset.shape not in ((), rows.shape):
            raise InputError(
                f"{rows.origin} has shape {shape_text(rows.shape, len(x))}, and the rows that were"
                f" scaled have {shape_text(self.offset.shape)}"
            )
        scaled = x if x.dtype == np.float64 and x.flags.writeable else np.empty(x.shape)
        with np.errstate(all="ignore"):
            np.subtract(x, self.offset, out=scaled, dtype=np.float64)
            scaled /= self.divisor
        rows.holding(scaled).require(np.isfinite, "once it is scaled")
        return rows.holding(scaled)


@dataclass(frozen=True, eq=False)
class Preparation:
    features: tuple[str, ...] = ()  # a table's columns, in the order that the model reads them
    target: tuple[str, ...] = ()
    reshape: Shape = ()
    classes: Mapping[int, tuple[str, ...]] = field(default_factory=dict)  # by output
    scalings: Mapping[int, Scaling] = field(default_factory=dict)  # by input
    columns: tuple[str, ...] = ()  # all of the table's, in its own order
    input_arrays: tuple[str, ...] = ()  # the names that the user chose among arrays
    target_arrays: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class FoundData:
    """What a source holds for each input and output, not yet checked."""

    inputs: tuple[Rows, ...]
    targets: tuple[Rows | None, ...]
    source: DataSource = "file"
    notes: tuple[str, ...] = ()
    preparation: Preparation = field(default_factory=Preparation)  # what has been done so far
    training_inputs: tuple[Rows, ...] = ()  # of the training split, where another was chosen
    files: tuple[Path, ...] = ()
    from_table: bool = False


@dataclass(frozen=True)
class PreparedData(Dataset):
    preparation: Preparation = field(default_factory=Preparation)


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
        if words:  # HDF5's strings end at a NUL, and a file's name need not be UTF-8
            storable = [word.replace("\0", " ").encode(errors="replace") for word in words]
            group[_RECORD + name] = np.array(storable, h5py.string_dtype())
    if done.reshape:
        group[f"{_RECORD}reshape"] = done.reshape
    for index, scaling in done.scalings.items():
        group[f"{_RECORD}scaling/{index}"] = np.stack([scaling.offset, scaling.divisor])


def stored_arrays(file: h5py.File) -> tuple[dict[str, h5py.Dataset], dict[str, h5py.Dataset]]:
    """Return the rows under /data, and the arrays that record their preparation, all unread."""
    group = file.get(GROUP)
    arrays = arrays_in(group) if isinstance(group, h5py.Group) else {}
    rows = {name: array for name, array in arrays.items() if not name.startswith(_RECORD)}
    return rows, {name.removeprefix(_RECORD): array for name, array in arrays.items() if name not in rows}


def stored_preparation(path: Path | None, model: Model) -> Preparation | None:
    """Return how the rows in a model's own file were prepared; None if it holds no rows."""
    # Keras keeps each layer's weights in a group of the layer's name, which may be this one.
    is_layer = model.origin.startswith("Keras") and any(layer.name == GROUP for layer in model.layers)
    if path is None or is_layer or not path.is_file() or container_of(path) != "hdf5":
        return None
    with open_hdf5(path) as file:
        rows, record = stored_arrays(file)
        return read_preparation(record, len(model.inputs), len(model.outputs))[0] if rows else None


def read_preparation(
    record: Mapping[str, h5py.Dataset], inputs: int, outputs: int
) -> tuple[Preparation, tuple[str, ...]]:
    """Return the preparation and its notes, for a model with so many inputs and outputs."""

    def words(name: str) -> tuple[str, ...]:
        return tuple(map(str, read_array(record[name]).ravel().tolist())) if name in record else ()

    reshape = tuple(int(size) for size in words("reshape") if size.isdecimal())
    classes = {index: names for index in range(outputs) if (names := words(f"classes/{index}"))}
    scalings = {i: _scaling(record[f"scaling/{i}"]) for i in range(inputs) if f"scaling/{i}" in record}
    lists = {name: words(name) for name in _NAME_LISTS}
    return Preparation(reshape=reshape, classes=classes, scalings=scalings, **lists), words("notes")


def _scaling(stored: h5py.Dataset) -> Scaling:
    pair = read_array(stored)
    if pair.dtype.kind != "f" or pair.shape[:1] != (2,):
        raise InputError(f"{stored.name} is not an offset and a divisor")
    return Scaling(np.asarray(pair[0]), np.asarray(pair[1]))
