"""A `Curvature` as text, figures and JSON keys. A number that is only bounded is shown as its bounds."""

from collections.abc import Iterator
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from math import isfinite
from typing import Any

import numpy as np

from hesscli.analysis.curvature import Curvature
from hesscli.analysis.layers import Layers
from hesscli.analysis.verdict import NOT_STATIONARY, Kind
from hesscli.api.problem import Setting
from hesscli.linalg.eigenpairs import Bounds
from hesscli.report.document import Fact, Facts, Note, Part, Section
from hesscli.report.figures import Axis, Plot, Series
from hesscli.report.formats import pick
from hesscli.report.next_steps import decisions
from hesscli.spelling import flag
from hesscli.text import MISSING, Tone, Verdict, number

_AT_EACH_END = 5
_TONES: dict[Kind, Tone] = {"minimum": "good", "saddle": "bad"}  # any other is a warning


def bounded(bounds: Bounds | None, digits: int = 4) -> str:
    if bounds is None:
        return MISSING
    if not isfinite(bounds.high):
        return f">= {_outwards(bounds.low, ROUND_FLOOR)}"
    if not isfinite(bounds.low):
        return f"<= {_outwards(bounds.high, ROUND_CEILING)}"
    if bounds.high - bounds.low <= abs(bounds.high) / 10**digits:
        return number(bounds.low, digits)
    return f"{_outwards(bounds.low, ROUND_FLOOR)} to {_outwards(bounds.high, ROUND_CEILING)}"


def _outwards(bound: float, rounding: str) -> str:
    """Return the bound rounded away from the truth, so that the printed interval still holds it."""
    return number(float(Context(3, rounding).create_decimal(bound)))


def eigenvalue_section(curvature: Curvature, *last: Part) -> Section:
    parts: list[Part] = [Facts([*_ends(curvature), *curvature_facts(curvature)])]
    if not curvature.converged:
        parts.append(
            Note("The search did not converge: the true extremes may lie beyond those shown.", "warn")
        )
    return Section("Eigenvalues", [*parts, _plot(curvature), *last])


def curvature_facts(curvature: Curvature) -> Iterator[Fact]:
    """Yield the signs, trace, condition number and ceiling on the learning rate."""
    signs, step = curvature.signs, curvature.stable_step
    if signs.exact:
        counts = f"{signs.negative:,} negative, {signs.zero:,} zero, {signs.positive:,} positive"
    else:
        counts = (
            f"at least {signs.negative:,} negative and {signs.positive:,} positive, of {curvature.size:,}"
        )
    condition = bounded(curvature.condition) if curvature.condition else "none: every eigenvalue is zero"
    if curvature.condition and signs.zero and not isfinite(curvature.condition.high):
        condition += ": the smallest eigenvalues are lost in round-off"
    elif curvature.condition and signs.zero:
        condition += f" over the non-zero eigenvalues (rank {curvature.size - signs.zero:,})"
    yield "Signs", counts
    if curvature.trace is not None:
        error_bar = f" +/- {number(curvature.trace_error, 2)} (estimate)" if curvature.trace_error else ""
        yield "Trace", number(curvature.trace) + error_bar
    elif curvature.trace_error:
        reason = f"its error bar, {number(curvature.trace_error, 2)}, exceeds it"
        yield "Trace", Note(f"left out: {reason}; more {flag('probes')} narrow that", "muted")
    yield "Condition", condition
    if step:
        yield "Rate ceiling", f"{number(step)}: full-batch gradient descent is unstable here above it"
        yield "", Note("not a safe rate: training can diverge well below it", "muted")


def curvature_verdict(curvature: Curvature, layers: Layers, setting: Setting) -> Verdict | None:
    """Return what kind of point this is, how sharp, and where.

    Training by SGD ends at no stationary point, so there the sharpness is the news and comes first.
    """
    if curvature.verdict is None:
        return None
    kind, headline, detail = curvature.verdict
    detail, tone = detail[:1].upper() + detail[1:], _TONES.get(kind, "warn")
    if not curvature.largest.low > curvature.zero_tolerance:
        return Verdict(headline, detail, tone)
    sharpness = f"The sharpness (top eigenvalue) is {_sharpness(curvature, layers, setting)}"
    dead = [f"{found.sentence} The figures describe the rest."] if (found := setting.dead_units) else []
    if headline != NOT_STATIONARY:
        return Verdict(headline, " ".join([f"{detail} {sharpness}.", *dead]), tone)
    sentences = [
        *dead,
        curvature.verdict.sentence,
        "SGD and Adam rarely stop at a stationary point, and these figures do not assume one.",
    ]
    is_sound = not setting.advice and setting.data_source != "synthetic"
    if is_sound:
        *others, last = (f"`{name}`" for name in decisions(setting))
        sentences.append(f"Next, try {', '.join(others)} or {last}.")
    is_plain = is_sound and curvature.converged and not dead
    return Verdict(sharpness, " ".join(sentences), "plain" if is_plain else "warn")


def _sharpness(curvature: Curvature, layers: Layers, setting: Setting) -> str:
    """Return the top eigenvalue, with what it was measured on and the layer that has most of it."""
    text = bounded(curvature.largest)
    if setting.layers is not None:
        text += " in the chosen layers"
    if setting.data_source == "synthetic":
        text += " on made-up rows"
    if layers.is_spread:
        return f"{text}, spread over several layers"
    return f"{text}, greatest in layer {layers.sharpest.name}" if layers.sharpest else text


def curvature_keys(curvature: Curvature) -> dict[str, Any]:
    return {
        "verdict": curvature.verdict and curvature.verdict.kind,
        "verdict_sentence": curvature.verdict and curvature.verdict.sentence,
        **pick(curvature, "converged trace trace_error"),
        "smallest": pick(curvature.smallest, "low high"),
        "largest": pick(curvature.largest, "low high"),
        "condition": curvature.condition and pick(curvature.condition, "low high"),
        "signs": pick(curvature.signs, "negative zero positive exact"),
        **pick(curvature, "zero_tolerance stable_step"),
    }


def _ends(curvature: Curvature) -> Iterator[Fact]:
    values, split = curvature.without_round_off(curvature.eigenvalues), curvature.bottom_count
    bottom, top = (values, values) if curvature.complete else (values[:split], values[split:])
    ends = {"Largest": (top[::-1], curvature.largest), "Smallest": (bottom, curvature.smallest)}
    for name, (end, bounds) in ends.items():
        yield name, ", ".join(map(number, end[:_AT_EACH_END]))
        if (curvature.complete or not curvature.converged) and bounded(bounds) != number(bounds.low):
            yield "", Note(f"an estimate; the true one is {bounded(bounds)}", "warn")


def _plot(curvature: Curvature) -> Plot:
    """Return every eigenvalue against its rank. Where only the ends are known, they stand side by side."""
    values = curvature.without_round_off(curvature.eigenvalues)[::-1]
    signs = np.sign(values)
    ranks = np.arange(1, len(values) + 1)
    series = [
        Series(name, ranks[signs == sign], values[signs == sign], "points")
        for name, sign in (("positive", 1), ("negative", -1), ("zero", 0))
    ]
    sizes = np.abs(values[signs != 0])
    up = Axis("eigenvalue", "signed-log", sizes.min() if sizes.size else None)
    if curvature.complete:
        return Plot("Spectrum", Axis("rank, from the largest"), up, series, in_terminal=True)
    if sizes.size and sizes.max() < 10 * sizes.min():  # too few powers of ten to read by
        up = Axis("eigenvalue")
    across = Axis("from the largest to the smallest, with the middle left out")
    return Plot("Ends of the spectrum", across, up, series)
