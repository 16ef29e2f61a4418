"""The largest graph that is built. A tiny file can ask for any size, so it is checked as it grows."""

from collections.abc import Sequence
from math import prod

from hesscli.arrays import Shape
from hesscli.errors import LimitError
from hesscli.network.builder import Builder, Tensor
from hesscli.network.ops.base import Op

MOST_OPS = 250_000  # an LSTM takes 15 a step
MOST_VALUES = 2**29  # that one sample gives rise to: 4 GiB
MOST_AXES = 8


class BoundedBuilder(Builder):
    ops = 0
    values_per_sample = 0

    def windows(self, x: Tensor, size: Shape, strides: Shape, dilation: Shape) -> Tensor:
        self.ops += prod(size)  # each tap is a slice of its own
        require_few_ops(self.ops)
        return super().windows(x, size, strides, dilation)

    def _emit(self, op: Op | None, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        self.ops += 1
        self.values_per_sample += prod(shape)
        require_few_ops(self.ops)
        if self.values_per_sample > MOST_VALUES:
            raise LimitError(f"one row would need more than {MOST_VALUES:,} values, at shape {shape}")
        if len(shape) > MOST_AXES:
            raise LimitError(f"it needs a value with more than {MOST_AXES} axes")
        return super()._emit(op, inputs, shape)


def require_few_ops(count: int) -> None:
    if count > MOST_OPS:
        raise LimitError(f"unrolled, the model has more than {MOST_OPS:,} ops; use shorter sequences")
