"""Descriptions of figures, and where values fall along their axes, for the terminal and the page alike.

They only refer to arrays, so a figure that is not drawn costs nothing.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hesscli.arrays import Array

Style = Literal["line", "dashed", "points", "line-points", "area"]

_SIGNED_DECADES = 6  # as many as the terminal's rows can tell apart on each side of zero


class Axis(NamedTuple):
    label: str
    scale: Literal["linear", "log", "signed-log"] = "linear"
    linear_below: float | None = None  # of a signed-log scale; by default a millionth of the largest value


class Series(NamedTuple):
    """Points that an axis cannot show (not finite, or not positive on a log scale) are left out."""

    label: str  # empty: not in the legend
    x: ArrayLike
    y: ArrayLike
    style: Style = "line"
    error: ArrayLike | None = None  # y +/- error: bars on points, and a band around a line
    colour_by: ArrayLike | None = None  # a number for each point, on the page only


class Guide(NamedTuple):
    """A straight line across a plot, such as a tolerance. Give one of x and y."""

    label: str
    x: float | None = None
    y: float | None = None


class Plot(NamedTuple):
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    guides: Sequence[Guide] = ()
    caption: str = ""
    in_terminal: bool = False


class Bars(NamedTuple):
    """Horizontal bars, on the page only: for each label, one bar of each group."""

    title: str
    axis: Axis
    labels: Sequence[str]
    groups: Sequence[tuple[str, ArrayLike]]
    caption: str = ""


class HeatMap(NamedTuple):
    """A square matrix on a log scale, signed if it has negative entries. On the page only.

    Any size will do: a pixel shows the largest entry that it covers.
    """

    title: str
    matrix: Array
    spans: Sequence[tuple[str, int]]  # the name and size of each run of rows and columns
    mark: tuple[int, int] | None = None  # the row and column of an entry to ring
    caption: str = ""
    largest: float | None = None  # the end of the colour scale, to share it between maps


Figure = Plot | Bars | HeatMap


class AxisScale(NamedTuple):
    kind: str
    linear_below: float  # a power of ten

    @classmethod
    def of(cls, axis: Axis, values: Iterable[ArrayLike]) -> "AxisScale":
        sizes = np.abs(np.concatenate([[0.0], *map(np.ravel, values)]))
        threshold = axis.linear_below or sizes[np.isfinite(sizes)].max() / 10**_SIGNED_DECADES or 1.0
        return cls(axis.scale, 10 ** np.floor(np.log10(threshold)))

    def position(self, values: ArrayLike) -> Array:
        """Return the positions, in decades on the log scales. What cannot be shown is NaN."""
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
        """Return a round distance that cuts the range into at most `most`: whole decades on a log scale."""
        finest = (high - low) / most
        if self.kind != "linear":
            return np.ceil(finest)
        power = 10 ** np.floor(np.log10(finest))
        return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= finest)
