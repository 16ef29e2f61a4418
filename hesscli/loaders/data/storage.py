"""Rows in a model's own file: the group /data, with the record of their preparation in /data/preparation."""

import operator
from collections.abc import Mapping
from pathlib import Path

import h5py
import numpy as np

from hesscli.arrays import Array, tiles
from hesscli.errors import InputError
from hesscli.loaders.archives import container_of
from hesscli.loaders.data.options import SAMPLE_WEIGHT
from hesscli.loaders.data.records import Preparation, PreparedData, Scaling
from hesscli.loaders.data.rows import BLOCK_VALUES
from hesscli.loaders.data.windows import Windowing
from hesscli.loaders.hdf5 import arrays_in, open_hdf5, read_array, read_attribute
from hesscli.network.records import Dataset, Input, Model, Output

GROUP = "data"
MAX_WINDOW_VALUES = 1 << 23  # 64 MiB; up to here a file holds the windows themselves, for any reader
_WINDOWS = "windows"  # an attribute of a series: their length, their steps' axis, and any flat shape
_RECORD = "preparation/"
_NAME_LISTS = (  # fields of `Preparation`
    *("features", "target", "columns", "input_arrays", "target_arrays"),
    *("weight_arrays", "weight_columns", "scaled_columns", "vocabularies"),
)


def write_data(file: h5py.File, model: Model, data: Dataset) -> None:
    group = file.create_group(GROUP)
    ends = [x.name for x in model.inputs] + [y.name for y in model.outputs]
    names = ["x", "y"] if len(ends) == 2 else ends
    if data.sample_weights and SAMPLE_WEIGHT in names:
        raise InputError(f"the model's own {SAMPLE_WEIGHT!r} leaves no name for the rows' weights; rename it")
    targets = map(_in_own_shape, data.targets, model.outputs)
    done = data.preparation if isinstance(data, PreparedData) else Preparation()
    for name, x, rows in zip(names, model.inputs, data.inputs, strict=False):
        _write_input(group, name, rows, x, done.window)
    for name, array in zip(names[len(model.inputs) :], targets, strict=True):
        if array is not None:
            _write_rows(group, name, array)
    for index, weights in data.sample_weights.items():
        suffix = f"/{model.outputs[index].name}" if len(model.outputs) > 1 else ""
        _write_rows(group, SAMPLE_WEIGHT + suffix, weights)
    _write_record(group, done, data.notes)


def _in_own_shape(target: Array | None, output: Output) -> Array | None:
    """Return a target with any classes where the model has them, as a user would give it."""
    if target is None or output.class_axis is None or target.ndim <= -output.class_axis:
        return target
    return np.moveaxis(target, -1, output.class_axis)


def is_past_format_1(data: Dataset) -> bool:
    """Return whether a reader that knows only columns, classes and scaled inputs would mistake the rows."""
    done = data.preparation if isinstance(data, PreparedData) else Preparation()
    return any([data.sample_weights, done.class_weights, done.categories, done.window, done.target_scalings])


def _write_input(group: h5py.Group, name: str, rows: Array, x: Input, window: int | None) -> None:
    """Write the rows; or if they are many overlapping windows, their series and how to cut it."""
    if window and rows.size > MAX_WINDOW_VALUES:
        windowing = Windowing.of(x, window)
        if (series := windowing.series_of(rows)) is not None:
            _write_rows(group, name, series)
            group[name].attrs[_WINDOWS] = [window, windowing.axis, *windowing.flat]
            return
    _write_rows(group, name, rows)


def read_rows(stored: h5py.Dataset) -> Array:
    """Return an array of a packed file. A series that stands for its windows gives them, as views."""
    values = read_array(stored)
    if _WINDOWS not in stored.attrs:
        return values
    try:
        length, axis, *flat = map(operator.index, read_attribute(stored, _WINDOWS))
        return Windowing(length, Input(stored.name, values.shape[1:]), axis, tuple(flat)).cut(values)
    except (TypeError, ValueError, OverflowError):
        raise _damaged(stored) from None


def _damaged(stored: h5py.Dataset) -> InputError:
    return InputError(f"{stored.name} is damaged: it does not hold what `pack` writes there")


def _write_rows(group: h5py.Group, name: str, array: Array) -> None:
    """Write a few rows at a time, since h5py would copy the whole of a view such as overlapping windows."""
    stored = group.create_dataset(name, array.shape, array.dtype)
    for rows in tiles(0, len(array), 16 * BLOCK_VALUES * len(array) // max(array.size, 1)):
        stored[rows] = array[rows]


def _write_record(group: h5py.Group, done: Preparation, notes: tuple[str, ...]) -> None:
    texts = {name: getattr(done, name) for name in _NAME_LISTS}
    texts |= {"notes": notes, "one_hot": tuple(done.categories), "scaler": done.scaler and [done.scaler]}
    texts |= {f"classes/{index}": names for index, names in done.classes.items()}
    texts |= {f"categories/{index}": names for index, names in enumerate(done.categories.values())}
    for name, words in texts.items():
        if words:  # HDF5's strings end at a NUL, and a file's name need not be UTF-8
            storable = [word.replace("\0", " ").encode(errors="replace") for word in words]
            group[_RECORD + name] = np.array(storable, h5py.string_dtype())
    for name in ("reshape", "image_shape", "class_weights", "window", "drops_first"):
        if value := getattr(done, name):
            group[_RECORD + name] = value
    for name, scalings in (("scaling", done.scalings), ("target_scaling", done.target_scalings)):
        for index, scaling in scalings.items():
            group[f"{_RECORD}{name}/{index}"] = np.stack(scaling)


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

    def numbers(name: str, kinds: str) -> Array:
        array = read_array(record[name]).ravel() if name in record else np.empty(0, int)
        if array.size and (array.dtype.kind not in kinds or not (np.isfinite(array) & (array >= 0)).all()):
            raise _damaged(record[name])
        return array

    def sizes(name: str) -> tuple[int, ...]:
        return tuple(filter(None, numbers(name, "iu").tolist()))

    def scalings(name: str, count: int) -> dict[int, Scaling]:
        return {i: _scaling(record[f"{name}/{i}"]) for i in range(count) if f"{name}/{i}" in record}

    done = Preparation(
        reshape=sizes("reshape"),
        image_shape=sizes("image_shape"),
        window=next(iter(sizes("window")), None),
        classes={index: names for index in range(outputs) if (names := words(f"classes/{index}"))},
        class_weights=tuple(numbers("class_weights", "f").tolist()),
        categories={name: words(f"categories/{index}") for index, name in enumerate(words("one_hot"))},
        drops_first=bool(numbers("drops_first", "b").any()),
        scaler=next(iter(words("scaler")), None),
        scalings=scalings("scaling", inputs),
        target_scalings=scalings("target_scaling", outputs),
        **{name: words(name) for name in _NAME_LISTS},
    )
    return done, words("notes")


def _scaling(stored: h5py.Dataset) -> Scaling:
    pair = read_array(stored)
    if pair.dtype.kind != "f" or pair.shape[:1] != (2,):
        raise InputError(f"{stored.name} is not an offset and a divisor")
    return Scaling(np.asarray(pair[0]), np.asarray(pair[1]))
