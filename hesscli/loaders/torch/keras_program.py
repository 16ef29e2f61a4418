"""A Keras model that was exported through torch, with what the graph does not say of it.

The graph's parameters are named `layer/weight`. Its outputs are also the masks and the penalised activities.
The `parts` are JSON, in which a tensor is its place among those outputs, and a penalty is [l1, l2]:

    kinds        each layer's class, by its name
    penalties    by the name of a parameter
    outputs      [{name, tensor, mask or null, has_logits}]
    activities   [{layer, tensor, penalty, reduction}]
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, ClassVar

from hesscli.errors import InputError
from hesscli.loaders.archives import decoding
from hesscli.loaders.assembly import checked_reduction
from hesscli.loaders.json_values import flag, number, typed
from hesscli.loaders.torch.outputs import output_tensor
from hesscli.loaders.torch.program import TorchProgram
from hesscli.loaders.torch.values import TorchBuilder, Value
from hesscli.network.graph import ActivityPenalty, Network
from hesscli.network.records import Layer, Model, Penalty


@dataclass(frozen=True, eq=False)
class KerasProgram(TorchProgram):
    parts: Any = field(kw_only=True)

    qualified: ClassVar[bool] = False

    def graph_name(self, layer: str, weight: str) -> str:
        return f"{layer}/{weight}"

    def _network(self, builder: TorchBuilder, model: Model, values: Mapping[str, Value]) -> Network:
        tensors, outputs = [output_tensor(y) for y in values.values()], {}
        entries = {entry["name"]: entry for entry in self.parts["outputs"]}
        for entry in (entries[y.name] for y in model.outputs):
            y, mask = tensors[entry["tensor"]], None if entry["mask"] is None else tensors[entry["mask"]]
            if mask is not None and mask.shape != (*y.shape[:-1], 1):
                raise InputError(
                    f"the mask of {entry['name']!r} does not have one entry for each of its steps"
                )
            outputs[entry["name"]] = replace(y, mask=mask, logits=y.logits if entry["has_logits"] else None)
        for entry in self.parts["activities"]:
            node, penalty = tensors[entry["tensor"]].node, _penalty(entry["penalty"])
            builder.activity_penalties.append(ActivityPenalty(node, penalty, entry["reduction"]))
        return builder.network([x.name for x in self.graph.inputs], outputs)


def with_keras_parts(model: Model, parts: Any) -> Model:
    """Return the model that `torch_model` made, with Keras's layers and outputs."""
    arrays = {name: values for layer in model.layers for name, values in layer.weights.items()}
    layers: dict[str, Layer] = {}
    with decoding("the record of Keras's parts", "record", (LookupError, TypeError, ValueError)):
        for layer, names in groupby(arrays, lambda name: name.rpartition("/")[0]):
            own = {name.rpartition("/")[2]: name for name in names}
            if layer in layers or not layer:
                raise ValueError(f"the weights of the layer {layer!r} do not come together")
            weights = {short: arrays[name] for short, name in own.items()}
            penalties = {
                k: _penalty(parts["penalties"][name]) for k, name in own.items() if name in parts["penalties"]
            }
            kind = typed(parts["kinds"][layer], str, "a layer's class")
            layers[layer] = Layer(layer, kind, weights=weights, penalties=penalties)
        for entry in parts["activities"]:
            name, _ = typed(entry["layer"], str, "a layer's name"), model.outputs[entry["tensor"]]
            known = layers.get(name) or Layer(name, typed(parts["kinds"][name], str, "a layer's class"))
            reduction = checked_reduction(entry["reduction"], "an activity's reduction")
            layers[name] = replace(
                known, activity_penalty=_penalty(entry["penalty"]), activity_reduction=reduction
            )
        outputs = []
        for entry in parts["outputs"]:
            _ = flag(entry["has_logits"], "has_logits"), entry["mask"] is None or model.outputs[entry["mask"]]
            outputs.append(replace(model.outputs[entry["tensor"]], name=typed(entry["name"], str, "a name")))
    program = KerasProgram(**vars(model.program), parts=parts)
    return replace(model, layers=tuple(layers.values()), outputs=tuple(outputs), program=program)


def _penalty(pair: Any) -> Penalty:
    l1, l2 = pair
    return Penalty(number(l1, "a penalty"), number(l2, "a penalty"))
