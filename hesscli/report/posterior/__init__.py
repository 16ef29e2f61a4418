"""The report of `posterior`."""

from typing import Any

from hesscli.api.posterior import PosteriorResult
from hesscli.report.document import Document, Facts, Section
from hesscli.report.learning import concluded
from hesscli.report.opening import opening, setting_keys, subject, tensor_keys
from hesscli.report.posterior.ensemble import (
    count_astray,
    ensemble_cautions,
    ensemble_keys,
    ensemble_sections,
)
from hesscli.report.posterior.error_bars import error_bar_sections, prediction_keys
from hesscli.report.posterior.laplace import laplace_cautions, laplace_keys, laplace_section
from hesscli.report.text import counted, number


def document(result: PosteriorResult) -> Document:
    sections = [
        opening(result.setting),
        *ensemble_sections(result),
        laplace_section(result),
        *error_bar_sections(result),
    ]
    if result.saved:
        source = "ensemble learning" if result.ensemble else "the Laplace approximation"
        text = f"{result.saved}: the model and its data, with the variances of {source}"
        sections.append(Section("Saved", [Facts([("File", text)])]))
    report = Document("posterior", subject(result.setting), sections)
    return concluded(report, *_finding(result), _cautions(result))


def json_keys(result: PosteriorResult) -> dict[str, Any]:
    return {
        **setting_keys(result.setting),
        "costs": result.costs,
        "noise_std": result.noise_std,
        "fit": result.settings.fit and result.ensemble is not None,
        "loss_at_means": result.loss_at_means,
        "tensors": tensor_keys(result.layout),
        "mean": result.mean,
        "variance": result.variance,
        "ensemble": result.ensemble and ensemble_keys(result.ensemble, result.layout),
        "why_no_ensemble": result.why_no_ensemble,
        "laplace": result.laplace and laplace_keys(result.laplace, result.layout),
        "why_no_laplace": result.why_no_laplace,
        "predictions": result.new_rows and prediction_keys(result.new_rows),
        "cautions": _cautions(result),
        "saved": result.saved,
        "timings": result.timings,
    }


def _finding(result: PosteriorResult) -> tuple[str, str]:
    weights = counted(result.layout.size, "weight")
    noise = "" if result.noise_std is None else f" The noise std is {number(result.noise_std, 3)}."
    gaussian = result.laplace.gaussian if result.laplace else None
    if ensemble := result.ensemble:
        held = f"With the other weights held, the data fix {ensemble.conditionally_determined.sum():,}."
        if ensemble.well_determined is None:
            why = "Learning did not finish." if gaussian else "No marginal variance is known."
            return "Undecided how many weights are well determined", f"{why} {held}{noise}"
        well = f"{ensemble.well_determined.sum():,} of {weights} well determined"
        if count_astray(ensemble):
            return "Variances in doubt", f"The exact curvature shows {well}.{noise}"
        if gaussian and (ensemble.conditionally_determined & ~ensemble.well_determined).any():
            combinations = (
                f"In all, they constrain {gaussian.effective_weights:,.1f} combinations of weights."
            )
            return well, f"{held} {combinations}{noise}"
        return well, noise.strip()
    if gaussian:
        return f"{gaussian.effective_weights:,.1f} of {weights} effective", f"By Laplace's method.{noise}"
    return "No posterior", "Ensemble learning does not apply."


def _cautions(result: PosteriorResult) -> list[str]:
    left_out = (
        [f"These variances ignore correlations between weights, since {result.why_no_laplace}."]
        if result.why_no_laplace
        else []
    )
    return [
        *left_out,
        *(ensemble_cautions(result.ensemble) if result.ensemble else ()),
        *(laplace_cautions(result.laplace) if result.laplace else ()),
    ]
