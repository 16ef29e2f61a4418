"""What the report of `posterior` says of error bars: on the fitted rows, on held-out rows and on new ones."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hesscli.analysis.readout import LOGIT_DRAWS
from hesscli.analysis.validation import FOLDS, OutputScore, Validation
from hesscli.api.error_bars import ErrorBars, Predictions
from hesscli.api.posterior import UNUSUAL, PosteriorResult
from hesscli.report.document import Cell, Facts, Note, Part, Section, Table
from hesscli.report.figures import Axis, Plot, Series, Style
from hesscli.report.formats import pick
from hesscli.report.opening import held_out_facts
from hesscli.spelling import flag
from hesscli.text import MISSING, counted, number

_METHODS = {"laplace": "Laplace", "gauss-newton": "Laplace (Gauss-Newton)", "ensemble": "Ensemble"}
_MAX_LINES = 60  # about a screen
_MAX_PLOTTED_ROWS = 2000  # more points would only cover one another
_MIN_FOR_A_POINT = 5  # targets in a bin of the reliability diagram: fewer are all chance
_MIN_FOR_A_BAND = 20  # rows: fewer make no curve


def prediction_keys(new: Predictions) -> list[dict[str, Any]]:
    names = "method output mean weight_std std output_mean output_std probabilities probability_std"
    return [pick(bars, f"{names} draws unscaled") for bars in new.error_bars]


def validation_keys(result: PosteriorResult) -> dict[str, Any]:
    """Return them with the first classifier's calibration error, and the first regression's coverage."""
    found, source = result.validation, result.held_out
    assert found and source
    outputs = [_score_keys(score) for score in found.outputs]
    first = {
        name: next((keys[name] for keys in outputs if keys[name] is not None), None)
        for name in ("ece", "plain_ece", "coverage", "plain_coverage")
    }
    rows = {"rows": found.rows, "given_rows": source.rows, "repeated_rows": source.repeated_rows}
    return {**rows, **pick(found, "nll plain_nll gain_error"), **first, "outputs": outputs}


def _score_keys(score: OutputScore) -> dict[str, Any]:
    keys: dict[str, Any] = {"output": score.output}
    for prefix, one in (("", score.tuned), ("plain_", score.plain)):
        own = {**pick(one, "nll ece coverage"), "reliability": pick(one, "claimed found counts")}
        keys |= {prefix + name: value for name, value in own.items()}
    return keys


def error_bar_sections(result: PosteriorResult) -> Iterator[Section]:
    own, new = result.own_rows, result.new_rows
    if own.error_bars:
        parts = [_spread_table(own, result), _prediction_plot(own)]
        if result.laplace and not (result.validation or result.laplace.likelihood.unnormalised):
            advice = f"{flag('validate', 'FILE')} tunes and checks them"
            parts.append(Note(f"No held-out rows have checked these error bars: {advice}.", "muted"))
        yield Section("Error bars", parts)
    if (found := result.validation) and (source := result.held_out):
        sample = f"a sample of {found.rows:,} of " if found.rows < source.rows else ""
        facts = Facts(held_out_facts(source, "Rows", sample))
        yield Section("Held-out rows", [facts, *_validation_parts(found)])
    if new:
        tables = [part for bars in new.leading for part in _prediction_parts(bars, result)]
        yield Section("Predictions", [*tables, _prediction_plot(new)])


def _spread_table(own: Predictions, result: PosteriorResult) -> Part:
    several = len({bars.output for bars in own.error_bars}) > 1
    has_noise = any(bars.targets is not None for bars in own.error_bars)
    rows = [
        (
            _METHODS[bars.method] + (f", {bars.output}" if several else ""),
            "logits" if _is_in_logits(bars) else "output",
            number(float(np.median(bars.output_std)), 3),
            number(float(bars.output_std.max()), 3),
            MISSING if bars.targets is None else number(float(np.median(bars.std)), 3),
            MISSING if bars.targets is None else f"{bars.coverage:.1%}",
        )[: 6 if has_noise else 4]
        for bars in own.error_bars
    ]
    tried, total = len(own.error_bars[0].mean), result.setting.samples or 0
    where = (f"{tried:,} of the " if tried < total else "") + counted(total, "fitted row")
    caption = f"The standard deviation due to the weights, on {where}. It usually grows away from the data."
    if has_noise:
        caption += " With the noise, 95% of Gaussian errors lie within 2 std."
    headings = ("Method", "Of", "Median", "Largest", "With noise", "Within 2 std")[: len(rows[0])]
    return Table(headings, rows, caption + _qualifications(own.error_bars), (0, 1))


def _is_in_logits(bars: ErrorBars) -> bool:
    return bars.has_logits or bars.probabilities is not None


def _qualifications(shown: Sequence[ErrorBars]) -> str:
    draws = next((bars.draws for bars in shown if bars.draws), None)
    text = f" Laplace's are estimates, from {draws} draws of the weights." if draws else ""
    if any(bars.unscaled for bars in shown):
        text += " These are in the targets' own units, with their scaling undone."
    return text


def _validation_parts(found: Validation) -> list[Part]:
    several = len(found.outputs) > 1
    columns = [
        (heading, name)
        for heading, name in (("Calibration error", "ece"), ("Within 1 std", "coverage"))
        if any(getattr(score.tuned, name) is not None for score in found.outputs)
    ]
    rows = [
        (
            method + (f", {score.output}" if several else ""),
            number(one.nll),
            *(MISSING if (share := getattr(one, name)) is None else f"{share:.1%}" for _, name in columns),
        )
        for score in found.outputs
        for method, one in (("Laplace, tuned", score.tuned), ("Plain network", score.plain))
    ]
    caption = (
        f"Each of {min(FOLDS, found.rows)} random folds is predicted with what the others tuned."
        f" NLL is a target's negative log likelihood; the gain is"
        f" {number(found.plain_nll - found.nll, 3)} +/- {number(found.gain_error, 2)} (95%)."
    )
    if any(name == "coverage" for _, name in columns):
        caption += " The plain network's noise is that of its training errors."
    table = Table(("Predictions", "NLL", *(heading for heading, _ in columns)), rows, caption)
    return [table, *map(_reliability_diagram, found.outputs)]


def _reliability_diagram(score: OutputScore) -> Plot:
    is_classifier = score.tuned.ece is not None
    series = []
    for label, one in (("Laplace, tuned", score.tuned), ("Plain network", score.plain)):
        claimed, found, counts = (
            x[one.counts >= _MIN_FOR_A_POINT] for x in (one.claimed, one.found, one.counts)
        )
        series.append(Series(label, claimed, found, "points", np.sqrt(claimed * (1 - claimed) / counts)))
    ends = np.array([min(np.min(one.x, initial=0.9) for one in series), 1])
    return Plot(
        f"Reliability of {score.output}",
        Axis("confidence" if is_classifier else "probability of the central interval"),
        Axis("accuracy" if is_classifier else "share of the targets within it"),
        [*series, Series("Calibrated", ends, ends, "dashed")],
        caption="Below the line, predictions are too confident. A bar is one standard error."
        + (
            f" A point is a tenth of the range, if that holds {_MIN_FOR_A_POINT} targets."
            if is_classifier
            else ""
        ),
    )


def _prediction_parts(bars: ErrorBars, result: PosteriorResult) -> list[Part]:
    """Return one output's table: a line for each value, or for the likeliest of exclusive classes."""
    probabilities, (count, width) = bars.probabilities, bars.mean.shape
    is_choice = _is_choice(bars)
    total = count if is_choice else count * width
    places = [divmod(line, width) for line in range(min(total, _MAX_LINES))]
    if probabilities is None or bars.probability_std is None:
        headings, columns = ["Prediction", "Std", "From weights"], [bars.mean, bars.std, bars.weight_std]
        caption = "Std includes the noise of a regression."
    else:
        places = list(enumerate(probabilities[:_MAX_LINES].argmax(1))) if is_choice else places
        headings, columns = ["Probability", "Std"], [probabilities, bars.probability_std]
        caption = "The probability is " + (
            "moderated by the spread." if result.validation else "the network's own."
        )
    if _is_in_logits(bars) and bars.method != "ensemble":
        caption += "" if bars.draws else f" Its std is an estimate, from {LOGIT_DRAWS} draws of the logits."
        if bars.output_std.shape == bars.mean.shape:
            headings, columns = [*headings, "Logit std"], [*columns, bars.output_std]
    names = result.setting.classes.get(bars.output, ())
    rows: list[list[Cell]] = [
        [
            f"{row + 1:,}",
            (names[column] if names else str(column)) if is_choice else _value_name(bars, column),
            *(number(values[row, column], 3 if place else 6) for place, values in enumerate(columns)),
        ]
        for row, column in places
    ]
    caption = f"Method: {_METHODS[bars.method]}. {caption}{_qualifications([bars])}"
    if is_choice and result.new_rows and len(result.new_rows.leading) > 1:
        caption = f"Output: {bars.output}. {caption}"
    if (unusual := result.unusual_rows) is not None and any(row in unusual for row, _ in places):
        headings.append("")
        caption += f" An unusual row's largest spread is over {UNUSUAL} times that of the known rows."
        for cells, (row, _) in zip(rows, places, strict=True):
            cells.append(Note("unusual", "warn") if row in unusual else "")
    table = Table(("Row", "Likeliest class" if is_choice else "Output", *headings), rows, caption, (1,))
    rest = Note(f"{flag('json')} has all {count * width:,} values.", "muted")
    return [table, rest] if count * width > len(rows) else [table]


def _value_name(bars: ErrorBars, column: int) -> str:
    index = [*map(int, np.unravel_index(column, bars.shape))]
    return bars.output if bars.mean.shape[1] == 1 else f"{bars.output}{index}"


def _is_choice(bars: ErrorBars) -> bool:
    """Return whether a row's values are the probabilities of exclusive classes."""
    probabilities = bars.probabilities
    return probabilities is not None and bars.mean.shape[1] > 1 and np.allclose(probabilities.sum(1), 1)


def _prediction_plot(predictions: Predictions) -> Plot:
    """Return the first output's first value, or its likeliest class's logit.

    It is against the input if that is one number. Else many rows are sorted, and a few keep their numbers.
    """
    first = predictions.error_bars[0]
    shown = [bars for bars in predictions.error_bars if bars.output == first.output]
    in_logits = first.probabilities is not None
    curves = [(one.output_mean, one.output_std) if in_logits else (one.mean, one.std) for one in shown]
    inputs, count = predictions.scalar_input, len(first.mean)
    columns, name = np.zeros(count, int), _value_name(first, 0)
    if inputs is None and _is_choice(first) and first.output_mean.shape == first.mean.shape:
        columns, name = first.output_mean.argmax(1), "the likeliest class"
    order, is_band = np.arange(count), count >= _MIN_FOR_A_BAND
    if is_band:
        keys = curves[0][0][order, columns] if inputs is None else inputs
        order = np.argsort(keys)[:: 1 + count // _MAX_PLOTTED_ROWS]
    x = np.arange(1, len(order) + 1) if inputs is None else inputs[order]
    style: Style = "line" if is_band else "points"
    places = order, columns[order]
    series = [
        Series(_METHODS[one.method], x, mean[places], style, 2 * std[places])
        for one, (mean, std) in zip(shown, curves, strict=True)
    ]
    if first.targets is not None:
        series.append(Series("Targets", x, first.targets[places], "points"))
    return Plot(
        "Predictions +/- 2 std",
        Axis("input" if inputs is not None else "rows, in order of prediction" if is_band else "row"),
        Axis(f"{'logit of ' if in_logits else ''}{name}"),
        series,
        caption="Where the two methods agree, their bands lie on one another." if len(shown) > 1 else "",
    )
