"""A Hessian or a gradient from the user's own code, and the orders in which its weights may lie.

It is .npy, .npz, HDF5, text or an array, or for a Hessian a function from v to H v.
"""

import gzip
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike

from hesscli.arrays import Array, Indices, Shape
from hesscli.errors import InputError
from hesscli.loaders import limits
from hesscli.loaders.archives import container_of, open_npz, read_npy
from hesscli.loaders.hdf5 import arrays_in, open_hdf5, read_array
from hesscli.network.layout import Layout, WeightTensor
from hesscli.spelling import flag

Kind = Literal["matrix", "function", "gradient"]
Source = str | PathLike[str] | ArrayLike | Callable[[Array], Any]
OrderName = Literal["keras", "torch"]
Kinds = Mapping[str, str]  # each layer's kind, by its name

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


@dataclass(frozen=True)
class Supplied:
    kind: Kind
    values: Array  # float64: (W, W) or (W,). For a function, the one product that showed its precision.
    precision: Precision
    matvec: Callable[[Array], Array] | None = None  # a function's: float64 (W,) to (W,)


class Order(NamedTuple):
    description: str
    places: Indices  # where each of our weights lies in the other layout


def read_supplied(source: Source, kind: Kind, weights: int) -> Supplied:
    """Return a matrix or a gradient for a model with this many weights. The matrix may be a function."""
    if kind == "matrix" and callable(source):
        return _supplied_function(source, weights)
    shape = (weights, weights) if kind == "matrix" else (weights,)
    if not isinstance(source, str | PathLike):
        values = _fitted(source, shape, f"the {kind}")
        return Supplied(kind, values.astype(np.float64, copy=False), _stored_precision(values))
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
    return Supplied(kind, values.astype(np.float64, copy=False), precision)


def _supplied_function(function: Callable[[Array], Any], weights: int) -> Supplied:
    def matvec(vector: Array) -> Array:
        return _fitted(function(vector), (weights,), "your function's product")

    first = matvec(np.random.default_rng(0).normal(size=weights))
    return Supplied("function", first, _stored_precision(first), lambda vector: matvec(vector).astype(float))


def _chosen(arrays: Mapping[str, Any], kind: Kind, shape: Shape, path: Path) -> str:
    """Return the name that is usual, or else the only one of the right size, or else the only one."""
    named = [name for name in arrays if name.rpartition("/")[2].lower() in _NAMES[kind]]
    sized = [name for name, array in arrays.items() if _fits(array.shape or (), shape)]
    for names in (named, sized, list(arrays)):
        if len(names) == 1:
            return names[0]
    found = ", ".join(f"{name!r} ({_size(array.shape or ())})" for name, array in list(arrays.items())[:8])
    raise InputError(f"{path} holds {found or 'no array'}; name one of {_size(shape)} {_NAMES[kind][0]!r}")


def _fits(found: Shape, shape: Shape) -> bool:
    return [size for size in found if size != 1] == [size for size in shape if size != 1]


def _fitted(source: Any, shape: Shape, name: str) -> Array:
    """Return an array of this shape. A framework's tensor first has to leave its graph and its device."""
    try:
        for method in ("detach", "cpu", "numpy"):
            source = getattr(source, method)() if hasattr(source, method) else source
        values = np.asarray(source)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} is not one array of numbers: {error}") from None
    if values.dtype.kind not in "iuf":
        raise InputError(f"{name} holds {values.dtype}, not real numbers")
    if not _fits(values.shape, shape):
        raise InputError(
            f"{name} has size {_size(values.shape)}, but the model's {shape[0]} trainable weights need"
            f" {_size(shape)}; `hesscli info {flag('weight_order')}` lists them"
        )
    return values.reshape(shape)


def _size(shape: Shape) -> str:
    return " x ".join(map(str, shape)) or "1"


def _read_text(path: Path) -> tuple[Array, list[Decimal]]:
    """Return the values, and some with the digits that they were printed to: not zero, unless all are."""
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
    """Return it from the values, so that float32 numbers are known after a conversion to float64."""
    flat = values.ravel(order="K")
    sample = flat[_sampled_places(flat, _SAMPLED)]
    with np.errstate(over="ignore"):
        is_narrow = (sample.astype(np.float32) == sample).all() if sample.size else flat.dtype == np.float32
    limit = np.finfo(np.float16 if values.dtype == np.float16 else np.float32 if is_narrow else np.float64)
    return Precision(limit.dtype.name, float(limit.eps) / 2, float(limit.tiny), float(limit.eps))


def _printed_precision(printed: list[Decimal]) -> Precision | None:
    """Return it from the most digits and decimals of any entry, since %g drops zeros; None if none shows.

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
        rounding = np.abs(values.astype(np.float32) - values)
    if (rounding <= np.maximum(precision.relative * abs(values), absolute)).all():
        return replace(precision, absolute=max(absolute, float(narrow.tiny)), epsilon=float(narrow.eps))
    return precision


def _sampled_places(values: Array, count: int) -> Indices:
    """Return an even spread of the entries that are finite and not zero."""
    places = np.flatnonzero(np.isfinite(values) & (values != 0))
    return places[:: len(places) // count + 1]


def weight_orders(layout: Layout, kinds: Kinds, named: OrderName = "keras") -> list[Order]:
    """Return the distinct orders: the one that the user `named`, and then the likeliest first."""
    orders: dict[bytes, Order] = {}
    for arrangement, name in [("", named), *product(_ARRANGEMENTS, get_args(OrderName))]:
        order = _order(layout, kinds, name, arrangement)
        orders.setdefault(order.places.tobytes(), order)
    return list(orders.values())


# Each maps (the layer's number, whether the tensor is a bias, each weight's unit) to keys to sort by.
_ARRANGEMENTS: dict[str, Callable[[int, bool, Indices], tuple[int | Indices, ...]]] = {
    "": lambda layer, bias, unit: (layer,),
    "each layer's bias first": lambda layer, bias, unit: (layer, not bias),
    "all the biases last": lambda layer, bias, unit: (bias,),
    "all the biases first": lambda layer, bias, unit: (not bias,),
    "the last layer first": lambda layer, bias, unit: (-layer,),
    "each unit's weights together, and then its bias": lambda layer, bias, unit: (layer, unit, bias),
    "each unit's bias, and then its weights": lambda layer, bias, unit: (layer, unit, not bias),
}


def _order(layout: Layout, kinds: Kinds, name: OrderName, arrangement: str) -> Order:
    numbers = {layer: number for number, layer in enumerate(layout.layer_spans())}
    positions, keys = [], []
    for tensor in layout.tensors:
        ours = tensor.of(np.arange(layout.size))
        theirs = (ours.transpose(_torch_axes(tensor, kinds)) if name == "torch" else ours).ravel()
        unit = (theirs - tensor.start) % (tensor.shape[-1] if tensor.shape else 1)
        sort_by = _ARRANGEMENTS[arrangement](numbers[tensor.layer], tensor.name.endswith("bias"), unit)
        positions.append(theirs)
        keys.append([np.broadcast_to(key, theirs.shape) for key in sort_by])
    # `lexsort` takes its first key last, and leaves ties as they were.
    listed = np.concatenate(positions)[np.lexsort(np.concatenate(keys, axis=1)[::-1])]
    kernels = "kernels as (out, in), as PyTorch stores them" if name == "torch" else "kernels as (in, out)"
    words = f"{arrangement}, with {kernels}" if arrangement else f"{kernels} ({flag('against_order', name)})"
    return Order(words, np.argsort(listed))


def _torch_axes(tensor: WeightTensor, kinds: Kinds) -> tuple[int, ...]:
    """Return the axes that turn a kernel (window..., in, out) into (out, in, window...)."""
    axes, kind = tuple(range(len(tensor.shape))), kinds[tensor.layer]
    if "kernel" not in tensor.name or len(axes) < 2:
        return axes
    if "Attention" in kind:  # (heads, width, out) for the output, and (in, heads, width) for the others
        return (2, 0, 1) if "output" in tensor.name else (1, 2, 0)
    if "depthwise" in f"{kind} {tensor.name}".lower():  # (window..., in, multiplier)
        return (*axes[-2:], *axes[:-2])
    return (axes[-1], axes[-2], *axes[:-2])
