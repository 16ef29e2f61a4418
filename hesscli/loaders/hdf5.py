"""The one way to open a user's HDF5 file.

HDF5 can point at other files and load plugins. The whole file is inspected before any of it is used, so that
nothing is followed and no declared size is believed.
"""

import io
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hesscli.arrays import Array
from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders import limits
from hesscli.loaders.archives import container_of, damaged
from hesscli.loaders.hdf5_heaps import has_endless_heap
from hesscli.loaders.stored_arrays import InHdf5, read_from

_BUILT_IN_FILTERS = {
    h5py.h5z.FILTER_DEFLATE,
    h5py.h5z.FILTER_SHUFFLE,
    h5py.h5z.FILTER_FLETCHER32,
    h5py.h5z.FILTER_SZIP,
    h5py.h5z.FILTER_NBIT,
    h5py.h5z.FILTER_SCALEOFFSET,
    h5py.h5z.FILTER_LZF,
}


@contextmanager
def open_hdf5(path: Path, member: bytes | None = None) -> Iterator[h5py.File]:
    """Open `path`, or a `member` unpacked from it. What h5py raises in the block is an InputError."""
    if member is None and container_of(path) != "hdf5":
        raise InputError(f"{path} is not an HDF5 file")
    try:
        with h5py.File(path if member is None else io.BytesIO(member), "r") as file:
            _inspect(file, path, member)
            yield file
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        if isinstance(error, InputError) or not any(
            frame.f_globals.get("__name__", "").startswith("h5py") for frame, _ in frames
        ):
            raise
        raise _diagnosis(path, error) from None


def read_array(dataset: h5py.Dataset) -> Array:
    """Return real numbers in their stored type, or text as `str`. Anything else is refused."""
    if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
        raise InputError(f"{dataset.name} is not an array")
    limits.check_fits_in_memory(f"the array {dataset.name}", dataset.nbytes)
    if dataset.dtype.kind in "biuf":
        return read_from(InHdf5(dataset.name), np.asarray(dataset[()]))
    if h5py.check_string_dtype(dataset.dtype):
        return np.asarray(dataset.asstr("utf-8")[()], dtype=str)
    raise UnsupportedError(f"the array {dataset.name} holds {dataset.dtype}, not real numbers")


def read_attribute(node: h5py.HLObject, name: str) -> Any:
    """Return text, a number, a truth value or nested lists of those; None if it is absent."""
    if name not in node.attrs:
        return None
    stored = node.attrs.get_id(name)
    if stored.shape is None:
        return None
    if stored.dtype.kind not in "biuf" and not h5py.check_string_dtype(stored.dtype):
        raise InputError(f"the attribute {name!r} of {node.name} is neither text nor numbers")
    return _plain(np.asarray(node.attrs[name]).tolist())


def read_attributes(node: h5py.HLObject) -> dict[str, Any]:
    return {_plain(name): read_attribute(node, name) for name in node.attrs}


def arrays_in(group: h5py.Group) -> dict[str, h5py.Dataset]:
    """Return every array below a group, unread, by its path from there."""
    nodes = {_plain(name): group[name] for name, _ in _links(group)}
    return {name: node for name, node in nodes.items() if isinstance(node, h5py.Dataset)}


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, str):  # h5py keeps bytes that are not UTF-8 as lone surrogates
        value = value.encode(errors="surrogateescape")
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _links(group: h5py.Group) -> list[tuple[bytes, int]]:
    """Return each link's path and type. HDF5 follows only hard links here, and enters each group once."""
    links: list[tuple[bytes, int]] = []

    def note(name: bytes, info: Any) -> bool | None:
        links.append((name, info.type))
        return len(links) > limits.MAX_ENTRIES or name.count(b"/") >= limits.MAX_DEPTH or None  # True stops

    group.id.links.visit(note, info=True)
    if links:
        limits.check_count(len(links), limits.MAX_ENTRIES, "groups and arrays in one HDF5 file")
        limits.check_count(links[-1][0].count(b"/") + 1, limits.MAX_DEPTH, "levels of HDF5 groups")
    return links


def _inspect(file: h5py.File, path: Path, member: bytes | None) -> None:
    datasets = _own_datasets(file, path)
    limits.check_unpacked_size(path, sum(_declared_bytes(x, path, name) for name, x in datasets.items()))
    extents = [(at, at + x.get_storage_size()) for x in datasets.values() if (at := x.get_offset())]
    with path.open("rb") if member is None else io.BytesIO(member) as stream:
        if has_endless_heap(stream, file.id.get_create_plist().get_sizes()[1], extents):
            raise InputError(f"{path} is a damaged HDF5 file: a heap of its text is corrupt")


def _own_datasets(file: h5py.File, path: Path) -> dict[bytes, h5py.h5d.DatasetID]:
    """Return every array, once the links are known to form a plain tree within the file."""
    links = _links(file)
    for name, link_type in links:
        if link_type != h5py.h5l.TYPE_HARD:
            link = "a soft link" if link_type == h5py.h5l.TYPE_SOFT else "an external link"
            raise _indirect(path, name, f"is {link}")
    datasets, groups = {}, {hash(file["/"].id)}
    for name, _ in links:
        node = h5py.h5o.open(file.id, name)
        if isinstance(node, h5py.h5d.DatasetID):
            datasets[name] = node
        elif hash(node) in groups:  # its arrays would be read again without being counted again
            raise _indirect(path, name, "is a second link to a group")
        else:
            groups.add(hash(node))
    return datasets


def _declared_bytes(dataset: h5py.h5d.DatasetID, path: Path, name: bytes) -> int:
    storage = dataset.get_create_plist()
    if storage.get_layout() == h5py.h5d.VIRTUAL:
        raise _indirect(path, name, "is a virtual data set")
    if storage.get_external_count():
        raise _indirect(path, name, "has external storage")
    for index in range(storage.get_nfilters()):
        if (code := storage.get_filter(index)[0]) not in _BUILT_IN_FILTERS:
            raise UnsupportedError(
                f"{path}: {_plain(name)!r} needs the HDF5 filter plugin {code}, and hesscli loads no plugins;"
                " save it uncompressed or with gzip"
            )
    chunk = storage.get_chunk() if storage.get_layout() == h5py.h5d.CHUNKED else ()
    # An empty array counts by its other axes, which NumPy must still be able to index.
    values = prod(max(size, 1) for size in dataset.shape or ())
    return max(values, prod(chunk)) * dataset.get_type().get_size()


def _indirect(path: Path, name: bytes, problem: str) -> UnsupportedError:
    return UnsupportedError(
        f"{path}: {_plain(name)!r} {problem}, which hesscli does not follow; store the array itself"
    )


def _diagnosis(path: Path, error: Exception) -> InputError:
    if "truncated file" in str(error):
        return InputError(f"{path} is truncated: the HDF5 file is shorter than its header says")
    if "unable to lock file" in str(error).lower():
        return InputError(f"{path} is open for writing in another program")
    return damaged(path, "HDF5 file", error)
