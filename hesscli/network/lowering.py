"""From a model's records to a network: the graph, the weights' order and the penalties."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from hesscli.arrays import Array, Shape
from hesscli.errors import InputError
from hesscli.network.builder import Builder, Tensor
from hesscli.network.graph import ActivityPenalty, Network, NetworkInput, NetworkOutput, WeightPenalty
from hesscli.network.layers import is_trained, kind_of, options_of, weight_names
from hesscli.network.layers.registry import BoundLayer
from hesscli.network.layout import Layout
from hesscli.network.records import Layer, Model, Penalty, Ref


def weight_layout(model: Model, selected: Collection[str] | None = None) -> Layout:
    """The order of the trainable weights, of all layers or of those named. It needs no input shapes."""
    return Layout.of(
        (layer.name, name, layer.weights[name].shape)
        for layer in model.layers
        for name in weight_names(layer)
        if is_trained(layer, name) and (selected is None or layer.name in selected)
    )


def lower(model: Model, input_shapes: Sequence[Shape], selected: Collection[str] | None = None) -> Network:
    """Build the network for inputs of these shapes. Layers that are not `selected` count as frozen."""
    layers = {layer.name: layer for layer in model.layers}
    layout = weight_layout(model, selected)
    trained = [(tensor.layer, tensor.name, tensor.shape) for tensor in layout.tensors]
    every = [
        (layer.name, name, array.shape) for layer in model.layers for name, array in layer.weights.items()
    ]
    stored = Layout.of(dict.fromkeys(trained + every))
    values = np.empty(stored.size)
    positions: dict[str, dict[str, Array]] = {name: {} for name in layers}
    for tensor in stored.tensors:
        values[tensor.span] = layers[tensor.layer].weights[tensor.name].ravel()
        positions[tensor.layer][tensor.name] = np.arange(tensor.start, tensor.span.stop).reshape(tensor.shape)

    builder = Builder(values, layout.size)
    tensors = {Ref(x.name): builder.input(shape) for x, shape in zip(model.inputs, input_shapes, strict=True)}
    activity_penalties = []
    for call in model.calls:
        layer = layers[call.layer]
        bound = BoundLayer(layer.name, options_of(layer), positions[layer.name], layer.weights)
        keywords = {name: _resolved(value, tensors) for name, value in call.keywords.items()}
        try:
            result = kind_of(layer).lower(builder, bound, *_resolved(call.arguments, tensors), **keywords)
        except InputError as error:
            raise type(error)(f"layer {layer.name!r}: {error}") from None
        for index, output in enumerate([result] if isinstance(result, Tensor) else result):
            tensors[Ref(call.name, index)] = output
            if layer.activity_penalty is not None:
                activity_penalties.append(
                    ActivityPenalty(output.node, layer.activity_penalty, layer.activity_reduction)
                )

    return Network(
        builder.graph(),
        layout,
        values[: layout.size],
        tuple(NetworkInput(x.name, shape) for x, shape in zip(model.inputs, input_shapes, strict=True)),
        tuple(_network_output(output.name, tensors[output.tensor]) for output in model.outputs),
        _weight_penalty(layers, stored, values, layout.size),
        tuple(activity_penalties),
    )


def _resolved(argument: Any, tensors: Mapping[Ref, Tensor]) -> Any:
    if isinstance(argument, Ref):
        return tensors[argument]
    if isinstance(argument, list | tuple):
        return [_resolved(item, tensors) for item in argument]
    return argument


def _network_output(name: str, tensor: Tensor) -> NetworkOutput:
    return NetworkOutput(name, tensor.shape, tensor.node, None if tensor.mask is None else tensor.mask.node)


def _weight_penalty(
    layers: Mapping[str, Layer], stored: Layout, values: Array, trainable: int
) -> WeightPenalty:
    l1, l2 = np.zeros(stored.size), np.zeros(stored.size)
    for tensor in stored.tensors:
        if (penalty := layers[tensor.layer].penalties.get(tensor.name, Penalty())) != Penalty():
            l1[tensor.span], l2[tensor.span] = penalty.l1, penalty.l2
    frozen = values[trainable:]
    constant = WeightPenalty(l1[trainable:], l2[trainable:]).value(frozen, np.sign(frozen))
    return WeightPenalty(l1[:trainable], l2[:trainable], float(constant))
