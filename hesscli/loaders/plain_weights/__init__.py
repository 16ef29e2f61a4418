"""Files of bare arrays, such as W1, b1, W2, b2 or a PyTorch state dict, read as a stack of dense layers.

What names and shapes leave open is asked, never guessed.
"""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import isfinite
from pathlib import Path
from typing import Any, get_args

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders import limits
from hesscli.loaders.archives import NpzArray, container_of, decoding, from_bfloat16, open_npz, read_file
from hesscli.loaders.assembly import assembled
from hesscli.loaders.data.options import split_list
from hesscli.loaders.data.records import GROUP
from hesscli.loaders.data.rows import listed, number_in
from hesscli.loaders.hdf5 import arrays_in, open_hdf5, read_array
from hesscli.loaders.naming import activation_name
from hesscli.loaders.plain_weights import pairing
from hesscli.loaders.plain_weights.pairing import Chain, KernelLayout, Pair, described
from hesscli.network.records import Model, dense_stack
from hesscli.spelling import option, retry_with

_SAFETENSORS_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "BOOL": "?"}


def read_plain_weights(
    path: Path,
    activations: Sequence[str],
    weights: tuple[str, ...],
    layout: KernelLayout | None,
    has_loss: bool,
) -> tuple[Model, tuple[str, ...]]:
    """Return the model, and notes on how it was put together. The arguments are the options so named."""
    arrays, faults, container = _read_arrays(path)
    for name, fault in faults.items():
        if name in split_list(weights, faults) if weights else not arrays or pairing.has_role(name):
            raise fault
    limits.check_count(len(arrays), 2 * limits.MAX_LAYERS, f"arrays in {path}")
    if weights:
        runs = [pairing.paired_as_listed(split_list(weights, arrays), arrays, len(activations))]
    else:
        runs = pairing.runs_by_number(_every_pair(path, arrays, activations, has_loss))
    found = _possible_chains(path, runs, arrays, layout)
    _ask_what_is_open(path, arrays, found, activations, has_loss)
    (chain,) = found
    if len(activations) != len(chain.pairs):
        kernels = listed(pair.kernel for pair in chain.pairs)
        raise InputError(
            f"{option('activations')} names {len(activations)}, and needs one for each of the"
            f" {len(chain.pairs)} layers ({kernels}); `linear` means none"
        )
    layers: list[tuple[Array, Array | None, Any]] = []
    for pair, word in zip(chain.pairs, activations, strict=True):
        bias = None if pair.bias is None else arrays[pair.bias].ravel()
        layers.append((pairing.in_out(arrays[pair.kernel], chain.layout), bias, _activation(word)))
    if layers[-1][2] == "log_softmax":
        raise InputError(
            f"for log_softmax and NLLLoss, end {option('activations')} with softmax and use a cross-entropy"
        )
    model = assembled(replace(dense_stack(layers), origin=f"plain weights, {container}"))
    return model, _notes(model, chain, [*arrays, *faults])


def _read_arrays(path: Path) -> tuple[dict[str, Array], dict[str, InputError], str]:
    """Return the arrays of numbers, the fault of each other array, and the container's name."""
    match container_of(path):
        case "hdf5":
            with open_hdf5(path) as file:  # its /data is rows, not weights
                stored = {name: a for name, a in arrays_in(file).items() if not name.startswith(f"{GROUP}/")}
                return *_numeric(stored, read_array), "HDF5"
        case "safetensors":
            return _read_safetensors(path), {}, "safetensors"
        case _:
            with open_npz(path) as members:
                return *_numeric(members, NpzArray.read), ".npz"


def _numeric(
    stored: Mapping[str, Any], read: Callable[[Any], Array]
) -> tuple[dict[str, Array], dict[str, InputError]]:
    arrays: dict[str, Array] = {}
    faults: dict[str, InputError] = {}
    for name, each in stored.items():
        try:
            if (array := read(each)).dtype.kind == "U":
                raise UnsupportedError(f"the array {name!r} holds text, not real numbers")
            arrays[name] = array
        except UnsupportedError as fault:
            faults[name] = fault
    return arrays, faults


def _read_safetensors(path: Path) -> dict[str, Array]:
    import safetensors

    with decoding(path, "safetensors file", (safetensors.SafetensorError, ValueError)):
        tensors = dict(safetensors.deserialize(read_file(path)))
        return {name: _tensor(name, tensors[name]) for name in sorted(tensors)}


def _tensor(name: str, stored: dict[str, Any]) -> Array:
    if stored["dtype"] == "BF16":
        values = from_bfloat16(np.frombuffer(stored["data"], "<u2"))
    elif stored["dtype"] in _SAFETENSORS_TYPES:
        values = np.frombuffer(stored["data"], _SAFETENSORS_TYPES[stored["dtype"]])
    else:
        raise UnsupportedError(f"the array {name!r} is {stored['dtype']}; quantised weights are not read")
    return values.reshape(stored["shape"])


def _every_pair(
    path: Path, arrays: Mapping[str, Array], activations: Sequence[str], has_loss: bool
) -> list[Pair]:
    if not arrays:
        raise InputError(f"{path} holds no arrays")
    pairs, left = pairing.paired_by_name(arrays)
    left = [name for name in left if name.lower() not in ("x", "y")]
    if pairs and not left:
        return pairs
    problem = f"are no dense layer's kernel or bias: {listed(left)}" if pairs else "are not kernels"
    needed = {"weights": "KERNEL1,BIAS1,..."}
    if not activations:
        needed["activations"] = "ACTIVATION1,..."
    raise InputError(
        f"{path} holds only arrays: {described(arrays)}. Only stacks of dense layers are read from plain"
        f" weights, and by their names these {problem}. If it is one, {_to_complete(needed, has_loss)}"
    )


def _to_complete(needed: dict[str, str], has_loss: bool) -> str:
    return f"fill in and {retry_with(**needed, **({} if has_loss else {'loss': 'LOSS'}))}"


def _possible_chains(
    path: Path, runs: Sequence[Sequence[Pair]], arrays: Mapping[str, Array], layout: KernelLayout | None
) -> list[Chain]:
    found: list[Chain] = []
    for candidate in get_args(KernelLayout) if layout is None else [layout]:
        if (some := pairing.chains(runs, arrays, candidate)) is None:
            raise InputError(f"the names in {path} do not order its layers; give {option('weights')}")
        found += some
    if not found:
        used = {name: arrays[name] for run in runs for pair in run for name in pair.names}
        raise InputError(
            f"the shapes in {path} do not chain as {layout or 'in-out or as out-in'}: {described(used)};"
            f" see {option('weights')} and {option('layout')}"
        )
    return found


def _ask_what_is_open(
    path: Path,
    arrays: Mapping[str, Array],
    found: Sequence[Chain],
    activations: Sequence[str],
    has_loss: bool,
) -> None:
    """Refuse in one message all that is left open, with the command to complete."""
    questions, needed = [], {}
    count = len(found[0].pairs)
    if not activations:
        questions.append(
            f"the activation of each of its {count} layers (such as tanh, relu, softmax or linear)"
        )
        needed["activations"] = ",".join(f"ACTIVATION{layer + 1}" for layer in range(count))
    if len(orders := list(dict.fromkeys(chain.pairs for chain in found))) > 1:
        words = [shlex.quote(",".join(name for pair in order for name in pair.names)) for order in orders[:2]]
        questions.append(f"the order of its layers ({' and '.join(words)} both fit)")
        needed["weights"] = "KERNEL1,BIAS1,..."
    if len({chain.layout for chain in found}) > 1:
        questions.append(
            "the layout of its kernels (in-out for x @ W as in Keras, out-in for W @ x as in PyTorch)"
        )
        needed["layout"] = "LAYOUT"
    if questions:
        raise InputError(
            f"{path} holds only arrays: {described(arrays)}. They leave open {', and '.join(questions)};"
            f" {_to_complete(needed, has_loss)}"
        )


def _activation(word: str) -> str | dict[str, Any]:
    name, colon, parameter = word.partition(":")
    name = activation_name(name)
    if name not in ("leaky_relu", "leakyrelu"):
        return word if colon else name
    slope = number_in(parameter)
    if slope is None or not isfinite(slope):
        raise InputError(
            "give leaky_relu its slope: leaky_relu:0.01 is PyTorch's default, leaky_relu:0.2 Keras's"
        )
    return {"kind": "LeakyReLU", "options": {"negative_slope": slope}}


def _notes(model: Model, chain: Chain, arrays: Sequence[str]) -> tuple[str, ...]:
    layers = zip(model.layers, chain.pairs, strict=True)
    notes = [f"Layers: {listed(f'{layer.name} = ' + ' and '.join(pair.names) for layer, pair in layers)}."]
    if chain.layout == "out-in":
        notes.append(
            "The file's kernels are (out, in). They are transposed, so the weight order is (in, out)."
        )
    used = {name for pair in chain.pairs for name in pair.names}
    if left := [name for name in arrays if name not in used]:
        notes.append(f"Arrays that are not used as weights: {listed(left)}.")
    return tuple(notes)
