"""One step of the gated recurrent cells, from the weighted sums. Gates are runs of the last axis."""

from collections.abc import Callable

from hesscli.network.builder import Builder
from hesscli.network.tensor import ShapeError, Tensor

Activate = Callable[[Tensor], Tensor]


def blocks(builder: Builder, x: Tensor, count: int) -> list[Tensor]:
    width, rest = divmod(x.shape[-1], count)
    if rest:
        raise ShapeError(f"{x.shape[-1]} units do not make {count} gates")
    return [builder.part(x, -1, slice(k * width, (k + 1) * width)) for k in range(count)]


def lstm_update(
    builder: Builder, squash: Activate, gate: Activate, sums: Tensor, cell: Tensor
) -> list[Tensor]:
    """Return the output and the cell, from the sums of the gates i, f, g and o."""
    write, keep, candidate, read = blocks(builder, sums, 4)
    cell = builder.add(builder.multiply(gate(keep), cell), builder.multiply(gate(write), squash(candidate)))
    return [builder.multiply(gate(read), squash(cell)), cell]


def gru_sums(
    builder: Builder, gate: Activate, of_input: Tensor, of_state: Tensor, reset_first: bool
) -> tuple[Tensor, Tensor]:
    """Return the sums of the update gate and of the candidate, whose state's term the reset gate scales."""
    split = of_input.shape[-1] // 3 * 2
    gates = builder.add(*(builder.part(x, -1, slice(split)) for x in (of_input, of_state)))
    update, reset = blocks(builder, gates, 2)[:: -1 if reset_first else 1]
    own, carried = (builder.part(x, -1, slice(split, None)) for x in (of_input, of_state))
    return update, builder.add(own, builder.multiply(gate(reset), carried))


def gru_update(builder: Builder, keep: Tensor, write: Tensor, old: Tensor, candidate: Tensor) -> Tensor:
    """Return z h + (1 - z) candidate, given z and 1 - z."""
    return builder.add(builder.multiply(keep, old), builder.multiply(write, candidate))
