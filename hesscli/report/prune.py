"""The report of `prune`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hesscli.analysis.pruning_scores import PrunedScores
from hesscli.analysis.validation import FEW_ROWS
from hesscli.api.prune import PruneResult
from hesscli.engine.evaluation import Score
from hesscli.report.document import Document, Fact, Facts, Listing, Note, Part, Section, Table
from hesscli.report.figures import Axis, Bars, Guide, Plot, Series
from hesscli.report.formats import pick
from hesscli.report.opening import held_out_facts, opening, penalty_names, setting_keys, subject, time_facts
from hesscli.spelling import command_for, flag, typed_choices, typed_setting
from hesscli.text import Tone, Verdict, counted, number, percent


def document(result: PruneResult) -> Document:
    sections = [opening(result.setting), Section("Pruning", [Facts(list(_facts(result)))])]
    if result.curve:
        sections.append(Section("Curve", [_curve_table(result), *_curve_plots(result)]))
    elif result.pruned:
        sections += [Section("Result", [_comparison(result, result.pruned)]), _layers(result)]
    sections.append(Section("Written" if result.output else "Next", list(_next_step(result))))
    return Document("prune", subject(result.setting), sections, _verdict(result))


def json_keys(result: PruneResult) -> dict[str, Any]:
    held_out, tensors, suggested = result.held_out, result.tensors, result.suggested
    return {
        **setting_keys(result.setting),
        "prunable_weights": result.prunable.sum(),
        "sparsity_before": result.sparsity_before,
        "measured_on": "validation" if held_out else "training",
        "validation_path": held_out and held_out.path,
        "measured_rows": result.measured_rows,
        "repeated_rows": held_out and held_out.repeated_rows,
        "loss_before": result.before.loss,
        "output_losses_before": result.before.output_losses,
        "accuracy_before": result.before.accuracy,
        **_point_keys(result.pruned),
        "layers": tensors and [pick(each, "label size sparsity magnitude_sparsity") for each in tensors],
        "curve": list(map(_point_keys, result.curve)),
        "suggested_sparsity": suggested and suggested.target,
        **pick(result, "stages stage_rows output timings"),
    }


def _point_keys(point: PrunedScores | None) -> dict[str, Any]:
    return {
        "sparsity": point and point.sparsity,
        "method": point and point.method,
        "loss_after": point and point.after.loss,
        "output_losses_after": point and point.after.output_losses,
        "accuracy_after": point and point.after.accuracy,
        "magnitude_loss": point and point.magnitude.loss,
        "magnitude_output_losses": point and point.magnitude.output_losses,
        "magnitude_accuracy": point and point.magnitude.accuracy,
    }


def _facts(result: PruneResult) -> Iterator[Fact]:
    held_out, count = result.held_out, int(result.prunable.sum())
    already = f", of which {percent(result.sparsity_before)} were zero" if result.sparsity_before else ""
    yield "Prunable", f"{counted(count, 'weight')} in kernels and embeddings{already}"
    rows = counted(result.stage_rows, "row")
    drawn = f"all {rows}" if result.stage_rows == result.setting.samples else f"{rows} drawn afresh"
    yield "Method", f"optimal brain surgeon in {counted(result.stages, 'stage')}, each on {drawn}"
    total = held_out.rows if held_out else result.setting.samples or 0
    sample = f"a sample of {result.measured_rows:,} of " if result.measured_rows < total else ""
    if held_out:
        yield from held_out_facts(held_out, "Measured on", sample)
    else:
        advice = f"so the result is optimistic; {flag('validate')} takes held-out ones"
        yield "Measured on", Note(f"{sample}the training rows, {advice}", "warn")
    if left_out := penalty_names(result.setting):
        yield "Losses", f"without the {left_out}, so that they measure the predictions alone"
    yield from time_facts(result.timings)


def _headings(result: PruneResult) -> list[str]:
    names = result.before.accuracy
    return ["Loss", *("Accuracy" if len(result.setting.losses) == 1 else f"Accuracy of {x}" for x in names)]


def _cells(score: Score) -> list[str]:
    return [number(score.unpenalised_loss), *(f"{share:.1%}" for share in score.accuracy.values())]


def _comparison(result: PruneResult, point: PrunedScores) -> Table:
    lines = [
        ("Before", result.sparsity_before, result.before),
        ("Brain surgeon", point.sparsity, point.surgeon),
        ("By magnitude", point.sparsity, point.magnitude),
    ]
    rows = [(name, percent(sparsity), *_cells(score)) for name, sparsity, score in lines]
    return Table(("", "Sparsity", *_headings(result)), rows)


def _layers(result: PruneResult) -> Section:
    assert result.tensors is not None
    labels, _, ours, theirs = zip(*result.tensors, strict=True)
    rows = [
        (label, f"{size:,}", f"{round(size * (1 - own)):,}", f"{own:.1%}", f"{other:.1%}")
        for label, size, own, other in result.tensors
    ]
    caption = "Weights are ranked across all the layers, so that each keeps as many as it needs."
    groups = [("pruned", 100 * np.array(ours)), ("by magnitude", 100 * np.array(theirs))]
    table = Table(("Tensor", "Weights", "Kept", "Sparsity", "By magnitude"), rows, caption)
    return Section("Layers", [table, Bars("Sparsity by layer", Axis("zeros, %"), labels, groups)])


def _curve_table(result: PruneResult) -> Table:
    points = [(result.sparsity_before, result.before, result.before)]
    points += [(point.sparsity, point.surgeon, point.magnitude) for point in result.curve]
    count, own = result.prunable.sum(), _headings(result)
    rows = [
        (percent(sparsity), f"{round(count * (1 - sparsity)):,}", *_cells(ours), *_cells(theirs))
        for sparsity, ours, theirs in points
    ]
    caption = f"Where pruning by magnitude is better, {flag('sparsity')} gives its weights."
    headings = (
        "Sparsity",
        "Kept",
        *own,
        *(f"Magnitude {heading[0].lower()}{heading[1:]}" for heading in own),
    )
    has_lost = any(point.method == "magnitude" for point in result.curve)
    return Table(headings, rows, caption if has_lost else "", text_columns=())


def _curve_plots(result: PruneResult) -> Iterator[Plot]:
    """Yield each accuracy and the loss against 1 / (1 - sparsity), which spreads out the sparse end."""
    factors = [1 / (1 - sparsity) for sparsity in (result.sparsity_before, *(x.target for x in result.curve))]
    scores = {
        "brain surgeon": [result.before, *(x.surgeon for x in result.curve)],
        "by magnitude": [result.before, *(x.magnitude for x in result.curve)],
    }
    across = Axis("times fewer weights (10 is a sparsity of 90%)", "log")
    guides = [Guide("suggested", x=1 / (1 - result.suggested.target))] if result.suggested else []
    for output, title in zip(result.before.accuracy, _headings(result)[1:], strict=True):
        shares = {name: [100 * each.accuracy[output] for each in some] for name, some in scores.items()}
        series = [Series(name, factors, values, "line-points") for name, values in shares.items()]
        yield Plot(title, across, Axis("accuracy, %"), series, guides)
    series = [
        Series(name, factors, [x.unpenalised_loss for x in some], "line-points")
        for name, some in scores.items()
    ]
    yield Plot(
        "Loss",
        across,
        Axis("loss", "log" if result.before.unpenalised_loss > 0 else "linear"),
        series,
        guides,
    )


def _next_step(result: PruneResult) -> Iterator[Part]:
    if result.output is not None:
        yield Facts([("File", str(result.output))])
        yield Note("Only the weights differ. It is no smaller until it is compressed or stored as sparse.")
        return
    options: dict[str, object] = {"output": result.usual_output} if result.usual_output else {}
    if result.pruned is None:
        point = result.suggested or next(iter(result.curve), None)
        options = {"sparsity": point.target, **options} if point else {}
    if options:
        aim = f"# {'Write' if 'output' in options else 'Get'} the pruned model."
        flags = [*typed_setting.get(), *typed_choices.get()]
        yield Listing([aim, command_for("prune", result.setting.path, flags, **options)])


def _verdict(result: PruneResult) -> Verdict:
    point = result.pruned or result.suggested or next(iter(result.curve), None)
    if point is None or not result.stages:
        return Verdict("Nothing to remove", f"{percent(result.sparsity_before)} are zero already.", "warn")
    share, cautions = percent(point.sparsity), list(_cautions(result, point))
    is_made_up = result.setting.data_source == "synthetic" and not result.held_out
    if is_made_up or (point.is_harmless and _has_few_rows(result)):
        headline = f"Undecided what pruning {share} costs"
    elif result.pruned:
        headline = f"{share} pruned, {'at little cost' if point.is_harmless else 'at a cost'}"
    else:
        headline = (
            f"{share} can be pruned at little cost" if point.is_harmless else f"Even {share} has a cost"
        )
    before, after = (_figures_of(result, score) for score in (result.before, point.after))
    changes = (f"the {name} goes from {before[name]} to {after[name]}" for name in before)
    sentence = f"On the {'held-out' if result.held_out else 'training'} rows {', and '.join(changes)}"
    if point.method == "surgeon":
        sentence += f"; pruning by magnitude leaves {_in_words(result, point.magnitude)}"
    tone: Tone = "good" if point.is_harmless and result.held_out and not cautions else "warn"
    return Verdict(headline, " ".join([f"{sentence}.", *cautions]), tone)


def _has_few_rows(result: PruneResult) -> bool:
    return result.held_out is not None and result.measured_rows < FEW_ROWS


def _figures_of(result: PruneResult, score: Score) -> dict[str, str]:
    """Return what a sentence gives of a score, by name: its loss, after its accuracy if it has just one."""
    (loss, *accuracies), (_, *headings) = _cells(score), _headings(result)
    figures = {f"a{headings[0][1:]}": accuracies[0]} if len(accuracies) == 1 else {}
    return figures | {"unpenalised loss" if penalty_names(result.setting) else "loss": loss}


def _in_words(result: PruneResult, score: Score) -> str:
    return " and ".join(_figures_of(result, score).values())


def _cautions(result: PruneResult, point: PrunedScores) -> Iterator[str]:
    ours, theirs = point.surgeon, point.magnitude
    for name in point.harmed if len(ours.output_losses) > 1 else ():
        before, after = (number(score.output_losses[name]) for score in (result.before, point.after))
        yield f"It harms {name}, whose loss goes from {before} to {after}."
    if point.method == "magnitude":
        left = _in_words(result, ours)
        yield f"These are the weights of pruning by magnitude, since the surgeon left {left}."
    elif theirs.unpenalised_loss < ours.unpenalised_loss:
        yield "Pruning by magnitude has the lower loss here."
    elif any(share > ours.accuracy[name] for name, share in theirs.accuracy.items()):
        yield "Pruning by magnitude has the higher accuracy here."
    if _has_few_rows(result):
        yield f"{result.measured_rows} held-out rows are too few to measure the cost well."
    if result.setting.data_source == "synthetic":
        yield "The rows are made up, so the repair does not suit your data."
    if result.pruned and not point.is_harmless:
        yield f"Without {flag('sparsity')}, the curve shows what less would cost."
