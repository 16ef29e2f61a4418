"""Arrays and data frames that a Python caller passes as data. Each is looked at only if it is used."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import InputError


class MemoryArray(NamedTuple):
    source: Mapping[Any, Any]  # it may read on demand, as `np.load` does for an .npz file
    key: Any

    def column_names(self) -> tuple[str, ...]:
        """A data frame's, unless they are only numbers. An array has none."""
        names = tuple(getattr(self.source[self.key], "columns", ()))
        return names if all(isinstance(name, str) for name in names) else ()

    def read(self) -> Array:
        """A view that nothing of ours can write through, since scaling works in place where it can."""
        where = f"{str(self.key)!r} in the data"
        try:
            array = np.asarray(value := self.source[self.key])
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"{where} is not an array: {' '.join(str(error).split())}") from None
        if np.ma.is_masked(value):
            raise InputError(f"{where} has masked values; fill them in or remove their rows")
        if array.dtype.kind in "OST":  # how pandas and Python hold text
            array = np.array(array.tolist(), dtype=object).astype(str)
        if array.dtype.kind not in "biufU":
            raise InputError(f"{where} holds {array.dtype}, not real numbers")
        view = array.view()
        view.flags.writeable = False
        return view
