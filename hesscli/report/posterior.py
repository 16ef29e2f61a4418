"""The report of `posterior`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hesscli.api.posterior import PosteriorResult
from hesscli.arrays import Array
from hesscli.ensemble.supervised import WELL_DETERMINED, WeightPosterior
from hesscli.report.document import Document, Fact, Facts, Note, Part, Section, Table, named
from hesscli.report.error_bars import error_bar_sections, prediction_keys, validation_keys
from hesscli.report.figures import Axis, Plot, Series
from hesscli.report.formats import pick
from hesscli.report.laplace import laplace_keys, laplace_section
from hesscli.report.learning import cost_facts, cost_plot, run_keys, units_text, with_cautions
from hesscli.report.opening import opening, penalty_names, setting_keys, subject, tensor_keys
from hesscli.spelling import flag
from hesscli.text import MISSING, number

_MAX_PLOTTED_WEIGHTS = 5000  # more points would only cover one another
_ENSEMBLE = "Ensemble learning (mean-field variational inference)"


def document(result: PosteriorResult) -> Document:
    methods = [[laplace_section(result)], _ensemble_sections(result)]
    first, second = methods if result.leading == "laplace" else methods[::-1]
    sections = [opening(result.setting), *first, *second, *error_bar_sections(result)]
    if result.saved:
        source = "ensemble learning" if result.has_ensembles_variance else "the Laplace approximation"
        text = f"{result.saved}: the model and its data, with the variances of {source}"
        sections.append(Section("Saved", [Facts([("File", text)])]))
    report = Document("posterior", subject(result.setting), sections, result.verdict)
    return with_cautions(report, result.cautions, min(len(result.verdict_cautions), 1))


def json_keys(result: PosteriorResult) -> dict[str, Any]:
    return {
        **setting_keys(result.setting),
        **pick(result, "leading structure costs noise_std"),
        "fit": result.means_moved,
        "loss_at_means": result.loss_at_means,
        "tensors": tensor_keys(result.layout),
        **pick(result, "mean variance"),
        "ensemble": result.ensemble and _ensemble_keys(result.ensemble),
        "why_no_ensemble": result.why_no_ensemble,
        "laplace": result.laplace and laplace_keys(result.laplace),
        "why_no_laplace": result.why_no_laplace,
        "validation": result.validation and validation_keys(result),
        "predictions": result.new_rows and prediction_keys(result.new_rows),
        **pick(result, "unusual_rows cautions saved timings"),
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


def _ensemble_sections(result: PosteriorResult) -> list[Section]:
    posterior = result.ensemble
    if posterior is None:
        unmoved = f" So {flag('fit')} moved nothing." if result.settings.fit else ""
        note = Note(f"Left out: {result.why_no_ensemble}.{unmoved}", "warn" if unmoved else "muted")
        return [Section(_ENSEMBLE, [note])]
    facts = Facts([*_choices(result, posterior), *cost_facts(posterior.run)])
    plot = cost_plot(posterior.run)
    return [
        Section(
            _ENSEMBLE, [facts, plot if result.has_ensembles_variance else plot._replace(in_terminal=False)]
        ),
        Section("Layers", _layer_parts(posterior)),
        Section("Variance against curvature", _variance_against_curvature(posterior)),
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
        f"{prior}; it replaces the model's {left_out}"
        if (left_out := penalty_names(result.setting))
        else prior,
    )
    noise = f"std {number(posterior.run.noise_std)}, {'learned' if settings.beta is None else 'given'}"
    if settings.beta is None and len(stds) > 1:
        noise += f"; from {number(stds.min())} to {number(stds.max())} over {len(stds):,} outputs"
    yield "Noise", noise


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
        "The units that are off can all be replaced by their means at once, which moves the fitted outputs "
        "by less than the noise of one row, in their sum of squares."
    )
    table = Table(("Layer", "Weights", "Std", "Prior std", "Well determined", "Units off"), rows, caption)
    listed = named("Switched off", (f"{name}: {units_text(one)}" for name, one in off.items() if len(one)))
    return [table, Facts(listed)] if listed else [table]


def _variance_against_curvature(posterior: WeightPosterior) -> list[Part]:
    ratios, held = posterior.ratios, posterior.conditionally_determined
    groups = [(name, mask) for name, mask in (("Sharply curved", held), ("Others", ~held)) if mask.any()]
    rows = [
        (name, f"{mask.sum():,}", *(number(value) for value in np.quantile(ratios[mask], [0, 0.5, 1])))
        for name, mask in (("All", np.ones(len(held), bool)), *groups)
    ]
    caption = (
        "Each variance times the exact Hessian's diagonal. It should be 1 "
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
        [*series, Series("Equal", ends, ends, "dashed")],
        caption="A point for each weight. Those whose curvature is negative are left out.",
    )
    return [Table(("Weights", "Count", "Least", "Median", "Most"), rows, caption), plot]


def _thinned(values: Array) -> Array:
    return values[:: 1 + len(values) // _MAX_PLOTTED_WEIGHTS]
