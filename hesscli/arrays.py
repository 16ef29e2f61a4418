"""Names for the array types, and the one way to cut an axis into pieces."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Indices = NDArray[np.intp]
Shape = tuple[int, ...]


def tiles(start: int, stop: int, most: int, multiple: int = 1) -> list[slice]:
    """Even slices of at most `most` places and at least one, in a multiple of some count where possible."""
    length = stop - start
    count = -(-length // max(1, most))
    count = min(length, count + -count % multiple)
    return [slice(start + length * k // count, start + length * (k + 1) // count) for k in range(count)]
