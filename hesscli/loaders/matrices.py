"""A Hessian or a gradient that the user's own code made: .npy, .npz, HDF5, text, or an array in memory."""

import gzip
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from hesscli.arrays import Array, Indices, Shape
from hesscli.errors import InputError
from hesscli.loaders import limits
from hesscli.loaders.archives import container_of, open_npz, read_npy
from hesscli.loaders.hdf5 import arrays_in, open_hdf5, read_array

Kind = Literal["matrix", "gradient"]
Source = str | PathLike[str] | ArrayLike

_NAMES: dict[Kind, tuple[str, ...]] = {
    "matrix": ("hessian", "h", "hess"),
    "gradient": ("gradient", "g", "grad"),
}
_SEPARATORS = str.maketrans(',;"', "   ")
_SAMPLED = 2000  # entries from which the precision is read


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
    printed: list[Decimal] = []
    if container == "npy":
        values = read_npy(path)
    elif container == "zip":
        with open_npz(path) as arrays:
            values = arrays[_chosen(arrays, kind, shape, path)].read()
    elif container == "hdf5":
        with open_hdf5(path) as file:
            datasets = arrays_in(file)
            values = read_array(datasets[_chosen(datasets, kind, shape, path)])
    else:
        values, printed = _read_text(path)
    values = _fitted(values, shape, str(path))
    precision = _printed_precision(printed) or _stored_precision(values)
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


def _read_text(path: Path) -> tuple[Array, list[Decimal]]:
    """The values, and some with the digits that they were printed to: not zero, unless all are."""
    limits.check_fits_in_memory(str(path), path.stat().st_size)
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            lines = [line.partition("#")[0].translate(_SEPARATORS).strip() for line in file]
    except (UnicodeError, OSError, EOFError, zlib.error):
        raise InputError(f"{path} is not .npy, .npz, HDF5 or UTF-8 text") from None
    if not (lines := [line for line in lines if line]):
        raise InputError(f"{path} holds no numbers")
    try:
        values = np.loadtxt(lines, ndmin=2)
    except ValueError as error:
        reason = str(error).partition(";")[0][:150].rstrip(".")
        raise InputError(f"{path}: {reason}; start any heading with #") from None
    printed = []
    for row in range(0, len(lines), len(lines) // 100 + 1):
        words = lines[row].split()
        printed += [Decimal(words[column]) for column in _sampled_places(values[row], _SAMPLED // 100)]
    return values, printed or [Decimal(lines[0].split()[0])]


def _stored_precision(values: Array) -> Precision:
    """float32 numbers are known by their values, so that a later conversion to float64 changes nothing."""
    flat = values.ravel(order="K")
    sample = flat[_sampled_places(flat, _SAMPLED)]
    with np.errstate(over="ignore"):
        is_narrow = (sample.astype(np.float32) == sample).all() if sample.size else flat.dtype == np.float32
    limit = np.finfo(np.float16 if values.dtype == np.float16 else np.float32 if is_narrow else np.float64)
    return Precision(limit.dtype.name, float(limit.eps) / 2, float(limit.tiny), float(limit.eps))


def _printed_precision(printed: list[Decimal]) -> Precision | None:
    """From the most digits and decimals that any entry has, since %g drops zeros. None if nothing shows them.

    Both count: beside a raw column, %.6f gives some entries twenty digits and others none.
    """
    if not (printed := [number for number in printed if number.is_finite()]):
        return None
    digits = max(len(number.as_tuple().digits) for number in printed)
    decimals = max(-int(number.as_tuple().exponent) for number in printed)
    wide, narrow = np.finfo(np.float64), np.finfo(np.float32)
    absolute = 0.5 * 10.0**-decimals
    if not any(printed):  # 0.000 may be a small number, and 0 is not
        return Precision(f"{decimals} decimals", 0.0, absolute, float(wide.eps)) if decimals > 0 else None
    name = f"at most {digits} digits and {max(decimals, 0)} decimals"
    precision = Precision(name, max(5 * 10.0**-digits, float(wide.eps) / 2), absolute, float(wide.eps))
    values = np.array(printed, np.float64)
    with np.errstate(over="ignore"):
        may_be_narrow = (
            np.abs(values.astype(np.float32) - values) <= precision.resolution(abs(values))
        ).all()
    if may_be_narrow:
        return replace(precision, absolute=max(absolute, float(narrow.tiny)), epsilon=float(narrow.eps))
    return precision


def _sampled_places(values: Array, count: int) -> Indices:
    """An even spread of the entries that are finite and not zero."""
    places = np.flatnonzero(np.isfinite(values) & (values != 0))
    return places[:: len(places) // count + 1]
