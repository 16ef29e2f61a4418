"""Recurrent layers and cells, unrolled over the steps that the data have."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from hesscli.loaders.torch.arithmetic import add, apply
from hesscli.loaders.torch.aten.registry import aten
from hesscli.loaders.torch.aten.shapes import cat, flatten, sliced, transpose, unflatten
from hesscli.loaders.torch.contraction import linear
from hesscli.loaders.torch.movement import select, stack
from hesscli.loaders.torch.values import Positions, Value, filled, side_by_side
from hesscli.network import cells
from hesscli.network.activations import ONE_MINUS_SIGMOID, RELU, SIGMOID, TANH
from hesscli.network.builder import Weights, require_few_ops
from hesscli.network.tensor import ShapeError, Tensor

State = list[Value]  # the first is the step's output


def _on_tensors(function: Callable[..., Sequence[Tensor]], *values: Value) -> State:
    """Return a function of one sample's tensors, for values of (N, width) with any widths."""
    operands = side_by_side(values, 1)
    return [operands[0].holding(y) for y in function(*(x.tensor for x in operands))]


class Cell(NamedTuple):
    kind: str  # the op's name
    w_ih: Value
    w_hh: Value
    b_ih: Value | None = None
    b_hh: Value | None = None

    @property
    def is_joint(self) -> bool:
        """Whether x and h meet one matrix, which lets the exact Hessian be formed by time step."""
        return self.kind != "gru" and all(isinstance(w, Positions | None) for w in self[1:])

    def prepared(self, x: Value) -> Value:
        """Return inputs (..., I) as `step` takes them. A joint matrix's second bias needs a 1 more."""
        return cat([x, filled(x.builder, (*x.shape[:-1], 1), 1.0)], -1) if self.is_joint and self.b_ih else x

    def stepper(self) -> Callable[[Value, State], State]:
        builder = self.w_ih.builder
        gate, squash = partial(builder.apply, SIGMOID), partial(builder.apply, TANH)

        @cache
        def joint() -> Weights:
            w_ih, w_hh, b_ih, b_hh = (w.array if isinstance(w, Positions) else None for w in self[1:])
            assert w_ih is not None and w_hh is not None
            return builder.weights(w_ih.T, *([] if b_ih is None else [b_ih[np.newaxis]]), w_hh.T, bias=b_hh)

        def gru(of_input: Tensor, of_state: Tensor, old: Tensor) -> list[Tensor]:
            z, candidate = cells.gru_sums(builder, gate, of_input, of_state, reset_first=True)
            return [
                cells.gru_update(
                    builder, gate(z), builder.apply(ONE_MINUS_SIGMOID, z), old, squash(candidate)
                )
            ]

        def step(x: Value, state: State) -> State:
            if self.is_joint:
                (sums,) = _on_tensors(lambda x, h: [builder.affine(joint(), x, h)], x, state[0])
            else:
                terms = linear(x, self.w_ih, self.b_ih), linear(state[0], self.w_hh, self.b_hh)
                if self.kind == "gru":
                    return _on_tensors(gru, *terms, state[0])
                sums = add(*terms)
            if self.kind == "lstm":
                return _on_tensors(partial(cells.lstm_update, builder, squash, gate), sums, state[1])
            return [apply(RELU if self.kind == "rnn_relu" else TANH, sums)]

        return step


def _unrolled(cell: Cell, projection: Value | None, x: Value, state: State, backwards: bool) -> State:
    """Return the outputs (N, T, H) and the last state, for x of (N, T, I)."""
    builder, step, x = x.builder, cell.stepper(), cell.prepared(x)
    (_, length, width), flat = x.shape, flatten(x, 1)  # each step is then a run of channels
    outputs: list[Value] = []
    for time in reversed(range(length)) if backwards else range(length):
        before = len(builder.nodes)
        state = step(sliced(flat, 1, time * width, (time + 1) * width), state)
        if projection is not None:
            state[0] = linear(state[0], projection)
        outputs.append(state[0])
        require_few_ops((len(builder.nodes) - before) * length)
    return [unflatten(cat(outputs[::-1] if backwards else outputs, 1), 1, [length, -1]), *state]


def _recurrence(kind: str) -> None:
    @aten(f"{kind}.input", ignored=["dropout", "train"])  # `require_readable` has refused training mode
    def layers(
        x: Value,
        hx: list[Value] | Value,
        params: list[Value],
        has_biases: bool,
        num_layers: int,
        bidirectional: bool,
        batch_first: bool,
    ) -> State:
        initial, directions = hx if isinstance(hx, list) else [hx], 1 + bidirectional
        count, rest = divmod(len(params), num_layers * directions)
        if rest or count - 2 * has_biases not in (2, 3):
            raise ShapeError(f"{len(params)} arrays do not make {num_layers} layers")
        x, last_states = x if batch_first else transpose(x, 0, 1), []
        for layer in range(num_layers):
            outputs = []
            for direction in range(directions):
                index = layer * directions + direction
                own = params[index * count : (index + 1) * count]
                cell, projection = Cell(kind, *own[: count - count % 2]), own[-1] if count % 2 else None
                y, *state = _unrolled(
                    cell, projection, x, [select(h, 0, index) for h in initial], direction > 0
                )
                outputs.append(y)
                last_states.append(state)
            x = cat(outputs, -1)
        return [
            x if batch_first else transpose(x, 0, 1),
            *(stack(h, 0) for h in zip(*last_states, strict=True)),
        ]

    @aten(f"{kind}_cell")
    def one_step(
        x: Value,
        hx: list[Value] | Value,
        w_ih: Value,
        w_hh: Value,
        b_ih: Value | None = None,
        b_hh: Value | None = None,
    ) -> State:
        cell = Cell(kind, w_ih, w_hh, b_ih, b_hh)
        return cell.stepper()(cell.prepared(x), hx if isinstance(hx, list) else [hx])


for _kind in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    _recurrence(_kind)
