"""A guard for damage that libhdf5 does not notice: it loops for ever on a heap object that takes no room.

Text of variable length lives in what the format calls global heap collections. Each has a header of 8 bytes
and a size, and then its objects, each with a header of the same length that begins with the object's index.
"""

from mmap import mmap

_SIGNATURE = b"GCOL\x01"


def has_endless_heap(content: bytes | mmap, length_bytes: int) -> bool:
    """`length_bytes` is the width of a size in this file."""
    header = _aligned(8 + length_bytes)

    def size_at(start: int) -> int:
        return int.from_bytes(content[start + 8 : start + 8 + length_bytes], "little")

    start = content.find(_SIGNATURE, 0)
    while start >= 0:
        end, position = start + size_at(start), start + header
        while position + header <= end <= len(content):
            is_free_space = content[position : position + 2] == b"\0\0"  # whose size includes its header
            step = (size_at(position) if is_free_space else header + _aligned(size_at(position))) % 2**64
            if step == 0:
                return True
            if position + step > end:
                break
            position += step
        start = content.find(_SIGNATURE, position)
    return False


def _aligned(size: int) -> int:
    return -(-size // 8) * 8
