"""How every report opens: which function was differentiated, on which rows, and how well it fits them."""

from collections.abc import Iterator, Mapping
from typing import Any

from hesscli.api.problem import Setting
from hesscli.network.layout import Layout
from hesscli.report.document import Cell, Facts, Note, Section
from hesscli.report.text import counted, duration, number, percent

_LOSS_SOURCES = {
    "model": "stored in the model",
    "option": "from --loss",
    "fallback": "chosen to suit the output",
}


def subject(setting: Setting) -> str:
    return setting.path or "(a model in memory)"


def opening(setting: Setting, title: str = "Setting") -> Section:
    rows = [*_model(setting), *_loss(setting), *_data(setting), *_fit(setting)]
    shown = [
        (name if not index or name != rows[index - 1][0] else "", value)
        for index, (name, value) in enumerate(rows)
    ]
    return Section(title, [Facts(shown)])


def setting_keys(setting: Setting) -> dict[str, Any]:
    """The JSON keys that every report of a model has."""
    return {
        "path": setting.path,
        "origin": setting.origin,
        "weights": setting.weights,
        "trainable_weights": setting.trainable_weights,
        "selected_layers": setting.layers,
        "losses": setting.losses,
        "loss_source": setting.loss_source,
        "data_source": setting.data_source,
        "data_path": setting.data_path,
        "samples": setting.samples,
        "classes": setting.classes,
        "seed": setting.seed,
        "loss": setting.loss,
        "weight_penalty": setting.weight_penalty,
        "gradient_norm": setting.gradient_norm,
        "accuracy": setting.accuracy,
        "notes": setting.notes,
    }


def tensor_keys(layout: Layout) -> list[dict[str, Any]]:
    return [
        {"label": tensor.label, "shape": tensor.shape, "start": tensor.start, "size": tensor.size}
        for tensor in layout.tensors
    ]


def time_facts(timings: Mapping[str, float]) -> list[tuple[str, Cell]]:
    """Three to a line, so that no line breaks between a number and its unit."""
    texts = [f"{stage} {duration(seconds)}" for stage, seconds in timings.items()]
    return [
        ("" if start else "Time", ", ".join(texts[start : start + 3])) for start in range(0, len(texts), 3)
    ]


def _model(setting: Setting) -> Iterator[tuple[str, Cell]]:
    yield "Model", f"{setting.origin}; inference mode, float64"
    if setting.layers is None:
        yield "Weights", f"{setting.weights:,} trainable"
    else:
        chosen = ", ".join(setting.layers)
        yield "Weights", f"{setting.weights:,} of {setting.trainable_weights:,} trainable, in {chosen}"


def _loss(setting: Setting) -> Iterator[tuple[str, Cell]]:
    if not setting.losses or setting.loss_source is None:
        yield "Loss", Note("none", "muted")
        return
    reductions = {f"{loss.reduction} over the rows" for loss in setting.losses}
    for loss in setting.losses:
        text = f"{loss.output}: {loss.text}" if len(setting.losses) > 1 else loss.text
        yield "Loss", f"{text}, {loss.reduction} over the rows" if len(reductions) > 1 else text
    terms = [*reductions] if len(reductions) == 1 else []
    if setting.penalties:
        terms.append("plus penalties")
    remarks = "; ".join(filter(None, [", ".join(terms), _LOSS_SOURCES[setting.loss_source]]))
    yield "Loss", Note(remarks, "warn" if setting.loss_source == "fallback" else "plain")


def _data(setting: Setting) -> Iterator[tuple[str, Cell]]:
    if setting.samples is None:
        yield "Data", Note("none", "muted")
    elif setting.data_source == "synthetic":
        yield "Data", Note(f"{counted(setting.samples, 'synthetic row')}, seed {setting.seed}", "warn")
    else:
        origin = "the model's file" if setting.data_source == "model" else setting.data_path or "arrays"
        yield "Data", f"{counted(setting.samples, 'row')} from {origin}"
    yield from (("Data", note) for note in setting.notes)


def _fit(setting: Setting) -> Iterator[tuple[str, Cell]]:
    if setting.loss is None:
        return
    penalty = (
        f", of which {number(setting.weight_penalty)} is weight penalty" if setting.weight_penalty else ""
    )
    yield "Loss value", number(setting.loss, 6) + penalty
    for output, share in setting.accuracy.items():
        yield "Accuracy", percent(share) + (f" ({output})" if len(setting.losses) > 1 else "")
    yield "Gradient norm", number(setting.gradient_norm)
