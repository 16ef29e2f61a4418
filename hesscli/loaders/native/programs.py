"""A PyTorch program in a native file: the graph's JSON, and its tensors as plain arrays."""

import json

import h5py
import numpy as np

from hesscli.errors import InputError
from hesscli.loaders.hdf5 import arrays_in, read_array, read_attribute
from hesscli.loaders.json_values import flag, parse_json, typed
from hesscli.loaders.torch.archive import checked_graph
from hesscli.loaders.torch.keras_program import KerasProgram, with_keras_parts
from hesscli.loaders.torch.program import TorchProgram, torch_model
from hesscli.network.records import Model


def write_program(group: h5py.Group, model: Model) -> None:
    program = model.program
    assert isinstance(program, TorchProgram)
    group["graph"] = np.frombuffer(program.document.encode(), np.uint8)
    group.attrs["ties"] = json.dumps(dict(program.ties))
    if isinstance(program, KerasProgram):
        group["keras"] = np.frombuffer(json.dumps(program.parts).encode(), np.uint8)
    for layer in model.layers:
        for weight, values in layer.weights.items():
            name = program.graph_name(layer.name, weight)
            group[f"parameters/{name}"] = values
            group[f"parameters/{name}"].attrs["trainable"] = layer.trainable and name not in program.frozen
    for name, values in program.constants.items():
        group[f"constants/{name}"] = values


def read_program(group: h5py.Group) -> Model:
    arrays = arrays_in(group) if isinstance(group, h5py.Group) else {}
    if "graph" not in arrays:
        raise InputError("/program needs the array `graph`")
    graph, document = checked_graph(parse_json(read_array(arrays["graph"]).tobytes(), "the graph"))
    ties = typed(parse_json(typed(read_attribute(group, "ties"), str, "ties"), "ties"), dict, "ties")
    ties = {name: typed(first, str, "a tie") for name, first in ties.items()}
    names = [*graph.parameters.values(), *graph.constants.values()]
    parameters, constants = (
        {name: read_array(arrays[f"{kind}/{name}"]) for name in names if f"{kind}/{name}" in arrays}
        for kind in ("parameters", "constants")
    )
    trains = {name: read_attribute(arrays[f"parameters/{name}"], "trainable") for name in parameters}
    frozen = frozenset(name for name in parameters if not flag(trains[name], f"trainable of {name!r}"))
    model = torch_model(TorchProgram(graph, document, constants, ties, frozen), parameters, "native")
    if "keras" not in arrays:
        return model
    return with_keras_parts(model, parse_json(read_array(arrays["keras"]).tobytes(), "/program/keras"))
