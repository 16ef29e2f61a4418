"""The report of `approx`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from hesscli.analysis.approximations import RelativeError
from hesscli.analysis.pruning import Pruning
from hesscli.api.approx import ApproxResult
from hesscli.arrays import Array
from hesscli.linalg.eigenpairs import DIGITS, Bounds
from hesscli.report.document import Document, Facts, Note, Part, Section, Table
from hesscli.report.figures import Axis, HeatMap, Plot, Series
from hesscli.report.formats import pick
from hesscli.report.next_steps import next_sections
from hesscli.report.opening import opening, setting_keys, subject, tensor_spans
from hesscli.spelling import flag
from hesscli.text import MISSING, duration, number

_MAX_POINTS = 3000  # more would only cover one another


def document(result: ApproxResult) -> Document:
    sections = [opening(result.setting), Section("Approximations", [*_errors(result), *_figures(result)])]
    if result.damage.cheapest:
        method = "One weight is set to zero."
        if not result.known.all():
            method += " Weights that a sample uses more than once use the approximate diagonal (5.81)."
        sections.append(_pruning("Cheapest to prune: Optimal Brain Damage", result.damage, method))
    if result.surgeon and result.surgeon.cheapest:
        method = (
            "One weight is set to zero, and the inverse moves the others to make up for it. Where that step"
            f" is too long for the prediction to hold, raise {flag('alpha')}."
        )
        sections.append(_pruning("Cheapest to prune: Optimal Brain Surgeon", result.surgeon, method))
    sections += next_sections(result.setting, ["prune"])
    return Document("approx", subject(result.setting), sections, result.verdict)


def json_keys(result: ApproxResult) -> dict[str, Any]:
    matrices = result.matrices
    names = "diagonal diagonal_entries exact_diagonal outer_product kronecker kronecker_to_outer_product"
    errors = {
        name: result.errors.get(name, RelativeError(None))
        for name in (*names.split(), "inverse", "newton_step")
    }
    return {
        **setting_keys(result.setting),
        "errors": {name: {"value": error.value, "bar": error.error_bar} for name, error in errors.items()},
        "kronecker_notes": result.kronecker_notes,
        "definite_damping": pick(result.definite_damping, "low high"),
        "scaled": result.is_scaled,
        "matrices_formed": matrices is not None,
        "alpha": matrices and matrices.alpha,
        "inverse_method": matrices and matrices.inverse_method,
        "inverse_residual": matrices and matrices.inverse_residual,
        "brain_damage": _removal_keys(result.damage),
        "brain_surgeon": result.surgeon and _removal_keys(result.surgeon),
        "brain_damage_together": result.damage.together,
        "brain_surgeon_together": result.surgeon and result.surgeon.together,
        "timings": result.timings,
    }


def _removal_keys(pruning: Pruning) -> list[dict[str, Any]]:
    return [pick(one, "label position weight saliency with_slope actual") for one in pruning.cheapest]


def _errors(result: ApproxResult) -> list[Part]:
    matrices = result.matrices
    is_direct = matrices and matrices.inverse_method == "direct"
    inverse = "Direct inverse" if is_direct else "Sequential inverse (5.89)"
    entries = "its diagonal" if result.known.all() else "dense layers' diagonal"
    lines = [
        ("Diagonal (5.81)", "diagonal", "diagonal", "H"),
        ("", "diagonal_entries", "", entries),
        ("Exact diagonal (5.80)", "exact_diagonal", "exact_diagonal", "H"),
        ("Gauss-Newton (5.84, 5.85)", "outer_product", "outer_product", "H"),
        ("Kronecker product (KFAC)", "kronecker", "kronecker", "H"),
        ("", "kronecker_to_outer_product", "", "Gauss-Newton"),
        (inverse, "inverse", "inverse", "(H + alpha I)^-1"),
        ("", "newton_step", "", "its Newton step"),
    ]
    times = {stage: duration(seconds) for stage, seconds in result.timings.items()}
    rows = [
        (name, times.get(stage, MISSING if name else ""), _error(result.errors[key]), truth)
        for name, key, stage, truth in lines
        if key in result.errors
    ]
    caption = (
        "H is the exact Hessian. Errors are relative, in the Frobenius norm."
        " Gauss-Newton is also called the outer product."
        " The equation numbers are those of Bishop's Pattern Recognition and Machine Learning."
    )
    if result.is_scaled:
        caption += " Errors and alpha are for H with each row and column divided by its input's size."
    table = Table(("Method", "Time", "Error", "Against"), rows, caption, text_columns=(0, 3))
    notes = [Note(text, "muted") for text in result.kronecker_notes]
    damping = ("Damping", _damping(result.definite_damping))
    if matrices is None:
        reason = (
            "The matrices would take too long or not fit in memory. Errors with +/- are estimates from"
            " Hessian-vector products, with 95% error bars. The inverse and Optimal Brain Surgeon are left"
            f" out; {flag('layers')} gives them for a part of the model."
        )
        return [table, *notes, Facts([damping]), Note(reason, "warn")]
    residual = f"inverts Gauss-Newton + alpha I to within {number(matrices.inverse_residual, 1)}"
    facts = [
        ("Exact Hessian", times["hessian"]),
        damping,
        ("Alpha", number(matrices.alpha)),
        ("Inverse", residual),
    ]
    if is_direct:
        facts.append(("", "found directly, since an update for each output of each row would take too long"))
    advice = "The inverse can stand in for the exact one only if the error of its Newton step is small too."
    return [table, *notes, Facts(facts), Note(advice, "muted")]


def _damping(bounds: Bounds) -> str:
    low, high = bounds
    if high == np.inf and not low:
        return "undecided"
    if high - low <= DIGITS * low:
        return f"H + alpha I is positive definite for any alpha above {number(high)}"
    extent = f"from {number(low)} to {number(high)}" if np.isfinite(high) else f"at least {number(low)}"
    return f"the least alpha that makes H + alpha I positive definite is {extent} (estimate)"


def _error(error: RelativeError) -> str:
    if error.value is None:
        return MISSING
    error_bar = f" +/- {number(100 * error.error_bar, 1)}" if error.error_bar else ""
    return f"{number(100 * error.value, 3)}{error_bar}%"


def _figures(result: ApproxResult) -> Iterator[Part]:
    known, matrices = result.known, result.matrices
    if known.any():
        yield _against("Diagonal approximation", result.diagonal[known], result.exact_diagonal[known])
    if matrices is None:
        return
    hessian, outer = matrices.hessian, matrices.outer_product
    yield _against("Gauss-Newton", outer, hessian)
    if matrices.exact_inverse is not None:
        yield _against("Inverse", matrices.inverse, matrices.exact_inverse)
    largest = float(max(np.abs(hessian).max(), np.abs(outer).max()))
    heat_map = partial(HeatMap, spans=tensor_spans(result.layout), largest=largest)
    yield heat_map("Exact Hessian", hessian, caption="Blue is positive and red negative.")
    yield heat_map("Gauss-Newton", outer, caption="On the same log scale as the exact one.")


def _against(name: str, approximation: Array, truth: Array) -> Plot:
    """Return the entries as points, which lie on the line where the approximation is right."""
    chosen = np.random.default_rng(0).choice(truth.size, min(truth.size, _MAX_POINTS), replace=False)
    x, y = truth.flat[chosen], approximation.flat[chosen]
    both = np.sort(np.concatenate([x, y]))
    floor = float(np.abs(both).max()) / 1e4 or None
    series = [Series("entries", x, y, "points"), Series("equal", both[[0, -1]], both[[0, -1]], "dashed")]
    caption = (
        f"{len(chosen):,} of {truth.size:,} entries, drawn at random." if len(chosen) < truth.size else ""
    )
    across, up = (Axis(label, "signed-log", floor) for label in ("exact", "approximate"))
    return Plot(f"{name} against the exact values", across, up, series, caption=caption)


def _pruning(title: str, pruning: Pruning, method: str) -> Section:
    rows = [
        (one.label, *(number(value, 3) for value in (one.weight, one.saliency, one.with_slope, one.actual)))
        for one in pruning.cheapest
    ]
    caption = (
        f"{method} The last three columns are changes in the loss: the saliency assumes a minimum, the"
        " prediction adds the gradient term, and the actual change is measured."
    )
    if len(rows) > 1:
        rows.append((f"All {len(rows):,} at once", MISSING, MISSING, MISSING, number(pruning.together, 3)))
    return Section(title, [Table(("Weight", "Value", "Saliency", "Predicted", "Actual"), rows, caption)])
