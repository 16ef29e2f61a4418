"""What `posterior` and `factor` both say about a run of ensemble learning."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hesscli.ensemble.summary import Run
from hesscli.report.document import Cell, Document, Note, Section, Verdict
from hesscli.report.figures import Axis, Plot, Series
from hesscli.report.text import counted, number

_MAX_LISTED = 12


def run_keys(run: Run) -> dict[str, Any]:
    return {
        "moments": run.rule,
        "converged": run.converged,
        "sampled_cost": run.sampled_cost,
        "sampled_cost_error": run.sampled_cost_error,
        "noise_stds": run.noise_stds,
        "switched_off": run.switched_off,
    }


def cost_facts(run: Run) -> list[tuple[str, Cell]]:
    sweeps = counted(len(run.costs), "sweep")
    state = "settled" if run.converged else "still falling"
    sampled = f"{run.sampled_cost:,.2f} +/- {number(run.sampled_cost_error, 2)} (estimate, from draws)"
    return [
        ("Cost", f"{run.costs[-1]:,.2f} nats after {sweeps}, {state}"),
        ("Sampled cost", Note(sampled, "plain" if run.moments_hold else "warn")),
    ]


def cost_plot(run: Run) -> Plot:
    """It shows the gain still to come on a log scale, since the first sweeps dwarf the last."""
    sweeps, excess = np.arange(1, len(run.costs) + 1), run.costs - run.costs[-1]
    return Plot(
        "Cost by sweep",
        Axis("sweep"),
        Axis("cost less its final value (nats)", "signed-log", linear_below=0.01),
        [Series("", sweeps, excess)],
        caption=f"From {run.costs[0]:,.2f} to {run.costs[-1]:,.2f} nats.",
        in_terminal=len(run.costs) > 1,
    )


def run_cautions(run: Run) -> Iterator[str]:
    if not run.moments_hold:
        gap = abs(run.sampled_cost - run.costs[-1])
        yield f"The cost is {number(gap)} nats from its sampled value, so the variances are rough."
    if run.is_unfinished:
        yield "The cost was still falling; raise --sweeps."


def concluded(document: Document, headline: str, summary: str, cautions: Sequence[str]) -> Document:
    """The verdict carries the first caution, and a last section any others."""
    others = [Section("Also note", [Note(text, "warn") for text in cautions[1:]])] if cautions[1:] else []
    verdict = Verdict(headline, " ".join([summary, *cautions[:1]]), "warn" if cautions else "good")
    return document._replace(sections=[*document.sections, *others], verdict=verdict)


def units_text(units: Sequence[int] | np.ndarray) -> str:
    """Such as "0, 3, 4", counted from 0 as in a weight's label."""
    return ", ".join(map(str, units[:_MAX_LISTED])) + (", ..." if len(units) > _MAX_LISTED else "")
