"""What a file is, by its leading bytes, and the one way to open a user's zip, .npz or .npy file.

An extension proves nothing. Sizes are checked first, and nothing is unpickled.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BytesIO
from math import prod
from pathlib import Path
from typing import IO, TYPE_CHECKING, Literal, NamedTuple

import h5py
import numpy as np

from hesscli.arrays import Array, Shape
from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders import limits
from hesscli.loaders.stored_arrays import InNpz, read_from

if TYPE_CHECKING:
    from zipfile import ZipFile

_NO_PICKLES = "hesscli never unpickles, since that can run code"


def container_of(path: Path) -> Literal["hdf5", "zip", "npy", "safetensors", "json", "other"]:
    """Return the kind of file. A missing or empty file, a Git LFS pointer and a pickle are refused."""
    head = read_file(path, 256)
    if head.startswith(b"PK"):
        return "zip" if head[2:4] in (b"\x03\x04", b"\x05\x06") else "other"
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if head[0] == 0x80 and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        raise UnsupportedError(f"{path} is a pickle: {_NO_PICKLES}; save the arrays as .npz or HDF5")
    if h5py.is_hdf5(path):  # its signature may follow a user block
        return "hdf5"
    return "json" if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") else "other"


def read_file(path: Path, at_most: int = -1) -> bytes:
    try:
        if not path.is_file():  # opening a pipe or a device could wait for ever
            raise InputError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}")
        if at_most < 0:
            limits.check_fits_in_memory(str(path), path.stat().st_size)
        with path.open("rb") as file:
            content = file.read(at_most)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    if not content:
        raise InputError(f"{path} is empty")
    if content.startswith(b"version http") and b"oid sha256:" in content[:256]:
        raise InputError(f"{path} is a Git LFS pointer, not the file itself; fetch it with `git lfs pull`")
    return content


def damaged(path: object, what: str, error: Exception) -> InputError:
    """Return a library's complaint about a file, as one line."""
    reason = " ".join(str(error).split())[:200] or type(error).__name__
    return InputError(f"{path} is a damaged or truncated {what}: {reason}")


@contextmanager
def decoding(path: object, what: str, errors: tuple[type[Exception], ...] = (Exception,)) -> Iterator[None]:
    """Report these errors as damage. By default all: zipfile, zlib and NumPy raise a dozen kinds."""
    try:
        yield
    except InputError:  # our own refusals are ValueErrors too
        raise
    except errors as error:
        raise damaged(path, what, error) from None


@contextmanager
def open_zip(path: Path, content: bytes | None = None) -> Iterator["ZipFile"]:
    """Yield the archive at a path or, given its `content`, one that the path only names."""
    import zipfile  # it costs milliseconds that an HDF5 model need not wait

    if content is None and container_of(path) != "zip":
        raise InputError(f"{path} is not a zip archive")
    with decoding(path, "zip archive"):
        archive = zipfile.ZipFile(path if content is None else BytesIO(content))
        archive.filename = str(path)
    with archive:
        members = archive.infolist()
        limits.check_count(len(members), limits.MAX_ENTRIES, f"members in {path}")
        limits.check_unpacked_size(path, sum(member.file_size for member in members), len(content or b""))
        for member in members:
            if member.flag_bits & 1:
                raise UnsupportedError(f"{path} is an encrypted zip archive")
            # zipfile bounds what one read unpacks only for these two methods.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise UnsupportedError(f"{path} is compressed by a method other than deflate; zip it again")
        yield archive


def torch_pickle(members: Iterable[str]) -> str | None:
    """Return the member in which `torch.save` lists what it saved; None for any other zip archive."""
    return next((name for name in members if name.partition("/")[2] == "data.pkl"), None)


def read_member(archive: "ZipFile", name: str) -> bytes:
    size = archive.getinfo(name).file_size
    if name.endswith(".json"):
        limits.check_count(size, limits.MAX_JSON_BYTES, f"bytes in {name}")
    limits.check_fits_in_memory(f"{name} in {archive.filename}", size)
    with decoding(archive.filename, "zip archive"), archive.open(name) as member:
        return member.read(size + 1)  # the extra byte reaches the end, where the checksum is tested


class NpzArray(NamedTuple):
    """An array of an open .npz file. Whatever it holds, it does not matter until it is read."""

    archive: "ZipFile"
    member: str

    @property
    def shape(self) -> Shape:
        with decoding(self.archive.filename, ".npz file"), self.archive.open(self.member) as stream:
            return _header(stream)[0]

    def read(self) -> Array:
        """Return real numbers in their stored type, or text as `str`. Anything else is refused."""
        name = f"{self.member.removesuffix('.npy')!r} in {self.archive.filename}"
        with decoding(self.archive.filename, ".npz file"), self.archive.open(self.member) as stream:
            array = _read_array(stream, self.archive.getinfo(self.member).file_size, name)
        return read_from(InNpz(self.member), array)


@contextmanager
def open_npz(path: Path) -> Iterator[dict[str, NpzArray]]:
    """Yield every array, unread, by name, in the order saved."""
    with open_zip(path) as archive:
        members = archive.namelist()
        arrays = {
            name.removesuffix(".npy"): NpzArray(archive, name) for name in members if name.endswith(".npy")
        }
        if torch_pickle(members):
            raise UnsupportedError(
                f"{path} is a PyTorch file, which is not read as data; save the tensors with"
                " `np.savez('data.npz', x=x, y=y)`"
            )
        if not arrays and any(name.endswith(("config.json", "archive_format")) for name in members):
            raise InputError(f"{path} is a model, not data")
        if members and not arrays:
            raise InputError(f"{path} is a zip archive but not an .npz file: it holds {members[0]!r}")
        yield arrays


def read_npy(path: Path) -> Array:
    if container_of(path) != "npy":
        raise InputError(f"{path} is not an .npy file")
    limits.check_unpacked_size(path, size := path.stat().st_size)
    with decoding(path, ".npy file"), path.open("rb") as stream:
        return _read_array(stream, size, str(path))


def from_bfloat16(halves: Array) -> Array:
    """Return float32 values, of which each pair of bytes is the upper half. NumPy lacks the type."""
    return (halves.view("<u2").astype(np.uint32) << 16).view(np.float32)


def to_bfloat16(values: Array) -> Array:
    """Return the upper halves of float32 values, rounded to the nearest and at a tie to the even."""
    bits = values.view(np.uint32)
    return np.asarray((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, "<u2")


def _header(stream: IO[bytes]) -> tuple[Shape, np.dtype]:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    return shape, dtype


def _read_array(stream: IO[bytes], size: int, name: str) -> Array:
    shape, dtype = _header(stream)
    if dtype.hasobject:
        raise UnsupportedError(
            f"{name} is a pickled array: {_NO_PICKLES}; save it with a numeric or str dtype"
        )
    if dtype.kind not in "biufSU" or not dtype.itemsize:
        raise UnsupportedError(f"{name} holds {dtype}, not real numbers")
    declared = prod(shape) * dtype.itemsize
    if not 0 <= declared <= size - stream.tell():
        raise InputError(f"{name} is truncated: it is too short for its shape {shape}")
    limits.check_fits_in_memory(name, declared)
    stream.seek(0)
    array = np.lib.format.read_array(stream, allow_pickle=False)
    return np.char.decode(array, "utf-8") if dtype.kind == "S" else array
