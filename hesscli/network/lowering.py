"""From a model's records to a network: the graph, the weights' order and the penalties."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from hesscli.arrays import Array, Shape
from hesscli.errors import InputError, UnsupportedError
from hesscli.network.builder import Builder, Tensor
from hesscli.network.graph import ActivityPenalty, Network, NetworkInput, NetworkOutput, WeightPenalty
from hesscli.network.layers import KINDS, is_trained, options_of, weight_names
from hesscli.network.layers.calls import apply_layer
from hesscli.network.layers.embedding import vocabularies
from hesscli.network.layers.images import AUGMENTATIONS
from hesscli.network.layers.limits import BoundedBuilder
from hesscli.network.layers.options import is_number
from hesscli.network.layers.registry import BoundLayer, naming
from hesscli.network.layout import Layout
from hesscli.network.records import Call, Layer, Model, Penalty, Ref

_ANY_LENGTH = 32


def check_model(model: Model) -> None:
    """Refuse records that are malformed whatever the inputs' shapes. `lower` finds the rest."""
    if not model.inputs or not model.outputs:
        raise InputError("the model needs at least one input and one output")
    sources = [x.name for x in model.inputs] + [call.name for call in model.calls]
    for names in ([layer.name for layer in model.layers], sources):
        for name, count in Counter(names).items():
            if count > 1:
                raise InputError(f"the model has {count} layers named {name!r}")
    for layer in model.layers:
        _check_weights(layer)
    layers = {layer.name for layer in model.layers}
    for call in model.calls:
        if call.layer not in layers:
            raise InputError(f"the model calls the layer {call.layer!r}, which it does not hold")


def _check_weights(layer: Layer) -> None:
    expected = weight_names(layer)
    with naming(layer.name):
        if layer.weights.keys() != set(expected):
            held, needed = (", ".join(names) or "none" for names in (layer.weights, expected))
            raise InputError(f"it needs the arrays: {needed}; the file has: {held}")
        for name, array in layer.weights.items():
            if array.size == 0 or array.dtype.kind not in "biuf":
                raise InputError(f"its {name} holds no real numbers")
        for name in layer.penalties.keys() - layer.weights.keys():
            raise InputError(f"it has a penalty on {name!r}, which is not one of its arrays")
        for penalty in (*layer.penalties.values(), layer.activity_penalty or Penalty()):
            if not (is_number(penalty.l1) and is_number(penalty.l2)):
                raise InputError("a penalty's coefficients must be finite numbers")


def weight_layout(model: Model, selected: Collection[str] | None = None) -> Layout:
    """The order of the trainable weights, of all layers or of those named. It needs no input shapes."""
    check_model(model)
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

    builder = BoundedBuilder(values, layout.size)
    bound = {x.name: BoundLayer(x.kind, options_of(x), positions[x.name], x.weights) for x in model.layers}
    tensors = _input_tensors(builder, model, input_shapes)
    activity_penalties = []
    for call in model.calls:
        layer = layers[call.layer]
        with naming(layer.name):
            outputs = _lower_call(builder, bound[layer.name], call, tensors)
            if (penalty := _activity_penalty(layer, bound[layer.name], call)) != Penalty():
                activity_penalties += [
                    ActivityPenalty(y.node, penalty, layer.activity_reduction) for y in outputs
                ]
        tensors.update({Ref(call.name, index): y for index, y in enumerate(outputs)})

    graph = builder.graph()
    return Network(
        graph,
        layout,
        values[: layout.size],
        tuple(
            NetworkInput(x.name, shape, None if sizes is None else sizes.reshape(shape))
            for x, shape, sizes in zip(model.inputs, input_shapes, vocabularies(graph), strict=True)
        ),
        tuple(_network_output(y.name, _resolved(y.tensor, tensors)) for y in model.outputs),
        _weight_penalty(layers, stored, values, layout.size),
        tuple(activity_penalties),
    )


def lower_at_any_length(model: Model, selected: Collection[str] | None = None) -> Network:
    """For questions that do not depend on the sizes that the model leaves open."""
    return lower(model, [tuple(size or _ANY_LENGTH for size in x.shape) for x in model.inputs], selected)


def _input_tensors(builder: Builder, model: Model, shapes: Sequence[Shape]) -> dict[Ref, Tensor]:
    tensors = {}
    for x, shape in zip(model.inputs, shapes, strict=True):
        with naming(x.name):
            tensors[Ref(x.name)] = builder.input(shape)
    return tensors


def _lower_call(builder: Builder, layer: BoundLayer, call: Call, tensors: dict[Ref, Tensor]) -> list[Tensor]:
    keywords = {name: _resolved(value, tensors) for name, value in call.keywords.items()}
    training = keywords.pop("training", None)
    if layer.since(3) and layer.kind in AUGMENTATIONS:  # Keras 3 records their default, which is True
        training = None
    if training is not None and training is not False and KINDS[layer.kind].differs_in_training:
        raise UnsupportedError(
            "it is called with training=True, which makes its output random or dependent on the batch; "
            "save the model without that argument"
        )
    arguments = _resolved(call.arguments, tensors)
    outputs = apply_layer(builder, layer, arguments, keywords)
    if layer.kind == "MultiHeadAttention" and layer.since(3, 8):
        # It takes the masks off its inputs in place, so the layers that read them later find none.
        stripped = {x for x in (*arguments, *keywords.values()) if isinstance(x, Tensor) and x.mask}
        tensors.update({ref: x.masked_by(None) for ref, x in tensors.items() if x in stripped})
    return outputs


def _activity_penalty(layer: Layer, bound: BoundLayer, call: Call) -> Penalty:
    penalty = layer.activity_penalty or Penalty()
    if layer.kind == "ActivityRegularization" and penalty == Penalty():
        penalty = Penalty(bound["l1"], bound["l2"])
    if penalty != Penalty() and (layer.kind == "MultiHeadAttention" or call.keywords.get("time_distributed")):
        raise UnsupportedError("hesscli does not read activity penalties inside attention or TimeDistributed")
    return penalty


def _resolved(argument: Any, tensors: Mapping[Ref, Tensor]) -> Any:
    if isinstance(argument, Ref):
        if argument not in tensors:
            raise InputError(
                f"no earlier layer or input gives output {argument.output} of {argument.source!r}"
            )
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
