"""Figures as SVG images, drawn by Matplotlib."""

import warnings
from base64 import b64encode
from io import BytesIO
from itertools import cycle
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis as DrawnAxis
from matplotlib.figure import Figure as Sheet
from matplotlib.ticker import FixedLocator, MaxNLocator, NullFormatter
from numpy.typing import ArrayLike

from hesscli.arrays import Array
from hesscli.report.figures import Axis, Bars, Figure, HeatMap, Plot, Series
from hesscli.report.page.heat_map import draw_heat_map
from hesscli.report.scales import Scale
from hesscli.report.text import number, printable, shortened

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


def as_data_url(figure: Figure) -> str:
    """Inside an `img` element, an SVG can neither run a script nor fetch anything."""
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
                draw_heat_map(axes, figure)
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
        look: dict[str, Any] = {
            "color": _GREY,
            "linestyle": dashes,
            "linewidth": 1,
            "label": _legend_entry(guide.label),
        }
        if guide.x is not None:
            axes.axvline(guide.x, **look)
        if guide.y is not None:
            axes.axhline(guide.y, **look)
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
    scale = Scale.of(axis, values)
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
        drawn.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    drawn.set_major_formatter(lambda value, place: number(value, 6))
    drawn.set_minor_formatter(NullFormatter())
    drawn.set_label_text(printable(axis.label))


def _signed_ticks(scale: Scale, shown: Array) -> Array:
    """Evenly spaced through zero, where Matplotlib's own would collide."""
    low, high = shown.min(initial=0) - 1, shown.max(initial=0) + 1
    step = scale.step(low, high, 11)
    return scale.value(np.arange(low // step, high // step + 1) * step)


def _showable(values: ArrayLike, scale: str) -> Array:
    values = np.asarray(values, float)
    return np.where(np.isfinite(values) & ((values > 0) | (scale != "log")), values, np.nan)


def _legend_entry(label: str) -> str:
    """Matplotlib hides an entry that starts with an underscore, as a layer's name may."""
    return f" {shortened(printable(label), 48)}" if label else ""


def _add_legend(axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    if handles:
        columns = max(1, 100 // (8 + max(map(len, labels))))
        axes.figure.legend(handles, labels, loc="outside upper right", ncols=columns, handletextpad=0.3)
