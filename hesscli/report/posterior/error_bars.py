"""Error bars, on the fitted rows and on new ones."""

from typing import Any

import numpy as np

from hesscli.api.error_bars import ErrorBars, Predictions
from hesscli.api.posterior import PosteriorResult
from hesscli.report.document import Note, Part, Section, Table
from hesscli.report.figures import Axis, Plot, Series
from hesscli.report.text import MISSING, counted, number, percent

_METHODS = {"laplace": "Laplace", "gauss-newton": "Laplace (Gauss-Newton)", "ensemble": "Ensemble"}
_MAX_LINES = 60
_MIN_FOR_A_BAND = 20
_MAX_PLOTTED = 2000


def prediction_keys(predictions: Predictions) -> list[dict[str, Any]]:
    return [bars._asdict() for bars in predictions.error_bars]


def error_bar_sections(result: PosteriorResult) -> list[Section]:
    own, new = result.own_rows, result.new_rows
    sections = [Section("Error bars", [_summary(own, result), _plot(own)])] if own.error_bars else []
    return sections + ([Section("Predictions", [*_listing(new), _plot(new)])] if new else [])


def _summary(own: Predictions, result: PosteriorResult) -> Table:
    several = len({bars.output for bars in own.error_bars}) > 1
    rows = [
        (
            _METHODS[bars.method] + f", {bars.output}" * several,
            number(float(np.median(bars.weight_std)), 3),
            number(float(bars.weight_std.max()), 3),
            number(float(np.median(bars.std)), 3) if bars.output in own.targets else MISSING,
            _coverage(bars, own),
        )
        for bars in own.error_bars
    ]
    tried, total = len(own.inputs[0]), result.setting.samples or 0
    where = f"{tried:,} of the " * (tried < total) + counted(total, "fitted row")
    caption = f"The output's standard deviation on {where}, due to the weights."
    caption += " With the noise, 95% of Gaussian errors lie within 2 std." * bool(own.targets)
    return Table(("Method", "Median", "Largest", "With noise", "Within 2 std"), rows, caption)


def _coverage(bars: ErrorBars, own: Predictions) -> str:
    if bars.output not in own.targets:
        return MISSING
    return percent(float(np.mean(np.abs(own.targets[bars.output] - bars.mean) <= 2 * bars.std)))


def _listing(new: Predictions) -> list[Part]:
    """A table for each output, from the first method that has it."""
    parts: list[Part] = []
    for bars in {bars.output: bars for bars in reversed(new.error_bars)}.values():
        count, width = bars.mean.shape
        rows = [
            (
                f"{row + 1:,}",
                f"{bars.output}[{column}]",
                number(bars.mean[row, column], 6),
                number(bars.std[row, column], 3),
                number(bars.weight_std[row, column], 3),
            )
            for row, column in (divmod(line, width) for line in range(min(count * width, _MAX_LINES)))
        ]
        caption = f"Method: {_METHODS[bars.method]}. Std includes the noise of a regression."
        table = Table(("Row", "Output", "Prediction", "Std", "From weights"), rows, caption, (1,))
        rest = Note(f"--json has all {count * width:,} values.", "muted")
        parts[:0] = [table, rest] if count * width > len(rows) else [table]
    return parts


def _plot(predictions: Predictions) -> Plot:
    """The first output's first value: against the input if that is one number, and otherwise in order."""
    first = predictions.error_bars[0]
    shown = [bars for bars in predictions.error_bars if bars.output == first.output]
    inputs, count = predictions.inputs, len(first.mean)
    has_axis = len(inputs) == 1 and inputs[0].size == count
    order = np.argsort(inputs[0].ravel() if has_axis else first.mean[:, 0])[:: 1 + count // _MAX_PLOTTED]
    x = inputs[0].ravel()[order] if has_axis else np.arange(1, len(order) + 1)
    series = [
        Series(
            _METHODS[bars.method],
            x,
            bars.mean[order, 0],
            "line" if count >= _MIN_FOR_A_BAND else "points",
            2 * bars.std[order, 0],
        )
        for bars in shown
    ]
    if first.output in predictions.targets:
        series.append(Series("Targets", x, predictions.targets[first.output][order, 0], "points"))
    return Plot(
        "Predictions +/- 2 std",
        Axis("input" if has_axis else "rows, in order of prediction"),
        Axis(f"{first.output}[0]"),
        series,
        caption="Where the two methods agree, their bands lie on one another." if len(shown) > 1 else "",
    )
