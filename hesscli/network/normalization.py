"""Normalisation by a sample's own statistics along some of its axes."""

from collections.abc import Sequence
from math import prod

from hesscli.network.activations import SQUARE, power
from hesscli.network.builder import Builder
from hesscli.network.compositions import sizes_along
from hesscli.network.tensor import Tensor


def inverse_rms(builder: Builder, x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    """Return (mean x^2 + epsilon)^(-1/2)."""
    total = builder.sum(builder.apply(SQUARE, x), axes)
    return builder.apply(power(-0.5), builder.scale(total, 1 / prod(sizes_along(x, axes)), epsilon))


def centred(builder: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return builder.add(x, builder.scale(builder.sum(x, axes), -1 / prod(sizes_along(x, axes))))


def standardized(builder: Builder, x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    """Return (x - mean) / sqrt(variance + epsilon)."""
    deviations = centred(builder, x, axes)
    return builder.multiply(deviations, inverse_rms(builder, deviations, axes, epsilon))
