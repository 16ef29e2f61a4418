"""Descriptions of figures. They only refer to arrays, so one that is not drawn costs nothing."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from numpy.typing import ArrayLike

from hesscli.arrays import Array


class Axis(NamedTuple):
    label: str
    scale: Literal["linear", "log", "signed-log"] = "linear"
    linear_below: float | None = None  # of a signed-log scale; by default a millionth of the largest value


class Series(NamedTuple):
    """Points that an axis cannot show (not finite, or not positive on a log scale) are left out."""

    label: str  # empty: not in the legend
    x: ArrayLike
    y: ArrayLike
    style: Literal["line", "dashed", "points", "line-points", "area"] = "line"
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
