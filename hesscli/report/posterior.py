"""The report of `posterior`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hesscli.analysis.laplace import Gaussian, Laplace
from hesscli.api.error_bars import Predictions
from hesscli.api.posterior import PosteriorResult
from hesscli.arrays import Array
from hesscli.ensemble.supervised import WELL_DETERMINED, WeightPosterior
from hesscli.report.document import Document, Fact, Facts, Note, Part, Section, Table, named
from hesscli.report.figures import Axis, Plot, Series, Style
from hesscli.report.formats import pick
from hesscli.report.learning import cost_facts, cost_plot, run_keys, units_text, with_cautions
from hesscli.report.opening import opening, setting_keys, subject, tensor_keys
from hesscli.spelling import flag
from hesscli.text import MISSING, counted, number

_MAX_PLOTTED_WEIGHTS, _MAX_PLOTTED_ROWS = 5000, 2000  # more points would only cover one another
_ALPHA_SOURCES = {
    "given": "given",
    "evidence": "learned",
    "stationary": "that which makes these weights a minimum; the evidence has no peak",
}
_METHODS = {"laplace": "Laplace", "gauss-newton": "Laplace (Gauss-Newton)", "ensemble": "Ensemble"}
_OWN_UNITS = " These are in the targets' own units, with their scaling undone."
_MAX_LINES = 60  # about a screen
_MIN_FOR_A_BAND = 20  # rows: fewer make no curve


def document(result: PosteriorResult) -> Document:
    sections = [
        opening(result.setting),
        *_ensemble_sections(result),
        Section("Laplace approximation", list(_laplace_parts(result))),
        *_error_bar_sections(result),
    ]
    if result.saved:
        source = "ensemble learning" if result.ensemble else "the Laplace approximation"
        text = f"{result.saved}: the model and its data, with the variances of {source}"
        sections.append(Section("Saved", [Facts([("File", text)])]))
    report = Document("posterior", subject(result.setting), sections, result.verdict)
    return with_cautions(report, result.cautions)


def json_keys(result: PosteriorResult) -> dict[str, Any]:
    new = result.new_rows and result.new_rows.error_bars
    return {
        **setting_keys(result.setting),
        **pick(result, "costs noise_std"),
        "fit": result.means_moved,
        "loss_at_means": result.loss_at_means,
        "tensors": tensor_keys(result.layout),
        **pick(result, "mean variance"),
        "ensemble": result.ensemble and _ensemble_keys(result.ensemble),
        "why_no_ensemble": result.why_no_ensemble,
        "laplace": result.laplace and _laplace_keys(result.laplace),
        "why_no_laplace": result.why_no_laplace,
        "predictions": new and [pick(one, "method output mean weight_std std unscaled") for one in new],
        **pick(result, "cautions saved timings"),
    }


def _ensemble_keys(posterior: WeightPosterior) -> dict[str, Any]:
    ratios, held, well = posterior.ratios, posterior.conditionally_determined, posterior.well_determined
    layer_names = "name weights posterior_std prior_std well_determined median_ratio"
    return {
        **run_keys(posterior.run),
        "layers": [pick(layer, layer_names) for layer in posterior.layers],
        "well_determined": None if well is None else well.sum(),
        "conditionally_determined": held.sum(),
        "median_ratio": np.median(ratios),
        "well_determined_ratios": [ratios[held].min(), ratios[held].max()] if held.any() else None,
        **pick(posterior, "ratios prior_precision"),
    }


def _laplace_keys(laplace: Laplace) -> dict[str, Any]:
    return {
        **_gaussian_keys(laplace.exact),
        "undefined": laplace.undefined,
        "negative_eigenvalues": laplace.negative,
        "smallest_eigenvalue": laplace.eigenvalues[0],
        "largest_eigenvalue": laplace.eigenvalues[-1],
        "unnormalised_losses": laplace.likelihood.unnormalised,
        "gauss_newton": laplace.gauss_newton and _gaussian_keys(laplace.gauss_newton),
    }


def _gaussian_keys(gaussian: Gaussian | None) -> dict[str, Any]:
    names = "alpha alpha_source beta log_evidence effective_weights gradient_norm newton_gain variance"
    if gaussian is None:
        return dict.fromkeys([*names.split(), "layers"])
    layers = [pick(layer, "name weights posterior_std effective_weights") for layer in gaussian.layers]
    return {**pick(gaussian, names), "layers": layers}


def _ensemble_sections(result: PosteriorResult) -> list[Section]:
    posterior = result.ensemble
    if posterior is None:
        unmoved = f" So {flag('fit')} moved nothing." if result.settings.fit else ""
        note = Note(f"It does not apply: {result.why_no_ensemble}.{unmoved}", "warn")
        return [Section("Ensemble learning", [note])]
    facts = Facts([*_choices(result, posterior), *cost_facts(posterior.run)])
    return [
        Section("Ensemble learning", [facts, cost_plot(posterior.run)]),
        Section("Layers", _layer_parts(posterior)),
        Section("Variance against curvature", _equation_28(posterior)),
    ]


def _choices(result: PosteriorResult, posterior: WeightPosterior) -> Iterator[Fact]:
    settings, stds = result.settings, posterior.run.noise_stds
    if settings.fit:
        moved, norm = np.linalg.norm([posterior.mean - result.saved_weights, result.saved_weights], axis=1)
        distance = f"moved by {number(moved, 3)} from a norm of {number(norm, 3)}"
        yield "Means", f"{distance}; the loss is now {number(result.loss_at_means, 6)}"
    else:
        yield "Means", f"held at the saved weights; {flag('fit')} moves them"
    prior = f"precision {number(settings.alpha)}, given" if settings.alpha else "hierarchical, learned"
    yield (
        "Prior",
        f"{prior}; it replaces the model's {left_out}" if (left_out := _penalties(result)) else prior,
    )
    noise = f"std {number(posterior.run.noise_std)}, {'learned' if settings.beta is None else 'given'}"
    if settings.beta is None and len(stds) > 1:
        noise += f"; from {number(stds.min())} to {number(stds.max())} over {len(stds):,} outputs"
    yield "Noise", noise


def _penalties(result: PosteriorResult) -> str:
    """Return the names of the parts of the loss that the prior stands in for."""
    parts = {"penalties": result.setting.penalties, "weight decay": result.setting.weight_decay.rate}
    return " and ".join(name for name, is_present in parts.items() if is_present)


def _layer_parts(posterior: WeightPosterior) -> list[Part]:
    off = posterior.run.switched_off
    units = {tensor.layer: tensor.shape[-1] for tensor in posterior.layout.tensors}
    rows = [
        (
            layer.name,
            f"{layer.weights:,}",
            number(layer.posterior_std, 3),
            number(layer.prior_std, 3),
            MISSING if layer.well_determined is None else f"{layer.well_determined:,}",
            f"{len(off[layer.name]):,} of {units[layer.name]:,}" if layer.name in off else MISSING,
        )
        for layer in posterior.layers
    ]
    caption = (
        "Medians, with the other weights held. A weight is well determined if, with the others free, "
        f"its variance is under 1/{WELL_DETERMINED} of its prior's. "
        "A hidden unit is off if a constant in its place would change nothing."
    )
    table = Table(("Layer", "Weights", "Std", "Prior std", "Well determined", "Units off"), rows, caption)
    listed = named("Switched off", (f"{name}: {units_text(one)}" for name, one in off.items() if len(one)))
    return [table, Facts(listed)] if listed else [table]


def _equation_28(posterior: WeightPosterior) -> list[Part]:
    ratios, held = posterior.ratios, posterior.conditionally_determined
    groups = [(name, mask) for name, mask in (("Sharply curved", held), ("Others", ~held)) if mask.any()]
    rows = [
        (name, f"{mask.sum():,}", *(number(value) for value in np.quantile(ratios[mask], [0, 0.5, 1])))
        for name, mask in (("All", np.ones(len(held), bool)), *groups)
    ]
    caption = (
        "Each variance times the exact Hessian's diagonal. By the method's equation 28 it is 1 "
        "where the curvature is steady across the posterior, as it is for sharply curved weights: "
        f"those with over {WELL_DETERMINED} times their prior's curvature."
    )
    series = [
        Series(name, _thinned(posterior.curvature[mask]), _thinned(1 / posterior.variance[mask]), "points")
        for name, mask in groups
    ]
    ends = np.array([posterior.variance.max(), posterior.variance.min()]) ** -1
    plot = Plot(
        "Learned precision against the exact diagonal",
        Axis("exact curvature, prior included", "log"),
        Axis("1 / variance", "log"),
        [*series, Series("Equation 28", ends, ends, "dashed")],
        caption="A point for each weight. Those whose curvature is negative are left out.",
    )
    return [Table(("Weights", "Count", "Least", "Median", "Most"), rows, caption), plot]


def _thinned(values: Array) -> Array:
    return values[:: 1 + len(values) // _MAX_PLOTTED_WEIGHTS]


def _laplace_parts(result: PosteriorResult) -> Iterator[Part]:
    laplace = result.laplace
    if laplace is None:
        yield Note(f"Left out: {result.why_no_laplace}.", "warn")
        return
    facts = list(_hessian_facts(result, laplace))
    if laplace.undefined:
        yield Facts([*facts, ("Log evidence", Note(f"undefined: {laplace.undefined}", "warn"))])
        facts = []
    if laplace.gauss_newton:
        yield Note(f"With the {laplace.stand_in} in its place:")
    if gaussian := laplace.gaussian:
        yield Facts([*facts, *_gaussian_facts(laplace, gaussian, result.settings.beta)])
        rows = [
            (name, f"{size:,}", number(std, 3), f"{gamma:,.2f}") for name, size, std, gamma in gaussian.layers
        ]
        caption = "The median marginal standard deviation, which allows for correlations between weights."
        yield Table(("Layer", "Weights", "Std", "Effective"), rows, caption)


def _hessian_facts(result: PosteriorResult, laplace: Laplace) -> Iterator[Fact]:
    error = "half the sum of squared errors" if laplace.likelihood.observations else "the summed loss"
    where = "fitted means" if result.means_moved else "saved weights"
    penalties = f", without the {left_out}" if (left_out := _penalties(result)) else ""
    yield "Hessian", f"of {error}, at the {where}{penalties}"
    span = f"from {number(laplace.eigenvalues[0])} to {number(laplace.eigenvalues[-1])}"
    if laplace.negative:
        yield "Eigenvalues", Note(f"{span}; {laplace.negative:,} negative, none of them zeroed", "warn")
    else:
        yield "Eigenvalues", f"{span}; none negative beyond round-off"


def _gaussian_facts(laplace: Laplace, gaussian: Gaussian, given_beta: float | None) -> Iterator[Fact]:
    likelihood = laplace.likelihood
    constant = ", up to a constant" if likelihood.unnormalised else ""
    yield "Log evidence", f"{gaussian.log_evidence:,.2f}{constant}"
    yield "Effective", f"{gaussian.effective_weights:,.2f} of {counted(len(laplace.eigenvalues), 'weight')}"
    yield "Alpha", f"{number(gaussian.alpha)}, {_ALPHA_SOURCES[gaussian.alpha_source]}"
    if likelihood.observations or given_beta:
        beta = f"{number(given_beta)}, given" if given_beta else f"{number(gaussian.beta)}, learned"
        yield "Beta", beta + (f" (noise std {number(laplace.noise_std)})" if laplace.noise_std else "")
    elif likelihood.relative_precisions:
        stds = ", ".join(number(precision**-0.5) for precision in likelihood.relative_precisions.values())
        yield "Noise std", f"{stds}, from the errors of each regression output"
    gradient = f"norm {number(gaussian.gradient_norm)} with the prior"
    gain = f"a Newton step gains {number(gaussian.newton_gain, 3)} nats"
    yield "Gradient", Note(f"{gradient}; {gain}", "plain" if gaussian.is_at_minimum else "warn")


def _error_bar_sections(result: PosteriorResult) -> Iterator[Section]:
    own, new = result.own_rows, result.new_rows
    if own.error_bars:
        yield Section("Error bars", [_coverage_table(own, result), _prediction_plot(own)])
    if new:
        yield Section("Predictions", [*_prediction_tables(new), _prediction_plot(new)])


def _coverage_table(own: Predictions, result: PosteriorResult) -> Table:
    several = len({bars.output for bars in own.error_bars}) > 1
    rows = [
        (
            _METHODS[bars.method] + (f", {bars.output}" if several else ""),
            number(float(np.median(bars.weight_std)), 3),
            number(float(bars.weight_std.max()), 3),
            MISSING if bars.targets is None else number(float(np.median(bars.std)), 3),
            MISSING if bars.targets is None else f"{bars.coverage:.1%}",
        )
        for bars in own.error_bars
    ]
    tried, total = len(own.error_bars[0].mean), result.setting.samples or 0
    where = (f"{tried:,} of the " if tried < total else "") + counted(total, "fitted row")
    caption = f"The output's standard deviation on {where}, due to the weights."
    if any(bars.targets is not None for bars in own.error_bars):
        caption += " With the noise, 95% of Gaussian errors lie within 2 std."
    if any(bars.unscaled for bars in own.error_bars):
        caption += _OWN_UNITS
    return Table(("Method", "Median", "Largest", "With noise", "Within 2 std"), rows, caption)


def _prediction_tables(new: Predictions) -> list[Part]:
    """Return a table for each output, from the first method that has it."""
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
        caption += _OWN_UNITS if bars.unscaled else ""
        table = Table(("Row", "Output", "Prediction", "Std", "From weights"), rows, caption, (1,))
        rest = Note(f"{flag('json')} has all {count * width:,} values.", "muted")
        parts[:0] = [table, rest] if count * width > len(rows) else [table]
    return parts


def _prediction_plot(predictions: Predictions) -> Plot:
    """Return the first output's first value: against the input if that is one number, or else in order."""
    first = predictions.error_bars[0]
    shown = [bars for bars in predictions.error_bars if bars.output == first.output]
    inputs, count = predictions.scalar_input, len(first.mean)
    order = np.argsort(first.mean[:, 0] if inputs is None else inputs)[:: 1 + count // _MAX_PLOTTED_ROWS]
    x = np.arange(1, len(order) + 1) if inputs is None else inputs[order]
    style: Style = "line" if count >= _MIN_FOR_A_BAND else "points"
    series = [
        Series(_METHODS[one.method], x, one.mean[order, 0], style, 2 * one.std[order, 0]) for one in shown
    ]
    if first.targets is not None:
        series.append(Series("Targets", x, first.targets[order, 0], "points"))
    return Plot(
        "Predictions +/- 2 std",
        Axis("rows, in order of prediction" if inputs is None else "input"),
        Axis(f"{first.output}[0]"),
        series,
        caption="Where the two methods agree, their bands lie on one another." if len(shown) > 1 else "",
    )
