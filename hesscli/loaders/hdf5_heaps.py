"""A guard for damage that libhdf5 does not notice: it loops for ever on a heap object that takes no room.

Text of variable length lives in what the format calls global heap collections. Each has a header of 8 bytes
and a size, and then its objects, each with a header of the same length that begins with the object's index.
"""

import io
from collections.abc import Iterator
from typing import IO

_SIGNATURE = b"GCOL\x01"
_BLOCK_BYTES = 2**18


def has_endless_heap(stream: IO[bytes], length_bytes: int, arrays: list[tuple[int, int]]) -> bool:
    """Return whether a heap outside the (start, stop) of `arrays` loops. A size takes `length_bytes`."""
    header = _aligned(8 + length_bytes)
    file_size = stream.seek(0, io.SEEK_END)

    def index_and_size(at: int) -> tuple[int, int]:
        stream.seek(at)
        fields = stream.read(header)
        return int.from_bytes(fields[:2], "little"), int.from_bytes(fields[8 : 8 + length_bytes], "little")

    position = 0
    for start in _signatures(stream, [*sorted(arrays), (file_size, file_size)], file_size):
        if start < position:  # within a heap that has been walked
            continue
        end, position = start + index_and_size(start)[1], start + header
        while position + header <= end <= file_size:
            index, size = index_and_size(position)
            # Object 0 is the free space, whose size includes its header. libhdf5's sum wraps at 64 bits.
            step = (header + _aligned(size) if index else size) % 2**64
            if step == 0:
                return True
            if position + step > end:
                break
            position += step
    return False


def _signatures(stream: IO[bytes], skipped: list[tuple[int, int]], file_size: int) -> Iterator[int]:
    position = 0
    for start, stop in skipped:
        for offset in range(position, min(start, file_size), _BLOCK_BYTES):
            stream.seek(offset)
            block = stream.read(min(_BLOCK_BYTES + len(_SIGNATURE) - 1, start - offset))
            found = -1
            while (found := block.find(_SIGNATURE, found + 1)) >= 0:
                yield offset + found
        position = max(position, stop)


def _aligned(size: int) -> int:
    return -(-size // 8) * 8
