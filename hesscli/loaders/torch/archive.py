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
        read = cache(partial(read_member, archive))
        folder = _folder(archive.namelist(), read)
        weights, others = (
            parse_json(read(f"{folder}data/{kind}/model_{kind}_config.json"), f"the list of {kind}")["config"]
            for kind in ("weights", "constants")
        )
        document = parse_json(read(f"{folder}models/model.json"), "the graph")
        _list_every_parameter(document["graph_module"], weights)
        graph, text = checked_graph(document)
        storage = {
            name: _stored(name, f"{folder}data/weights/", weights[name])
            if name in weights
            else _stored(name, f"{folder}data/constants/", others[name])
            for name in (*graph.parameters.values(), *graph.constants.values())
        }
        first_names = {stored: name for name, stored in reversed(storage.items())}
        sizes = (prod(stored.shape) * ITEMS[stored.dtype].itemsize for stored in first_names)
        limits.check_unpacked_size(path, sum(sizes), len(content or b""))
        values = {
            stored: tensor_values(name, stored, read(stored.member)) for stored, name in first_names.items()
        }
        real = [
            n for n in graph.parameters.values() if "float" in storage[n].dtype and values[storage[n]].size
        ]
        frozen = frozenset(n for n in real if not flag(weights[n]["tensor_meta"]["requires_grad"], n))
    ties = {name: first for name in real if (first := first_names[storage[name]]) != name}
    parameters = {name: values[storage[name]] for name in real if name not in ties}
    constants = {
        name: values[storage[name]] for name in storage if name not in parameters and name not in ties
    }
    program = TorchProgram(graph, text, constants, ties, frozen, storage)
    return torch_model(program, parameters, f"PyTorch {graph.version}, .pt2")


def checked_graph(document: Any) -> tuple[ExportedGraph, str]:
    """Return the graph, and its JSON without the stack traces, which hold the author's paths and source."""
    with decoding("the graph", "exported program", _MALFORMED):
        graph = read_graph(document)
        _strip(document["graph_module"]["graph"])
    return graph, json.dumps(document, separators=(",", ":"))


def _list_every_parameter(module: Any, weights: Any) -> None:
    """Put the signature's parameters in the order of `named_parameters()`, as all but `strict=True` has them.

    The list of weights has that order, except that the names of one storage come together.
    """
    specs, stored = (
        module["signature"]["input_specs"],
        [name for name in weights if weights[name]["is_param"]],
    )
    listed = {spec["parameter"]["parameter_name"]: spec for spec in specs if "parameter" in spec}
    members = [weights[name]["path_name"] for name in listed]
    places = {member: place for place, member in reversed(list(enumerate(members)))}
    if sorted(listed, key=lambda name: places[weights[name]["path_name"]]) == stored:
        return
    for name in set(stored) - set(listed):  # one that the graph never reads
        listed[name] = {"parameter": {"arg": {"name": f"unread {name}"}, "parameter_name": name}}
        module["graph"]["tensor_values"][f"unread {name}"] = weights[name]["tensor_meta"]
    specs[:] = [*(listed[name] for name in stored), *(spec for spec in specs if "parameter" not in spec)]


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
