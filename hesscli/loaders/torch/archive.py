"""The zip that `torch.export.save` writes: the graph's JSON, and the raw bytes of each tensor."""

import json
from collections.abc import Collection
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import Any

from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders import limits
from hesscli.loaders.archives import decoding, open_zip, read_member
from hesscli.loaders.json_values import flag, parse_json, typed
from hesscli.loaders.torch.exported import DTYPES, ExportedGraph, read_graph
from hesscli.loaders.torch.program import TorchProgram, torch_model
from hesscli.loaders.torch.tensors import ITEMS, StoredTensor, tensor_values
from hesscli.network.records import Model

_STRIDED = 7  # torch's code for a dense layout
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, StopIteration, OverflowError)


def read_pt2(path: Path, content: bytes | None = None) -> Model:
    """Return the model in an archive. With its `content`, the path only names it."""
    with open_zip(path, content) as archive, decoding(path, ".pt2 archive", _MALFORMED):
        names, read = archive.namelist(), cache(partial(read_member, archive))
        folder = _folder(names, read)
        graph, document = parsed_graph(read(f"{folder}models/model.json"))
        entries = {
            name: (f"{folder}data/{kind}/", entry)
            for kind in ("weights", "constants")
            for name, entry in parse_json(read(f"{folder}data/{kind}/model_{kind}_config.json"), kind)[
                "config"
            ].items()
        }
        needed = [*graph.parameters.values(), *graph.constants.values()]
        storage = {name: _stored(name, *entries[name]) for name in needed}
        sizes = (prod(each.shape) * ITEMS[each.dtype].itemsize for each in set(storage.values()))
        limits.check_unpacked_size(path, sum(sizes), len(content or b""))
        values = cache(lambda each: tensor_values(owners[each], each, read(each.member)))
        owners = {each: name for name, each in reversed(storage.items())}
        parameters, ties, constants = (
            {},
            {},
            {name: values(storage[name]) for name in graph.constants.values()},
        )
        for name in graph.parameters.values():
            if "float" not in (stored := storage[name]).dtype or 0 in stored.shape:
                constants[name] = values(stored)
            elif owners[stored] != name:
                ties[name] = owners[stored]
            else:
                parameters[name] = values(stored)
        trains = {name: flag(entries[name][1]["tensor_meta"]["requires_grad"], name) for name in parameters}
    program = TorchProgram(
        graph, document, constants, ties, frozenset(n for n in trains if not trains[n]), storage
    )
    return torch_model(program, parameters, f"PyTorch {graph.version}, .pt2")


def parsed_graph(text: bytes | str) -> tuple[ExportedGraph, str]:
    """Return the graph, and its JSON without the stack traces, which hold the author's paths and source."""
    document = parse_json(text, "the graph")
    with decoding("the graph", "exported program", _MALFORMED):
        graph = read_graph(document)
        _strip(document["graph_module"]["graph"])
    return graph, json.dumps(document, separators=(",", ":"))


def _strip(graph: Any) -> None:
    for node in graph["nodes"]:
        node["metadata"] = {"nn_module_stack": node.get("metadata", {}).get("nn_module_stack", "")}
        for entry in node["inputs"]:
            if "as_graph" in entry["arg"]:
                _strip(entry["arg"]["as_graph"]["graph"])


def _folder(names: Collection[str], read: Any) -> str:
    """Return the top folder of the one program in an archive whose tensors can be read."""
    folder = next(
        (name.removesuffix("archive_format") for name in names if name.endswith("/archive_format")), ""
    )
    if f"{folder}models/model.json" not in names:
        raise UnsupportedError(
            "it holds no program named `model`, and may be one that AOTInductor compiled; write it with"
            " `torch.export.save(program, 'model.pt2')`"
        )
    if f"{folder}byteorder" in names and read(f"{folder}byteorder") != b"little":
        raise UnsupportedError("it is big-endian; export it on a little-endian machine")
    return folder


def _stored(name: str, folder: str, entry: Any) -> StoredTensor:
    if entry["use_pickle"]:
        raise UnsupportedError(
            f"{name!r} is pickled, as a subclass of Tensor is, and hesscli never unpickles; make it a plain"
            " tensor, as `dequantize()` or `full_tensor()` does, and export again"
        )
    meta = entry["tensor_meta"]
    if meta["dtype"] not in DTYPES or meta["layout"] != _STRIDED:
        raise UnsupportedError(
            f"{name!r} is sparse, complex, quantized or of 8 bits; make it a dense real tensor"
        )
    offset, dtype = meta["storage_offset"]["as_int"], DTYPES[meta["dtype"]]
    shape, strides = (tuple(size["as_int"] for size in meta[key]) for key in ("sizes", "strides"))
    limits.check_count(len(shape), limits.MAX_RANK, f"axes in {name!r}")
    if len(shape) != len(strides) or not all(type(n) is int and n >= 0 for n in (offset, *shape, *strides)):
        raise InputError(f"the offset, sizes or strides of {name!r} are not counts that pair up")
    member = folder + typed(entry["path_name"], str, f"the member that holds {name!r}")
    return StoredTensor(member, offset * ITEMS[dtype].itemsize, dtype, shape, strides)
