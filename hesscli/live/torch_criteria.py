"""torch's loss objects and functions, as the losses of the same names."""

from typing import Any

import torch

from hesscli.errors import UnsupportedError
from hesscli.live.batches import as_array
from hesscli.loaders.assembly import checked_loss
from hesscli.network import torch_losses
from hesscli.network.records import LossSpec

_OPTIONS = {"ignore_index": "ignore_class", **{name: name for name in ("label_smoothing", "delta", "beta")}}
_ONLY_AT = {"log_target": False, "log_input": True, "full": False}


def loss_of(criterion: Any) -> LossSpec:
    """Return the loss with the object's options. A subclass may compute anything, and so is refused."""
    name = getattr(criterion, "__name__", type(criterion).__name__)
    known = torch_losses.SPELLINGS.get(name)
    if known and criterion in (getattr(torch.nn.functional, name, None), getattr(torch.nn, known)):
        return LossSpec(known)
    if not known or type(criterion) is not getattr(torch.nn, known):
        raise UnsupportedError(
            f"the loss {name!r} is not read; those of torch.nn that are: {', '.join(torch_losses.OPTIONS)}"
        )
    settings = vars(criterion)
    for key, value in _ONLY_AT.items():
        if settings.get(key, value) != value:
            raise UnsupportedError(f"{name} is read only with {key}={value}")
    if (reduction := criterion.reduction) == "none":
        raise UnsupportedError(f"{name} has reduction='none', so it is not one number; use 'mean' or 'sum'")
    defaults = torch_losses.OPTIONS[known]
    options = {
        ours: settings[key]
        for key, ours in _OPTIONS.items()
        if settings.get(key, defaults.get(ours)) != defaults.get(ours)
    }
    for key in ("weight", "pos_weight"):
        if (weights := getattr(criterion, key, None)) is not None:
            if weights.ndim and weights.numel() != weights.shape[-1]:
                raise UnsupportedError(
                    f"the {key} of {name} has shape {tuple(weights.shape)}; only the last axis is read"
                )
            options[key] = as_array(weights).ravel().tolist()
    if reduction == "batchmean":
        options["batchmean"], reduction = True, "mean"
    return checked_loss(known, options, 1, reduction)
