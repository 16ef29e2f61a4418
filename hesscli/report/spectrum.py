"""The report of `spectrum`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hesscli.analysis.curvature import Curvature
from hesscli.analysis.spectrum import Profile
from hesscli.api.spectrum import Checkpoint, SpectrumResult
from hesscli.arrays import Array
from hesscli.engine.operators import MATRICES
from hesscli.report.curvature import curvature_facts, curvature_keys, curvature_verdict
from hesscli.report.density import density_keys, density_section
from hesscli.report.document import Cell, Document, Facts, Note, Part, Section, Table
from hesscli.report.figures import Axis, Plot, Series
from hesscli.report.layers import layer_keys, layer_section
from hesscli.report.opening import opening, setting_keys, subject, time_facts
from hesscli.report.text import MISSING, counted, number


def document(result: SpectrumResult) -> Document:
    several = len(result.checkpoints) > 1
    sections = [_checkpoints(result.checkpoints)] if several else []
    sections.append(opening(result.setting, "The last checkpoint" if several else "Setting"))
    sections += [_eigenvalues(result), layer_section(result.layers)]
    if result.density is not None:
        sections.append(density_section(result.density, result.curvature.size))
    if result.profile is not None:
        sections.append(_profile(result.profile))
    title, verdict = subject(result.setting), curvature_verdict(result.curvature)
    if several:
        title = f"{subject(result.checkpoints[0].setting)} ... {title}"
        verdict = verdict and verdict._replace(detail=f"{verdict.detail} This is the last checkpoint.")
    return Document("spectrum", title, sections, verdict)


def json_keys(result: SpectrumResult) -> dict[str, Any]:
    return {
        **setting_keys(result.setting),
        "matrix": result.matrix,
        "top": result.top.values,
        "bottom": result.bottom.values,
        "top_residuals": result.top.residuals,
        "bottom_residuals": result.bottom.residuals,
        "top_converged": result.top.converged,
        "bottom_converged": result.bottom.converged,
        **curvature_keys(result.curvature),
        "converged": result.converged,
        **layer_keys(result.layers),
        "density": result.density and density_keys(result.density),
        "route": result.route,
        "products": result.products,
        "probes": result.diagonal.probes,
        "checkpoints": [
            {
                **setting_keys(row.setting),
                "top": row.top,
                "bottom": row.bottom,
                **curvature_keys(row.curvature),
            }
            for row in result.checkpoints
        ],
        "timings": result.timings,
    }


def _eigenvalues(result: SpectrumResult) -> Section:
    parts: list[Part] = []
    if rows := list(_pairs(result)):
        parts.append(Table(("", "Eigenvalue", "Residual", "Converged"), rows))
    if not result.curvature.converged:
        advice = f"Try --products {4 * result.products}, or fewer --rows."
        parts.append(
            Note(
                f"A value that has not converged is an estimate of its end. {advice}",
                "warn",
            )
        )
    route = (
        "from the whole matrix" if result.route == "matrix" else f"from {counted(result.products, 'product')}"
    )
    parts.append(Facts([*curvature_facts(result.curvature), ("Found", route), *time_facts(result.timings)]))
    kind = MATRICES[result.matrix]
    return Section("Eigenvalues" if kind.is_hessian else f"Eigenvalues of the {kind.title}", parts)


def _pairs(result: SpectrumResult) -> Iterator[Sequence[Cell]]:
    """In descending order throughout."""
    for name, pairs, order in (("Top", result.top, 1), ("Bottom", result.bottom, -1)):
        for index in range(len(pairs))[::order]:
            value = _eigenvalue(pairs.values[index], result.curvature, digits=8)
            converged = "yes" if pairs.converged[index] else Note("no", "warn")
            yield f"{name} {index + 1}", value, number(pairs.residuals[index], 1), converged


def _eigenvalue(value: float, curvature: Curvature, digits: int = 4) -> str:
    return number(value if abs(value) > curvature.zero_tolerance else 0.0, digits)


def _checkpoints(checkpoints: Sequence[Checkpoint]) -> Section:
    def end(checkpoint: Checkpoint, values: Array) -> str:
        if not len(values):
            return MISSING
        return _eigenvalue(values[0], checkpoint.curvature) + ("" if checkpoint.curvature.converged else "*")

    rows = [
        (
            str(place),
            subject(row.setting),
            number(row.setting.loss),
            number(row.setting.gradient_norm, 2),
            end(row, row.top),
            end(row, row.bottom),
            number(row.curvature.trace) + "*" * bool(row.curvature.trace_error),
        )
        for place, row in enumerate(checkpoints, start=1)
    ]
    caption = "* marks an estimate." if any(cell.endswith("*") for row in rows for cell in row[2:]) else ""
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
    traces, errors = np.array([(row.curvature.trace, row.curvature.trace_error) for row in checkpoints]).T
    trace = Series("", places, traces, "line-points", errors if errors.any() else None)
    losses = Series("", places, np.array([row.setting.loss for row in checkpoints]), "line-points")
    plots = [
        Plot(
            "Sharpness over the checkpoints", across, Axis("eigenvalue"), series, in_terminal=len(places) > 3
        ),
        Plot("Trace over the checkpoints", across, Axis("trace"), [trace]),
        Plot("Loss over the checkpoints", across, Axis("loss"), [losses]),
    ]
    return [plot for plot in plots if plot.series]


def _profile(profile: Profile) -> Section:
    series = [
        Series("loss", profile.steps, profile.losses, "line-points"),
        Series("parabola", profile.steps, profile.parabola, "dashed"),
    ]
    caption = "Where the curves part, the eigenvalue no longer describes the loss."
    plot = Plot(
        "Loss along the top eigenvector",
        Axis("step"),
        Axis("loss"),
        series,
        caption=caption,
        in_terminal=True,
    )
    return Section("Sharpest direction", [plot])
