"""The report of `spectrum`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hesscli.analysis.spectrum import Profile
from hesscli.api.spectrum import Checkpoint, SpectrumResult
from hesscli.arrays import Array
from hesscli.engine.operators import MATRICES
from hesscli.linalg.stochastic import Density
from hesscli.report.curvature import curvature_facts, curvature_keys, curvature_verdict
from hesscli.report.document import Cell, Document, Facts, Note, Part, Section, Table
from hesscli.report.figures import Axis, Plot, Series
from hesscli.report.flatness import flatness_keys, flatness_verdict, trace_text
from hesscli.report.formats import pick
from hesscli.report.layers import layer_keys, layer_section
from hesscli.report.next_steps import next_sections
from hesscli.report.opening import opening, setting_keys, subject, time_facts
from hesscli.spelling import flag
from hesscli.text import MISSING, counted, number, percent


def document(result: SpectrumResult) -> Document:
    several = len(result.checkpoints) > 1
    sections = [_checkpoints(result.checkpoints)] if several else []
    sections.append(opening(result.setting, "The last checkpoint" if several else "Setting"))
    sections.append(_eigenvalues(result))
    if result.layers:
        sections.append(layer_section(result.layers))
    if result.density is not None:
        sections.append(_density(result.density, result.curvature.size))
    if result.profile is not None:
        sections.append(_profile(result.profile))
    title = subject(result.setting)
    verdict = curvature_verdict(result.curvature, result.layers, result.setting)
    if several:
        title = f"{subject(result.checkpoints[0].setting)} ... {title}"
        verdict = verdict and verdict._replace(detail=f"{verdict.detail} This is the last checkpoint.")
    if flatness := result.flatness:
        sections += [Section("Verdict on the last", [verdict])] if verdict else []
        verdict = flatness_verdict(result, flatness)
    return Document("spectrum", title, [*sections, *next_sections(result.setting)], verdict)


def json_keys(result: SpectrumResult) -> dict[str, Any]:
    return {
        **setting_keys(result.setting),
        "matrix": result.matrix,
        "top": result.top.values,
        "bottom": result.bottom.values,
        "top_residuals": result.top.residuals,
        "bottom_residuals": result.bottom.residuals,
        "top_errors": result.top.errors,
        "bottom_errors": result.bottom.errors,
        "top_converged": result.top.converged,
        "bottom_converged": result.bottom.converged,
        **curvature_keys(result.curvature),
        "converged": result.converged,
        **layer_keys(result.layers),
        "density": result.density and _density_keys(result.density),
        **pick(result, "route precision products float32_products"),
        "probes": result.diagonal.probes if result.diagonal else 0,
        "checkpoints": [
            setting_keys(row.setting) | pick(row, "top bottom") | curvature_keys(row.curvature)
            for row in result.checkpoints
        ],
        "flatness": result.flatness and flatness_keys(result, result.flatness),
        "timings": result.timings,
    }


def _eigenvalues(result: SpectrumResult) -> Section:
    parts: list[Part] = []
    if rows := list(_pairs(result)):
        parts.append(Table(("", "Eigenvalue", "Error bound", "Residual", "Converged"), rows))
    if not result.curvature.converged:
        advice = f"Try {flag('products', 4 * result.products)}, or fewer {flag('rows')}."
        parts.append(Note(f"A value that has not converged is only an estimate. {advice}", "warn"))
    route = (
        "from the whole matrix"
        if result.route == "matrix"
        else f"from {counted(result.products, 'matrix-vector product')}"
    )
    if result.precision == "float32":
        route += f": {result.float32_products:,} in float32, and the last in float64"
    parts.append(Facts([*curvature_facts(result.curvature), ("Found", route), *time_facts(result.timings)]))
    kind = MATRICES[result.matrix]
    return Section("Eigenvalues" if kind.is_hessian else f"Eigenvalues of the {kind.title}", parts)


def _pairs(result: SpectrumResult) -> Iterator[Sequence[Cell]]:
    """Yield a row for each eigenvalue, in descending order throughout."""
    for name, pairs, order in (("Top", result.top, 1), ("Bottom", result.bottom, -1)):
        for index in range(len(pairs))[::order]:
            value, error = result.curvature.without_round_off(pairs.values)[index], pairs.errors[index]
            converged = "yes" if pairs.converged[index] else Note("no", "warn")
            yield (
                f"{name} {index + 1}",
                _true_digits(value, error),
                number(error, 1),
                number(pairs.residuals[index], 1),
                converged,
            )


def _true_digits(value: float, error: float) -> str:
    """Return up to eight digits, of which the last is within one of the truth. An estimate gets four."""
    return number(value, next((digits for digits in range(8, 4, -1) if error <= abs(value) / 10**digits), 4))


def _checkpoints(checkpoints: Sequence[Checkpoint]) -> Section:
    def end(row: Checkpoint, values: Array) -> str:
        if not len(values):
            return MISSING
        return number(row.curvature.without_round_off(values)[0]) + ("" if row.curvature.converged else "*")

    rows = [
        (
            str(place),
            subject(row.setting),
            number(row.setting.loss),
            number(row.setting.gradient_norm, 2),
            end(row, row.top),
            end(row, row.bottom),
            trace_text(row.curvature),
        )
        for place, row in enumerate(checkpoints, start=1)
    ]
    caption = "* marks an estimate." if any(cell.endswith("*") for row in rows for cell in row[2:]) else ""
    if any(row.curvature.trace and row.curvature.trace_error for row in checkpoints):
        caption = f"{caption} +/- gives an estimate's 95% error bar.".lstrip()
    table = Table(
        ("", "Model", "Loss", "Gradient", "Top", "Bottom", "Trace"), rows, caption, text_columns=(1,)
    )
    return Section("Checkpoints", [table, *_courses(checkpoints)])


def _courses(checkpoints: Sequence[Checkpoint]) -> list[Plot]:
    places, across = np.arange(1, len(checkpoints) + 1), Axis("checkpoint")
    ends = {"top": [row.top for row in checkpoints], "bottom": [row.bottom for row in checkpoints]}
    series = [
        Series(f"{name} eigenvalue", places, [values[0] for values in rows], "line-points")
        for name, rows in ends.items()
        if len(rows[0])
    ]
    traces, errors = np.array(
        [(row.curvature.trace, row.curvature.trace_error) for row in checkpoints], float
    ).T
    known = ~np.isnan(traces)
    trace = Series("", places[known], traces[known], "line-points", errors[known] if errors.any() else None)
    losses = Series("", places, np.array([row.setting.loss for row in checkpoints]), "line-points")
    plots = [
        Plot(
            "Sharpness over the checkpoints", across, Axis("eigenvalue"), series, in_terminal=len(places) > 3
        ),
        Plot("Trace over the checkpoints", across, Axis("trace"), [trace] if known.any() else []),
        Plot("Loss over the checkpoints", across, Axis("loss"), [losses]),
    ]
    return [plot for plot in plots if plot.series]


def _profile(profile: Profile) -> Section:
    series = [
        Series("loss", profile.steps, profile.losses, "line-points"),
        Series("parabola", profile.steps, profile.parabola, "dashed"),
    ]
    caption = "Where the curves part, the eigenvalue no longer describes the loss."
    across, up = Axis("step"), Axis("loss")
    plot = Plot("Loss along the top eigenvector", across, up, series, caption=caption, in_terminal=True)
    return Section("Sharpest direction", [plot])


def _density(density: Density, size: int) -> Section:
    edges, shares, errors = density.histogram()
    counts = [
        f"{round(count):,}" if density.exact else f"{_count(count)} +/- {_count(error)}"
        for count, error in zip(shares * size, errors * size, strict=True)
    ]
    rows = [
        (f"{number(low)} to {number(high)}", percent(share), count)
        for low, high, share, count in zip(edges, edges[1:], shares, counts, strict=False)
        if share
    ]
    method = "Counted from all the eigenvalues."
    if not density.exact:
        method = (
            f"Estimated by Lanczos quadrature from {counted(len(density.nodes), 'random vector')}."
            " The 95% error bars leave out the blur of the quadrature, which is greatest near zero."
        )
    table = Table(("Range", "Share", "Eigenvalues"), rows[::-1], method)
    return Section("Density", [table, _density_plot(density, size)])


def _density_keys(density: Density) -> dict[str, Any]:
    edges, shares, errors = density.histogram()
    return {"edges": edges, "shares": shares, "errors": errors, **pick(density, "nodes weights exact")}


def _count(estimate: float) -> str:
    return f"{estimate:,.0f}" if estimate >= 10 else f"{estimate:.1f}"


def _density_plot(density: Density, size: int) -> Plot:
    edges, shares, _ = density.histogram(bins_per_decade=3 if density.exact else 2)
    outline = Series("", np.repeat(edges, 2), np.pad(np.repeat(shares * size, 2), 1), "area")
    across = Axis("eigenvalue", "signed-log", float(np.abs(edges).min()))
    title = "Spectral density" if density.exact else "Spectral density (estimate)"
    up = Axis("eigenvalues in the bin", "signed-log", linear_below=1)
    return Plot(title, across, up, [outline], in_terminal=True)
