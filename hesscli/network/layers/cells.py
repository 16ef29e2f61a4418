"""One step of each recurrent layer, from an input of (channels,) and a state of (units,) tensors."""

from collections.abc import Callable
from typing import NamedTuple

from hesscli.arrays import Indices
from hesscli.network.activations import ONE_MINUS_SIGMOID
from hesscli.network.builder import Builder, Tensor
from hesscli.network.layers.activation import activate
from hesscli.network.layers.registry import BoundLayer

State = list[Tensor]  # the first is the step's output
Step = Callable[[Tensor, State], State]


def _arrays(layer: BoundLayer, gates: int) -> tuple[Indices, Indices, int]:
    """The kernel, the recurrent kernel and the count of units."""
    units = len(layer.weight("recurrent_kernel", layer["units"], None))
    return (
        layer.weight("kernel", None, gates * units),
        layer.weight("recurrent_kernel", units, gates * units),
        units,
    )


def _blocks(graph: Builder, x: Tensor, width: int) -> list[Tensor]:
    return [graph.part(x, 0, slice(start, start + width)) for start in range(0, x.shape[0], width)]


def _simple_step(graph: Builder, layer: BoundLayer) -> Step:
    kernel, recurrent, units = _arrays(layer, 1)
    weights = graph.weights(kernel, recurrent, bias=layer.bias(units))
    return lambda x, state: [activate(graph, layer, graph.affine(weights, x, state[0]))]


def _lstm_step(graph: Builder, layer: BoundLayer) -> Step:
    kernel, recurrent, units = _arrays(layer, 4)
    weights = graph.weights(kernel, recurrent, bias=layer.bias(4 * units))

    def gated(gate: Tensor, value: Tensor) -> Tensor:
        return graph.multiply(activate(graph, layer, gate, "recurrent_activation"), value)

    def step(x: Tensor, state: State) -> State:
        write, keep, candidate, read = _blocks(graph, graph.affine(weights, x, state[0]), units)
        cell = graph.add(gated(keep, state[1]), gated(write, activate(graph, layer, candidate)))
        return [gated(read, activate(graph, layer, cell)), cell]

    return step


def _gru_step(graph: Builder, layer: BoundLayer) -> Step:
    """h' = z h + (1 - z) candidate. The reset gate r scales h before its product with U, or after it."""
    kernel, recurrent, units = _arrays(layer, 3)

    def reset(r: Tensor, value: Tensor) -> Tensor:
        return graph.multiply(activate(graph, layer, r, "recurrent_activation"), value)

    def blend(z: Tensor, old: Tensor, candidate: Tensor) -> State:
        keep = activate(graph, layer, z, "recurrent_activation")
        if layer["recurrent_activation"] == "sigmoid":  # 1 - z would lose the digits of a saturated gate
            write = graph.apply(ONE_MINUS_SIGMOID, z)
        else:
            write = graph.scale(keep, -1.0, 1.0)
        return [
            graph.add(graph.multiply(keep, old), graph.multiply(write, activate(graph, layer, candidate)))
        ]

    gates, last = slice(2 * units), slice(2 * units, None)
    if layer["reset_after"]:
        biases = layer.bias(2, 3 * units)
        of_input = graph.weights(kernel, bias=None if biases is None else biases[0])
        of_state = graph.weights(recurrent, bias=None if biases is None else biases[1])

        def reset_after(x: Tensor, state: State) -> State:
            a, b = graph.affine(of_input, x), graph.affine(of_state, state[0])
            z, r = _blocks(graph, graph.add(graph.part(a, 0, gates), graph.part(b, 0, gates)), units)
            return blend(z, state[0], graph.add(graph.part(a, 0, last), reset(r, graph.part(b, 0, last))))

        return reset_after

    bias = layer.bias(3 * units)
    of_gates, of_candidate = (
        graph.weights(kernel[:, part], recurrent[:, part], bias=None if bias is None else bias[part])
        for part in (gates, last)
    )

    def reset_before(x: Tensor, state: State) -> State:
        z, r = _blocks(graph, graph.affine(of_gates, x, state[0]), units)
        return blend(z, state[0], graph.affine(of_candidate, x, reset(r, state[0])))

    return reset_before


class Cell(NamedTuple):
    step: Callable[[Builder, BoundLayer], Step]
    states: int


CELLS = {"SimpleRNN": Cell(_simple_step, 1), "GRU": Cell(_gru_step, 1), "LSTM": Cell(_lstm_step, 2)}
