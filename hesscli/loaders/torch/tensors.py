"""Where a tensor's bytes lie in a file of torch's, and its values once they are known to lie there."""

from dataclasses import dataclass

import numpy as np

from hesscli.arrays import Array, Shape
from hesscli.errors import InputError
from hesscli.loaders.archives import from_bfloat16, to_bfloat16
from hesscli.loaders.stored_arrays import read_from

_DTYPES = ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")
ITEMS = {name: np.dtype(name.replace("bfloat", "uint")).newbyteorder("<") for name in _DTYPES}


@dataclass(frozen=True)
class StoredTensor:
    """Entry (i, j, ...) is at byte `start + itemsize * (i * strides[0] + j * strides[1] + ...)`.

    Equal records are one tensor under two names: a tie.
    """

    member: str | None  # of the zip archive; None for safetensors, where bytes count from the file's start
    start: int
    dtype: str  # torch's name for it; little-endian
    shape: Shape
    strides: Shape


def tensor_values(name: str, tensor: StoredTensor, storage: bytes) -> Array:
    """Return a view of the bytes, or for bfloat16 a float32 copy."""
    item = ITEMS[tensor.dtype]
    if 0 in tensor.shape:
        return np.empty(tensor.shape, item)
    strides = [stride * item.itemsize for stride in tensor.strides]
    last = tensor.start + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    if last + item.itemsize > len(storage):
        raise InputError(f"the tensor {name!r} of shape {tensor.shape} reaches past its stored bytes")
    values = np.ndarray(tensor.shape, item, storage, tensor.start, strides)
    return read_from(tensor, from_bfloat16(values) if tensor.dtype == "bfloat16" else values)


def store_values(tensor: StoredTensor, storage: bytearray, values: Array) -> None:
    """Put values like those of `tensor_values` in the tensor's own bytes."""
    item = ITEMS[tensor.dtype]
    view = np.ndarray(tensor.shape, item, storage, tensor.start, [n * item.itemsize for n in tensor.strides])
    view[...] = to_bfloat16(values) if tensor.dtype == "bfloat16" else values
