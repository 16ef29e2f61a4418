"""From a model of either kind to a network: Keras's layers and calls, or a program such as torch's."""

from collections.abc import Collection, Sequence

from hesscli.arrays import Shape
from hesscli.loaders.keras import lowering as keras
from hesscli.network.graph import Network
from hesscli.network.layout import Layout
from hesscli.network.records import Model


def weight_layout(model: Model, selected: Collection[str] | None = None) -> Layout:
    """Return the order of the trainable weights, of all layers or of those named. It needs no input shape."""
    return (model.program or keras).weight_layout(model, selected)


def lower(model: Model, input_shapes: Sequence[Shape], selected: Collection[str] | None = None) -> Network:
    """Return the network for inputs of these shapes. Layers that are not `selected` count as frozen."""
    return (model.program or keras).lower(model, input_shapes, selected)
