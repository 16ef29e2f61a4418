"""The report of `info`."""

from typing import Any

from hesscli.api.info import InfoResult
from hesscli.report.document import Document, Facts, Listing, Note, Section, Table
from hesscli.report.formats import pick
from hesscli.report.next_steps import decisions, next_sections
from hesscli.report.opening import opening, setting_keys, subject, tensor_keys
from hesscli.spelling import flag
from hesscli.text import MISSING, dimensions, number


def document(result: InfoResult) -> Document:
    sections = [opening(result.setting), _layers(result), _weight_order(result)]
    if result.missing:
        sentence, *command = result.missing.split("\n  ")
        sections.append(Section("Needed for a Hessian", [Note(sentence, "warn"), Listing(command)]))
    else:
        sections += _next(result)
    return Document("info", subject(result.setting), sections)


def json_keys(result: InfoResult) -> dict[str, Any]:
    return {
        **setting_keys(result.setting),
        "inputs": [pick(source, "name shape") for source in result.inputs],
        "outputs": result.outputs,
        "layers": [pick(layer, "name kind activation weights fixed_weights") for layer in result.layers],
        "tensors": tensor_keys(result.layout),
        **pick(result, "labels missing"),
    }


def _next(result: InfoResult) -> list[Section]:
    """Return the next commands, after the test that this report is for."""
    setting = result.setting
    sections = next_sections(setting, ["spectrum", *decisions(setting)])
    if setting.data_source != "file":
        return sections
    loss = number((setting.loss or 0) - (setting.decay_penalty or 0))
    test = Note(
        f"Compare the loss of {loss}{', without weight decay,' if setting.decay_penalty else ''} with your"
        " framework's on these rows. If it differs, they were prepared or weighted differently there."
    )
    return [section._replace(parts=[test, *section.parts]) for section in sections]


def _layers(result: InfoResult) -> Section:
    inputs = ", ".join(f"{source.name} ({dimensions(source.shape)})" for source in result.inputs)
    rows = [
        (layer.name, layer.kind, layer.activation or "", _count(layer.weights), _count(layer.fixed_weights))
        for layer in result.layers
    ]
    table = Table(("Layer", "Kind", "Activation", "Weights", "Fixed"), rows, text_columns=(0, 1, 2))
    return Section("Layers", [Facts([("Inputs", inputs), ("Outputs", ", ".join(result.outputs))]), table])


def _count(weights: int) -> str:
    return f"{weights:,}" if weights else MISSING


def _weight_order(result: InfoResult) -> Section:
    rows = [
        (tensor.label, dimensions(tensor.shape), f"{tensor.size:,}", f"{tensor.start}:{tensor.span.stop}")
        for tensor in result.layout.tensors
    ]
    shapes = "has torch's shape" if result.layout.qualified else "kernels are (in, out)"
    caption = f"Each tensor is flattened in C order, and {shapes}."
    hint = f" {flag('weight_order')} lists every weight." if result.labels is None else ""
    table = Table(("Tensor", "Shape", "Size", "Positions"), rows, caption + hint, text_columns=(0, 1))
    if result.labels is None:
        return Section("Weight order", [table])
    digits = len(str(len(result.labels) - 1))
    lines = [f"{position:>{digits}}  {label}" for position, label in enumerate(result.labels)]
    return Section("Weight order", [table, Listing(lines)])
