"""The figures of `check`: where the discrepancy lies, and how it goes with the step."""

import numpy as np

from hesscli.analysis.gate.methods.three_ways import Sweep
from hesscli.analysis.gate.settings import METHOD_NAMES, Settings
from hesscli.analysis.gate.verdict import Findings
from hesscli.report.document import Part, Table
from hesscli.report.figures import Axis, Guide, HeatMap, Plot, Series
from hesscli.text import counted, number


def discrepancy_map(findings: Findings) -> HeatMap:
    """Entry by entry where a whole matrix was compared, and otherwise block by block."""
    tensors = findings.layout.tensors
    whole = [(c.discrepancy, c.misses) for c in findings.comparisons if c.misses.ndim == 2] or [
        (run.discrepancy, run.misses.values) for run in findings.runs if run.whole
    ]
    if not whole:
        caption = "Each block's miss along the probes, over its largest value. The ring marks the worst."
        blocks = findings.blocks
        spans = [(tensor.label, 1) for tensor in tensors]
        return HeatMap("Discrepancy by block", blocks.errors, spans, blocks.worst, caption)
    discrepancy, misses = max(whole, key=lambda pair: pair[0].absolute)
    title = f"Discrepancy: {discrepancy.first} against {discrepancy.second}"
    mark = findings.worst_entry if findings.comparisons else discrepancy.entry
    spans = [(tensor.label, tensor.size) for tensor in tensors]
    return HeatMap(title, misses, spans, mark, "Each entry's absolute discrepancy. The ring marks the worst.")


def sweep_parts(sweep: Sweep, settings: Settings) -> list[Part]:
    names = [METHOD_NAMES[method] for method in sweep.errors]
    series = [
        Series(name, sweep.steps, errors, "line-points")
        for name, errors in zip(names, sweep.errors.values(), strict=True)
    ]
    guides = [Guide("--tol", y=settings.tol), *([Guide("--eps", x=settings.eps)] if settings.eps else [])]
    caption = "On the right, truncation falls as eps^2. On the left, round-off grows as the step shrinks."
    plot = Plot(
        "Discrepancy by step",
        Axis("step (--eps)", "log"),
        Axis("relative discrepancy", "log"),
        series,
        guides,
        caption,
        True,
    )
    rows = [
        (number(step), *(number(error, 2) for error in errors))
        for step, errors in zip(sweep.steps, np.column_stack(list(sweep.errors.values())), strict=True)
    ]
    note = f"Relative discrepancy with the exact matrix, on {counted(sweep.weights, 'weight')}."
    return [plot, Table(("Step", *(name.capitalize() for name in names)), rows[::-1], note, text_columns=())]
