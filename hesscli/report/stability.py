"""The report of `stability`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hesscli.analysis.simulation import STEPS, SimulatedRun, Simulation
from hesscli.api.stability import StabilityCheckpoint, StabilityResult
from hesscli.loaders.data.rows import listed
from hesscli.network.optimizer import UpdateRule
from hesscli.report.document import Cell, Document, Fact, Facts, Note, Part, Section, Table, named
from hesscli.report.figures import Axis, Bars, Guide, Plot, Series
from hesscli.report.formats import pick
from hesscli.report.opening import opening, setting_keys, subject, time_facts
from hesscli.report.stability_verdict import stability_verdict
from hesscli.spelling import flag
from hesscli.text import MISSING, counted, number

_LISTED_LAYERS, _LISTED_GROUPS = 5, 6
_PLOTTED_RUNS = 6  # a colour for each
_PLOTTED_RISES = 3  # times the rise that makes a spike. A higher loss is drawn there, so that the rest shows.
_NUMBERS = "momentum dampening rho epsilon clipnorm global_clipnorm clipvalue"


def document(result: StabilityResult) -> Document:
    several = len(result.checkpoints) > 1
    sections = [_checkpoints(result.checkpoints)] if several else []
    sections += [
        opening(result.setting, "The last checkpoint" if several else "Setting"),
        _ceiling(result),
        _simulation(result),
    ]
    first = f"{subject(result.checkpoints[0].setting)} ... " if several else ""
    return Document("stability", first + subject(result.setting), sections, stability_verdict(result))


def json_keys(result: StabilityResult) -> dict[str, Any]:
    simulation, verdict, rule = result.simulation, stability_verdict(result), f"learning_rate {_NUMBERS}"
    rule += " nesterov centered amsgrad coupled_decay decoupled_decay accumulation"
    return {
        **_row_keys(result.checkpoints[-1]),
        "groups": [pick(each, rule) for each in result.checkpoints[-1].rules],
        "optimizer_notes": result.notes,
        "layers": [pick(layer, "name weights share") for layer in result.layers],
        **pick(result, "safe_rate verdict collapsed products"),
        "verdict_sentence": f"{verdict.headline}. {verdict.detail}",
        **pick(simulation, "highest_rate spike_level batch_rows watched_rows precision"),
        "runs": [pick(run, "rate steps losses spiked is_retest") for run in simulation.runs],
        "not_simulated": pick(result.training_mode, "batch_statistics noise"),
        "checkpoints": [_row_keys(row) for row in result.checkpoints],
        "timings": result.timings,
    }


def _row_keys(row: StabilityCheckpoint) -> dict[str, Any]:
    ceiling = pick(row.ceiling, "preconditioned_sharpness threshold rate_limit converged")
    return setting_keys(row.setting) | pick(row, "optimizer learning_rate steps") | ceiling


def _ceiling(result: StabilityResult) -> Section:
    row, mark = (
        result.checkpoints[-1],
        "" if result.converged else " (an estimate: the search did not converge)",
    )
    history = "" if row.steps is None else f", after {counted(row.steps, 'step')}"
    facts = [*named("Optimiser", [result.optimizer + history, *_rules(row.rules), *result.notes])]
    facts.append(
        (
            "Sharpness",
            f"{number(result.preconditioned_sharpness)}, the preconditioned top eigenvalue{mark}",
        )
    )
    if result.rate_limit is None:
        return Section(
            "Ceiling", [Facts([*facts, ("Rate ceiling", "none: the loss curves up in no direction")])]
        )
    caveat = "not a safe rate: it is for full batches, and mini-batches often diverge far below it"
    facts += [
        (
            "Rate ceiling",
            f"{number(result.rate_limit)}, which is {number(result.threshold)} / sharpness",
        ),
        (
            "",
            Note("it holds for the first step alone", "warn") if row.lacks_history else Note(caveat, "muted"),
        ),
    ]
    layers = [layer for layer in result.layers[:_LISTED_LAYERS] if layer.share >= 0.01] or result.layers[:1]
    rows = [(layer.name, f"{layer.weights:,}", f"{layer.share:.1%}") for layer in layers]
    caption = "The layers that set the ceiling, by their share of the top eigenvector."
    if len(layers) < len(result.layers):
        caption += f" {1 - sum(layer.share for layer in layers):.1%} is in the rest."
    shares = [("", [100 * layer.share for layer in layers])]
    bars = Bars(
        "The layers that set the ceiling", Axis("share (%)"), [layer.name for layer in layers], shares
    )
    return Section("Ceiling", [Facts(facts), Table(("Layer", "Weights", "Share"), rows, caption), bars])


def _rules(rules: Sequence[UpdateRule]) -> Iterator[str]:
    """Yield each group's settings, under the framework's own names."""
    for rule in rules[:_LISTED_GROUPS]:
        spelt = (
            {"momentum": "beta_1", "rho": "beta_2"}
            if rule.family == "Adam"
            else {"rho": "alpha"}
            if rule.form == "torch"
            else {}
        )
        values = {
            "rate": rule.learning_rate,
            **{spelt.get(key, key): x for key, x in pick(rule, _NUMBERS).items()},
        }
        values |= {"weight decay": rule.coupled_decay, "decoupled decay": rule.decoupled_decay}
        words = [
            f"{name} {number(x)}" for name, x in values.items() if x or (name == "rate" and x is not None)
        ]
        words += [name for name, is_on in pick(rule, "nesterov centered amsgrad").items() if is_on]
        words += [f"{rule.accumulation} batches a step"] if rule.accumulation > 1 else []
        yield from [", ".join(words)] if words else []
    if len(rules) > _LISTED_GROUPS:
        yield f"and {len(rules) - _LISTED_GROUPS} more groups"
    if len({rule.learning_rate for rule in rules}) > 1:
        yield "The rates below are the first group's, and the others keep their ratios to it."


def _simulation(result: StabilityResult) -> Section:
    simulation = result.simulation
    rows = [
        (
            number(run.rate, 3),
            number(run.peak, 3),
            number(run.losses[-1], 3),
            _outcome(run),
            _role(run, simulation),
        )
        for run in simulation.runs
    ]
    caption = f"A spike is a loss above {number(simulation.spike_level, 3)}"
    caption += ": twice as far above its floor as at the start."
    if simulation.watched_rows < (result.setting.samples or 0):
        caption += f" The losses are estimates from {counted(simulation.watched_rows, 'row')}."
    table = Table(("Rate", "Peak loss", "Last loss", "Outcome", ""), rows, caption, text_columns=(3, 4))
    parts: list[Part] = [
        table,
        _runs_plot(simulation),
        Facts([*_simulation_facts(result), *time_facts(result.timings)]),
    ]
    return Section("Simulated training", parts)


def _outcome(run: SimulatedRun) -> Cell:
    return Note(f"spike by step {run.steps[-1]}", "bad") if run.spiked else "survived"


def _role(run: SimulatedRun, simulation: Simulation) -> str:
    if run is simulation.own:
        return "your rate"
    return "" if not run.is_retest else "safe rate" if run.rate == simulation.safe_rate else "other batches"


def _simulation_facts(result: StabilityResult) -> Iterator[Fact]:
    simulation, mode = result.simulation, result.training_mode
    yield (
        "Runs",
        f"{STEPS} steps on batches of {counted(simulation.batch_rows, 'row')}; see {flag('batch_size')}",
    )
    if result.safe_rate is not None:
        yield "Safe rate", f"{number(result.safe_rate, 3)} (estimate), which survived other batches too"
        yield "", Note("it causes no spike, and need not be the rate that trains best", "muted")
    left_out = {"batch statistics": mode.batch_statistics, "dropout or noise": mode.noise}
    yield from named(
        "Left out",
        (Note(f"{what} in {listed(names, 4)}", "warn") for what, names in left_out.items() if names),
    )


def _runs_plot(simulation: Simulation) -> Plot:
    """Return the user's rate and the safe one, with the runs nearest to where the spikes begin."""
    edge = simulation.highest_rate or simulation.runs[0].rate
    nearest = sorted(
        simulation.runs, key=lambda run: (not _role(run, simulation), abs(np.log(run.rate / edge)))
    )
    start = simulation.runs[0].losses[0]
    top = start + _PLOTTED_RISES * (simulation.spike_level - start)
    series = [
        Series(
            ", ".join(filter(None, [number(run.rate, 3), _role(run, simulation)])),
            run.steps,
            np.minimum(run.losses, top),
        )
        for run in sorted(nearest[:_PLOTTED_RUNS], key=lambda run: run.rate)
    ]
    caption = f"A run ends at its first spike. A loss above {number(top, 3)} is drawn at that height."
    return Plot(
        "Simulated loss at each rate",
        Axis("step"),
        Axis("loss"),
        series,
        [Guide("spike", y=simulation.spike_level)],
        caption,
    )


def _checkpoints(checkpoints: Sequence[StabilityCheckpoint]) -> Section:
    rows = [
        (
            subject(row.setting),
            MISSING if row.steps is None else f"{row.steps:,}",
            number(row.setting.loss),
            number(row.learning_rate, 3),
            number(row.ceiling.preconditioned_sharpness) + ("" if row.ceiling.converged else "*"),
            number(row.ceiling.rate_limit, 3),
            number(row.rate_over_limit, 2),
        )
        for row in checkpoints
    ]
    caption = (
        "Edge is the rate over the ceiling: 1 is the edge of stability. Mini-batches meet theirs below 1."
    )
    caption += "" if all(row.ceiling.converged for row in checkpoints) else " * marks an estimate."
    caption += (
        " Before the first step it is no guide." if any(row.lacks_history for row in checkpoints) else ""
    )
    table = Table(("Model", "Step", "Loss", "Rate", "Sharpness", "Ceiling", "Edge"), rows, caption)

    places, across = np.arange(1, len(checkpoints) + 1), Axis("checkpoint")
    sharpness, edges, losses = np.array(
        [
            (
                row.ceiling.preconditioned_sharpness,
                row.learning_rate and row.ceiling.threshold / row.learning_rate,
                row.setting.loss,
            )
            for row in checkpoints
        ],
        float,
    ).T
    series = [
        Series("preconditioned sharpness", places, sharpness, "line-points"),
        Series("edge of stability, at the rate", places, edges, "dashed"),
    ]
    course = Plot(
        "Sharpness against the edge of stability",
        across,
        Axis("eigenvalue", "log"),
        series,
        in_terminal=len(places) > 3,
    )
    loss = Plot(
        "Loss over the checkpoints", across, Axis("loss"), [Series("", places, losses, "line-points")]
    )
    return Section("Checkpoints", [table, course, loss])
