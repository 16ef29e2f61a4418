"""What becomes of masks where a tensor enters or leaves a nested model or a TimeDistributed.

Nested models are inlined, so these borders are calls of their own, made only in models that have masks.
"""

from hesscli.loaders.keras.layers.masks import any_along, passes_masks_on, with_given_mask
from hesscli.loaders.keras.layers.registry import BoundLayer, layer_kind
from hesscli.loaders.keras.options import integer
from hesscli.network.builder import Builder
from hesscli.network.compositions import nonzero
from hesscli.network.tensor import ShapeError, Tensor

_WRAPPERS = {"wrappers": integer(0, least=0)}  # the count of TimeDistributed around the model


@layer_kind("NestedInput", options=_WRAPPERS)
def nested_input(builder: Builder, layer: BoundLayer, x: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return x under the mask that the model was given. Keras 2 takes a missing one of a list as none."""
    if layer["wrappers"]:
        return with_mask_over_steps(builder, x, mask, layer["wrappers"])
    return x.masked_by(None) if mask is None else with_given_mask(builder, x, mask)


@layer_kind("NestedOutput", options=_WRAPPERS)
def nested_output(
    builder: Builder, layer: BoundLayer, x: Tensor, y: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Return the output y of a model that TimeDistributed applied to x."""
    wrappers = layer["wrappers"]
    return leaving_steps(builder, layer, with_mask_over_steps(builder, x, mask, wrappers), y, wrappers)


def with_mask_over_steps(builder: Builder, x: Tensor, mask: Tensor | None, wrappers: int) -> Tensor:
    """Return a copy of TimeDistributed's input, under any given mask. That may have only the steps' axes."""
    if mask is None:
        return x.masked_by(x.mask)
    if mask.shape in (x.shape[:-1], (*x.shape[:-1], 1)):
        return with_given_mask(builder, x, mask)
    return _under_steps_of(builder, x, nonzero(builder, mask), wrappers)


def leaving_steps(builder: Builder, layer: BoundLayer, x: Tensor, y: Tensor, wrappers: int = 1) -> Tensor:
    """Return TimeDistributed's output y for the input x. Only Keras 2 passes on a mask made in the steps."""
    if y.mask is not None and not layer.since(3):
        return y.masked_by(y.mask)
    if x.mask is None or not passes_masks_on(layer):
        return y.masked_by(None)
    if layer.since(3) and x.shape[:-1] == y.shape[:-1]:
        return y.masked_by(x.mask)
    return _under_steps_of(builder, y, x.mask, wrappers)


def _under_steps_of(builder: Builder, x: Tensor, mask: Tensor, wrappers: int) -> Tensor:
    """Return x with each step masked as a whole, where no part of that step counts in the mask."""
    steps = x.shape[:wrappers]
    if mask.shape[:wrappers] != steps:
        raise ShapeError(f"a mask of shape {mask.shape} does not suit an input of shape {x.shape}")
    if len(x.shape) == wrappers:
        return x.masked_by(None)
    if len(mask.shape) > wrappers:
        mask = any_along(builder, mask, range(wrappers, len(mask.shape)))
    mask = builder.reshape(mask, (*steps, *(1,) * (len(x.shape) - wrappers)))
    return x.masked_by(builder.broadcast(mask, (*x.shape[:-1], 1)))
