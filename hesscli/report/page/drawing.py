"""Figures as SVG images, drawn by Matplotlib."""

import warnings
from base64 import b64encode
from collections.abc import Sequence
from io import BytesIO
from itertools import cycle, pairwise

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis as DrawnAxis
from matplotlib.colors import SymLogNorm
from matplotlib.figure import Figure as Sheet
from matplotlib.ticker import FixedLocator, LogLocator, MaxNLocator, NullFormatter
from numpy.typing import ArrayLike

from hesscli.arrays import Array
from hesscli.report.figures import Axis, AxisScale, Bars, Figure, HeatMap, Plot, Series
from hesscli.text import number, printable, shortened

_WIDTH = 8.6  # inches
_COLOURS = ("#1f6fc5", "#d5492b", "#2a9461", "#9356b8", "#d79a12", "#4aa8c0")
_GREY = "#5b6675"
_MAX_AS_VECTORS = 1500  # more points become pixels, to keep the page small
_STYLE = {
    "text.parse_math": False,  # a dollar sign in a name is a dollar sign
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "svg.hashsalt": "hesscli",  # the same result gives the same page
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.axisbelow": True,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "grid.color": "#e6eaf0",
    "legend.frameon": False,
}
_PIXELS = 320  # along a heat map's side: about two of the screen's each
_SHARED_DECADES, _MAX_DECADES = 4, 7
_MAX_LABELS = 36  # along a side


def as_data_url(figure: Figure) -> str:
    """Return the figure as an SVG's URL. In an `img` element, that can neither run a script nor fetch."""
    image = BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        sheet = Sheet((_WIDTH, 3.7), layout="constrained")
        axes = sheet.add_subplot()
        match figure:
            case Plot():
                _draw_plot(axes, figure)
            case Bars():
                sheet.set_figheight(1.1 + len(figure.labels) * (0.1 + 0.16 * len(figure.groups)))
                _draw_bars(axes, figure)
            case HeatMap():
                sheet.set_layout_engine("none")  # or long names would shrink the matrix
                sheet.set_figheight(7.2)
                _draw_heat_map(axes, figure)
        bounds = "tight" if isinstance(figure, HeatMap) else None
        sheet.savefig(image, format="svg", dpi=150, bbox_inches=bounds, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{b64encode(image.getvalue()).decode()}"


def _draw_plot(axes: Axes, plot: Plot) -> None:
    _set_scale(axes, axes.xaxis, plot.x, [series.x for series in plot.series])
    _set_scale(axes, axes.yaxis, plot.y, [series.y for series in plot.series])
    points = sum(np.size(series.x) for series in plot.series if series.style == "points")
    for series, colour in zip(plot.series, cycle(_COLOURS)):
        if np.size(series.x):
            _draw_series(axes, series, colour, points)
    for guide, dashes in zip(plot.guides, cycle(("--", ":", "-."))):
        for draw, at in ((axes.axvline, guide.x), (axes.axhline, guide.y)):
            if at is not None:
                draw(at, color=_GREY, linestyle=dashes, linewidth=1, label=_legend_entry(guide.label))
    axes.grid()
    _add_legend(axes)


def _draw_series(axes: Axes, series: Series, colour: str, points: int) -> None:
    x, y = _showable(series.x, axes.get_xscale()), _showable(series.y, axes.get_yscale())
    label, as_pixels = _legend_entry(series.label), points > _MAX_AS_VECTORS
    if series.style == "points":
        if series.error is not None:
            axes.errorbar(x, y, series.error, fmt="none", ecolor=colour, alpha=0.45, rasterized=as_pixels)
        shade = colour if series.colour_by is None else series.colour_by
        size = np.clip(300 / np.sqrt(points), 8, 34)
        axes.scatter(x, y, size, shade, linewidths=0, label=label, rasterized=as_pixels, zorder=3)
        return
    dashes, marker = "--" if series.style == "dashed" else "-", "o" if series.style == "line-points" else ""
    axes.plot(x, y, linestyle=dashes, marker=marker, markersize=4, color=colour, label=label)
    if series.style == "area":
        axes.fill_between(x, y, color=colour, alpha=0.25, linewidth=0)
    if series.error is not None:
        spread = np.asarray(series.error)
        axes.fill_between(x, y - spread, y + spread, color=colour, alpha=0.2, linewidth=0)


def _draw_bars(axes: Axes, bars: Bars) -> None:
    _set_scale(axes, axes.xaxis, bars.axis, [values for _, values in bars.groups])
    places, height = np.arange(len(bars.labels)), 0.75 / len(bars.groups)
    for index, ((label, values), colour) in enumerate(zip(bars.groups, cycle(_COLOURS))):
        offset = (index - (len(bars.groups) - 1) / 2) * height
        lengths = _showable(values, axes.get_xscale())
        axes.barh(places + offset, lengths, height, color=colour, label=_legend_entry(label))
    axes.set_yticks(places, [shortened(printable(label), 40) for label in bars.labels])
    axes.set_ylim(len(places) - 0.5, -0.5)
    axes.grid(axis="x")
    _add_legend(axes)


def _set_scale(axes: Axes, drawn: DrawnAxis, axis: Axis, values: list[ArrayLike]) -> None:
    scale = AxisScale.of(axis, values)
    shown = scale.shown_positions(values)
    set_scale = axes.set_xscale if drawn is axes.xaxis else axes.set_yscale
    if axis.scale == "log" and shown.size:
        set_scale("log")
    elif axis.scale == "signed-log":
        set_scale("symlog", linthresh=scale.linear_below)
        drawn.set_major_locator(FixedLocator(_signed_ticks(scale, shown).tolist()))
    elif np.array_equal(shown, shown.round()):
        drawn.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if axis.scale != "linear" and shown.size and np.ptp(shown) < 1.5:  # too few powers of ten to read by
        is_wide = axis.scale == "log" and np.ptp(shown) > 0.8  # even steps would crowd at its top
        drawn.set_major_locator(
            LogLocator(subs=(1, 2, 5)) if is_wide else MaxNLocator(6, steps=[1, 2, 5, 10])
        )
    drawn.set_major_formatter(lambda value, place: number(value, 6))
    drawn.set_minor_formatter(NullFormatter())
    drawn.set_label_text(printable(axis.label))


def _signed_ticks(scale: AxisScale, shown: Array) -> Array:
    """Return ticks evenly spaced through zero, where Matplotlib's own would collide."""
    low, high = shown.min(initial=0) - 1, shown.max(initial=0) + 1
    step = scale.step(low, high, 11)
    return scale.value(np.arange(low // step, high // step + 1) * step)


def _showable(values: ArrayLike, scale: str) -> Array:
    values = np.asarray(values, float)
    return np.where(np.isfinite(values) & ((values > 0) | (scale != "log")), values, np.nan)


def _legend_entry(label: str) -> str:
    """Return the label after a space: Matplotlib hides one that starts with _, as a layer's name may."""
    return f" {shortened(printable(label), 48)}" if label else ""


def _add_legend(axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    if handles:
        columns = max(1, 100 // (8 + max(map(len, labels))))
        axes.figure.legend(handles, labels, loc="outside upper right", ncols=columns, handletextpad=0.3)


def _draw_heat_map(axes: Axes, heat_map: HeatMap) -> None:
    size = len(heat_map.matrix)
    pixels = pooled(heat_map.matrix, _PIXELS)
    largest, powers = _colour_range(pixels, heat_map.largest)
    if (pixels < 0).any():
        colours, lowest, ticks = "RdBu", -largest, [*powers, 0, *-powers]
    else:
        colours, lowest, ticks = "Blues", 0, [*powers, 0]
    norm = SymLogNorm(powers[-1], vmin=lowest, vmax=largest)
    image = axes.imshow(pixels, colours, norm, extent=(0, size, size, 0), interpolation="none")
    bar = axes.figure.colorbar(
        image, shrink=0.7, aspect=28, ticks=ticks, format=lambda value, _: number(value)
    )
    bar.minorticks_off()
    _mark_spans(axes, heat_map.spans)
    if heat_map.mark:
        row, column = np.add(heat_map.mark, 0.5)
        for colour, width in (("white", 5), ("#e8431a", 2.5)):
            axes.scatter(
                column, row, 320, "none", edgecolors=colour, linewidths=width, clip_on=False, zorder=4
            )


def pooled(matrix: Array, most: int) -> Array:
    """Return each tile's entry of largest magnitude, at most (most, most). It reads a strip at a time."""
    edges = np.linspace(0, len(matrix), min(most, len(matrix)) + 1).round().astype(int)
    rows = []
    for top, bottom in pairwise(edges):
        high = np.maximum.reduceat(matrix[top:bottom].max(0), edges[:-1])
        low = np.minimum.reduceat(matrix[top:bottom].min(0), edges[:-1])
        rows.append(np.where(high >= -low, high, low))
    return np.array(rows, float)


def _colour_range(pixels: Array, shared_end: float | None) -> tuple[float, Array]:
    """Return the scale's end, and its powers of ten down to the median entry, below which it is linear."""
    sizes = np.abs(pixels[np.isfinite(pixels) & (pixels != 0)])
    largest = shared_end or sizes.max(initial=0) or 1.0
    top, decades = np.floor(np.log10(largest)), _SHARED_DECADES
    if sizes.size and not shared_end:
        decades = int(np.clip(top - np.floor(np.log10(np.median(sizes))) + 1, 2, _MAX_DECADES))
    return largest, 10 ** (top - np.arange(decades))


def _mark_spans(axes: Axes, spans: Sequence[tuple[str, int]]) -> None:
    edges = np.cumsum([0, *(size for _, size in spans)])
    width = min(6 / len(spans), 1)
    for colour, thickness in (("white", 2.6 * width), ("#1c2430", width)):  # shows on light and dark alike
        for draw in (axes.hlines, axes.vlines):
            draw(edges[1:-1], 0, edges[-1], colors=colour, linewidths=thickness)
    axes.spines[:].set_visible(True)
    centres = (edges[:-1] + edges[1:]) / 2
    named: list[int] = []
    largest_first = np.argsort(-np.diff(edges), kind="stable")  # which wins where names would collide
    for index in largest_first:
        if np.all(np.abs(centres[named] - centres[index]) >= edges[-1] / _MAX_LABELS):
            named.append(index)
    names = [shortened(printable(spans[index][0]), 30) for index in named]
    axes.set_yticks(centres[named], names)
    axes.set_xticks(centres[named], names, rotation=50, ha="right", rotation_mode="anchor")
