"""Recurrent layers, unrolled over the steps that the data have.

A sequence is flattened first, so that each step is a run of channels and no state has position axes.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from hesscli.arrays import Indices
from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.keras.layers.activation import activate
from hesscli.loaders.keras.layers.axes import require_rank
from hesscli.loaders.keras.layers.calls import apply_layer
from hesscli.loaders.keras.layers.masks import passes_masks_on, with_given_mask
from hesscli.loaders.keras.layers.registry import (
    BoundLayer,
    Lowering,
    Options,
    layer_kind,
    named_kind,
    with_bias,
)
from hesscli.loaders.keras.options import (
    BACKEND,
    SIZE,
    LayerOption,
    activation,
    choice,
    flag,
    inner_layer,
    listed,
    or_null,
    unsupported,
)
from hesscli.network.activations import ONE_MINUS_SIGMOID
from hesscli.network.builder import Builder, require_few_ops
from hesscli.network.cells import Activate, blocks, gru_sums, gru_update, lstm_update
from hesscli.network.tensor import ShapeError, Tensor
from hesscli.text import counted

State = list[Tensor]  # the first is the step's output
Step = Callable[[Tensor, State], State]


def _arrays(layer: BoundLayer, gates: int) -> tuple[Indices, Indices, int]:
    """Return the kernel, the recurrent kernel and the count of units."""
    units = len(layer.weight("recurrent_kernel", layer["units"], None))
    kernel = layer.weight("kernel", None, gates * units)
    return kernel, layer.weight("recurrent_kernel", units, gates * units), units


def _activations(builder: Builder, layer: BoundLayer) -> tuple[Activate, Activate]:
    """Return that of the candidate, and that of the gates."""
    return partial(activate, builder, layer), partial(activate, builder, layer, option="recurrent_activation")


def _simple_step(builder: Builder, layer: BoundLayer) -> Step:
    kernel, recurrent, units = _arrays(layer, 1)
    weights = builder.weights(kernel, recurrent, bias=layer.bias(units))
    return lambda x, state: [activate(builder, layer, builder.affine(weights, x, state[0]))]


def _lstm_step(builder: Builder, layer: BoundLayer) -> Step:
    kernel, recurrent, units = _arrays(layer, 4)
    weights = builder.weights(kernel, recurrent, bias=layer.bias(4 * units))
    update = partial(lstm_update, builder, *_activations(builder, layer))
    return lambda x, state: update(builder.affine(weights, x, state[0]), state[1])


def _gru_step(builder: Builder, layer: BoundLayer) -> Step:
    """Return the step h' = z h + (1 - z) candidate. The reset gate scales h before or after its product."""
    kernel, recurrent, units = _arrays(layer, 3)
    squash, gate = _activations(builder, layer)

    def blend(old: Tensor, z: Tensor, candidate: Tensor) -> State:
        keep = gate(z)
        if layer["recurrent_activation"] == "sigmoid":  # 1 - z would lose the digits of a saturated gate
            write = builder.apply(ONE_MINUS_SIGMOID, z)
        else:
            write = builder.scale(keep, -1.0, 1.0)
        return [gru_update(builder, keep, write, old, squash(candidate))]

    if layer["reset_after"]:
        biases = layer.bias(2, 3 * units)
        of_input = builder.weights(kernel, bias=None if biases is None else biases[0])
        of_state = builder.weights(recurrent, bias=None if biases is None else biases[1])

        def reset_after(x: Tensor, state: State) -> State:
            a, b = builder.affine(of_input, x), builder.affine(of_state, state[0])
            return blend(state[0], *gru_sums(builder, gate, a, b, reset_first=False))

        return reset_after

    bias = layer.bias(3 * units)
    of_gates, of_candidate = (
        builder.weights(kernel[:, part], recurrent[:, part], bias=None if bias is None else bias[part])
        for part in (slice(2 * units), slice(2 * units, None))
    )

    def reset_before(x: Tensor, state: State) -> State:
        z, r = blocks(builder, builder.affine(of_gates, x, state[0]), 2)
        return blend(state[0], z, builder.affine(of_candidate, x, builder.multiply(gate(r), state[0])))

    return reset_before


# Each kind's step, and the number of tensors in its state.
_CELLS = {"SimpleRNN": (_simple_step, 1), "GRU": (_gru_step, 1), "LSTM": (_lstm_step, 2)}


Given = Tensor | list[Tensor | None] | None


def _run(
    builder: Builder, layer: BoundLayer, x: Tensor, initial: State, backwards_output: bool = False
) -> State:
    """Return the output and last state. A masked step keeps the state, and repeats or zeroes the output."""
    (make_step, state_count), (length, channels) = _CELLS[layer.kind], x.shape
    step, units = make_step(builder, layer), len(layer.positions["recurrent_kernel"])
    if initial and [part.shape for part in initial] != [(units,)] * state_count:
        raise ShapeError(f"its initial state must be {counted(state_count, 'tensor')} of shape ({units},)")
    output = zeros = builder.constant(np.zeros(units))
    state, outputs = initial or [zeros] * state_count, []
    flat = builder.reshape(x, (length * channels,))
    masks = [] if x.mask is None else _mask_and_complement(builder, x.mask, units)
    # Unrolled, Keras zeroes the masked outputs only afterwards, and on JAX not at all.
    on_jax, unrolled = layer["backend"] == "jax", layer["unroll"]
    zeroes = layer["zero_output_for_mask"] and not (on_jax and unrolled)
    zeroes_later = zeroes and unrolled and layer["return_sequences"]
    for time in reversed(range(length)) if layer["go_backwards"] else range(length):
        before = len(builder.nodes)
        new = step(builder.part(flat, 0, slice(time * channels, (time + 1) * channels)), state)
        if new[0].shape != (units,):
            raise ShapeError("its activation changes the number of units")
        if not masks:
            state, output = new, new[0]
        else:
            on, off = (builder.part(mask, 0, slice(time * units, (time + 1) * units)) for mask in masks)
            select = partial(_select, builder, on, off)
            state = [select(now, old) for now, old in zip(new, state, strict=True)]
            if zeroes and not zeroes_later:
                output = builder.multiply(new[0], on)
            else:  # before the first step that counts, only JAX's loop gives the initial state
                output = select(new[0], output) if initial and (unrolled or not on_jax) else state[0]
        outputs.append(output)
        require_few_ops((len(builder.nodes) - before) * length)  # known from the first step on
    if masks and zeroes_later:  # with the mask in the input's order, even if the steps went backwards
        outputs = [
            builder.multiply(y, on) for y, on in zip(outputs, blocks(builder, masks[0], length), strict=True)
        ]
    if layer["return_sequences"]:
        joined = builder.concatenate(outputs[::-1] if backwards_output else outputs, 0)
        output = builder.reshape(joined, (length, units))
    return [y if unrolled else y.with_logits(None) for y in (output, *state)]


def _mask_and_complement(builder: Builder, mask: Tensor, units: int) -> list[Tensor]:
    """Return ones where a step counts, and ones where it is skipped: each (steps * units,)."""
    live = builder.reshape(builder.broadcast(mask, (mask.shape[0], units)), (mask.shape[0] * units,))
    return [live, builder.fixed(np.logical_not, live)]


def _select(builder: Builder, on: Tensor, off: Tensor, now: Tensor, before: Tensor) -> Tensor:
    return builder.add(builder.multiply(now, on), builder.multiply(before, off))


def _arguments(
    builder: Builder, layer: BoundLayer, inputs: Tensor | list[Tensor], initial_state: Given, mask: Given
) -> tuple[Tensor, State, Tensor | None]:
    """Return the sequence under the mask that the steps obey, the initial state, and the output's mask."""
    x, *initial = listed(inputs)
    require_rank(x, 2)
    initial = initial or [part for part in listed(initial_state) if part is not None]
    given = next(iter(listed(mask)), None)
    own, x = x.mask, with_given_mask(builder, x, given)
    passed_on = own if layer.since(3) and not layer.since(3, 11) else x.mask
    if initial and given is None and layer.since(3):  # Keras 3 finds a mask only on a sole argument
        x = x.masked_by(None)
    return x, initial, passed_on if passes_masks_on(layer) else None


def _states_returned(kind: str, options: Options) -> int:
    return _CELLS[kind][1] if options["return_state"] else 0


def _recurrent_kind(name: str, **own_options: LayerOption) -> Callable[[Lowering], Lowering]:
    return layer_kind(
        name,
        weights=with_bias("kernel", "recurrent_kernel"),
        outputs=lambda options: 1 + _states_returned(name, options),
        ignored=(
            *("dropout", "recurrent_dropout", "seed", "implementation", "use_cudnn"),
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
            "backend": BACKEND,
            "unroll": flag(False),  # without a loop, the last step's own tensor is returned, with its logits
            "stateful": unsupported(
                "a row's result would depend on earlier batches; save it with stateful=False"
            ),
            "time_major": unsupported("the samples must be the first axis"),
            **own_options,
        },
    )


@_recurrent_kind("SimpleRNN")
@_recurrent_kind("LSTM", recurrent_activation=activation("sigmoid"))
@_recurrent_kind("GRU", recurrent_activation=activation("sigmoid"), reset_after=flag(True))
def recurrent(
    builder: Builder,
    layer: BoundLayer,
    inputs: Tensor | list[Tensor],
    initial_state: Given = None,
    mask: Given = None,
) -> State:
    x, initial, output_mask = _arguments(builder, layer, inputs, initial_state, mask)
    output, *state = _run(builder, layer, x, initial)
    output = output.masked_by(output_mask if layer["return_sequences"] else None)
    return [output, *state] if layer["return_state"] else [output]


def _directions(options: Options) -> dict[str, tuple[str, Options]]:
    """Return the kind and the options of the forward and the backward layer."""
    found: dict[str, tuple[str, Options]] = {}
    layers = {"forward": options["layer"], "backward": options["backward_layer"] or options["layer"]}
    for side, inner in layers.items():
        if inner["kind"] not in _CELLS:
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
        for name in named_kind(kind).weights(own)
    ]


def _outputs_of_both(options: Options) -> int:
    states = sum(_states_returned(*direction) for direction in _directions(options).values())
    return (1 if options["merge_mode"] else 2) + states


_MERGES = {"concat": "Concatenate", "sum": "Add", "mul": "Multiply", "ave": "Average"}  # as layer kinds


@layer_kind(
    "Bidirectional",
    weights=_weights_of_both,
    outputs=_outputs_of_both,
    differs_in_training=True,
    options={
        "layer": inner_layer(),
        "backward_layer": inner_layer(None),
        "merge_mode": or_null(choice(*_MERGES)),
    },
)
def bidirectional(
    builder: Builder,
    layer: BoundLayer,
    inputs: Tensor | list[Tensor],
    initial_state: Given = None,
    mask: Given = None,
) -> State:
    x, initial, output_mask = _arguments(builder, layer, inputs, initial_state, mask)
    forward, backward = (layer.within(side).as_kind(*own) for side, own in _directions(layer.options).items())
    if any(forward[option] != backward[option] for option in ("return_sequences", "return_state")):
        raise InputError("its two layers disagree about what they return")
    half = len(initial) // 2
    first, *first_state = _run(builder, forward, x, initial[:half])
    second, *second_state = _run(builder, backward, x, initial[half:], backwards_output=True)
    merged = [first, second]
    if kind := _MERGES.get(layer["merge_mode"]):
        merged = apply_layer(builder, layer.as_kind(kind, {}), [merged], {})
    outputs = [y.masked_by(output_mask if forward["return_sequences"] else None) for y in merged]
    return outputs + first_state + second_state if forward["return_state"] else outputs
