"""What a file is, by its leading bytes. Its extension proves nothing."""

from pathlib import Path
from typing import Literal

import h5py

from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders import limits

Container = Literal["hdf5", "zip", "npy", "safetensors", "json", "other"]

PICKLE_ADVICE = (
    "hesscli never unpickles, since that can run code; save the arrays as safetensors, .npz or HDF5"
)


def container_of(path: Path) -> Container:
    """Raises for what nothing of ours reads: a missing or empty file, a Git LFS pointer, a pickle."""
    head = read_file(path, 256)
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
    """Return a library's complaint about a file, as one line. Our own is a ValueError too, and is kept."""
    if isinstance(error, InputError):
        return error
    reason = " ".join(str(error).split())[:200] or type(error).__name__
    return InputError(f"{path} is a damaged or truncated {what}: {reason}")
