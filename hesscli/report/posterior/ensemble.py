"""Ensemble learning's part of the report: the cost, the layers, and equation 28."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hesscli.api.posterior import PosteriorResult
from hesscli.arrays import Array
from hesscli.ensemble.supervised import WELL_DETERMINED, WeightPosterior
from hesscli.network.layout import Layout
from hesscli.report.document import Cell, Facts, Note, Part, Section, Table
from hesscli.report.figures import Axis, Plot, Series
from hesscli.report.learning import cost_facts, cost_plot, run_cautions, run_keys, units_text
from hesscli.report.text import MISSING, counted, number

_MAX_PLOTTED = 5000
_FAR_FROM_ONE = 2


class _LayerSummary(NamedTuple):
    name: str
    weights: int
    posterior_std: float  # the median
    prior_std: float
    well_determined: int | None
    median_ratio: float


def ensemble_keys(posterior: WeightPosterior, layout: Layout) -> dict[str, Any]:
    ratios, held = posterior.ratios, posterior.conditionally_determined
    return {
        **run_keys(posterior.run),
        "layers": _layers(posterior, layout),
        "well_determined": _count_well_determined(posterior, slice(None)),
        "conditionally_determined": held.sum(),
        "median_ratio": np.median(ratios),
        "well_determined_ratios": [ratios[held].min(), ratios[held].max()] if held.any() else None,
        "ratios": ratios,
        "prior_precision": posterior.prior_precision,
    }


def ensemble_sections(result: PosteriorResult) -> list[Section]:
    posterior = result.ensemble
    if posterior is None:
        unmoved = " So --fit moved nothing." * result.settings.fit
        return [
            Section(
                "Ensemble learning", [Note(f"It does not apply: {result.why_no_ensemble}.{unmoved}", "warn")]
            )
        ]
    facts = Facts([*_choices(result, posterior), *cost_facts(posterior.run)])
    return [
        Section("Ensemble learning", [facts, cost_plot(posterior.run)]),
        Section("Layers", _layer_parts(posterior, result.layout)),
        Section("Variance against curvature", _equation_28(posterior)),
    ]


def count_astray(posterior: WeightPosterior) -> int:
    """The conditionally determined weights for which equation 28 is far from holding."""
    ratios = posterior.ratios[posterior.conditionally_determined]
    return int(np.count_nonzero((ratios > _FAR_FROM_ONE) | (ratios < 1 / _FAR_FROM_ONE)))


def ensemble_cautions(posterior: WeightPosterior) -> Iterator[str]:
    yield from run_cautions(posterior.run)
    if astray := count_astray(posterior):
        weights = counted(astray, "sharply curved weight")
        yield f"For {weights}, variance and exact curvature disagree by a factor over {_FAR_FROM_ONE}."


def _choices(result: PosteriorResult, posterior: WeightPosterior) -> list[tuple[str, Cell]]:
    settings, stds = result.settings, posterior.run.noise_stds
    means = "held at the saved weights; --fit moves them"
    if settings.fit:
        moved, norm = np.linalg.norm([posterior.mean - result.saved_weights, result.saved_weights], axis=1)
        distance = f"moved by {number(moved, 3)} from a norm of {number(norm, 3)}"
        means = f"{distance}; the loss is now {number(result.loss_at_means, 6)}"
    prior = (
        "hierarchical, learned" if settings.alpha is None else f"precision {number(settings.alpha)}, given"
    )
    noise = f"std {number(posterior.run.noise_std)}, {'learned' if settings.beta is None else 'given'}"
    if settings.beta is None and len(stds) > 1:
        noise += f"; from {number(stds.min())} to {number(stds.max())} over {len(stds):,} outputs"
    return [
        ("Means", means),
        ("Prior", prior + "; it replaces the model's penalties" * result.setting.penalties),
        ("Noise", noise),
    ]


def _count_well_determined(posterior: WeightPosterior, span: slice) -> int | None:
    return None if posterior.well_determined is None else int(posterior.well_determined[span].sum())


def _layers(posterior: WeightPosterior, layout: Layout) -> list[_LayerSummary]:
    columns = (np.sqrt(posterior.variance), posterior.prior_precision**-0.5, posterior.ratios)
    layers = []
    for name, span in layout.layer_spans().items():
        std, prior_std, ratio = (float(np.median(column[span])) for column in columns)
        well = _count_well_determined(posterior, span)
        layers.append(_LayerSummary(name, span.stop - span.start, std, prior_std, well, ratio))
    return layers


def _layer_parts(posterior: WeightPosterior, layout: Layout) -> list[Part]:
    off = posterior.run.switched_off
    units = {tensor.layer: tensor.shape[-1] for tensor in layout.tensors}
    rows = [
        (
            layer.name,
            f"{layer.weights:,}",
            number(layer.posterior_std, 3),
            number(layer.prior_std, 3),
            MISSING if layer.well_determined is None else f"{layer.well_determined:,}",
            f"{len(off[layer.name]):,} of {units[layer.name]:,}" if layer.name in off else MISSING,
        )
        for layer in _layers(posterior, layout)
    ]
    caption = (
        "Medians, with the other weights held. A weight is well determined if, with the others free, "
        f"its variance is under 1/{WELL_DETERMINED} of its prior's. "
        "A hidden unit is off if a constant in its place would change nothing."
    )
    table = Table(("Layer", "Weights", "Std", "Prior std", "Well determined", "Units off"), rows, caption)
    lines = [f"{name}: {units_text(found)}" for name, found in off.items() if len(found)]
    listed = [("" if index else "Switched off", line) for index, line in enumerate(lines)]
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
    return values[:: 1 + len(values) // _MAX_PLOTTED]
