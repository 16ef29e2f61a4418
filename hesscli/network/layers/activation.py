"""Activations as options of other layers, and as layers of their own."""

from hesscli.errors import UnsupportedError
from hesscli.network.activations import (
    ACTIVATIONS,
    KERAS_2_ACTIVATIONS,
    RELU,
    Line,
    elu,
    leaky_relu,
    piecewise_linear,
)
from hesscli.network.builder import Builder, ShapeError, Tensor
from hesscli.network.layers.masks import EmptyRows, masked_softmax
from hesscli.network.layers.options import activation, integers, listed, number
from hesscli.network.layers.registry import KINDS, BoundLayer, layer_kind
from hesscli.network.layers.tensors import (
    axes_of,
    gather_last,
    only_along,
    scale_and_shift,
    scatter_last,
)

ALONG_LAST_AXIS = ("softmax", "log_softmax", "glu")
_USABLE_AS_ACTIVATIONS = ("Activation", "ReLU", "LeakyReLU", "ELU", "ThresholdedReLU", "Softmax")
_NEGATIVE_PART = piecewise_linear("min(x, 0)", 1, 0, Line(0, 0, closed=True))


def activate(graph: Builder, layer: BoundLayer, x: Tensor, option: str = "activation") -> Tensor:
    """Apply the activation that an option names, or holds as a layer."""
    chosen = layer[option]
    if isinstance(chosen, dict):
        if chosen["kind"] not in _USABLE_AS_ACTIVATIONS:
            raise UnsupportedError(f"hesscli does not read a {chosen['kind']!r} layer as an activation")
        inner = layer.as_kind(chosen["kind"], chosen.get("options", {}))
        result = KINDS[inner.kind].lower(graph, inner, x)
        assert isinstance(result, Tensor)
        return result
    if chosen in ("linear", None):
        return x
    if chosen == "glu":
        return _gated_linear_unit(graph, x)
    if chosen in ALONG_LAST_AXIS:
        return graph.softmax(x, log=chosen == "log_softmax")
    if chosen in KERAS_2_ACTIVATIONS and not layer.since(3):
        return graph.apply(KERAS_2_ACTIVATIONS[chosen], x)
    if chosen not in ACTIVATIONS:
        known = ", ".join(sorted(["linear", *ACTIVATIONS, *ALONG_LAST_AXIS]))
        raise UnsupportedError(f"the activation {chosen!r} is not one that hesscli knows: {known}")
    return graph.apply(ACTIVATIONS[chosen], x)


def _gated_linear_unit(graph: Builder, x: Tensor) -> Tensor:
    if not x.shape or x.shape[-1] % 2:
        raise ShapeError(f"glu needs an even number of channels, not shape {x.shape}")
    half = x.shape[-1] // 2
    gate = graph.apply(ACTIVATIONS["sigmoid"], graph.part(x, -1, slice(half, None)))
    return graph.multiply(graph.part(x, -1, slice(half)), gate)


@layer_kind("Activation", positionwise=True, options={"activation": activation()})
def activation_layer(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return activate(graph, layer, x).masked_by(x.mask)


@layer_kind(
    "ReLU",
    positionwise=True,
    options={"max_value": number(least=0), "negative_slope": number(0.0), "threshold": number(0.0, least=0)},
)
def relu_layer(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    top, slope, threshold = layer["max_value"], layer["negative_slope"], layer["threshold"]
    if top is None and threshold == 0:
        return graph.apply(leaky_relu(slope) if slope else RELU, x).masked_by(x.mask)
    lines = [Line(threshold, 0, closed=True), Line(threshold, 1)]  # flat at the threshold itself
    if top is not None:
        lines.append(Line(max(top, threshold), 0, top, closed=(top, threshold) == (6, 0)))  # as relu6 is
    return graph.apply(piecewise_linear("relu", slope, -slope * threshold, *lines), x).masked_by(x.mask)


@layer_kind("LeakyReLU", positionwise=True, options={"negative_slope": number(0.3)})
def leaky_relu_layer(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return graph.apply(leaky_relu(layer["negative_slope"]), x).masked_by(x.mask)


@layer_kind("ELU", positionwise=True, options={"alpha": number(1.0)})
def elu_layer(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return graph.apply(elu(layer["alpha"], keras_2=not layer.since(3)), x).masked_by(x.mask)


@layer_kind("ThresholdedReLU", positionwise=True, options={"theta": number(1.0)})
def thresholded_relu(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return graph.apply(piecewise_linear("relu", 0, 0, Line(layer["theta"], 1)), x).masked_by(x.mask)


@layer_kind("PReLU", weights=lambda _: ["alpha"], options={"shared_axes": integers(())})
def parametric_relu(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    shared = axes_of(layer["shared_axes"], len(x.shape))
    axes = [axis for axis in range(len(x.shape)) if axis not in shared]
    alpha = layer.weight("alpha", *only_along(x, axes))
    leak = scale_and_shift(graph, graph.apply(_NEGATIVE_PART, x), axes, alpha)
    return graph.add(graph.apply(RELU, x), leak).masked_by(x.mask)


@layer_kind("Softmax", positionwise=True, options={"axis": integers(-1)})
def softmax_layer(graph: Builder, layer: BoundLayer, x: Tensor, mask: Tensor | None = None) -> Tensor:
    if (mask is None and x.mask is not None) or (mask is not None and len(mask.shape) != len(x.shape)):
        raise UnsupportedError("its mask has fewer axes than its input, so Keras aligns it with the samples")
    axes = axes_of(listed(layer["axis"]), len(x.shape))
    if mask is None and len(axes) == 1:
        return graph.softmax(x, axes[0])
    scores = gather_last(graph, x, axes)
    if mask is None:
        return scatter_last(graph, graph.softmax(scores), axes, x.shape)
    allowed = gather_last(graph, graph.fixed(lambda m: m > 0.5, graph.broadcast(mask, x.shape)), axes)
    return scatter_last(graph, masked_softmax(graph, scores, allowed, empty_rows_of(layer)), axes, x.shape)


def empty_rows_of(layer: BoundLayer) -> EmptyRows:
    """What this version's Softmax layer makes of a row that is wholly masked."""
    return "zero" if layer.since(3, 10) else "unmasked"
