"""Small plots made of characters. Series differ by marker as well as by colour."""

from collections.abc import Iterator
from itertools import cycle
from math import ceil, floor
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from rich.text import Text

from hesscli.arrays import Array
from hesscli.report.figures import Axis, AxisScale, Guide, Plot, Series
from hesscli.report.terminal.pen import Pen
from hesscli.text import number

_HEIGHT = 13  # at most
_Y_TICKS = (3, 4, 5)
_SLACK = 1e-9  # so that round-off neither adds nor drops a tick
_GUTTER = 8  # for the labels of the y axis
_TICK_SPACING = 8
_COLOURS = ("cyan", "red", "green", "magenta", "yellow", "blue")

Canvas = dict[tuple[int, int], tuple[str, str]]  # (column, row from the bottom): (character, style)


class _Ruler(NamedTuple):
    """An axis divided into cells, with a tick at every multiple of `step`."""

    scale: AxisScale
    low: float
    high: float
    step: float
    cells: int

    @classmethod
    def of(cls, axis: Axis, values: list[ArrayLike], cells: int, ticks: int) -> "_Ruler":
        scale = AxisScale.of(axis, values)
        shown = scale.shown_positions(values)
        low, high = (shown.min(), shown.max()) if shown.size else (0.0, 0.0)
        if high - low <= 1e-4 * abs(high):  # the labels could not tell the ticks apart
            low, high = low - (abs(high) / 100 or 1), high + (abs(high) / 100 or 1)
        step = scale.step(low, high, ticks)
        if np.array_equal(shown, shown.round()) and high - low >= 1:  # such as ranks or sweeps
            step = max(step, 1)
        ruler = cls(scale, low, high, step, cells)
        return ruler if len(ruler.labels()) > 1 else ruler.ending_on_ticks()

    def ending_on_ticks(self) -> "_Ruler":
        """Return the ruler widened to ticks, with a whole number of cells from tick to tick."""
        first, last = floor(self.low / self.step + _SLACK), ceil(self.high / self.step - _SLACK)
        cells = (self.cells - 1) // (last - first) * (last - first) + 1
        return self._replace(low=first * self.step, high=last * self.step, cells=cells)

    def place(self, values: ArrayLike) -> Array:
        """Return the values' positions in cells, not rounded."""
        return (self.scale.position(values) - self.low) / (self.high - self.low) * (self.cells - 1)

    def labels(self) -> dict[int, str]:
        ticks = np.arange(ceil(self.low / self.step - _SLACK), floor(self.high / self.step + _SLACK) + 1)
        values = self.scale.value(ticks * self.step)
        return {round(cell): number(value, 6) for cell, value in zip(self.place(values), values, strict=True)}


def plot_lines(pen: Pen, plot: Plot) -> Iterator[Text]:
    """Yield the y axis's label, the rows from the top, the x axis and the legend."""
    xs: list[ArrayLike] = [guide.x for guide in plot.guides if guide.x is not None]
    ys: list[ArrayLike] = [guide.y for guide in plot.guides if guide.y is not None]
    ys += [0.0 for series in plot.series if series.style == "area"]
    columns = pen.width - _GUTTER - 4
    across = _Ruler.of(plot.x, xs + [series.x for series in plot.series], columns, columns // _TICK_SPACING)
    ys += [series.y for series in plot.series]
    choices = [_Ruler.of(plot.y, ys, _HEIGHT, ticks).ending_on_ticks() for ticks in _Y_TICKS]
    up = min(choices, key=lambda ruler: (ruler.high - ruler.low) / ruler.cells)
    canvas: Canvas = {}
    legend = []
    for guide in plot.guides:
        legend.append(pen.text(f"{_draw_guide(canvas, guide, across, up)} {guide.label}", "dim"))
    for series, marker, colour in zip(plot.series, cycle(pen.glyphs.markers), cycle(_COLOURS)):
        marker = {"area": pen.glyphs.fills[-1], "dashed": "~"}.get(series.style, marker)
        for cell, glyph in _marks(pen, series, marker, across, up):
            if glyph == marker != "~" or canvas.get(cell, " ")[0] not in pen.glyphs.markers:
                canvas[cell] = glyph, colour  # a thin line never hides a point
        if series.label and np.size(series.x):
            legend.append(Text.assemble((marker, colour), " ", pen.text(series.label)))
    yield pen.text(plot.y.label, "dim")
    yield from _rows(pen, canvas, across, up)
    yield from _x_axis(pen, plot.x, across)
    if legend:
        yield Text("   ").join(legend)


def _draw_guide(canvas: Canvas, guide: Guide, across: _Ruler, up: _Ruler) -> str:
    """Return the character that it is drawn with."""
    if guide.y is not None:
        if np.isfinite(row := up.place(guide.y)):
            canvas |= {(column, round(float(row))): ("-", "dim") for column in range(across.cells)}
        return "-"
    if guide.x is not None and np.isfinite(column := across.place(guide.x)):
        canvas |= {(round(float(column)), row): (":", "dim") for row in range(up.cells)}
    return ":"


def _marks(
    pen: Pen, series: Series, marker: str, across: _Ruler, up: _Ruler
) -> Iterator[tuple[tuple[int, int], str]]:
    x, y = across.place(series.x), up.place(series.y)
    shown = np.flatnonzero(np.isfinite(x + y))
    shown = shown[np.argsort(x[shown], kind="stable")]
    x, y = x[shown], y[shown]
    if not shown.size:
        return
    columns = np.arange(round(x[0]), round(x[-1]) + 1)
    heights = np.interp(columns, x, y)
    if series.style == "area":
        np.maximum.at(heights, np.rint(x).astype(int) - columns[0], y)  # keeps a peak narrower than a column
        yield from _filled(pen.glyphs.fills, columns, heights * up.cells / (up.cells - 1))
        return
    if series.style != "points":
        glyph = pen.glyphs.dot if series.style == "line-points" else marker
        yield from ((cell, glyph) for cell in _cells(columns, heights))
    if series.style in ("points", "line-points"):
        yield from ((cell, marker) for cell in _cells(x, y))


def _cells(x: Array, y: Array) -> set[tuple[int, int]]:
    return set(zip(np.rint(x).astype(int).tolist(), np.rint(y).astype(int).tolist(), strict=True))


def _filled(fills: str, columns: Array, heights: Array) -> Iterator[tuple[tuple[int, int], str]]:
    for column, height in zip(columns.tolist(), heights.tolist(), strict=True):
        for row in range(int(np.ceil(height))):
            yield (column, row), fills[round(min(height - row, 1) * (len(fills) - 1))]


def _rows(pen: Pen, canvas: Canvas, across: _Ruler, up: _Ruler) -> Iterator[Text]:
    labels = up.labels()
    for row in reversed(range(up.cells)):
        stub = f"{labels.get(row, ''):>{_GUTTER}} {pen.glyphs.y_axis[row in labels]}"
        cells = (canvas.get((column, row), " ") for column in range(across.cells))
        yield Text.assemble((stub, "dim"), *cells, no_wrap=True, overflow="crop")


def _x_axis(pen: Pen, axis: Axis, across: _Ruler) -> Iterator[Text]:
    labels = across.labels()
    line = "".join(pen.glyphs.x_axis[column in labels] for column in range(across.cells))
    yield Text(f"{'':{_GUTTER}} {pen.glyphs.x_axis[2]}{line}", "dim")
    written = ""
    for column, label in labels.items():
        start = min(_GUTTER + 2 + column - len(label) // 2, pen.width - len(label))
        if start > len(written):
            written = written.ljust(start) + label
    yield Text(written, "dim")
    yield pen.text(" " * (_GUTTER + 2) + axis.label.center(across.cells).rstrip(), "dim")
