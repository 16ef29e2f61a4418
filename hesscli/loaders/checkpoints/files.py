"""What `torch.save` or safetensors wrote, as plain data in which each tensor says where its bytes lie."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import UnsupportedError
from hesscli.loaders import limits
from hesscli.loaders.archives import (
    container_of,
    decoding,
    open_zip,
    read_file,
    read_member,
    torch_pickle,
)
from hesscli.loaders.checkpoints.pickles import Opaque, decode_pickle
from hesscli.loaders.torch.tensors import ITEMS, StoredTensor, tensor_values

_TYPES = [  # torch's dtype, its class of storage, and safetensors's name
    ("float64", "Double", "F64"),
    ("float32", "Float", "F32"),
    ("float16", "Half", "F16"),
    ("bfloat16", "BFloat16", "BF16"),
    ("int64", "Long", "I64"),
    ("int32", "Int", "I32"),
    ("int16", "Short", "I16"),
    ("int8", "Char", "I8"),
    ("uint8", "Byte", "U8"),
    ("bool", "Bool", "BOOL"),
]
_BY_STORAGE = {f"torch.{storage}Storage": name for name, storage, _ in _TYPES}
_BY_CODE = {code: name for name, _, code in _TYPES}
_MAX_AXES = 32


@dataclass(frozen=True, eq=False)
class CheckpointFile:
    path: Path
    container: str  # for reports
    # What was saved, such as {"epoch": 3, "model": {...}, "optimizer": {"state": ..., "param_groups": ...}},
    # as `decode_pickle` gives it, with a `StoredTensor` for each tensor.
    contents: Any

    def read(self, tensors: Mapping[str, StoredTensor]) -> dict[str, Array]:
        """Return the values of these tensors, by the same names. Other tensors' bytes are not unpacked."""
        sizes = (prod(filter(None, each.shape)) * ITEMS[each.dtype].itemsize for each in tensors.values())
        limits.check_unpacked_size(self.path, sum(sizes))
        with self._storages() as storage:
            return {name: tensor_values(name, each, storage(each.member)) for name, each in tensors.items()}

    @contextmanager
    def _storages(self) -> Iterator[Callable[[Any], bytes]]:
        if self.container == "safetensors":
            yield cache(lambda _: read_file(self.path))
        else:
            with open_zip(self.path) as archive:
                yield cache(partial(read_member, archive))


def read_checkpoint(path: Path) -> CheckpointFile | None:
    """Return a file of `torch.save` or of safetensors, with no tensor's values read yet; None for another."""
    if (container := container_of(path)) != "zip":
        is_known = container == "safetensors"
        return CheckpointFile(path, container, _safetensors_contents(path)) if is_known else None
    with open_zip(path) as archive:
        members = set(archive.namelist())
        if (pickled := torch_pickle(archive.namelist())) is None:
            return None
        folder = pickled.removesuffix("data.pkl")
        if f"{folder}byteorder" in members and read_member(archive, f"{folder}byteorder") != b"little":
            raise UnsupportedError(f"{path} is big-endian; load it and save it on a little-endian machine")
        content = read_member(archive, pickled)
    with decoding(path, "PyTorch file", (ValueError, LookupError, TypeError, DeprecationWarning)):
        contents = decode_pickle(content, _rebuilt, partial(_storage, folder, members))
    return CheckpointFile(path, "torch.save", contents)


def _safetensors_contents(path: Path) -> dict[str, StoredTensor | Opaque]:
    import safetensors

    with decoding(path, "safetensors file"), safetensors.safe_open(path, "numpy"), path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))  # the library has checked it, and does not tell the offsets
    header.pop("__metadata__", None)
    contents: dict[str, StoredTensor | Opaque] = {}
    for name, entry in sorted(header.items()):
        shape = tuple(entry["shape"])
        limits.check_count(len(shape), _MAX_AXES, f"axes in a tensor of {path}")
        start, strides = (
            8 + length + entry["data_offsets"][0],
            (prod(shape[k + 1 :]) for k in range(len(shape))),
        )
        dtype = _BY_CODE.get(entry["dtype"])
        contents[name] = (
            StoredTensor(None, start, dtype, shape, tuple(strides))
            if dtype
            else Opaque(f"safetensors.{entry['dtype']}", ())
        )
    return contents


def _storage(folder: str, members: set[str], identity: Any) -> StoredTensor | Opaque:
    """Return a persistent id as the start of its storage."""
    match identity:
        case ("storage", Opaque(name=kind), str(key), _, _) if len(key) <= limits.MAX_NAME_LENGTH:
            if (member := f"{folder}data/{key}") not in members:
                raise ValueError(f"the storage {key!r} is missing")
            dtype = _BY_STORAGE.get(kind)
            return StoredTensor(member, 0, dtype, (), ()) if dtype else Opaque(kind, ())
    raise ValueError("a persistent id is not a storage")


def _rebuilt(call: Opaque) -> Any:
    """Return what a call would make, where that is a dict, a plain tensor or a NumPy number."""
    match call.name.replace("._core.", ".core."), call.arguments:
        case "collections.OrderedDict" | "collections.defaultdict", () | (Opaque(),):
            return {}
        case "torch._utils._rebuild_tensor_v2", (StoredTensor() as storage, offset, shape, strides, _, _):
            if len(shape) > _MAX_AXES or len(shape) != len(strides):
                raise ValueError("a tensor's sizes and strides do not pair up")
            if not all(type(n) is int and 0 <= n < 2**59 for n in (offset, *shape, *strides)):
                raise ValueError("a tensor's offset, sizes or strides are not counts")
            start = offset * ITEMS[storage.dtype].itemsize
            return StoredTensor(storage.member, start, storage.dtype, tuple(shape), tuple(strides))
        case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state", (tensor, *_):
            return tensor
        case "torch._tensor._rebuild_from_type_v2", (  # a tensor with attributes
            Opaque(name="torch._utils._rebuild_tensor_v2" as name),
            Opaque(name="torch.Tensor"),
            tuple(arguments),
            _,
        ):
            return _rebuilt(Opaque(name, arguments))
        case "numpy.core.multiarray.scalar", (Opaque(arguments=("f4" | "f8" | "i4" | "i8" as code, *_)), raw):
            if isinstance(raw, Opaque) and raw.arguments:  # protocol 2 spells bytes as `_codecs.encode(text)`
                raw = str.encode(raw.arguments[0][:8], "latin-1")
            return np.frombuffer(raw, f"<{code}", 1).item()
    return call
