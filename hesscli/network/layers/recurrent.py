"""Recurrent layers, unrolled over the steps that the data have.

A sequence is flattened first, so that each step is a run of channels and no state has position axes.
"""

from collections.abc import Callable, Sequence

import numpy as np

from hesscli.errors import InputError, UnsupportedError
from hesscli.network.builder import Builder, ShapeError, Tensor
from hesscli.network.layers.cells import CELLS, State
from hesscli.network.layers.limits import require_few_ops
from hesscli.network.layers.masks import passes_masks_on, with_given_mask
from hesscli.network.layers.options import (
    SIZE,
    Option,
    activation,
    choice,
    flag,
    inner_layer,
    listed,
    or_null,
    unsupported,
)
from hesscli.network.layers.registry import BoundLayer, Options, layer_kind, named_kind, with_bias
from hesscli.network.layers.tensors import require_rank

Given = Tensor | list[Tensor | None] | None


def _run(
    graph: Builder, layer: BoundLayer, x: Tensor, initial: State, backwards_output: bool = False
) -> State:
    """The output, then the last state. A masked step keeps the state, and repeats or zeroes the output."""
    cell, (length, channels) = CELLS[layer.kind], x.shape
    step, units = cell.step(graph, layer), len(layer.positions["recurrent_kernel"])
    if initial and [part.shape for part in initial] != [(units,)] * cell.states:
        raise ShapeError(f"its initial state must be {cell.states} tensors of shape ({units},)")
    output = zeros = graph.constant(np.zeros(units))
    state, outputs = initial or [zeros] * cell.states, []
    flat = graph.reshape(x, (length * channels,))
    selector = None if x.mask is None else _selector(graph, x.mask, units)
    for time in reversed(range(length)) if layer["go_backwards"] else range(length):
        before = len(graph.nodes)
        new = step(graph.part(flat, 0, slice(time * channels, (time + 1) * channels)), state)
        if new[0].shape != (units,):
            raise ShapeError("its activation changes the number of units")
        if selector is None:
            state, output = new, new[0]
        else:
            select = selector(time)
            state = [select(now, old) for now, old in zip(new, state, strict=True)]
            if layer["zero_output_for_mask"]:
                output = select(new[0], None)
            else:
                output = select(new[0], output) if initial else state[0]
        outputs.append(output)
        require_few_ops((len(graph.nodes) - before) * length)  # known from the first step on
    if layer["return_sequences"]:
        joined = graph.concatenate(outputs[::-1] if backwards_output else outputs, 0)
        output = graph.reshape(joined, (length, units))
    return [output, *state]


Select = Callable[[Tensor, Tensor | None], Tensor]


def _selector(graph: Builder, mask: Tensor, units: int) -> Callable[[int], Select]:
    """For each step, a choice of the first value where the step counts, and else the second or zero."""
    live = graph.reshape(graph.broadcast(mask, (mask.shape[0], units)), (mask.shape[0] * units,))
    skipped = graph.fixed(np.logical_not, live)

    def at(time: int) -> Select:
        on, off = (graph.part(m, 0, slice(time * units, (time + 1) * units)) for m in (live, skipped))

        def select(now: Tensor, before: Tensor | None) -> Tensor:
            kept = graph.multiply(now, on)
            return kept if before is None else graph.add(kept, graph.multiply(before, off))

        return select

    return at


def _arguments(
    graph: Builder, layer: BoundLayer, inputs: Tensor | list[Tensor], initial_state: Given, mask: Given
) -> tuple[Tensor, State, Tensor | None]:
    """The sequence under the mask that the steps obey, the initial state, and the mask of the output."""
    x, *initial = listed(inputs)
    require_rank(x, 2)
    initial = initial or [part for part in listed(initial_state) if part is not None]
    given = next(iter(listed(mask)), None)
    own, x = x.mask, with_given_mask(graph, x, given)
    passed_on = own if layer.since(3) and not layer.since(3, 11) else x.mask
    if initial and given is None and layer.since(3):  # Keras 3 finds a mask only on a sole argument
        x = x.masked_by(None)
    return x, initial, passed_on if passes_masks_on(layer) else None


def _register(name: str, **own_options: Option) -> None:
    layer_kind(
        name,
        weights=with_bias("kernel", "recurrent_kernel"),
        ignored=(
            *("dropout", "recurrent_dropout", "seed", "unroll", "implementation", "use_cudnn"),
            *("unit_forget_bias", "enable_caching_device", "input_dim", "input_length"),
        ),
        differs_in_training=True,
        options={
            "units": SIZE,
            "activation": activation("tanh"),
            "use_bias": flag(True),
            "return_sequences": flag(False),
            "return_state": flag(False),
            "go_backwards": flag(False),
            "zero_output_for_mask": flag(False),
            "stateful": unsupported("a row's result would depend on earlier batches; save it stateless"),
            "time_major": unsupported("the samples must be the first axis"),
            **own_options,
        },
    )(recurrent)


def recurrent(
    graph: Builder,
    layer: BoundLayer,
    inputs: Tensor | list[Tensor],
    initial_state: Given = None,
    mask: Given = None,
) -> State:
    x, initial, output_mask = _arguments(graph, layer, inputs, initial_state, mask)
    output, *state = _run(graph, layer, x, initial)
    output = output.masked_by(output_mask if layer["return_sequences"] else None)
    return [output, *state] if layer["return_state"] else [output]


_register("SimpleRNN")
_register("LSTM", recurrent_activation=activation("sigmoid"))
_register("GRU", recurrent_activation=activation("sigmoid"), reset_after=flag(True))


def _directions(options: Options) -> dict[str, tuple[str, Options]]:
    """The kind and the options of the forward and the backward layer."""
    found: dict[str, tuple[str, Options]] = {}
    for side, inner in (
        ("forward", options["layer"]),
        ("backward", options["backward_layer"] or options["layer"]),
    ):
        if inner["kind"] not in CELLS:
            raise UnsupportedError(f"hesscli does not read a {inner['kind']!r} layer inside Bidirectional")
        own = dict(named_kind(inner["kind"]).checked(inner.get("options", {})))
        own["zero_output_for_mask"] = own["return_sequences"]
        if side == "backward" and options["backward_layer"] is None:
            own["go_backwards"] = not own["go_backwards"]
        found[side] = (inner["kind"], own)
    return found


def _weights_of_both(options: Options) -> Sequence[str]:
    return [
        f"{side}/{name}"
        for side, (kind, own) in _directions(options).items()
        for name in named_kind(kind).weight_names(own)
    ]


_MERGES: dict[str, Callable[[Builder, Tensor, Tensor], Tensor]] = {
    "concat": lambda graph, a, b: graph.concatenate([a, b], -1),
    "sum": Builder.add,
    "mul": Builder.multiply,
    "ave": lambda graph, a, b: graph.scale(graph.add(a, b), 0.5),
}


@layer_kind(
    "Bidirectional",
    weights=_weights_of_both,
    differs_in_training=True,
    options={
        "layer": inner_layer(),
        "backward_layer": inner_layer(None),
        "merge_mode": or_null(choice(*_MERGES)),
    },
)
def bidirectional(
    graph: Builder,
    layer: BoundLayer,
    inputs: Tensor | list[Tensor],
    initial_state: Given = None,
    mask: Given = None,
) -> State:
    x, initial, output_mask = _arguments(graph, layer, inputs, initial_state, mask)
    forward, backward = (layer.within(side).as_kind(*own) for side, own in _directions(layer.options).items())
    if any(forward[option] != backward[option] for option in ("return_sequences", "return_state")):
        raise InputError("its two layers disagree about what they return")
    half = len(initial) // 2
    first, *first_state = _run(graph, forward, x, initial[:half])
    second, *second_state = _run(graph, backward, x, initial[half:], backwards_output=True)
    merged = (
        [first, second]
        if layer["merge_mode"] is None
        else [_MERGES[layer["merge_mode"]](graph, first, second)]
    )
    outputs = [y.masked_by(output_mask if forward["return_sequences"] else None) for y in merged]
    return outputs + first_state + second_state if forward["return_state"] else outputs
