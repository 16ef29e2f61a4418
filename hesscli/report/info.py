"""The report of `info`."""

from typing import Any

from hesscli.api.info import InfoResult
from hesscli.report.document import Document, Facts, Listing, Note, Section, Table
from hesscli.report.formats import pick
from hesscli.report.next_steps import decisions, next_sections
from hesscli.report.opening import opening, setting_keys, subject, tensor_keys
from hesscli.spelling import flag
from hesscli.text import MISSING, dimensions


def document(result: InfoResult) -> Document:
    sections = [opening(result.setting), _layers(result), _weight_order(result)]
    if result.missing:
        sentence, *command = result.missing.split("\n  ")
        sections.append(Section("Needed for a Hessian", [Note(sentence, "warn"), Listing(command)]))
    else:
        sections += next_sections(result.setting, ["spectrum", *decisions(result.setting)])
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
