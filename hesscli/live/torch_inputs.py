"""Which of a batch's tensors a module takes, and which are its targets."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from hesscli.errors import InputError
from hesscli.live.batches import bytes_as_reals, in_memory, is_batched, single_or_all
from hesscli.spelling import option

_TARGET_KEYS = ("y", "labels", "label", "targets", "target")
_REPEATED_LABELS = 0.5  # of those not ignored: all for a causal language model, and a tenth for a masked one


def example_and_data(module: Any, example: Any, data: Any, has_target: bool) -> tuple[Any, Any]:
    """Return the module's inputs as arrays, from the example or the data; and the data for `load`."""
    if is_batched(example) or isinstance(example, torch.utils.data.Dataset):
        if data is not None:
            raise InputError(f"a loader serves as both the example and {option('data')}; pass it once")
        example, data = None, example
    if isinstance(data, torch.utils.data.Dataset):
        data = torch.utils.data.DataLoader(data, batch_size=256)
    with torch.random.fork_rng(devices=[]):  # a loader draws a seed even when it does not shuffle
        example, data = in_memory(example), in_memory(data)

    parameters = inspect.signature(module.forward).parameters
    positional = [p for p in parameters.values() if p.kind <= p.VAR_POSITIONAL]
    takes_any = any(p.kind == p.VAR_POSITIONAL for p in positional)
    if isinstance(example, tuple) and len(example) > len(positional) and not takes_any:
        raise InputError(
            f"the example holds {len(example)} inputs, and `forward` takes {len(positional)}; rows with their"
            f" targets go to {option('data')}"
        )
    inputs = None
    if isinstance(data, Mapping):
        inputs, data = _split_mapping(data, parameters, has_target)
    elif isinstance(data, tuple | np.ndarray):
        given = len(example) if isinstance(example, tuple | Mapping) else int(example is not None)
        required = sum(p.default is p.empty and p.kind != p.VAR_POSITIONAL for p in positional)
        inputs, data = _split_tuple(data if isinstance(data, tuple) else (data,), given or required or 1)
        if isinstance(inputs, Mapping) and required and positional[0].name not in inputs:  # one argument
            named = {f"{positional[0].name}_{key}": array for key, array in inputs.items()}
            inputs, data = (inputs,), (named, data[1])
    if example is None and inputs is None:
        raise InputError("from_torch needs an example: a few rows of the module's inputs")
    return bytes_as_reals(inputs) if example is None else example, data


def _split_tuple(parts: tuple[Any, ...], count: int) -> tuple[Any, Any]:
    """Return the inputs, which are the first `count` parts or all within the first, and (x, y)."""
    if isinstance(parts[0], Mapping):
        return parts[0], (parts[0], single_or_all(parts[1:]))
    inputs, targets = (parts[0], parts[1:]) if isinstance(parts[0], tuple) else (parts[:count], parts[count:])
    return inputs, (single_or_all(inputs), single_or_all(targets))


def _split_mapping(
    data: Mapping[str, Any], parameters: Mapping[str, Any], has_target: bool
) -> tuple[Any, Any]:
    """Return the entries that `forward` names, or the only input; and the data, with the target as `y`."""
    key = None if has_target else next((key for key in _TARGET_KEYS if key in data), None)
    others = {name: array for name, array in data.items() if name != key}
    if key == "labels" and "input_ids" in data:
        labels, tokens = np.asarray(data[key]), np.asarray(data["input_ids"])
        counted = labels >= 0
        if labels.shape == tokens.shape and (labels == tokens).sum() > _REPEATED_LABELS * counted.sum():
            raise InputError(
                "`labels` repeats `input_ids`, as for a model that shifts them within its own loss; pass"
                " `input_ids[:, :-1]` as the inputs and `labels[:, 1:]` as the targets"
            )
    keywords = {name: x for name, x in others.items() if name in parameters and name not in _TARGET_KEYS}
    if key and len(others) == 1 and not keywords:
        return _split_tuple((*others.values(), data[key]), 1)
    return keywords or None, others if key is None else others | {"y": data[key]}
