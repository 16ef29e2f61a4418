"""The order of the weights, defined once: names to slices, and positions to labels."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from math import prod

import numpy as np

from hesscli.arrays import Array, Shape, short_repr


@dataclass(frozen=True)
class WeightTensor:
    layer: str
    name: str
    shape: Shape
    start: int
    qualified: bool = False  # whether the name begins with the layer's, as torch's `fc.weight` does

    @property
    def label(self) -> str:
        return self.name if self.qualified else f"{self.layer}/{self.name}"

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.size)

    def of(self, flat: Array) -> Array:
        """Return this tensor's part of (..., W), in its own shape."""
        return flat[..., self.span].reshape((*flat.shape[:-1], *self.shape))


@short_repr
@dataclass(frozen=True)
class Layout:
    """Tensors end to end, each flattened in C order."""

    tensors: tuple[WeightTensor, ...]

    @classmethod
    def of(cls, tensors: Iterable[tuple[str, str, Shape]], qualified: bool = False) -> "Layout":
        """Return the layout of (layer, name, shape), in the order given."""
        placed: list[WeightTensor] = []
        for layer, name, shape in tensors:
            placed.append(WeightTensor(layer, name, shape, placed[-1].span.stop if placed else 0, qualified))
        return cls(tuple(placed))

    @property
    def qualified(self) -> bool:
        """Whether the tensors have torch's names and shapes, and not Keras's."""
        return any(tensor.qualified for tensor in self.tensors)

    @property
    def size(self) -> int:
        return self.tensors[-1].span.stop if self.tensors else 0

    def layer_spans(self) -> dict[str, slice]:
        spans: dict[str, slice] = {}
        for tensor in self.tensors:
            spans[tensor.layer] = slice(spans.get(tensor.layer, tensor.span).start, tensor.span.stop)
        return spans

    def tensor_at(self, position: int) -> WeightTensor:
        return self.tensors[bisect_right(self.tensors, position, key=lambda tensor: tensor.start) - 1]

    def label(self, position: int) -> str:
        """Return a weight's name, such as `dense_1/kernel[3,0]`."""
        tensor = self.tensor_at(position)
        index = np.unravel_index(position - tensor.start, tensor.shape)
        return f"{tensor.label}[{','.join(map(str, index))}]"

    def labels(self) -> list[str]:
        return [
            f"{tensor.label}[{','.join(index)}]"
            for tensor in self.tensors
            for index in product(*([*map(str, range(size))] for size in tensor.shape))
        ]
