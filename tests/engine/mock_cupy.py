"""CuPy for machines without a GPU: NumPy's numbers, in arrays that refuse to be mixed with NumPy's own."""

import sys
from numbers import Number
from types import SimpleNamespace

import numpy as np

from hesscli.engine import gpu
from hesscli.errors import InputError


def _on_device(value):
    if isinstance(value, (tuple, list)):
        return (tuple if isinstance(value, tuple) else list)(map(_on_device, value))
    return DeviceArray(np.asarray(value)) if isinstance(value, (np.ndarray, np.generic)) else value


def _unwrapped(value, mixes=False):
    if type(value) in (tuple, list):
        return type(value)(_unwrapped(part, mixes) for part in value)
    if isinstance(value, np.ndarray) and not mixes:
        raise TypeError("a NumPy array meets one on the device")
    return value.host if isinstance(value, DeviceArray) else value


def _ported(function, mixes=False):
    def on_device(*arguments, **keywords):
        keywords = {name: _unwrapped(value, mixes) for name, value in keywords.items()}
        return _on_device(function(*_unwrapped(arguments, mixes), **keywords))

    return on_device


def _add_at(total, index, values):
    np.add.at(total.host, _unwrapped(index, mixes=True), _unwrapped(values))


class DeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    """As in CuPy, an index may be on the host, and no other operand may."""

    __module__ = "cupy"
    __cuda_array_interface__ = None

    def __init__(self, host):
        self.host = host

    def get(self):
        return self.host.copy()

    def __array__(self, *arguments, **keywords):
        raise TypeError("an array on the device is taken for one of NumPy's")

    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        if "where" in keywords or not all(
            isinstance(x, (DeviceArray, np.ndarray, Number, np.bool)) for x in inputs
        ):
            return NotImplemented
        if method == "at":
            return _add_at(*inputs)
        return _ported(getattr(ufunc, method), mixes=method == "reduceat")(*inputs, **keywords)

    def __array_function__(self, function, types, arguments, keywords):
        moves = function in (np.asarray, np.ascontiguousarray, np.array, np.take)
        return _ported(function, moves)(*arguments, **keywords)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self.host, name)
        return _ported(value, mixes=name == "take") if callable(value) else _on_device(value)

    def __getitem__(self, index):
        return _on_device(self.host[_unwrapped(index, mixes=True)])

    def __setitem__(self, index, value):
        self.host[_unwrapped(index, mixes=True)] = _unwrapped(value)

    def __len__(self):
        return len(self.host)

    def __bool__(self):
        return bool(self.host)

    def __float__(self):
        return float(self.host)


_CUPY = SimpleNamespace(
    asarray=_ported(np.asarray, mixes=True),
    ones=_ported(np.ones),
    add=SimpleNamespace(at=_add_at),
    lib=SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=_ported(np.lib.stride_tricks.as_strided))),
    cuda=SimpleNamespace(Device=lambda: SimpleNamespace(mem_info=(8 << 30, 8 << 30))),
    get_default_memory_pool=lambda: SimpleNamespace(total_bytes=lambda: 0),
)


def mock_unless_there_is_a_gpu(monkeypatch):
    try:
        gpu.require()
    except InputError:
        monkeypatch.setitem(sys.modules, "cupy", _CUPY)
