"""A matrix of any size as a picture, with its tensors' boundaries and names."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import SymLogNorm

from hesscli.arrays import Array
from hesscli.report.figures import HeatMap
from hesscli.report.text import number, printable, shortened

_PIXELS = 320
_SHARED_DECADES, _MAX_DECADES = 4, 7
_MAX_LABELS = 36  # along a side


def draw_heat_map(axes: Axes, heat_map: HeatMap) -> None:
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
    """At most (most, most): each tile's entry of largest size, with its sign. Reads a strip at a time."""
    edges = np.linspace(0, len(matrix), min(most, len(matrix)) + 1).round().astype(int)
    rows = []
    for top, bottom in pairwise(edges):
        high = np.maximum.reduceat(matrix[top:bottom].max(0), edges[:-1])
        low = np.minimum.reduceat(matrix[top:bottom].min(0), edges[:-1])
        rows.append(np.where(high >= -low, high, low))
    return np.array(rows, float)


def _colour_range(pixels: Array, shared_end: float | None) -> tuple[float, Array]:
    """The scale's end, and its powers of ten down to the median entry, below which it is linear."""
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
