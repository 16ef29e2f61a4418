"""A `Model` whose program is an exported graph, and its lowering to a network."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import ClassVar

import numpy as np

from hesscli.arrays import Array, Shape
from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.assembly import assembled, checked_input
from hesscli.loaders.torch.arithmetic import cast
from hesscli.loaders.torch.aten import require_readable
from hesscli.loaders.torch.detached import require_nothing_detached
from hesscli.loaders.torch.exported import ExportedGraph, GraphInput, names_read
from hesscli.loaders.torch.interpreter import Interpreter
from hesscli.loaders.torch.outputs import oriented_output
from hesscli.loaders.torch.tensors import StoredTensor
from hesscli.loaders.torch.values import Batch, Computed, Constant, Positions, TorchBuilder, Value
from hesscli.network.construction import Parameter
from hesscli.network.graph import Network, NetworkInput
from hesscli.network.layout import Layout
from hesscli.network.records import Layer, Model, Output, Penalty, Ref
from hesscli.network.tensor import ShapeError

# A dynamic batch is lowered at this size. Few other axes have it, so a constant's batch is easily found.
_DYNAMIC_BATCH = 7


@dataclass(frozen=True, eq=False)
class TorchProgram:
    """Tensors go by torch's names. The parameters are the model's layers' weights, a tie under its first."""

    graph: ExportedGraph
    document: str  # the JSON that it was read from, for a native file to store
    constants: Mapping[str, Array]  # buffers, and other tensors that are no parameters
    ties: Mapping[str, str]  # the first name of a parameter, by each of its later ones
    frozen: frozenset[str]  # the parameters with requires_grad=False
    storage: Mapping[str, StoredTensor] = field(default_factory=dict)  # in the .pt2 that it came from

    qualified: ClassVar[bool] = True  # as in `Layout`

    def graph_name(self, layer: str, weight: str) -> str:
        """Return the graph's name for one of a layer's weights."""
        return weight

    @property
    def example_shapes(self) -> tuple[Shape, ...]:
        return tuple(x.example[1:] for x in self.graph.inputs)

    def weight_layout(self, model: Model, selected: Collection[str] | None) -> Layout:
        trained = (p for p in self._parameters(model, selected) if p.trainable)
        return Layout.of(((p.layer, p.name, p.values.shape) for p in trained), self.qualified)

    @np.errstate(invalid="ignore")  # widening a signalling NaN in a buffer warns
    def lower(self, model: Model, input_shapes: Sequence[Shape], selected: Collection[str] | None) -> Network:
        graph, parameters = self.graph, list(self._parameters(model, selected))
        stored = sum(p.values.size for p in parameters) + sum(x.size for x in self.constants.values())
        builder = TorchBuilder(parameters, _batch_size(graph.inputs), stored, self.qualified)
        given = {
            x.name: _input(builder, graph, x, shape)
            for x, shape in zip(graph.inputs, input_shapes, strict=True)
        }
        positions = {self.graph_name(p.layer, p.name): builder.positions[p.layer][p.name] for p in parameters}
        for value, name in {**graph.parameters, **graph.constants}.items():
            if (name := self.ties.get(name, name)) in positions:
                given[value] = Positions(builder, positions[name])
            else:
                given[value] = cast(Constant(builder, self.constants[name]), graph.types[value].kind)
        network = self._network(builder, model, Interpreter(builder, graph, given).run())
        require_nothing_detached(network, builder.detached)
        return replace(network, inputs=tuple(_with_mask_bounds(x, graph) for x in network.inputs))

    def _network(self, builder: TorchBuilder, model: Model, values: Mapping[str, Value]) -> Network:
        ends = {y.name: oriented_output(values[y.name], y) for y in model.outputs}
        network = builder.network([x.name for x in self.graph.inputs], {name: ends[name][0] for name in ends})
        return replace(
            network, outputs=tuple(replace(y, class_axis=ends[y.name][1]) for y in network.outputs)
        )

    def _parameters(self, model: Model, selected: Collection[str] | None) -> Iterator[Parameter]:
        for layer in model.layers:
            is_chosen = layer.trainable and (selected is None or layer.name in selected)
            for name, values in layer.weights.items():
                trains = is_chosen and self.graph_name(layer.name, name) not in self.frozen
                yield Parameter(layer.name, name, values, trains, layer.penalties.get(name, Penalty()))


def torch_model(program: TorchProgram, parameters: Mapping[str, Array], origin: str) -> Model:
    """Return the model, with a layer for each module that has `parameters`, which are in torch's order."""
    graph = program.graph
    require_readable(graph.nodes)
    for value, name in {**graph.parameters, **graph.constants}.items():
        array = parameters.get(program.ties.get(name, name), program.constants.get(name))
        if (
            array is None
            or array.dtype.kind not in "biuf"
            or value not in graph.types
            or array.shape != graph.types[value].shape
        ):
            raise InputError(
                f"the tensor {name!r} is missing, or does not have the shape that the graph needs"
            )
    if names_read(graph).isdisjoint(graph.parameters):
        raise UnsupportedError(
            "its graph reads none of its parameters, so its Hessian would be zero; hold the weights as"
            " `nn.Parameter`s of the module that is exported, or for a Keras model use `hesscli.from_keras`"
        )
    _batch_size(graph.inputs)
    inputs = tuple(
        checked_input(
            x.name, [None if r and r.least != r.most else n for n, r in zip(*x[1:], strict=True)][1:]
        )
        for x in graph.inputs
    )
    outputs = tuple(Output(name, Ref(value)) for name, value in graph.outputs.items())
    return assembled(Model(inputs, _layers(graph, parameters), (), outputs, origin, program=program))


def with_state(model: Model, state: Mapping[str, Array]) -> Model:
    """Return the same program with other values for some parameters and buffers, by torch's names."""
    program = model.program
    assert isinstance(program, TorchProgram)
    state = {program.ties.get(name, name): values for name, values in state.items()}
    old = {name: values for layer in model.layers for name, values in layer.weights.items()}
    for name, values in state.items():
        if (known := old.get(name, program.constants.get(name))) is None or known.shape != values.shape:
            raise InputError(f"the graph has no tensor {name!r} of shape {values.shape}")
    layers = tuple(
        replace(layer, weights={name: state.get(name, values) for name, values in layer.weights.items()})
        for layer in model.layers
    )
    constants = {name: state.get(name, values) for name, values in program.constants.items()}
    return assembled(replace(model, layers=layers, program=replace(program, constants=constants)))


def _layers(graph: ExportedGraph, parameters: Mapping[str, Array]) -> tuple[Layer, ...]:
    """Return the parameters by module. One that belongs to the model itself is a layer of its own."""
    layers: dict[str, Layer] = {}
    for module, names in groupby(parameters, lambda name: _module_of(name)):
        weights = {name: parameters[name] for name in names}
        name = next(iter(weights)) if module in layers else module
        layers[name] = Layer(name, graph.module_kinds.get(module, "Parameter"), weights=weights)
    return tuple(layers.values())


def _module_of(name: str) -> str:
    return (
        name.partition(".parametrizations.")[0]
        if ".parametrizations." in name
        else name.rpartition(".")[0] or name
    )


def _batch_size(inputs: Sequence[GraphInput]) -> int:
    first = inputs[0]
    for x in inputs:
        if not x.example or x.example[0] != first.example[0] or x.example[0] < 1:
            raise UnsupportedError(
                f"the first axis of every input must be the batch, but the example of {x.name!r} has shape"
                f" {x.example}"
                + (f", and that of {first.name!r} {first.example}" if x is not first else "")
                + "; export a module that transposes such an input, or that holds it as a buffer"
            )
    ranges = [x.ranges[0] for x in inputs]
    is_free = all(r and r.least <= _DYNAMIC_BATCH <= (r.most or _DYNAMIC_BATCH) for r in ranges)
    return _DYNAMIC_BATCH if is_free else first.example[0]


def _input(builder: TorchBuilder, graph: ExportedGraph, x: GraphInput, shape: Shape) -> Value:
    for size, example, allowed in zip(shape, x.example[1:], x.ranges[1:], strict=True):
        least, most, period = allowed or (example, example, 1)
        if not least <= size <= (most or size) or (size - example) % period:
            sizes = f"from {least:,} to {most:,}" if most else f"of {least:,} or more"
            sizes += f" that differ from {example:,} by a multiple of {period:,}" if period > 1 else ""
            raise ShapeError(
                f"{x.name!r} was exported for sizes {sizes}, not {size:,}; export it at that size"
            )
    value = Computed(builder, builder.input(shape), (builder.batch_size, *shape), Batch(0))
    return cast(value, graph.types[x.name].kind)


def _with_mask_bounds(x: NetworkInput, graph: ExportedGraph) -> NetworkInput:
    """Return a mask as ids from 0 to 1, so that it is checked, never scaled, and made up rightly."""
    kind = graph.types[x.name].kind
    is_mask = kind == "b" or (kind == "i" and "mask" in x.name)
    return replace(x, vocabulary=np.full(x.shape, 2)) if is_mask and x.vocabulary is None else x
