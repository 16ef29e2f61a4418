"""A framework's tensors, loaders and data sets, as the arrays that `load` takes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.loaders import limits
from hesscli.network.records import find_all


def as_array(tensor: Any) -> Array:
    """Return a copy of a tensor of torch, TensorFlow or JAX. NumPy's own types lack bfloat16."""
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu().to_dense()
        tensor = (tensor.float() if "bfloat" in str(tensor.dtype) else tensor).numpy()
    array = np.array(tensor)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def in_memory(data: Any) -> Any:
    """Return the data with arrays for tensors, and with the batches of a loader joined into one."""
    if is_batched(data):
        return _joined(data)
    if isinstance(data, Mapping):
        return {name: in_memory(part) for name, part in data.items()} if _holds_tensors(data) else data
    if isinstance(data, tuple) or (isinstance(data, list) and _holds_tensors(data)):
        return tuple(map(in_memory, data))
    return as_array(data) if _is_tensor(data) else data


def is_batched(data: Any) -> bool:
    """Return whether it yields batches, as a DataLoader, tf.data, a Keras PyDataset or a generator does."""
    if isinstance(data, list):
        first = data[0] if data else None
        return isinstance(first, tuple | list | Mapping) and _holds_tensors(first, arrays_too=True)
    is_rows = isinstance(data, str | bytes | tuple | Mapping) or hasattr(data, "shape")
    return not is_rows and (isinstance(data, Iterable) or hasattr(data, "on_epoch_end"))


def _is_tensor(value: Any) -> bool:
    return (
        hasattr(value, "device")
        and hasattr(value, "shape")
        and not isinstance(value, np.ndarray | np.generic)
    )


def _holds_tensors(node: Any, arrays_too: bool = False) -> bool:
    if isinstance(node, tuple | list | Mapping):
        parts = node.values() if isinstance(node, Mapping) else node[:8]
        return any(_holds_tensors(part, arrays_too) for part in parts)
    return _is_tensor(node) or (arrays_too and isinstance(node, np.ndarray))


def _joined(loader: Any) -> Any:
    """Return one batch with all the rows of one pass."""
    is_keras = hasattr(loader, "on_epoch_end")
    count = getattr(loader, "num_batches", None) if is_keras and not hasattr(loader, "__len__") else 0
    if count is None or (hasattr(loader, "cardinality") and int(loader.cardinality()) == -1):
        raise InputError("the data set repeats without end; pass one epoch of it, as `take` gives")
    batches, size = [], 0
    for batch in (loader[index] for index in range(count or len(loader))) if is_keras else loader:
        batches.append(in_memory(batch))
        size += sum(array.nbytes for array in find_all(batches[-1], np.ndarray))
        # Joining them takes as much again.
        limits.check_fits_in_memory("the loader's data (pass a loader of fewer rows)", 2 * size)
    if not batches:
        raise InputError("the loader yields no batch; if it is a generator, it may have been used up")
    return _concatenated(batches)


def _concatenated(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if isinstance(first, Mapping):  # without the like of file names, which are lists
        keys = [key for key in first if find_all(first[key], np.ndarray)]
        return {key: _concatenated([part[key] for part in parts]) for key in keys}
    if isinstance(first, tuple | list) and find_all(first, np.ndarray):
        return tuple(map(_concatenated, zip(*parts, strict=True)))
    if first is None:
        return None
    shapes = sorted({np.shape(part)[1:] for part in parts})
    if not np.ndim(first):
        raise InputError("the data set yields single rows; batch it")
    if len(shapes) > 1:
        raise InputError(
            f"the batches' rows have shapes {shapes[0]} and {shapes[-1]}; pad them all to one size"
        )
    return np.concatenate(parts)


def single_or_all(parts: Sequence[Any]) -> Any:
    """Return the arrays of a model's inputs or outputs as `load` takes them: one alone, or a tuple."""
    return parts[0] if len(parts) == 1 else tuple(parts) or None


def bytes_as_reals(inputs: Any) -> Any:
    """Return the inputs with reals for bytes, which are pixels that have yet to be scaled."""
    if isinstance(inputs, Mapping):
        return {name: bytes_as_reals(part) for name, part in inputs.items()}
    if isinstance(inputs, tuple):
        return tuple(map(bytes_as_reals, inputs))
    return inputs.astype(np.float32) if getattr(inputs, "dtype", None) == np.uint8 else inputs


def rows_to_export(inputs: Sequence[Array]) -> list[Array]:
    """Return a copy of seven rows of each. If the model fixes its batch's size, few other axes have that."""
    return [x[np.arange(7) % len(x)] for x in inputs]
