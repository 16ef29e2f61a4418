"""The report of `factor`."""

from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np

from hesscli.api.factor import FactorResult
from hesscli.arrays import Array
from hesscli.ensemble.selection import MIN_GAIN
from hesscli.report.document import Cell, Document, Facts, Note, Part, Section, Table
from hesscli.report.figures import Axis, Bars, Plot, Series
from hesscli.report.learning import concluded, cost_facts, cost_plot, run_cautions, run_keys, units_text
from hesscli.report.text import counted, number

_MAX_COLUMNS = 20
_MAX_CURVES = 3
_MAX_POINTS = 3000
_EXACT = 1e-6  # a column's noise over its spread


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
    in_use = f"{result.factors.in_use.sum()} of {counted(result.settings.sources, 'source')} in use"
    headline = in_use if result.factors.decided else "Undecided how many sources there are"
    report = Document("factor", result.path or "(rows in memory)", sections)
    return concluded(report, headline, _summary(result), list(_cautions(result)))


def json_keys(result: FactorResult) -> dict[str, Any]:
    factors, settings = result.factors, result.settings
    return {
        "path": result.path,
        "samples": len(result.rows),
        "columns": result.columns,
        "notes": result.notes,
        "seed": settings.seed,
        "sources": settings.sources,
        "hidden": settings.hidden,
        "costs": result.costs,
        "noise_std": result.noise_std,
        "reconstruction_mse": result.reconstruction_mse,
        "pca_mse": result.pca_mse,
        "sources_in_use": factors.in_use.sum(),
        "source_in_use": factors.in_use,
        "decided": factors.decided,
        "columns_depend": factors.dependent,
        "costs_by_sources": factors.costs_by_sources,
        "restart_costs": factors.restart_costs,
        **run_keys(factors.run),
        "cautions": list(_cautions(result)),
        "saved": result.saved,
        "timings": result.timings,
    }


def _setting(result: FactorResult) -> Iterator[tuple[str, Cell]]:
    settings, columns = result.settings, counted(len(result.columns), "column")
    yield "Data", f"{counted(len(result.rows), 'row')} of {columns}"
    if constant := np.count_nonzero(_spreads(result) == 0):
        yield "", f"{counted(int(constant), 'constant column')} left out of the learning"
    yield from (("", note) for note in result.notes)
    yield (
        "Decoder",
        f"up to {counted(settings.sources, 'source')}, {counted(settings.hidden, 'tanh unit')}, {columns}",
    )


def _learning(result: FactorResult) -> Iterator[tuple[str, Cell]]:
    factors, run = result.factors, result.factors.run
    yield from cost_facts(run)
    if len(costs := factors.restart_costs) > 1:
        yield (
            "Starts",
            f"the best of {len(costs):,} (seed {result.settings.seed}); the worst cost {costs.max():,.2f}",
        )
    yield "Noise", f"std {number(run.noise_std)}"
    (off,) = run.switched_off.values()
    yield "Units off", f"{len(off):,} of {result.settings.hidden:,}" + f": {units_text(off)}" * bool(len(off))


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
        "The lowest cost with each number of sources, raised where sampling shows it to be too low. "
        f"A source is in use if it gains {MIN_GAIN:g} nats."
    )
    return Table(("Sources", "Cost", "Kept"), rows, caption)


def _source_plots(result: FactorResult) -> Iterator[Plot]:
    """The sources that are best determined: two against each other, and the first against some columns."""
    if not result.factors.in_use.any():
        return
    mean, variance = result.factors.sources
    first, *others = np.argsort(variance.mean(0) / (mean.var(0) + variance.mean(0)))
    some = slice(None, None, 1 + len(mean) // _MAX_POINTS)
    source, rows, axis = mean[some, first], result.rows[some], Axis(f"source {first}")
    if others and result.factors.in_use[others[0]]:
        points = Series("", source, mean[some, others[0]], "points", colour_by=rows[:, 0])
        caption = f"The posterior mean for each row, coloured by column {result.columns[0]}."
        yield Plot("The sources", axis, Axis(f"source {others[0]}"), [points], caption=caption)
    curves = [
        Series(name, source, rows[:, place], "points")
        for place, name in enumerate(result.columns[:_MAX_CURVES])
    ]
    yield Plot(
        "The data along a source", axis, Axis("value"), curves, caption="A point for each row and column."
    )


def _reconstruction(result: FactorResult) -> list[Part]:
    factors = result.factors
    errors, pca = factors.reconstruction_errors, factors.pca_errors
    columns = np.column_stack([_spreads(result), factors.run.noise_stds, errors, pca])
    shown = np.sort(np.argsort(-errors, kind="stable")[:_MAX_COLUMNS])
    names = [result.columns[place] for place in shown]
    overall = (
        np.sqrt(result.rows.var(0).mean()),
        result.noise_std,
        result.reconstruction_mse,
        result.pca_mse,
    )
    rows = [
        (name, *(number(value) for value in values))
        for name, values in (*zip(names, columns[shown], strict=True), ("(all)", overall))
    ]
    caption = (
        "Mean squared errors on these rows: of the decoder, and of PCA with a component a source in use."
    )
    if len(shown) < len(errors):
        caption += f" The {len(shown)} columns with the largest errors are shown."
    groups = [("Decoder", errors[shown]), ("PCA", pca[shown])]
    return [
        Table(("Column", "Std", "Noise std", "Error", "PCA's error"), rows, caption),
        Bars("Error beside PCA's", Axis("mean squared error", "log"), names, groups),
    ]


def _spreads(result: FactorResult) -> Array:
    """Each column's standard deviation, which for a constant one is exactly 0."""
    return (result.rows - result.rows[0]).std(0)


def _summary(result: FactorResult) -> str:
    factors, noise = result.factors, f"The noise std is {number(result.noise_std, 3)}."
    if not factors.decided:
        return f"So far the best model has {counted(int(factors.in_use.sum()), 'source')}. {noise}"
    if not factors.in_use.any():
        return f"The columns are explained as independent noise. {noise}"
    ours, pca = result.reconstruction_mse, result.pca_mse
    is_linear = (factors.pca_errors <= (_EXACT * _spreads(result)) ** 2).all()
    beside = "PCA leaves none" if is_linear else f"that is {number(ours / pca, 2)} times PCA's"
    may_be_more = factors.in_use.all() and result.settings.sources + 1 < np.count_nonzero(_spreads(result))
    more = " No more sources were tried; --sources allows more." if may_be_more else ""
    return f"{noise} The squared error is {number(ours, 3)}; {beside}.{more}"


def _cautions(result: FactorResult) -> Iterator[str]:
    factors, run = result.factors, result.factors.run
    if not factors.decided:
        yield "The sweeps ran out while another number of sources was catching up; raise --sweeps."
    elif factors.dependent and not factors.in_use.any():
        yield "Yet a rank test shows that they depend on one another, too weakly for a source to gain."
    if exact := [*compress(result.columns, run.noise_stds < _EXACT * _spreads(result))]:
        yield f"Column {exact[0]} is fitted exactly; if it is derived from others, --drop it."
    yield from run_cautions(run)
