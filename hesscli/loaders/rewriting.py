"""Writes a copy of a model's file with other weights, and with all else in it as it was."""

import shutil
import struct
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from io import BytesIO
from pathlib import Path
from typing import IO

import h5py
import numpy as np

from hesscli.arrays import Array
from hesscli.errors import InputError, UnsupportedError
from hesscli.files import atomic_output
from hesscli.loaders.archives import container_of, open_zip, read_file, read_member, to_bfloat16
from hesscli.loaders.stored_arrays import Changes, InHdf5, InNpz, tracking
from hesscli.loaders.torch.tensors import StoredTensor, store_values
from hesscli.network.records import Model

ReadModel = Callable[[Path], Model]

_SAME_ENDINGS = ({".h5", ".hdf5"}, {".pt", ".pth"})
_ALIGNMENT = 64  # of a member's bytes, which torch maps into memory
_ROUNDING = 2.0**-7  # twice bfloat16's, the coarsest


def copy_ending(source: Path) -> str | None:
    """Return how the name of a copy of this model ends; None if it cannot be copied, being in shards."""
    if source.is_dir():
        return ".keras"
    return None if source.suffix == ".json" else _ending(source)


def require_rewritable(source: Path, target: Path) -> None:
    """Refuse a model that cannot be copied, or a name under which its framework would not open the copy."""
    if (ending := copy_ending(source)) is None or (source.is_file() and container_of(source) == "json"):
        raise UnsupportedError(f"cannot write a copy of {source}, which is in shards; save it as one file")
    if (own := _ending(target)) != ending and {own, ending} not in _SAME_ENDINGS:
        raise InputError(
            f"cannot write {target}: it will be the same kind of file as {source}, so name it"
            f" {target.name.removesuffix(own) + ending}"
        )


def _ending(path: Path) -> str:
    """Return the part of a name by which Keras chooses its reader."""
    return ".weights.h5" if path.name.endswith(".weights.h5") else path.suffix


def write_with_weights(source: Path, target: Path, read: ReadModel, model: Model, mark: bytes) -> Model:
    """Return the model that `target` holds, once it is `source` with these weights in the stored dtypes.

    `mark` becomes the end of the file where the format allows, as all but safetensors do. Nothing is written
    unless the copy reads back as it should.
    """
    with tracking() as tracked:
        saved = read(source)
    for stored, new in _paired(saved, model, source):
        stored[...] = new
    changes = tracked.changes()
    with atomic_output(target) as temporary:
        with temporary.open("r+b") as stream:
            if source.is_dir() or container_of(source) == "zip":
                _write_zip(stream, source, changes, mark)
            else:
                shutil.copyfile(source, temporary)
                _patch(stream, changes)
                stream.seek(0, 2)
                stream.write(mark if container_of(source) == "hdf5" else b"")
        written = read(temporary)
        for found, new in _paired(written, model, source):
            if found[new == 0].any() or np.abs(found - new).max() > _ROUNDING * np.abs(new).max():
                raise UnsupportedError(
                    f"cannot write {target}: {source} stores some weights as integers, with lossy"
                    " compression, or in the same place as others"
                )
    return written


def _paired(saved: Model, model: Model, source: Path) -> Iterator[tuple[Array, Array]]:
    """Yield each array of floats in `model`, after the saved model's array of the same name."""
    arrays = {(layer.name, name): array for layer in saved.layers for name, array in layer.weights.items()}
    for layer in model.layers:
        for name, new in layer.weights.items():
            if (stored := arrays.get((layer.name, name))) is None or stored.shape != new.shape:
                raise InputError(f"{source} has changed since it was read")
            if new.dtype.kind == "f" and new.size:
                yield stored, new


def _write_zip(stream: IO[bytes], source: Path, changes: Changes, mark: bytes) -> None:
    by_member: defaultdict[str | None, Changes] = defaultdict(list)
    for place, values in changes:
        by_member[None if isinstance(place, InHdf5) else place.member].append((place, values))
    with zipfile.ZipFile(stream, "w") as archive:
        for entry, content in _members(source):
            is_keras_weights = entry.filename.rpartition("/")[2] == "model.weights.h5"
            if own := by_member[None if is_keras_weights else entry.filename]:
                _patch(buffer := BytesIO(content), own)
                content = buffer.getvalue()
            entry.extra, entry.CRC, entry.file_size = b"", 0, len(content)
            padding = -(stream.tell() + len(entry.FileHeader()) + 4) % _ALIGNMENT
            entry.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)  # as torch's writer pads
            archive.writestr(entry, content)
        archive.comment = mark


def _members(source: Path) -> Iterator[tuple[zipfile.ZipInfo, bytes]]:
    """Yield the entries of an archive in order, or the files of an unzipped one, with their contents."""
    if source.is_dir():
        for file in filter(Path.is_file, sorted(source.rglob("*"))):
            content = read_file(file) if file.stat().st_size else b""
            yield zipfile.ZipInfo(file.relative_to(source).as_posix()), content
        return
    with open_zip(source) as archive:
        for entry in archive.infolist():
            copy = zipfile.ZipInfo(entry.filename, entry.date_time)
            copy.compress_type, copy.external_attr = entry.compress_type, entry.external_attr
            yield copy, read_member(archive, entry.filename)


def _patch(stream: IO[bytes], changes: Changes) -> None:
    """Put new values in their places within one file or member: HDF5, .npy, or the bytes of tensors."""
    if datasets := {place.dataset: values for place, values in changes if isinstance(place, InHdf5)}:
        with h5py.File(stream, "r+") as file:
            for name, values in datasets.items():
                dataset = file[name]
                dataset[...] = to_bfloat16(values).view("V2") if dataset.dtype.kind == "V" else values
    if tensors := [(place, values) for place, values in changes if isinstance(place, StoredTensor)]:
        storage = bytearray(stream.read())
        for tensor, values in tensors:
            store_values(tensor, storage, values)
        stream.seek(0)
        stream.write(storage)
    for values in (values for place, values in changes if isinstance(place, InNpz)):
        np.lib.format.write_array(stream, values)
        stream.truncate()
