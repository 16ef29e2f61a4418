"""What a file is, by its leading bytes. Its extension proves nothing."""

from pathlib import Path
from typing import Literal

import h5py

from hesscli.errors import InputError, UnsupportedError

Container = Literal["hdf5", "zip", "npy", "safetensors", "json", "other"]

PICKLE_ADVICE = (
    "hesscli never unpickles, since that can run code; save the arrays as safetensors, .npz or HDF5"
)


def container_of(path: Path) -> Container:
    """Raises for what nothing of ours reads: a missing or empty file, a Git LFS pointer, a pickle."""
    head = _leading_bytes(path)
    if not head:
        raise InputError(f"{path} is empty")
    if head.startswith(b"version http") and b"oid sha256:" in head:
        raise InputError(f"{path} is a Git LFS pointer, not the file itself; fetch it with `git lfs pull`")
    if head.startswith(b"PK"):
        return "zip" if head[2:4] in (b"\x03\x04", b"\x05\x06") else "other"
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if head[0] == 0x80 and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        raise UnsupportedError(f"{path} is a pickle: {PICKLE_ADVICE}")
    if h5py.is_hdf5(path):  # its signature may follow a user block
        return "hdf5"
    return "json" if head.lstrip().startswith(b"{") else "other"


def require_file(path: Path) -> None:
    """Opening a pipe or a device could wait for ever, and they cannot be read twice."""
    try:
        if path.is_file():
            return
        problem = "is not a regular file" if path.exists() else "does not exist"
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    raise InputError(f"{path} {problem}")


def _leading_bytes(path: Path) -> bytes:
    require_file(path)
    try:
        with path.open("rb") as file:
            return file.read(256)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
