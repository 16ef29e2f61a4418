"""Activations as options of other layers, and as layers of their own."""

from collections.abc import Callable
from functools import partial

import numpy as np

from hesscli.errors import UnsupportedError
from hesscli.loaders.keras.layers.axes import axes_of
from hesscli.loaders.keras.layers.masks import EmptyRows, masked_softmax
from hesscli.loaders.keras.layers.registry import KINDS, BoundLayer, layer_kind
from hesscli.loaders.keras.options import LayerOption, activation, integers, listed, number, or_null
from hesscli.network.activations import (
    ACTIVATIONS,
    NEGATIVE_PART,
    RELU,
    Line,
    elu,
    leaky_relu,
    piecewise_linear,
)
from hesscli.network.builder import Builder
from hesscli.network.compositions import gather_last, only_along, scale_and_shift, scatter_last
from hesscli.network.ops.base import Elementwise
from hesscli.network.tensor import ShapeError, Tensor

ALONG_LAST_AXIS = ("softmax", "log_softmax", "glu")
_USABLE_AS_ACTIVATIONS = ("Activation", "ReLU", "LeakyReLU", "ELU", "ThresholdedReLU", "Softmax")
KERAS_2_ACTIVATIONS = {  # those that it defines otherwise
    "hard_sigmoid": piecewise_linear("hard_sigmoid", 0, 0, Line(-2.5, 0.2, 0.5, True), Line(2.5, 0, 1)),
    "elu": elu(1.0, curved_at_zero=False),
}


def activate(builder: Builder, layer: BoundLayer, x: Tensor, option: str = "activation") -> Tensor:
    """Return x after the activation that an option names, or holds as a layer."""
    chosen = layer[option]
    if isinstance(chosen, dict):
        if chosen["kind"] not in _USABLE_AS_ACTIVATIONS:
            raise UnsupportedError(f"hesscli does not read a {chosen['kind']!r} layer as an activation")
        inner = layer.as_kind(chosen["kind"], chosen.get("options", {}))
        return listed(KINDS[inner.kind].lower(builder, inner, x))[0]
    if chosen in ("linear", None):
        return x
    if chosen == "glu":
        return _gated_linear_unit(builder, x)
    if chosen in ALONG_LAST_AXIS:
        return builder.softmax(x, log=chosen == "log_softmax").with_logits(x if chosen == "softmax" else None)
    if chosen in KERAS_2_ACTIVATIONS and not layer.since(3):
        return builder.apply(KERAS_2_ACTIVATIONS[chosen], x)
    if chosen not in ACTIVATIONS:
        known = ", ".join(sorted(["linear", *ACTIVATIONS, *ALONG_LAST_AXIS]))
        raise UnsupportedError(f"the activation {chosen!r} is not one that hesscli knows: {known}")
    return builder.apply(ACTIVATIONS[chosen], x).with_logits(x if chosen == "sigmoid" else None)


def _gated_linear_unit(builder: Builder, x: Tensor) -> Tensor:
    if not x.shape or x.shape[-1] % 2:
        raise ShapeError(f"glu needs an even number of channels, not shape {x.shape}")
    half = x.shape[-1] // 2
    gate = builder.apply(ACTIVATIONS["sigmoid"], builder.part(x, -1, slice(half, None)))
    return builder.multiply(builder.part(x, -1, slice(half)), gate)


@layer_kind("Activation", positionwise=True, options={"activation": activation()})
def activation_layer(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    y = activate(builder, layer, x)
    return x if y is x else y.masked_by(x.mask)


def _relu(layer: BoundLayer) -> Elementwise:
    top, slope, threshold = layer["max_value"], layer["negative_slope"], layer["threshold"]
    if top is None and threshold == 0:
        return leaky_relu(slope) if slope else RELU
    lines = [Line(threshold, 0, closed=True), Line(threshold, 1)]  # flat at the threshold itself
    if top is not None:
        lines.append(Line(max(top, threshold), 0, top, closed=(top, threshold) == (6, 0)))  # as relu6 is
    return piecewise_linear("relu", slope, -slope * threshold, *lines)


def elementwise_kind(
    name: str, function: Callable[[BoundLayer], Elementwise], **options: LayerOption
) -> None:
    """Register a kind that applies one scalar function. Layers pass a mask on, and bare operations do not."""
    is_layer = not name.startswith("ops.")

    @layer_kind(name, positionwise=is_layer, options=options)
    def lower(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
        return builder.apply(function(layer), x).masked_by(x.mask if is_layer else None)


elementwise_kind(
    "ReLU", _relu, max_value=number(least=0), negative_slope=number(0.0), threshold=number(0.0, 0)
)
elementwise_kind("LeakyReLU", lambda layer: leaky_relu(layer["negative_slope"]), negative_slope=number(0.3))
elementwise_kind("ELU", lambda layer: elu(layer["alpha"], curved_at_zero=layer.since(3)), alpha=number(1.0))
elementwise_kind(
    "ThresholdedReLU",
    lambda layer: piecewise_linear("relu", 0, 0, Line(layer["theta"], 1)),
    theta=number(1.0),
)


@layer_kind("PReLU", weights=lambda _: ["alpha"], options={"shared_axes": integers(())})
def parametric_relu(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    shared = axes_of(layer["shared_axes"], len(x.shape))
    axes = [axis for axis in range(len(x.shape)) if axis not in shared]
    alpha = layer.weight("alpha", *only_along(x, axes))
    leak = scale_and_shift(builder, builder.apply(NEGATIVE_PART, x), axes, alpha)
    return builder.add(builder.apply(RELU, x), leak).masked_by(x.mask)


@layer_kind("Softmax", positionwise=True, options={"axis": or_null(integers(-1))})
def softmax_layer(builder: Builder, layer: BoundLayer, x: Tensor, mask: Tensor | None = None) -> Tensor:
    if (mask is None and x.mask is not None) or (mask is not None and len(mask.shape) != len(x.shape)):
        raise UnsupportedError("its mask has fewer axes than its input, so Keras aligns it with the samples")
    axes = axes_of(layer["axis"], len(x.shape))
    if mask is None and len(axes) == 1:
        return builder.softmax(x, axes[0]).with_logits(x)
    scores = gather_last(builder, x, axes)
    if mask is None:
        return scatter_last(builder, builder.softmax(scores), axes, x.shape)
    allowed = builder.fixed(partial(np.less, 0.5), builder.broadcast(mask, x.shape))
    shares = masked_softmax(builder, scores, gather_last(builder, allowed, axes), empty_rows_of(layer))
    return scatter_last(builder, shares, axes, x.shape)


def empty_rows_of(layer: BoundLayer) -> EmptyRows:
    """Return what this version's Softmax layer makes of a row that is wholly masked."""
    return "zero" if layer.since(3, 10) else "unmasked"
