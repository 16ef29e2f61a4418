"""What `posterior` and `factor` both say about a run of ensemble learning."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hesscli.arrays import Indices
from hesscli.ensemble.summary import Run
from hesscli.report.document import Document, Fact, Note, Part, Section
from hesscli.report.figures import Axis, Plot, Series
from hesscli.report.formats import pick
from hesscli.text import counted, number

_MAX_LISTED = 12


def run_keys(run: Run) -> dict[str, Any]:
    figures = pick(run, "converged sampled_cost sampled_cost_error noise_stds switched_off")
    return {"moments": run.rule, **figures}


def cost_facts(run: Run) -> Iterator[Fact]:
    sweeps = counted(len(run.costs), "sweep")
    state = "converged" if run.converged else "still falling"
    sampled = f"{run.sampled_cost:,.2f} +/- {number(run.sampled_cost_error, 2)} (Monte Carlo estimate)"
    yield "Cost", f"{run.costs[-1]:,.2f} nats after {sweeps}, {state}"
    yield "", "the negative ELBO: lower is better"
    yield "Sampled cost", Note(sampled, "plain" if run.moments_hold else "warn")


def cost_plot(run: Run) -> Plot:
    """Return the gain still to come on a log scale, since the first sweeps dwarf the last."""
    sweeps, excess = np.arange(1, len(run.costs) + 1), run.costs - run.costs[-1]
    return Plot(
        "Cost by sweep",
        Axis("sweep"),
        Axis("cost above its final value (nats)", "signed-log", linear_below=0.01),
        [Series("", sweeps, excess)],
        caption=f"From {run.costs[0]:,.2f} to {run.costs[-1]:,.2f} nats.",
        in_terminal=len(run.costs) > 1,
    )


def with_cautions(document: Document, cautions: list[str], first: int = 1) -> Document:
    """Return the document with the `first` cautions in its verdict, and any others in a last section."""
    notes: list[Part] = [Note(text, "warn") for text in cautions[first:]]
    others = [Section("Also note", notes)] if notes else []
    verdict = document.verdict
    verdict = verdict and verdict._replace(detail=" ".join([verdict.detail, *cautions[:first]]))
    return document._replace(sections=[*document.sections, *others], verdict=verdict)


def units_text(units: Indices) -> str:
    """Return a list such as "0, 3, 4", counted from 0 as in a weight's label."""
    return ", ".join(map(str, units[:_MAX_LISTED])) + (", ..." if len(units) > _MAX_LISTED else "")
