"""Files of bare arrays, such as W1, b1, W2, b2 or a PyTorch state dict, read as a stack of dense layers.

What names and shapes leave open is asked, never guessed.
"""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from math import isfinite
from pathlib import Path
from typing import Any, get_args

from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.loaders import limits
from hesscli.loaders.assembly import assembled
from hesscli.loaders.checkpoints.state_dicts import notes_on, refuse_ties
from hesscli.loaders.data.options import split_list
from hesscli.loaders.data.rows import listed, number_in
from hesscli.loaders.model import naming_files
from hesscli.loaders.naming import activation_name
from hesscli.loaders.other_formats import data_as_model, export_advice
from hesscli.loaders.plain_weights import pairing
from hesscli.loaders.plain_weights.files import PlainFile, read_arrays
from hesscli.loaders.plain_weights.pairing import Chain, KernelLayout, Pair, described
from hesscli.network.records import Model, dense_stack
from hesscli.spelling import option, retry_with

_INPUTS = re.compile(r"(?i)(train[_/])?x(_train)?")
_ROWS = re.compile(r"(?i)(\w+[_/])?[xy](_\w+)?")  # of any split


def read_plain_weights(
    path: Path,
    activations: Sequence[str],
    weights: tuple[str, ...],
    layout: KernelLayout | None,
    state_dict: str | None,
    has_loss: bool,
) -> tuple[Model, tuple[str, ...]]:
    """Return the model, and notes on how it was put together. The arguments are the options so named."""
    file = read_arrays(path, state_dict)
    arrays, faults = file.arrays, file.faults
    for name, fault in faults.items():
        if name in split_list(weights, faults) if weights else not arrays or pairing.has_role(name):
            raise fault
    limits.check_count(len(arrays), 2 * limits.MAX_LAYERS, f"arrays in {path}")
    if weights:
        runs = [pairing.paired_as_listed(split_list(weights, arrays), arrays, len(activations))]
    else:
        runs = pairing.runs_by_number(_every_pair(path, file, activations, has_loss))
    found = _possible_chains(path, runs, file, layout)
    _ask_what_is_open(path, file, found, activations, has_loss)
    (chain,) = found
    used = [name for pair in chain.pairs for name in pair.names]
    if file.state:
        with naming_files(path):
            refuse_ties({name: file.state.entries[name] for name in used}, f"so {_add_a_graph()}")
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
    model = assembled(replace(dense_stack(layers), origin=f"plain weights, {file.container}"))
    unused = [name for name in (file.state.entries if file.state else [*arrays, *faults]) if name not in used]
    return model, (*_notes(model, chain), *notes_on(file.state, unused))


def _add_a_graph() -> str:
    return f"give the exported model with {option('architecture', 'model.pt2')}. {export_advice()}"


def _every_pair(path: Path, file: PlainFile, activations: Sequence[str], has_loss: bool) -> list[Pair]:
    if not (arrays := file.arrays):
        raise InputError(f"{path} holds no arrays")
    pairs, left = pairing.paired_by_name(arrays)
    rows = {array.shape[:1] for name, array in arrays.items() if _ROWS.fullmatch(name)}
    has_kernel = any(len(array.shape) == 2 and array.shape[:1] not in rows for array in arrays.values())
    if not pairs and not has_kernel and any(_INPUTS.fullmatch(name) for name in arrays):
        raise data_as_model(path, f"data ({described(arrays)})")
    left = [name for name in left if name.lower() not in ("x", "y")]
    if pairs and not left:
        return pairs
    if file.is_of_a_module:
        others = described({name: arrays[name] for name in left[:6]})
        raise InputError(
            f"{path} holds more than dense layers, such as {others}. If the model uses none of that, list its"
            f" arrays with {option('weights')}; otherwise {_add_a_graph()}"
        )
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
    path: Path, runs: Sequence[Sequence[Pair]], file: PlainFile, layout: KernelLayout | None
) -> list[Chain]:
    arrays = file.arrays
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
            + (f", or {_add_a_graph()}" if file.is_of_a_module else "")
        )
    of_linear_layers = file.is_of_a_module and file.container != "safetensors"  # which any framework writes
    return [chain for chain in found if of_linear_layers and chain.layout == "out-in"] or found


def _ask_what_is_open(
    path: Path,
    file: PlainFile,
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
        other = f" Unless the model is a plain MLP, add {option('architecture', 'model.pt2')}."
        raise InputError(
            f"{path} holds only arrays: {described(file.arrays)}.{other if file.is_of_a_module else ''} The"
            f" file does not record {', and '.join(questions)}; {_to_complete(needed, has_loss)}"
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


def _notes(model: Model, chain: Chain) -> tuple[str, ...]:
    layers = zip(model.layers, chain.pairs, strict=True)
    notes = [f"Layers: {listed(f'{layer.name} = ' + ' and '.join(pair.names) for layer, pair in layers)}."]
    if chain.layout == "out-in":
        notes.append(
            "The file's kernels are (out, in). They are transposed, so the weight order is (in, out)."
        )
    return tuple(notes)
