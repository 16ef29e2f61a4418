"""A Hessian or a gradient that the user's own code made: .npy, .npz, HDF5, text, or an array in memory."""

import gzip
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from hesscli.arrays import Array, Shape
from hesscli.errors import InputError
from hesscli.loaders import limits
from hesscli.loaders.archives import read_npy, read_npz
from hesscli.loaders.hdf5 import arrays_in, open_hdf5, read_array
from hesscli.loaders.signatures import container_of

Kind = Literal["matrix", "gradient"]
Source = str | PathLike[str] | ArrayLike

_NAMES: dict[Kind, tuple[str, ...]] = {
    "matrix": ("hessian", "h", "hess"),
    "gradient": ("gradient", "g", "grad"),
}
_SEPARATORS = str.maketrans(',;"', "   ")
_SAMPLED = 2000  # entries from which the count of printed digits is read


@dataclass(frozen=True)
class Precision:
    """How finely the numbers were stored: each to the larger of the two errors."""

    name: str
    relative: float
    absolute: float
    epsilon: float  # of the arithmetic that seems to have made them

    def resolution(self, size: Array | float) -> Array:
        return np.maximum(self.relative * size, self.absolute)


@dataclass(frozen=True)
class Supplied:
    kind: Kind
    path: str | None
    values: Array  # float64: (W, W) or (W,)
    precision: Precision


def read_supplied(source: Source, kind: Kind, weights: int) -> Supplied:
    """Read a matrix or a gradient for a model with this many weights."""
    shape = (weights, weights) if kind == "matrix" else (weights,)
    if not isinstance(source, str | PathLike):
        values = _fitted(_as_array(source, kind), shape, f"the {kind}")
        return Supplied(kind, None, values.astype(np.float64, copy=False), _stored_precision(values))
    path = Path(source)
    container = container_of(path)
    if container == "npy":
        values = read_npy(path)
    elif container == "zip":
        arrays = read_npz(path)
        values = arrays[_chosen(arrays, kind, shape, path)]
    elif container == "hdf5":
        with open_hdf5(path) as file:
            datasets = arrays_in(file)
            values = read_array(datasets[_chosen(datasets, kind, shape, path)])
    else:
        values = _read_text(path)
    values = _fitted(values, shape, str(path))
    precision = (
        _stored_precision(values) if container in ("npy", "zip", "hdf5") else _printed_precision(values)
    )
    return Supplied(kind, str(path), values.astype(np.float64, copy=False), precision)


def _as_array(source: ArrayLike, kind: Kind) -> Array:
    try:
        return np.asarray(source)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the {kind} is neither a path nor an array: {error}") from None


def _chosen(arrays: Mapping[str, Any], kind: Kind, shape: Shape, path: Path) -> str:
    """The array that has the usual name, or else the only one of the right size, or else the only one."""
    named = [name for name in arrays if name.rpartition("/")[2].lower() in _NAMES[kind]]
    sized = [name for name, array in arrays.items() if _fits(array.shape or (), shape)]
    for names in (named, sized, list(arrays)):
        if len(names) == 1:
            return names[0]
    found = ", ".join(f"{name!r} ({_size(array.shape or ())})" for name, array in list(arrays.items())[:8])
    raise InputError(f"{path} holds {found or 'no array'}; name one of {_size(shape)} {_NAMES[kind][0]!r}")


def _fits(found: Shape, shape: Shape) -> bool:
    return [size for size in found if size != 1] == [size for size in shape if size != 1]


def _fitted(values: Array, shape: Shape, name: str) -> Array:
    if values.dtype.kind not in "iuf":
        raise InputError(f"{name} holds {values.dtype}, not real numbers")
    if not _fits(values.shape, shape):
        raise InputError(
            f"{name} has size {_size(values.shape)}, but the model's {shape[0]} trainable weights need"
            f" {_size(shape)}; `hesscli info --weight-order` lists them"
        )
    return values.reshape(shape)


def _size(shape: Shape) -> str:
    return " x ".join(map(str, shape)) or "1"


def _read_text(path: Path) -> Array:
    limits.check_fits_in_memory(str(path), path.stat().st_size)
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as lines:
            rows = list(_rows(lines, path))
    except (UnicodeError, OSError, EOFError, zlib.error):
        raise InputError(f"{path} is not .npy, .npz, HDF5 or UTF-8 text") from None
    if not rows:
        raise InputError(f"{path} holds no numbers")
    return np.array(rows)


def _rows(lines: Iterable[str], path: Path) -> Iterator[Array]:
    width = None
    for number, line in enumerate(lines, 1):
        words = line.partition("#")[0].translate(_SEPARATORS).split()
        if not words:
            continue
        try:
            row = np.array(words, np.float64)
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {str(error)[:80]}; start any heading with #") from None
        if ";" in line and "," in line.partition("#")[0]:
            raise InputError(f"{path}, line {number}: write decimals with a point, not a comma")
        if len(row) != (width := width or len(row)):
            raise InputError(f"{path}, line {number}: {len(row)} numbers, where earlier lines have {width}")
        yield row


def _stored_precision(values: Array) -> Precision:
    """float32 numbers are known by their values, so that a later conversion to float64 changes nothing."""
    sample = _sample(values)
    with np.errstate(over="ignore"):
        narrow = values.dtype == np.float32 or (
            len(sample) > 0 and (sample.astype(np.float32) == sample).all()
        )
    limit = np.finfo(np.float16 if values.dtype == np.float16 else np.float32 if narrow else np.float64)
    return Precision(limit.dtype.name, float(limit.eps) / 2, float(limit.tiny), float(limit.eps))


def _printed_precision(values: Array) -> Precision:
    """From the most digits and the most decimals that any entry has, since %g drops trailing zeros."""
    stored = _stored_precision(values)
    printed = [Decimal(repr(value)).normalize().as_tuple() for value in _sample(values).tolist()]
    digits = max((len(number.digits) for number in printed), default=17)
    if digits > 15:
        return stored
    decimals = max(-int(number.exponent) for number in printed)
    name = f"at most {digits} digits and {max(decimals, 0)} decimals"
    return Precision(name, 5 * 10.0**-digits, 0.5 * 10.0**-decimals, stored.epsilon)


def _sample(values: Array) -> Array:
    flat = values.ravel(order="K")
    sample = flat[np.isfinite(flat) & (flat != 0)]
    return sample[:: len(sample) // _SAMPLED + 1].astype(np.float64)
