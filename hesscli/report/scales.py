"""Where values fall along an axis, and its ticks: shared by terminal plots and the page's."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hesscli.arrays import Array
from hesscli.report.figures import Axis

_SIGNED_DECADES = 6


class Scale(NamedTuple):
    kind: str
    linear_below: float  # a power of ten

    @classmethod
    def of(cls, axis: Axis, values: Iterable[ArrayLike]) -> "Scale":
        sizes = np.abs(np.concatenate([[0.0], *map(np.ravel, values)]))
        threshold = axis.linear_below or sizes[np.isfinite(sizes)].max() / 10**_SIGNED_DECADES or 1.0
        return cls(axis.scale, 10 ** np.floor(np.log10(threshold)))

    def position(self, values: ArrayLike) -> Array:
        """In decades on the log scales. What cannot be shown is NaN."""
        values = np.asarray(values, float)
        values = np.where(np.isfinite(values), values, np.nan)
        if self.kind == "log":
            return np.log10(np.where(values > 0, values, np.nan))
        if self.kind == "signed-log":
            ratio = np.abs(values) / self.linear_below
            return np.sign(values) * (np.minimum(ratio, 1) + np.log10(np.maximum(ratio, 1)))
        return values

    def shown_positions(self, values: Iterable[ArrayLike]) -> Array:
        positions = self.position(np.concatenate([[], *map(np.ravel, values)]))
        return positions[np.isfinite(positions)]

    def value(self, positions: ArrayLike) -> Array:
        positions = np.asarray(positions, float)
        if self.kind == "log":
            return 10**positions
        if self.kind == "signed-log":
            return np.clip(positions, -1, 1) * 10 ** np.maximum(np.abs(positions) - 1, 0) * self.linear_below
        return positions

    def step(self, low: float, high: float, most: int) -> float:
        """A round distance that cuts the range into at most `most` pieces: whole decades on a log scale."""
        finest = (high - low) / most
        if self.kind != "linear":
            return np.ceil(finest)
        power = 10 ** np.floor(np.log10(finest))
        return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= finest)
