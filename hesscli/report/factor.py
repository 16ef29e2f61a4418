"""The report of `factor`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hesscli.api.factor import FactorResult
from hesscli.ensemble.unsupervised import MIN_GAIN
from hesscli.report.document import Document, Fact, Facts, Note, Part, Section, Table
from hesscli.report.figures import Axis, Bars, Plot, Series
from hesscli.report.formats import pick
from hesscli.report.learning import cost_facts, cost_plot, run_keys, units_text, with_cautions
from hesscli.text import counted, number

_MAX_COLUMNS = 20


def document(result: FactorResult) -> Document:
    sections = [
        Section("Setting", [Facts(list(_setting(result)))]),
        Section("Ensemble learning", [Facts(list(_learning(result))), cost_plot(result.factors.run)]),
        Section("Sources", [_source_table(result), *_source_plots(result)]),
        Section("Reconstruction", _reconstruction(result)),
    ]
    if result.saved:
        text = f"{result.saved}: the decoder, with the sources as inputs and the rows as targets"
        sections.append(Section("Saved", [Facts([("File", text)])]))
    subject = result.path or "(rows in memory)"
    return with_cautions(Document("factor", subject, sections, result.verdict), result.cautions)


def json_keys(result: FactorResult) -> dict[str, Any]:
    factors = result.factors
    return {
        **pick(result, "path samples columns notes"),
        **pick(result.settings, "seed sources hidden"),
        **pick(result, "costs noise_std reconstruction_mse pca_mse"),
        "sources_in_use": factors.in_use.sum(),
        "source_in_use": factors.in_use,
        "decided": factors.decided,
        "columns_depend": factors.dependent,
        **pick(factors, "costs_by_sources restart_costs"),
        **run_keys(factors.run),
        **pick(result, "cautions saved timings"),
    }


def _setting(result: FactorResult) -> Iterator[Fact]:
    settings, columns = result.settings, counted(len(result.columns), "column")
    yield "Data", f"{counted(result.samples, 'row')} of {columns}"
    if constant := np.count_nonzero(result.factors.column_stds == 0):
        yield "", f"{counted(int(constant), 'constant column')} left out"
    yield from (("", note) for note in result.notes)
    sources, units = counted(settings.sources, "source"), counted(settings.hidden, "tanh unit")
    yield "Decoder", f"up to {sources}, {units}, {columns}"


def _learning(result: FactorResult) -> Iterator[Fact]:
    factors, run, settings = result.factors, result.factors.run, result.settings
    yield from cost_facts(run)
    if len(costs := factors.restart_costs) > 1:
        worst = f"the worst had a cost of {costs.max():,.2f}"
        yield "Starts", f"the best of {len(costs):,} (seed {settings.seed}); {worst}"
    yield "Noise", f"std {number(run.noise_std)}"
    (off,) = run.switched_off.values()
    yield "Units off", f"{len(off):,} of {settings.hidden:,}" + (f": {units_text(off)}" if len(off) else "")


def _source_table(result: FactorResult) -> Table | Note:
    factors = result.factors
    if not factors.dependent:
        return Note("None was tried: a rank test finds no dependence between the columns.")
    used = factors.in_use.sum()
    rows = [
        (str(count), f"{cost:,.2f}", "yes" if count == used else Note("no", "muted"))
        for count, cost in enumerate(factors.costs_by_sources)
    ]
    caption = (
        "The lowest cost with each number of sources (latent variables), corrected upwards by its Monte Carlo"
        f" estimate. A source is kept if it lowers the cost by {MIN_GAIN:g} nats."
    )
    return Table(("Sources", "Cost", "Kept"), rows, caption)


def _source_plots(result: FactorResult) -> Iterator[Plot]:
    """Yield the two best determined sources against each other, and the first against some columns."""
    if not result.factors.in_use.any():
        return
    first, *others = result.factors.best_determined
    sources, columns = np.split(result.factors.excerpt.T, [result.settings.sources])
    axis = Axis(f"source {first}")
    if others and result.factors.in_use[others[0]]:
        points = Series("", sources[first], sources[others[0]], "points", colour_by=columns[0])
        caption = f"The posterior mean for each row, coloured by column {result.columns[0]}."
        yield Plot("The sources", axis, Axis(f"source {others[0]}"), [points], caption=caption)
    curves = [
        Series(name, sources[first], column, "points")
        for name, column in zip(result.columns, columns, strict=False)
    ]
    yield Plot(
        "The data along a source", axis, Axis("value"), curves, caption="A point for each row and column."
    )


def _reconstruction(result: FactorResult) -> list[Part]:
    factors = result.factors
    errors, pca = factors.reconstruction_errors, factors.pca_errors
    columns = np.column_stack([factors.column_stds, factors.run.noise_stds, errors, pca])
    shown = np.sort(np.argsort(-errors, kind="stable")[:_MAX_COLUMNS])
    names = [result.columns[place] for place in shown]
    marks = [" (floor)" if held else "" for held in factors.noise_at_floor[shown]]
    overall = (factors.data_std, result.noise_std, result.reconstruction_mse, result.pca_mse)
    rows = [
        (name, number(std), number(noise) + mark, *map(number, both_errors))
        for name, mark, (std, noise, *both_errors) in (
            *zip(names, marks, columns[shown], strict=True),
            ("(all)", "", overall),
        )
    ]
    caption = (
        "Mean squared errors on these rows: of the decoder, and of PCA with as many components as sources."
    )
    if len(shown) < len(errors):
        caption += f" The {len(shown)} columns with the largest errors are shown."
    groups = [("Decoder", errors[shown]), ("PCA", pca[shown])]
    return [
        Table(("Column", "Std", "Noise std", "Error", "PCA's error"), rows, caption),
        Bars("Error against PCA's", Axis("mean squared error", "log"), names, groups),
    ]
