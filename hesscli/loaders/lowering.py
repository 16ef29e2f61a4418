"""From a model of either kind to a network: Keras's layers and calls, or a program such as torch's."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from hesscli.arrays import Shape
from hesscli.loaders.keras import lowering as keras
from hesscli.network.graph import Network, WeightPenalty
from hesscli.network.layout import Layout
from hesscli.network.records import Model


def weight_layout(model: Model, selected: Collection[str] | None = None) -> Layout:
    """Return the order of the trainable weights, of all layers or of those named. It needs no input shape."""
    return (model.program or keras).weight_layout(model, selected)


def lower(model: Model, input_shapes: Sequence[Shape], selected: Collection[str] | None = None) -> Network:
    """Return the network for inputs of these shapes. Layers that are not `selected` count as frozen."""
    network = (model.program or keras).lower(model, input_shapes, selected)
    if not model.weight_decay.rate:
        return network
    own, decay, l2 = network.penalty, model.weight_decay, np.zeros(network.layout.size)
    for tensor in network.layout.tensors:
        l2[tensor.span] = decay.rate / 2 * decay.applies_to(tensor.label)
    added = WeightPenalty(np.zeros_like(l2), l2, decay.rate / 2 * _unselected_squares(model, selected))
    return replace(network, penalty=WeightPenalty(own.l1, own.l2 + l2, own.constant + added.constant, added))


def with_others_frozen(model: Model, selected: Collection[str]) -> Model:
    """Return the model with the other layers frozen, and the same loss."""
    layers = tuple(x if x.name in selected else replace(x, trainable=False) for x in model.layers)
    decay = replace(model.weight_decay, frozen_squares=_unselected_squares(model, selected))
    return replace(model, layers=layers, weight_decay=decay)


def _unselected_squares(model: Model, selected: Collection[str] | None) -> float:
    """Return the sum of the squares of the weights that are decayed and not differentiated."""
    arrays, decay = {layer.name: layer.weights for layer in model.layers}, model.weight_decay
    others = [] if selected is None else [t for t in weight_layout(model).tensors if t.layer not in selected]
    return decay.frozen_squares + sum(
        float(np.square(arrays[t.layer][t.name], dtype=np.float64).sum())
        for t in others
        if decay.applies_to(t.label)
    )
