"""A matrix of any size as a picture, with its tensors' boundaries and names."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize, SymLogNorm

from hesscli.arrays import Array
from hesscli.report.figures import HeatMap
from hesscli.report.text import number, printable, shortened

_PIXELS = 320
_DECADES = 4
_MOST_LABELS = 36  # along a side


def draw_heat_map(axes: Axes, heat_map: HeatMap) -> None:
    size = len(heat_map.matrix)
    pixels = pooled(heat_map.matrix, _PIXELS)
    is_signed = bool((pixels < 0).any())
    norm, ticks = _colour_scale(
        heat_map.largest or np.abs(pixels[np.isfinite(pixels)]).max(initial=0), is_signed
    )
    colours = "RdBu" if is_signed else "Reds"
    image = axes.imshow(pixels, colours, norm, extent=(0, size, size, 0), interpolation="none")
    bar = axes.figure.colorbar(
        image, shrink=0.7, aspect=28, ticks=ticks, format=lambda value, place: number(value)
    )
    bar.minorticks_off()
    _mark_spans(axes, heat_map.spans)
    if heat_map.mark:
        row, column = heat_map.mark
        axes.scatter(
            column + 0.5, row + 0.5, 320, "none", edgecolors="#0b0f14", linewidths=2, clip_on=False, zorder=4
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


def _colour_scale(largest: float, is_signed: bool) -> tuple[Normalize, Array]:
    """Logarithmic over the top few decades, and linear through zero."""
    largest = largest or 1.0
    powers = 10 ** (np.floor(np.log10(largest)) - np.arange(_DECADES))
    norm = SymLogNorm(powers[-1], vmin=-largest if is_signed else 0, vmax=largest)
    return norm, np.concatenate([powers, [0], -powers if is_signed else []])


def _mark_spans(axes: Axes, spans: Sequence[tuple[str, int]]) -> None:
    edges = np.cumsum([0, *(size for _, size in spans)])
    width = np.clip(6 / len(spans), 0.15, 1)
    for colour, thickness in (("white", 2.6 * width), ("#1c2430", width)):  # shows on light and dark alike
        for draw in (axes.hlines, axes.vlines):
            draw(edges[1:-1], 0, edges[-1], colors=colour, linewidths=thickness)
    axes.spines[:].set_visible(True)
    centres = (edges[:-1] + edges[1:]) / 2
    named: list[int] = []
    for index in np.argsort(
        -np.diff(edges), kind="stable"
    ):  # where names would collide, the larger span wins
        if np.all(np.abs(centres[named] - centres[index]) >= edges[-1] / _MOST_LABELS):
            named.append(index)
    names = [shortened(printable(spans[index][0]), 30) for index in named]
    axes.set_yticks(centres[named], names)
    axes.set_xticks(centres[named], names, rotation=50, ha="right", rotation_mode="anchor")
