"""The spectral density as a table by decade, and as a figure."""

from typing import Any, NamedTuple

import numpy as np

from hesscli.arrays import Array
from hesscli.linalg.stochastic import Density
from hesscli.report.document import Section, Table
from hesscli.report.figures import Axis, Plot, Series
from hesscli.report.text import counted, number

# Below the largest magnitude. Quadrature cannot tell smaller eigenvalues from zero.
_EXACT_DECADES, _ESTIMATED_DECADES = 7, 4


class _Histogram(NamedTuple):
    edges: Array
    shares: Array
    errors: Array


def density_section(density: Density, size: int) -> Section:
    edges, shares, errors = _histogram(density, bins_per_decade=1)
    rows = [
        (
            f"{number(low)} to {number(high)}",
            f"{number(100 * share, 3)}%",
            f"{round(share * size):,}"
            if density.exact
            else f"{_count(share * size)} +/- {_count(error * size)}",
        )
        for low, high, share, error in zip(edges, edges[1:], shares, errors, strict=False)
        if share
    ]
    method = "Counted from all the eigenvalues."
    if not density.exact:
        method = (
            f"Estimated by Lanczos quadrature from {counted(len(density.nodes), 'random vector')}."
            " The 95% error bars leave out the blur of the quadrature, which is greatest near zero."
        )
    return Section(
        "Density", [Table(("Range", "Share", "Eigenvalues"), rows[::-1], method), _plot(density, size)]
    )


def density_keys(density: Density) -> dict[str, Any]:
    return {**_histogram(density, 1)._asdict(), **density._asdict()}


def _count(estimate: float) -> str:
    return f"{estimate:,.0f}" if estimate >= 10 else f"{estimate:.1f}"


def _histogram(density: Density, bins_per_decade: int) -> _Histogram:
    top = np.floor(np.log10(np.abs(density.nodes).max() or 1.0)) + 1
    decades = _EXACT_DECADES if density.exact else _ESTIMATED_DECADES
    upper = np.logspace(top - decades, top, decades * bins_per_decade + 1)
    edges = np.concatenate([-upper[::-1], upper])
    shares, errors = density.shares(edges)
    first, last = np.flatnonzero(shares)[[0, -1]]
    return _Histogram(edges[first : last + 2], shares[first : last + 1], errors[first : last + 1])


def _plot(density: Density, size: int) -> Plot:
    edges, shares, _ = _histogram(density, bins_per_decade=3 if density.exact else 2)
    outline = Series("", np.repeat(edges, 2), np.pad(np.repeat(shares * size, 2), 1), "area")
    across = Axis("eigenvalue", "signed-log", float(np.abs(edges).min()))
    title = "Spectral density" if density.exact else "Spectral density (estimate)"
    up = Axis("eigenvalues in the bin", "signed-log", linear_below=1)
    return Plot(title, across, up, [outline], in_terminal=True)
