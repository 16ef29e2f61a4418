"""What a file may declare. Each limit is checked before the memory or time that it guards is spent."""

from pathlib import Path

from hesscli import memory
from hesscli.errors import LimitError

MEBIBYTE = 2**20

MAX_UNPACKED_BYTES = 64 * 2**30  # all the arrays or zip members of one file
MAX_EXPANSION = 1100  # unpacked bytes for each byte on disk; deflate cannot pass 1032
ALWAYS_ALLOWED_BYTES = 64 * MEBIBYTE  # whatever the expansion
MAX_JSON_BYTES = 32 * MEBIBYTE
MAX_ENTRIES = 200_000  # groups and arrays in HDF5, members in a zip
MAX_PICKLE_OPCODES = 2_000_000  # a tensor takes about 30
MAX_NAME_LENGTH = 500  # of a tensor in a checkpoint
MAX_DEPTH = 200  # of HDF5 groups, and of JSON lists and objects
MAX_NESTING = 20  # models and wrappers within one another
MAX_LAYERS = 10_000  # layers, and calls of them once nested models are inlined
MAX_CONNECTIONS = 100_000  # between those calls
MAX_RANK = 8  # axes of an input, without the sample
MAX_INPUT_VALUES = 2**28  # in one sample of one input
MAX_CONSTANT_VALUES = 2**25  # in an array that a graph computes from no input, such as a mask


def check_unpacked_size(path: Path, declared_bytes: int, stored_bytes: int = 0) -> None:
    """Refuse a file whose contents are too large, or far larger than the file could honestly hold."""
    if declared_bytes <= ALWAYS_ALLOWED_BYTES:
        return
    declared = f"{path} declares {declared_bytes // MEBIBYTE:,} MiB of contents"
    if declared_bytes > MAX_UNPACKED_BYTES:
        raise LimitError(f"{declared}; the limit is {MAX_UNPACKED_BYTES // MEBIBYTE:,} MiB")
    if declared_bytes > MAX_EXPANSION * (size := stored_bytes or path.stat().st_size):
        raise LimitError(f"{declared} in {size:,} bytes; the limit is {MAX_EXPANSION:,} times a file's size")


def check_fits_in_memory(name: str, size_bytes: int) -> None:
    if size_bytes > ALWAYS_ALLOWED_BYTES and size_bytes > (free := memory.free_bytes()):
        raise LimitError(
            f"{name} needs {size_bytes // MEBIBYTE:,} MiB, and {free // MEBIBYTE:,} MiB are free"
        )


def check_count(count: int, limit: int, what: str) -> None:
    """Refuse a count past the limit. `what` completes "more than 10,000 ...", and should name the file."""
    if count > limit:
        raise LimitError(f"more than {limit:,} {what}, which is the limit")
