"""The report of `check`: its tables, figures and verdict, and its JSON."""

from collections.abc import Iterator
from math import comb
from typing import Any

from hesscli.api.check import CheckResult, ModelCheck, UnusableModel
from hesscli.arrays import Shape
from hesscli.gate import blocks as gate
from hesscli.gate.blocks import CONFIRMED, GROUPED, UNRESOLVED, UNVERIFIED, WRONG, ZERO, ZERO_ON_SAMPLE
from hesscli.gate.methods import MethodRun, SweepTable
from hesscli.gate.settings import METHOD_NAMES, Settings
from hesscli.gate.verdict import Findings
from hesscli.network.layout import Layout
from hesscli.report.curvature import curvature_keys, eigenvalue_section
from hesscli.report.document import Cell, Document, Facts, Listing, Note, Part, Section, Table
from hesscli.report.figures import Axis, Guide, HeatMap, Plot, Series
from hesscli.report.opening import opening, setting_keys, time_facts
from hesscli.spelling import flag
from hesscli.text import Verdict, counted, dimensions, duration, number

_MAX_LISTED = 12  # blocks of one status
_FROM_THE_RESULT = (
    "worst_block",
    "worst_entry",
    "unresolved_blocks",
    "factor",
    "max_discrepancy",
    "max_relative_discrepancy",
)
_BLOCK_KEYS = {"unresolved": UNVERIFIED, "zero": (ZERO,), "confirmed": (CONFIRMED,), "wrong": (WRONG,)}


def document(result: CheckResult) -> Document:
    (first, *others), settings = result.models, result.settings
    if not others:
        return Document("check", first.path, list(_sections(first, settings, is_alone=True)), _verdict(first))
    sections = [section for model in result.models for section in _among_several(model, settings)]
    subject = flag("self_test") if result.is_self_test else counted(len(result.models), "model")
    return Document("check", subject, [*sections, _summary(result)], _overall_verdict(result))


def _among_several(model: ModelCheck | UnusableModel, settings: Settings) -> list[Section]:
    """Return one section for a model that passed, unless a sweep was asked for, and otherwise them all."""
    if isinstance(model, UnusableModel) or not model.passed or settings.sweep:
        return [s._replace(title=f"{model.path}: {s.title.lower()}") for s in _sections(model, settings)]
    findings, head = model.findings, opening(model.setting, model.path)
    rows = [*time_facts(findings.seconds), *_maximum(model), *_blocks(model, settings)]
    rows += [("Passed", each.message) for each in findings.outcomes if each.test not in METHOD_NAMES]
    rows += [("Scope", Note(clause, "warn")) for clause in model.scope]
    return [head._replace(parts=[*head.parts, Facts(rows), _discrepancy_map(findings)])]


def _sections(
    model: ModelCheck | UnusableModel, settings: Settings, is_alone: bool = False
) -> Iterator[Section]:
    if isinstance(model, UnusableModel):
        sentence, *command = model.message.split("\n  ")
        yield Section("Unusable", [Note(sentence, "bad"), *([Listing(command)] if command else [])])
        return
    findings = model.findings
    in_verdict = findings.failure if is_alone else None
    yield opening(model.setting)
    if findings.runs:
        yield Section("Methods", [_methods(findings, settings)])
    yield Section("Discrepancy", list(_discrepancies(model)))
    if findings.sweep is not None:
        yield Section("Discrepancy by step", _sweep_parts(findings.sweep, settings))
    yield Section("Blocks", [Facts(list(_blocks(model, settings)))])
    if findings.curvature is not None:
        yield eigenvalue_section(findings.curvature)
    rows = [
        (each.test, _result(each.passed), "see the verdict" if each is in_verdict else each.message)
        for each in findings.outcomes
    ]
    yield Section("Tests", [Table(("Test", "Result", "Finding"), rows, text_columns=(0, 1, 2))])


def _methods(findings: Findings, settings: Settings) -> Table:
    def row(run: MethodRun) -> tuple[Cell, ...]:
        steps = " to ".join(dict.fromkeys(map(number, run.steps)))
        entries = "all" if run.whole else f"{run.discrepancy.entries:,}"
        return METHOD_NAMES[run.method], entries, steps, run.limited_by, duration(run.seconds)

    entries = "all" if findings.forms_exact else "products"
    exact = ("exact", entries, "", "", duration(findings.seconds["exact"]))
    notes = ["Finite differences check the exact Hessian. Four-pass takes them of the loss alone."]
    if settings.eps is None:
        notes.append("Steps were chosen for each tensor.")
    if findings.samples_entries:
        notes.append(f"A count is a sample of the entries; {flag('full')} takes them all.")
    headings = ("Method", "Entries", "Step", "Limited by", "Time")
    return Table(headings, [exact, *map(row, findings.runs)], " ".join(notes), text_columns=(0, 3))


def _discrepancies(model: ModelCheck) -> Iterator[Part]:
    findings = model.findings
    rows = [
        (f"{each.first} against {each.second}", number(each.absolute, 3), number(each.relative, 3))
        for each in findings.discrepancies
    ]
    note = "Relative is the absolute discrepancy over the exact Hessian's largest entry."
    yield Table(("Between", "Max absolute", "Relative"), rows, note)
    asymmetries = [("Asymmetry", f"{number(a.absolute, 3)} in {a.first}") for a in findings.asymmetries]
    yield Facts([*asymmetries, *_maximum(model)])
    yield _discrepancy_map(findings)


def _maximum(model: ModelCheck) -> list[tuple[str, Cell]]:
    absolute, relative = number(model.max_discrepancy, 3), number(model.max_relative_discrepancy, 3)
    return [
        ("Discrepancy", f"at most {absolute} absolute, {relative} relative"),
        ("Worst entry", "row {}, column {}".format(*model.worst_entry)),
    ]


def _blocks(model: ModelCheck, settings: Settings) -> Iterator[tuple[str, Cell]]:
    findings, blocks, layout = model.findings, model.findings.blocks, model.findings.layout
    confirmed = f"{blocks.count(CONFIRMED):,} of {comb(len(layout.tensors) + 1, 2):,} tensor pairs"
    yield "Confirmed", f"{confirmed}, each to within {number(settings.tol)} of its largest value"
    if zero := blocks.count(ZERO):
        yield "Zero", f"{zero:,}"
    if unseen := blocks.count(ZERO_ON_SAMPLE):
        yield "Zero on sample", Note(f"{unseen:,}, which may not be zero on all the data", "warn")
    if grouped := blocks.count(GROUPED):
        yield "Grouped", Note(f"{grouped:,} agree only in sums with others, which confirms none", "warn")
    for status in (WRONG, UNRESOLVED):
        listed = sorted(blocks.having(status), key=blocks.error, reverse=status == WRONG)
        for index, block in enumerate(listed[:_MAX_LISTED]):
            text = " against ".join(gate.block_labels(layout, block))
            if status == WRONG:
                text += f", off by {number(blocks.error(block), 2)}"
            yield "" if index else status.name.title(), Note(text, "bad" if status == WRONG else "warn")
        if len(listed) > _MAX_LISTED:
            yield "", f"and {len(listed) - _MAX_LISTED:,} more, which {flag('json')} lists"
    yield "Judged on", _coverage(model)
    yield "Matrix", _matrix_coverage(model)
    yield "Kinks", _kinks(findings.crossings)


def _kinks(crossings: int) -> str:
    return f"{crossings:,} crossed by a step, and held on the same branch" if crossings else "none crossed"


def _coverage(model: ModelCheck) -> Cell:
    plan, tensors, rows = model.findings.plan, len(model.findings.layout.tensors), model.setting.samples
    text = f"{counted(plan.groups * plan.probes, 'direction')} that move every weight"
    if plan.groups < tensors:
        text += f", up to {-(-tensors // plan.groups)} tensors at a time"
    text += f", and {_rows(plan.rows, rows, model.findings.cropped_to)}"
    is_whole = (plan.groups, plan.rows, model.findings.cropped_to) == (tensors, rows, None)
    return text if is_whole else Note(f"{text}; {flag('budget')} covers more", "warn")


def _matrix_coverage(model: ModelCheck) -> Cell:
    if (matrix := model.findings.matrix) is None:
        return Note("not formed: only Hessian-vector products were tested", "warn")
    text = f"formed on {_rows(matrix.rows, model.setting.samples, matrix.cropped_to)}"
    if layers := matrix.layers:
        names = ", ".join(layers) if len(layers) <= _MAX_LISTED else counted(len(layers), "layer")
        text += f", for only {names}"
    text += f"; {counted(matrix.confirmed, 'block')} confirmed"
    return Note(text, "warn") if layers else text


def _rows(count: int, total: int | None, cropped_to: tuple[Shape, ...] | None) -> str:
    text = f"{'all' if count == total else f'{count:,} of'} {counted(total or 0, 'row')}"
    return f"{text}, cropped to {' and '.join(map(dimensions, cropped_to))}" if cropped_to else text


def _summary(result: CheckResult) -> Section:
    def row(model: ModelCheck | UnusableModel) -> tuple[Cell, ...]:
        discrepancy = model.max_discrepancy if isinstance(model, ModelCheck) else None
        return model.path, _result(model.passed), model.cause or "", number(discrepancy, 3)

    headings = "Model", "Result", "Cause", "Max discrepancy"
    return Section("Models", [Table(headings, [*map(row, result.models)], text_columns=(0, 1, 2))])


def _result(passed: bool) -> Note:
    return Note("passed", "good") if passed else Note("FAILED", "bad")


def _verdict(model: ModelCheck | UnusableModel) -> Verdict:
    sentence = _sentence(model.message)
    if isinstance(model, UnusableModel) or not model.passed:
        headline = "Inconclusive" if model.cause == "inconclusive" else f"Failed: {model.cause}"
        return Verdict(headline, sentence, "bad")
    among = " among the entries sampled" if model.findings.samples_entries else ""
    discrepancy = f"Max discrepancy {number(model.max_discrepancy, 3)}{among}."
    limits = [
        _sentence(each.message) for each in model.findings.outcomes if each.test.startswith(("max-", "min-"))
    ]
    return Verdict("Passed", " ".join([sentence, discrepancy, *limits]), "good")


def _sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def _overall_verdict(result: CheckResult) -> Verdict:
    models = result.checked
    if failed := [model.path for model in result.models if not model.passed]:
        sentence = f"{len(failed):,} of {len(result.models):,} did not pass: {', '.join(failed)}"
        return Verdict("Failed", f"{sentence}.", "bad")
    counts = {
        "had made-up rows or a made-up loss": sum(bool(model.made_up) for model in models),
        "had the matrix tested in part or not at all": sum(bool(model.untested_matrix) for model in models),
        "had blocks left unconfirmed": sum(model.unresolved_blocks > 0 for model in models),
    }
    clauses = [f"{count:,} {words}" for words, count in counts.items() if count]
    sentence = "; ".join([f"No block was found wrong in any of the {len(models):,} models", *clauses])
    return Verdict("Passed", f"{sentence}.", "good")


def _discrepancy_map(findings: Findings) -> HeatMap:
    """Return the map: entry by entry where a whole matrix was compared, and otherwise block by block."""
    tensors = findings.layout.tensors
    whole = [(c.discrepancy, c.errors) for c in findings.comparisons if c.kind == "matrix"] or [
        (run.discrepancy, run.errors.values) for run in findings.runs if run.whole
    ]
    if not whole:
        caption = "Each block's error along the probes, over its largest value. The ring marks the worst."
        blocks = findings.blocks
        spans = [(tensor.label, 1) for tensor in tensors]
        return HeatMap("Discrepancy by block", blocks.errors, spans, blocks.worst, caption)
    discrepancy, errors = max(whole, key=lambda pair: pair[0].absolute)
    title = f"Discrepancy: {discrepancy.first} against {discrepancy.second}"
    mark = findings.worst_entry if findings.comparisons else discrepancy.entry
    spans = [(tensor.label, tensor.size) for tensor in tensors]
    return HeatMap(title, errors, spans, mark, "Each entry's absolute discrepancy. The ring marks the worst.")


def _sweep_parts(sweep: SweepTable, settings: Settings) -> list[Part]:
    errors = {METHOD_NAMES[method]: by_step for method, by_step in sweep.errors.items()}
    series = [Series(name, sweep.steps, by_step, "line-points") for name, by_step in errors.items()]
    guides = [Guide(flag("tol"), y=settings.tol)]
    guides += [Guide(flag("eps"), x=settings.eps)] if settings.eps else []
    caption = "On the right, truncation falls as eps^2. On the left, round-off grows as the step shrinks."
    axes = Axis(f"step ({flag('eps')})", "log"), Axis("relative discrepancy", "log")
    plot = Plot("Discrepancy by step", *axes, series, guides, caption, True)
    rows = [
        (number(step), *(number(error, 2) for error in at_step))
        for step, *at_step in zip(sweep.steps, *errors.values(), strict=True)
    ]
    note = f"Relative discrepancy with the exact matrix, on {counted(sweep.weights, 'weight')}."
    return [plot, Table(("Step", *(name.capitalize() for name in errors)), rows[::-1], note, text_columns=())]


def json_keys(result: CheckResult) -> dict[str, Any]:
    return {
        "passed": result.passed,
        "max_discrepancy": result.max_discrepancy,
        "max_relative_discrepancy": result.max_relative_discrepancy,
        "tol": result.settings.tol,
        "eps": result.settings.eps,
        "models": [_model_keys(model) for model in result.models],
    }


def _model_keys(model: ModelCheck | UnusableModel) -> dict[str, Any]:
    verdict = {"path": model.path, "passed": model.passed, "cause": model.cause, "message": model.message}
    if isinstance(model, UnusableModel):
        return verdict | dict.fromkeys(("data_source", *_FROM_THE_RESULT))
    figures = {name: getattr(model, name) for name in _FROM_THE_RESULT}
    tests = [
        {"name": each.test, "passed": each.passed, "cause": each.cause, "message": each.message}
        for each in model.tests
    ]
    return setting_keys(model.setting) | verdict | figures | {"tests": tests} | _findings_keys(model.findings)


def _findings_keys(findings: Findings) -> dict[str, Any]:
    layout, plan, sweep, matrix = findings.layout, findings.plan, findings.sweep, findings.matrix
    return {
        "blocks": {
            key: [gate.block_labels(layout, block) for block in findings.blocks.having(*statuses)]
            for key, statuses in _BLOCK_KEYS.items()
        },
        "discrepancies": [_discrepancy_keys(each, layout) for each in findings.discrepancies],
        "asymmetries": [_discrepancy_keys(each, layout) for each in findings.asymmetries],
        "methods": [
            {"name": run.method, "whole": run.whole, "steps": run.steps, "limited_by": run.limited_by}
            for run in findings.runs
        ],
        "crossings": findings.crossings,
        "coverage": {
            "rows": plan.rows,
            "cropped_to": findings.cropped_to,
            "tensors": len(layout.tensors),
            "directions": plan.groups * plan.probes,
            "tensor_groups": plan.groups,
            "grouped_blocks": findings.blocks.count(GROUPED),
            "exact_matrix": findings.forms_exact,
            "matrix": matrix and matrix._asdict(),
        },
        "sweep": sweep and {"steps": sweep.steps, **sweep.errors},
        "curvature": findings.curvature and curvature_keys(findings.curvature),
        "timings": findings.seconds,
    }


def _discrepancy_keys(discrepancy: gate.Discrepancy, layout: Layout) -> dict[str, Any]:
    return {
        "between": (discrepancy.first, discrepancy.second),
        "absolute": discrepancy.absolute,
        "relative": discrepancy.relative,
        "entry": gate.entry_labels(layout, discrepancy.entry),
        "entries": discrepancy.entries,
    }
