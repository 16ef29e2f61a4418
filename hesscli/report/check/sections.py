"""The tables and the verdict of `check`."""

from collections.abc import Iterator
from math import comb

from hesscli.analysis.gate.blocks import Status, block_labels
from hesscli.analysis.gate.methods.three_ways import MethodRun
from hesscli.analysis.gate.outcomes import Discrepancy
from hesscli.analysis.gate.settings import METHOD_NAMES, Settings
from hesscli.analysis.gate.verdict import Findings
from hesscli.api.check import CheckResult, ModelCheck, UnusableModel
from hesscli.arrays import Shape
from hesscli.report.check.figures import discrepancy_map, sweep_parts
from hesscli.report.curvature import eigenvalue_section
from hesscli.report.document import Cell, Document, Facts, Listing, Note, Part, Section, Table
from hesscli.report.opening import opening, time_facts
from hesscli.text import Verdict, counted, dimensions, duration, number

_MAX_LISTED = 12  # blocks of one status


def document(result: CheckResult) -> Document:
    (first, *others), settings = result.models, result.settings
    if not others:
        return Document("check", first.path, list(_sections(first, settings, is_alone=True)), _verdict(first))
    sections = [section for model in result.models for section in _among_several(model, settings)]
    subject = "--self-test" if result.is_self_test else counted(len(result.models), "model")
    return Document("check", subject, [*sections, _summary(result)], _overall_verdict(result))


def _among_several(model: ModelCheck | UnusableModel, settings: Settings) -> list[Section]:
    """A model that passed gets one section, unless a sweep was asked for."""
    if isinstance(model, UnusableModel) or not model.passed or settings.sweep:
        return [s._replace(title=f"{model.path}: {s.title.lower()}") for s in _sections(model, settings)]
    findings, head = model.findings, opening(model.setting, model.path)
    rows = [*time_facts(findings.seconds), *_maximum(model), *_blocks(model, settings)]
    rows += [("Passed", each.message) for each in findings.outcomes if each.test not in METHOD_NAMES]
    rows += [("Scope", Note(clause, "warn")) for clause in model.scope]
    return [head._replace(parts=[*head.parts, Facts(rows), discrepancy_map(findings)])]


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
        yield Section("Discrepancy by step", sweep_parts(findings.sweep, settings))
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
    notes = ["Steps were chosen for each tensor."] if settings.eps is None else []
    if findings.samples_entries:
        notes.append("A count is a sample of the entries; --full takes them all.")
    headings = ("Method", "Entries", "Step", "Limited by", "Time")
    return Table(headings, [exact, *map(row, findings.runs)], " ".join(notes), text_columns=(0, 3))


def _discrepancies(model: ModelCheck) -> Iterator[Part]:
    findings = model.findings

    def row(each: Discrepancy) -> tuple[str, ...]:
        return f"{each.first} against {each.second}", number(each.absolute, 3), number(each.relative, 3)

    rows = [row(each) for each in findings.discrepancies]
    yield Table(
        ("Between", "Max absolute", "Relative"), rows, "Relative is to the exact one's largest entry."
    )
    asymmetries = [("Asymmetry", f"{number(a.absolute, 3)} in {a.first}") for a in findings.asymmetries]
    yield Facts([*asymmetries, *_maximum(model)])
    yield discrepancy_map(findings)


def _maximum(model: ModelCheck) -> list[tuple[str, Cell]]:
    absolute, relative = number(model.max_discrepancy, 3), number(model.max_relative_discrepancy, 3)
    return [
        ("Discrepancy", f"at most {absolute} absolute, {relative} relative"),
        ("Worst entry", "row {}, column {}".format(*model.worst_entry)),
    ]


def _blocks(model: ModelCheck, settings: Settings) -> Iterator[tuple[str, Cell]]:
    findings, layout = model.findings, model.findings.layout
    confirmed, total = len(findings.blocks.having(Status.CONFIRMED)), comb(len(layout.tensors) + 1, 2)
    yield (
        "Confirmed",
        f"{confirmed:,} of {total:,} tensor pairs, each to {number(settings.tol)} of its largest value",
    )
    if zero := findings.blocks.having(Status.ZERO):
        yield "Zero", f"{len(zero):,}"
    if unseen := findings.blocks.having(Status.ZERO_ON_SAMPLE):
        yield "Zero on sample", Note(f"{len(unseen):,}, which may not be zero on all the data", "warn")
    if grouped := findings.blocks.having(Status.GROUPED):
        yield "Grouped", Note(f"{len(grouped):,} agree only in sums with others, which confirms none", "warn")
    for status, name in ((Status.WRONG, "Wrong"), (Status.UNRESOLVED, "Unresolved")):
        blocks = sorted(
            findings.blocks.having(status), key=findings.blocks.error, reverse=status == Status.WRONG
        )
        for index, block in enumerate(blocks[:_MAX_LISTED]):
            text = " against ".join(block_labels(layout, block))
            if status == Status.WRONG:
                text += f", off by {number(findings.blocks.error(block), 2)}"
            yield "" if index else name, Note(text, "bad" if status == Status.WRONG else "warn")
        if len(blocks) > _MAX_LISTED:
            yield "", f"and {len(blocks) - _MAX_LISTED:,} more, which --json lists"
    yield "Judged on", _coverage(model)
    yield "Matrix", _matrix_coverage(model)
    yield "Kinks", f"{counted(findings.crossings, 'crossing')} held" if findings.crossings else "none crossed"


def _coverage(model: ModelCheck) -> Cell:
    plan, tensors, rows = model.findings.plan, len(model.findings.layout.tensors), model.setting.samples
    text = f"{counted(plan.groups * plan.probes, 'direction')} that move every weight"
    if plan.groups < tensors:
        text += f", up to {-(-tensors // plan.groups)} tensors at a time"
    text += f", and {_rows(plan.rows, rows, model.findings.cropped_to)}"
    is_whole = (plan.groups, plan.rows, model.findings.cropped_to) == (tensors, rows, None)
    return text if is_whole else Note(f"{text}; --budget buys more", "warn")


def _matrix_coverage(model: ModelCheck) -> Cell:
    if (matrix := model.findings.matrix) is None:
        return Note("not formed: only Hessian products were tested", "warn")
    text = f"formed on {_rows(matrix.rows, model.setting.samples, matrix.cropped_to)}"
    if matrix.layers is None:
        return f"{text}; {counted(matrix.confirmed, 'block')} confirmed"
    names = (
        ", ".join(matrix.layers)
        if len(matrix.layers) <= _MAX_LISTED
        else counted(len(matrix.layers), "layer")
    )
    return Note(f"{text}, for only {names}; {counted(matrix.confirmed, 'block')} confirmed", "warn")


def _rows(count: int, total: int | None, cropped_to: tuple[Shape, ...] | None) -> str:
    text = f"{'all' if count == total else f'{count:,} of'} {counted(total or 0, 'row')}"
    return f"{text}, cropped to {' and '.join(map(dimensions, cropped_to))}" if cropped_to else text


def _summary(result: CheckResult) -> Section:
    rows = [
        (
            model.path,
            _result(model.passed),
            model.cause or "",
            number(model.max_discrepancy if isinstance(model, ModelCheck) else None, 3),
        )
        for model in result.models
    ]
    return Section(
        "Models", [Table(("Model", "Result", "Cause", "Max discrepancy"), rows, text_columns=(0, 1, 2))]
    )


def _result(passed: bool) -> Note:
    return Note("passed", "good") if passed else Note("FAILED", "bad")


def _verdict(model: ModelCheck | UnusableModel) -> Verdict:
    sentence = f"{model.message[0].upper()}{model.message[1:]}."
    if isinstance(model, ModelCheck) and model.passed:
        among = " among the entries sampled" if model.findings.samples_entries else ""
        return Verdict(
            "Passed", f"{sentence} Max discrepancy {number(model.max_discrepancy, 3)}{among}.", "good"
        )
    return Verdict(
        "Inconclusive" if model.cause == "inconclusive" else f"Failed: {model.cause}", sentence, "bad"
    )


def _overall_verdict(result: CheckResult) -> Verdict:
    failed = [model.path for model in result.models if not model.passed]
    if not failed:
        models = result.checked
        counts = {
            "had made-up rows or a made-up loss": sum(bool(model.made_up) for model in models),
            "had the matrix tested in part or not at all": sum(bool(m.untested_matrix) for m in models),
            "had blocks left unconfirmed": sum(model.unresolved_blocks > 0 for model in models),
        }
        clauses = [f"{count:,} {words}" for words, count in counts.items() if count]
        sentence = "; ".join([f"No block was found wrong in any of the {len(models):,} models", *clauses])
        return Verdict("Passed", f"{sentence}.", "good")
    return Verdict(
        "Failed", f"{len(failed):,} of {len(result.models):,} did not pass: {', '.join(failed)}.", "bad"
    )
