"""Names for the array types, cutting an axis into pieces, rounding as float32, and how records print."""

import sys
from inspect import signature
from textwrap import shorten
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Indices = NDArray[np.intp]
Shape = tuple[int, ...]
RecordType = TypeVar("RecordType", bound=type)

_REPR_WIDTH = 200  # about two lines


def tiles(start: int, stop: int, most: int, multiple: int = 1) -> list[slice]:
    """Return even slices of one to `most` places. Their count is a multiple of `multiple` where possible."""
    length = stop - start
    count = -(-length // max(1, most))
    count = min(length, count + -count % multiple)
    return [slice(start + length * k // count, start + length * (k + 1) // count) for k in range(count)]


def matching(constant: ArrayLike, x: Array) -> Array:
    """Return a constant in x's dtype and on its device, so that it widens nothing."""
    return np.asarray(constant, x.dtype, like=x)


def contiguous(x: Array) -> Array:
    """Return x in C order, on its own device."""
    return np.ascontiguousarray(x, like=x)


def namespace(x: Array) -> ModuleType:
    """Return NumPy, or CuPy for its arrays: for the few functions that NumPy does not pass on to CuPy."""
    return sys.modules[type(x).__module__.partition(".")[0]]


def on_host(x: Any) -> Array:
    """Return a NumPy array, for one of NumPy's or CuPy's."""
    return x.get() if hasattr(x, "__cuda_array_interface__") else x


def in_float32(function: np.ufunc, *operands: Array | np.float64) -> Array:
    """Return a step function of operands rounded as a framework holds them, so that 0.1 is not above 0.1."""
    return function(*(x.astype(np.float32) for x in operands))


def truncated(x: Array) -> Array:
    """Return x cast to whole numbers from float32. Those that are whole already keep all their digits."""
    return np.where(x == np.trunc(x), x, in_float32(np.trunc, x))


def short_repr(record_type: RecordType) -> RecordType:
    """Return the dataclass or named tuple with a `repr` of arrays' shapes and inner records' types."""

    def describe(record: object) -> str:
        fields = (f"{name}={_outline(getattr(record, name))}" for name in signature(record_type).parameters)
        return f"{record_type.__name__}({shorten(', '.join(fields), _REPR_WIDTH, placeholder=' ...')})"

    record_type.__repr__ = describe  # type: ignore[assignment]
    return record_type


def _outline(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"<array {value.shape}>"
    if type(value) is tuple:
        return f"<{len(value)} items>"
    return repr(value) if value is None or np.isscalar(value) else f"<{type(value).__name__}>"
