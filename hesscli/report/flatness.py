"""Which of several models is the flattest, in words and as JSON keys."""

from typing import Any

from hesscli.analysis.curvature import Curvature
from hesscli.analysis.flatness import Flatness, Measure
from hesscli.api.spectrum import SpectrumResult
from hesscli.engine.operators import MATRICES
from hesscli.report.curvature import bounded
from hesscli.spelling import flag
from hesscli.text import MISSING, Verdict, number

_MEASURES: dict[Measure, str] = {"top": "top eigenvalue", "trace": "trace"}
_WORSE_FIT = 1.5  # times the lowest loss. A model is often flattest before it has learned anything.


def flatness_verdict(result: SpectrumResult, flatness: Flatness) -> Verdict:
    if not flatness.rankings:
        reason = "The models differ in their loss or in their rows."
        if len({row.setting.weight_decay.rate for row in result.checkpoints}) > 1:
            reason = (
                "The models differ in their weight decay, which adds curvature of its own;"
                f" {flag('weight_decay', 0)} compares them without it."
            )
        return Verdict("Not compared", reason, "warn")
    names, title = _names(result), MATRICES[result.matrix].title
    is_pair, sentences = len(names) == 2, list[str]()
    for measure, ranking in flatness.rankings.items():
        first, second = (ranking.tied if len(ranking.tied) > 1 else ranking.order)[:2]
        low, high = (_value(result.checkpoints[place].curvature, measure) for place in (first, second))
        subject = f"Its {_MEASURES[measure]}" if sentences else f"The {title}'s {_MEASURES[measure]}"
        if ranking.flattest is not None:
            finding = f"is {'lower' if is_pair else 'lowest'} in {names[first]}: {low}, against {high}"
            finding += "" if is_pair else f" in {names[second]}"
        else:
            finding = f"does not separate {names[first]} from {names[second]}: {low} and {high}"
        sentences.append(f"{subject} {finding}.")
    is_found = any(ranking.flattest is not None for ranking in flatness.rankings.values())
    if is_found and result.matrix != "scale-free":
        sentences.append(
            "Rescaling units changes these figures without changing any prediction;"
            f" {flag('matrix', 'scale-free')} is not affected."
        )
    if is_found and any(row.setting.penalties for row in result.checkpoints):
        sentences.append("The figures include the curvature of each model's own penalties.")
    if flatness.flattest is None:
        return Verdict(
            "The measures disagree" if is_found else "No difference shown", " ".join(sentences), "warn"
        )
    by = [
        _MEASURES[measure] for measure, ranking in flatness.rankings.items() if ranking.flattest is not None
    ]
    claim = "is flatter" if is_pair else "is the flattest"
    if result.matrix == "empirical-fisher":
        claim = f"has the {'smaller' if is_pair else 'smallest'} gradients"
        sentences.append("This matrix is no curvature, so it does not tell which is flatter.")
    headline = f"{names[flatness.flattest]} {claim}, by {' and '.join(by)}"
    losses = [row.setting.loss or 0.0 for row in result.checkpoints]
    own, best = losses[flatness.flattest], min(losses)
    if not own > _WORSE_FIT * best > 0:
        return Verdict(headline, " ".join(sentences))
    fit = (
        f"But it fits worse, with a loss of {number(own)} against {number(best)} in"
        f" {names[losses.index(best)]}, so flatter need not be better."
    )
    return Verdict(headline, " ".join([fit, *sentences]), "warn")


def flatness_keys(result: SpectrumResult, flatness: Flatness) -> dict[str, Any]:
    verdict = flatness_verdict(result, flatness)
    lowest = {measure: ranking.tied for measure, ranking in flatness.rankings.items()}
    return {
        "flattest": flatness.flattest,
        **{f"lowest_{measure}": lowest.get(measure) for measure in _MEASURES},
        "sentence": f"{verdict.headline}. {verdict.detail}",
    }


def trace_text(curvature: Curvature) -> str:
    if curvature.trace is None:
        return MISSING
    error = curvature.trace_error
    return f"{number(curvature.trace, 3)} +/- {number(error, 2)}" if error else number(curvature.trace)


def _value(curvature: Curvature, measure: Measure) -> str:
    if measure == "top":
        return bounded(curvature.largest)
    return "less than its error bar" if curvature.trace is None else trace_text(curvature)


def _names(result: SpectrumResult) -> list[str]:
    paths = [row.setting.path for row in result.checkpoints]
    return [
        path if path and paths.count(path) == 1 else f"model {n}" for n, path in enumerate(paths, start=1)
    ]
