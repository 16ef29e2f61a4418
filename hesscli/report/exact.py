"""The report of `exact`."""

from itertools import product
from typing import Any

from hesscli.analysis.layer_blocks import LayerBlock
from hesscli.api.exact import ExactResult
from hesscli.report.curvature import bounded, curvature_keys, curvature_verdict, eigenvalue_section
from hesscli.report.document import BlockGrid, Cell, Document, Facts, Note, Part, Section, Table
from hesscli.report.figures import HeatMap
from hesscli.report.opening import opening, setting_keys, subject, tensor_keys
from hesscli.report.text import MISSING, counted, duration, number

_STAGES = ("load", "hessian", "eigenvalues", "blocks", "differences", "save")
_SUSPICIOUS = 1e-5  # relative discrepancy


def document(result: ExactResult) -> Document:
    sections = [
        opening(result.setting),
        _hessian(result),
        _blocks(result),
        _eigenvalues(result),
        _layers(result),
    ]
    return Document("exact", subject(result.setting), sections, curvature_verdict(result.curvature))


def json_keys(result: ExactResult) -> dict[str, Any]:
    pairs = product(result.layout.tensors, repeat=2)
    return {
        **setting_keys(result.setting),
        **curvature_keys(result.curvature),
        "eigenvalues": result.eigenvalues,
        "eigenvalues_complete": result.curvature.complete,
        "why_no_matrix": result.why_no_matrix,
        "tensors": tensor_keys(result.layout),
        "blocks": [
            {"row": row.label, "column": column.label, "shape": (row.size, column.size), "norm": norm}
            for (row, column), norm in zip(pairs, result.blocks.norms.flat, strict=True)
        ],
        "block_norm_error": result.blocks.relative_error,
        "layers": [_layer_keys(layer) for layer in result.layers],
        "directions": result.discrepancy.directions,
        "max_discrepancy": result.discrepancy.max_discrepancy,
        "max_relative_discrepancy": result.discrepancy.max_relative_discrepancy,
        "saved": result.saved,
        "timings": {stage: result.timings.get(stage) for stage in _STAGES},
    }


def _hessian(result: ExactResult) -> Section:
    size, found = result.layout.size, result.discrepancy
    if result.hessian is None:
        matrix = Note(
            f"not formed, as {result.why_no_matrix}; the results come from Hessian products", "warn"
        )
    else:
        matrix = Note(f"{size:,} x {size:,}, exact" + (f", saved to {result.saved}" if result.saved else ""))
    miss = (
        f"{number(found.max_discrepancy, 2)} at most ({number(found.max_relative_discrepancy, 2)} relative)"
    )
    rows: list[tuple[str, Cell]] = [
        ("Matrix", matrix),
        ("Discrepancy", f"{miss}, along {counted(found.directions, 'differenced direction')}"),
    ]
    if not found.max_relative_discrepancy <= _SUSPICIOUS:
        rows.append(("", Note("larger than usual: `hesscli check` tells round-off from a fault", "warn")))
    rows.append(("Time", ", ".join(f"{stage} {duration(time)}" for stage, time in result.timings.items())))
    parts: list[Part] = [Facts(rows)]
    if result.hessian is not None:
        spans = [(tensor.label, tensor.size) for tensor in result.layout.tensors]
        caption = "Red is positive and blue negative, on a log scale. Lines part the tensors."
        parts.append(HeatMap("The matrix", result.hessian, spans, caption=caption))
    return Section("Hessian", parts)


def _blocks(result: ExactResult) -> Section:
    tensors, error = result.layout.tensors, result.blocks.relative_error
    caption = "The Frobenius norm of each block."
    if error:
        caption = f"Estimates of each block's Frobenius norm, with standard errors of up to {error:.0%}."
    labels, sizes = [tensor.label for tensor in tensors], [tensor.size for tensor in tensors]
    return Section("Blocks", [BlockGrid(labels, sizes, result.blocks.norms, caption)])


def _eigenvalues(result: ExactResult) -> Section:
    section = eigenvalue_section(result.curvature)
    if result.curvature.complete or result.hessian is None:
        return section
    hint = Note("Only the ends were computed; --all-eigenvalues gives the rest.", "muted")
    return section._replace(parts=[*section.parts, hint])


def _layers(result: ExactResult) -> Section:
    caption = "Each layer's diagonal block. Condition is over the non-zero eigenvalues."
    if any(layer.curvature is None for layer in result.layers):
        caption += f" {MISSING} marks what would cost too much"
        caption += "." if result.hessian is None else ", unless --all-eigenvalues asks."
    headings = ("Layer", "Weights", "Trace", "Largest", "Smallest", "Rank", "Condition")
    table = Table(headings, [_layer_row(layer) for layer in result.layers], caption)
    return Section("Layers", [table, *_standouts(result.layers)])


def _layer_row(layer: LayerBlock) -> list[Cell]:
    trace = number(layer.trace) + (f" +/- {number(layer.trace_error, 1)}" if layer.trace_error else "")
    known: list[Cell] = [layer.name, f"{layer.weights:,}", trace, number(layer.largest)]
    if (block := layer.curvature) is None:
        return [*known, MISSING, MISSING, MISSING]
    smallest = number(block.smallest.low, 3) if abs(block.smallest.low) > block.zero_tolerance else "0"
    return [*known, smallest, f"{block.size - block.signs.zero:,}", bounded(block.condition, 3)]


def _standouts(layers: tuple[LayerBlock, ...]) -> list[Facts]:
    """The answers to "which layer?", where there is more than one to choose from."""
    largest = {layer.name: layer.largest for layer in layers if layer.largest}
    conditions = {
        layer.name: layer.curvature.condition.low
        for layer in layers
        if layer.curvature and layer.curvature.condition
    }
    unsolved = sum(layer.curvature is None for layer in layers)
    rows = []
    if len(largest) > 1:
        name = max(largest, key=largest.__getitem__)
        rows.append(("Sharpest", f"{name}, with an eigenvalue of {number(largest[name])}"))
    if len(conditions) > 1:
        name = max(conditions, key=conditions.__getitem__)
        doubt = f" ({counted(unsolved, 'layer')} not measured)" if unsolved else ""
        rows.append(("Worst condition", f"{name}, at {number(conditions[name], 3)}{doubt}"))
    return [Facts(rows)] if rows else []


def _layer_keys(layer: LayerBlock) -> dict[str, Any]:
    block = layer.curvature
    return {
        "name": layer.name,
        "weights": layer.weights,
        "trace": layer.trace,
        "trace_error": layer.trace_error,
        "largest": layer.largest,
        "smallest": block and block.smallest.low,
        "rank": block and block.size - block.signs.zero,
        "condition": block and block.condition and block.condition.low,
    }
