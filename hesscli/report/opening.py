"""How every report opens: which function was differentiated, on which rows, and how well it fits them."""

from collections.abc import Iterator, Mapping
from typing import Any

from hesscli.api.held_out import HeldOutSource
from hesscli.api.problem import Setting
from hesscli.loaders.data.rows import listed
from hesscli.network.layout import Layout
from hesscli.report.document import Cell, Fact, Facts, Listing, Note, Section, named
from hesscli.report.formats import pick
from hesscli.spelling import flag
from hesscli.text import counted, duration, number

_LOSS_SOURCES = {
    "model": "stored in the model",
    "option": f"from {flag('loss')}",
    "fallback": "chosen to suit the output",
}

_REDUCTIONS = {
    "mean": "mean over the rows",
    "sum": "sum over the rows",
    "mean_with_sample_weight": "mean by the sum of the sample weights",
}


def subject(setting: Setting) -> str:
    return setting.path or "(a model in memory)"


def opening(setting: Setting, title: str = "Setting") -> Section:
    """Return the section that says what was differentiated."""
    rows = [*_model(setting), *named("Loss", _loss(setting)), *named("Data", _data(setting)), *_fit(setting)]
    if setting.advice is None:
        return Section(title, [Facts(rows)])
    sentence, *command = setting.advice.split("\n  ")
    return Section(title, [Facts(rows), Note(sentence, "warn"), Listing(command)])


def setting_keys(setting: Setting) -> dict[str, Any]:
    """Return the JSON keys that every report of a model has."""
    return {
        **pick(setting, "path origin weights trainable_weights"),
        "selected_layers": setting.layers,
        "losses": [pick(loss, "output name reduction weight from_logits options") for loss in setting.losses],
        **pick(setting, "loss_source data_source data_path samples classes seed"),
        "weight_decay": setting.weight_decay.rate,
        "excluded_from_weight_decay": setting.weight_decay.excluded + setting.weight_decay.undecayed,
        **pick(setting, "decay_note decay_penalty"),
        **pick(setting, "loss weight_penalty gradient_norm accuracy weighted_accuracy notes advice"),
        "dead_units": setting.dead_units and pick(setting.dead_units, "layer dead units"),
    }


def tensor_keys(layout: Layout) -> list[dict[str, Any]]:
    return [pick(tensor, "label shape start size") for tensor in layout.tensors]


def tensor_spans(layout: Layout) -> list[tuple[str, int]]:
    return [(tensor.label, tensor.size) for tensor in layout.tensors]


def time_facts(timings: Mapping[str, float]) -> list[Fact]:
    """Return the times three to a line, so that no line breaks between a number and its unit."""
    texts = [f"{stage} {duration(seconds)}" for stage, seconds in timings.items()]
    return named("Time", (", ".join(texts[start : start + 3]) for start in range(0, len(texts), 3)))


def _model(setting: Setting) -> Iterator[Fact]:
    yield "Model", f"{setting.origin}; inference mode, float64"
    if setting.layers is None:
        yield "Weights", f"{setting.weights:,} trainable"
    else:
        chosen = ", ".join(setting.layers)
        yield "Weights", f"{setting.weights:,} of {setting.trainable_weights:,} trainable, in {chosen}"


def _loss(setting: Setting) -> Iterator[Cell]:
    if not setting.losses or setting.loss_source is None:
        yield Note("none", "muted")
        return
    reductions = {_REDUCTIONS[loss.reduction] for loss in setting.losses}
    for loss in setting.losses:
        text = f"{loss.output}: {loss.text}" if len(setting.losses) > 1 else loss.text
        yield f"{text}, {_REDUCTIONS[loss.reduction]}" if len(reductions) > 1 else text
    terms = [*reductions] if len(reductions) == 1 else []
    if setting.penalties:
        terms.append("plus penalties")
    remarks = "; ".join(filter(None, [", ".join(terms), _LOSS_SOURCES[setting.loss_source]]))
    yield Note(remarks, "warn" if setting.loss_source == "fallback" else "plain")
    if (decay := setting.weight_decay).rate:
        spared = f", except on {listed(names, 6)}" if (names := decay.excluded + decay.undecayed) else ""
        yield f"plus weight decay {number(decay.rate)}{spared}"
    if setting.decay_note:
        yield setting.decay_note


def _data(setting: Setting) -> Iterator[Cell]:
    if setting.samples is None:
        yield Note("none", "muted")
    elif setting.data_source == "synthetic":
        yield Note(f"{counted(setting.samples, 'synthetic row')}, seed {setting.seed}", "warn")
    else:
        origin = "the model's file" if setting.data_source == "model" else setting.data_path or "arrays"
        yield f"{counted(setting.samples, 'row')} from {origin}"
    yield from setting.notes


def _fit(setting: Setting) -> Iterator[Fact]:
    if setting.loss is None:
        return
    decay = setting.decay_penalty or 0.0
    parts = {"penalty": (setting.weight_penalty or 0.0) - decay, "decay": decay}
    shares = " and ".join(f"{number(part)} is weight {name}" for name, part in parts.items() if part)
    yield "Loss value", number(setting.loss, 6) + (f", of which {shares}" if shares else "")
    yield from named("Accuracy", (_accuracy(setting, output) for output in setting.accuracy))
    yield "Gradient norm", number(setting.gradient_norm)
    if found := setting.dead_units:
        text = f"{found.dead:,} of {found.units:,} in {found.layer}: these rows give them no gradient"
        yield "Dead units", Note(text, "warn")


def _accuracy(setting: Setting, output: str) -> str:
    text = f"{setting.accuracy[output]:.1%}"
    if output in setting.weighted_accuracy:
        text += f" unweighted, {setting.weighted_accuracy[output]:.1%} weighted"
    return f"{text} ({output})" if len(setting.losses) > 1 else text


def held_out_facts(source: HeldOutSource, label: str, part: str = "") -> list[Fact]:
    """Return where held-out rows came from and how they were read. `part` says which of them were used."""
    return named(
        label, [f"{part}{counted(source.rows, 'held-out row')} from {source.path or 'arrays'}", *source.notes]
    )


def penalty_names(setting: Setting) -> str:
    """Return the names of the parts of the loss that read no target; empty if there are none."""
    parts = {"penalties": setting.penalties, "weight decay": setting.weight_decay.rate}
    return " and ".join(name for name, is_present in parts.items() if is_present)
