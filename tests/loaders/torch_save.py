"""Writes what `torch.save` would, without torch, and what it would not."""

import pickle
import struct
import zipfile
from typing import NamedTuple

import numpy as np

from hesscli.loaders.checkpoints.pickles import Opaque

STORAGES = {
    "float64": "Double",
    "float32": "Float",
    "int64": "Long",
    "int8": "Char",
    "complex64": "ComplexFloat",
}


class Persistent(NamedTuple):
    identity: object


def tensor(key, shape, strides, offset=0, storage="Float"):
    identity = ("storage", Opaque(f"torch.{storage}Storage"), key, "cpu", 0)
    return Opaque(
        "torch._utils._rebuild_tensor_v2", (Persistent(identity), offset, shape, strides, False, {})
    )


def save(contents, path):
    """Save plain data, arrays and `Opaque`s. An array that comes twice is stored once, as a tie."""
    storages = {}

    def stored(array):
        key = storages.setdefault(id(array), (str(len(storages)), array))[0]
        strides = tuple(stride // array.itemsize for stride in array.copy().strides)
        return tensor(key, array.shape, strides, storage=STORAGES[array.dtype.name])

    content = pickled(contents, stored)
    return zipped(path, content, {key: array.tobytes() for key, array in storages.values()})


def zipped(path, content, storages):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("saved/data.pkl", content)
        for key, raw in storages.items():
            archive.writestr(f"saved/data/{key}", raw)
    return path


def pickled(contents, stored=None):
    def opcodes(value):
        match value:
            case np.ndarray():
                return opcodes(stored(value))
            case Persistent():
                return opcodes(value.identity) + pickle.BINPERSID
            case Opaque():
                named = pickle.GLOBAL + "\n".join(value.name.rsplit(".", 1)).encode() + b"\n"
                call = b"" if value.arguments is None else opcodes(value.arguments) + pickle.REDUCE
                entries = items(value.entries) if value.entries else b""
                return (
                    named
                    + call
                    + entries
                    + (b"" if value.state is None else opcodes(value.state) + pickle.BUILD)
                )
            case dict():
                return pickle.EMPTY_DICT + items(value)
            case list():
                return pickle.EMPTY_LIST + marked(value) + pickle.APPENDS
            case tuple():
                return marked(value) + pickle.TUPLE
            case str():
                text = value.encode(errors="surrogatepass")
                return pickle.BINUNICODE + struct.pack("<I", len(text)) + text
        return pickle.dumps(value, 2)[2:-1]

    def marked(values):
        return pickle.MARK + b"".join(map(opcodes, values))

    def items(entries):
        return marked(part for item in entries.items() for part in item) + pickle.SETITEMS

    return b"\x80\x02" + opcodes(contents) + pickle.STOP
