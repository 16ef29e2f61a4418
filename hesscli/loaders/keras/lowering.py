"""From a model of Keras's layers, which native files also hold, to a network."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from hesscli.arrays import Shape
from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.keras.layers import KINDS, is_trained, weight_names
from hesscli.loaders.keras.layers.calls import apply_layer
from hesscli.loaders.keras.layers.images import AUGMENTATIONS
from hesscli.loaders.keras.layers.registry import BoundLayer, naming
from hesscli.loaders.keras.options import is_number
from hesscli.network.builder import Builder
from hesscli.network.construction import NetworkBuilder, Parameter
from hesscli.network.graph import ActivityPenalty, LayerLabel, Network
from hesscli.network.layout import Layout
from hesscli.network.records import Call, Layer, Model, Output, Penalty, Ref, find_all, map_all
from hesscli.network.tensor import Tensor

_ANY_LENGTH = 32  # long enough for the usual stack of windows and pools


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
        if strays := layer.penalties.keys() - layer.weights.keys():
            raise InputError(f"it has a penalty on {min(strays)!r}, which is not one of its arrays")
        for penalty in (*layer.penalties.values(), layer.activity_penalty or Penalty()):
            if not (is_number(penalty.l1) and is_number(penalty.l2)):
                raise InputError("a penalty's coefficients must be finite numbers")


def weight_layout(model: Model, selected: Collection[str] | None = None) -> Layout:
    """Return the order of the trainable weights, of all layers or of those named. It needs no input shape."""
    check_model(model)
    trained = (p for p in _parameters(model, selected) if p.trainable)
    return Layout.of((p.layer, p.name, p.values.shape) for p in trained)


def _parameters(model: Model, selected: Collection[str] | None) -> Iterator[Parameter]:
    for layer in model.layers:
        for name in weight_names(layer):
            trainable = is_trained(layer, name) and (selected is None or layer.name in selected)
            penalty = layer.penalties.get(name, Penalty())
            yield Parameter(layer.name, name, layer.weights[name], trainable, penalty)


def lower(model: Model, input_shapes: Sequence[Shape], selected: Collection[str] | None = None) -> Network:
    """Return the network for inputs of these shapes. Layers that are not `selected` count as frozen."""
    check_model(model)
    builder = NetworkBuilder(list(_parameters(model, selected)))
    layers = {layer.name: layer for layer in model.layers}
    tensors = {}
    for x, shape in zip(model.inputs, input_shapes, strict=True):
        with naming(x.name):
            tensors[Ref(x.name)] = builder.input(shape)
    for call in model.calls:
        layer = layers[call.layer]
        options = KINDS[layer.kind].checked(layer.options)
        bound = BoundLayer(layer.kind, options, builder.positions[layer.name], layer.weights)
        builder.layer = LayerLabel(layer.name, layer.kind)
        with naming(layer.name):
            outputs = _lower_call(builder, bound, call, tensors)
            penalty = _activity_penalty(layer, bound, call)
        for index, y in enumerate(outputs):
            tensors[Ref(call.name, index)] = y
            if penalty != Penalty():
                builder.activity_penalties.append(ActivityPenalty(y.node, penalty, layer.activity_reduction))
    ends = {y.name: _scored(y, _resolved(y.tensor, tensors)) for y in model.outputs}
    return builder.network([x.name for x in model.inputs], ends)


def lower_at_any_length(model: Model, selected: Collection[str] | None = None) -> Network:
    """Return a network for questions that do not depend on the sizes that the model leaves open."""
    return lower(model, model.input_shapes(_ANY_LENGTH), selected)


def _lower_call(builder: Builder, layer: BoundLayer, call: Call, tensors: dict[Ref, Tensor]) -> list[Tensor]:
    arguments, keywords = map_all([call.arguments, call.keywords], Ref, lambda ref: _resolved(ref, tensors))
    training = keywords.pop("training", None)
    if layer.since(3) and layer.kind in AUGMENTATIONS:  # Keras 3 records their default, which is True
        training = None
    if training is not None and training is not False and KINDS[layer.kind].differs_in_training:
        raise UnsupportedError(
            "it is called with training=True, which makes its output random or dependent on the batch; "
            "save the model without that argument"
        )
    given = find_all([arguments, keywords], Tensor)
    outputs = [_without_stale_logits(y, given) for y in apply_layer(builder, layer, arguments, keywords)]
    if layer.kind == "MultiHeadAttention" and layer.since(3, 8):
        # It takes the masks off its inputs in place, so the layers that read them later find none.
        for x in given:
            if x.mask is not None:
                _replace_in_place(tensors, x, x.masked_by(None))
    elif layer.kind == "NestedInput" and not layer["wrappers"]:  # likewise, it puts the mask on
        outputs = [outputs[0].with_logits(given[0].logits)]
        _replace_in_place(tensors, given[0], outputs[0])
    return outputs


def _replace_in_place(tensors: dict[Ref, Tensor], old: Tensor, new: Tensor) -> None:
    tensors.update({ref: new for ref, x in tensors.items() if x is old})


def _without_stale_logits(y: Tensor, given: Sequence[Tensor]) -> Tensor:
    """Return an output without its argument's logits, unless it is that argument itself."""
    is_copy = any(y.logits is x.logits for x in given) and not any(y is x for x in given)
    return y.with_logits(None) if is_copy else y


def _activity_penalty(layer: Layer, bound: BoundLayer, call: Call) -> Penalty:
    penalty = layer.activity_penalty or Penalty()
    if layer.kind == "ActivityRegularization" and penalty == Penalty():
        penalty = Penalty(bound["l1"], bound["l2"])
    is_wrapped = call.keywords.get("time_distributed") or call.keywords.get("within_steps")
    if penalty != Penalty() and (layer.kind == "MultiHeadAttention" or is_wrapped):
        raise UnsupportedError("hesscli does not read activity penalties inside attention or TimeDistributed")
    return penalty


def _scored(output: Output, y: Tensor) -> Tensor:
    """Return an output's tensor, with a mask only if a loss can obey it."""
    if y.mask is None or y.mask.shape[-1] == 1:
        return y
    if output.loss is not None:
        raise UnsupportedError(
            f"the output {output.name!r} has the mask of attention scores, which Keras's loss aligns with the"
            " wrong axes; end it with Flatten"
        )
    return y.masked_by(None)


def _resolved(ref: Ref, tensors: Mapping[Ref, Tensor]) -> Tensor:
    if ref not in tensors:
        raise InputError(f"no earlier layer or input gives output {ref.output} of {ref.source!r}")
    return tensors[ref]
