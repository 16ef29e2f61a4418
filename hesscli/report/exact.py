"""The report of `exact`."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from hesscli.api.exact import STAGES, ExactResult
from hesscli.report.curvature import curvature_keys, curvature_verdict, eigenvalue_section
from hesscli.report.document import BlockGrid, Document, Fact, Facts, Note, Section
from hesscli.report.figures import HeatMap
from hesscli.report.formats import pick
from hesscli.report.layers import layer_keys, layer_section
from hesscli.report.next_steps import next_sections
from hesscli.report.opening import opening, setting_keys, subject, tensor_keys, tensor_spans, time_facts
from hesscli.spelling import flag
from hesscli.text import counted, number


def document(result: ExactResult) -> Document:
    hint = "" if result.hessian is None else f" unless {flag('all_eigenvalues')} asks"
    sections = [
        opening(result.setting),
        _hessian(result),
        _blocks(result),
        _eigenvalues(result),
        layer_section(result.layers, hint),
        *next_sections(result.setting),
    ]
    verdict = curvature_verdict(result.curvature, result.layers, result.setting)
    return Document("exact", subject(result.setting), sections, verdict)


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
        **layer_keys(result.layers),
        **pick(result.discrepancy, "directions max_discrepancy max_relative_discrepancy"),
        "saved": result.saved,
        "timings": {stage: result.timings.get(stage) for stage in STAGES},
    }


def _hessian(result: ExactResult) -> Section:
    facts = Facts([*_facts(result), *time_facts(result.timings)])
    if result.hessian is None:
        return Section("Hessian", [facts])
    caption = "Blue is positive and red negative, on a log scale. Lines mark where each tensor ends."
    heat_map = HeatMap("The matrix", result.hessian, tensor_spans(result.layout), caption=caption)
    return Section("Hessian", [facts, heat_map])


def _facts(result: ExactResult) -> Iterator[Fact]:
    size, found = result.layout.size, result.discrepancy
    if result.why_no_matrix:
        yield "Matrix", Note("not formed: the results come from Hessian-vector products", "warn")
        yield "", result.why_no_matrix
    else:
        yield "Matrix", f"{size:,} x {size:,}, exact" + (f", saved to {result.saved}" if result.saved else "")
    error = f"max {number(found.max_discrepancy, 2)} ({number(found.max_relative_discrepancy, 2)} relative)"
    yield "Discrepancy", f"{error} from finite differences, in {counted(found.directions, 'direction')}"
    if result.discrepancy_is_suspicious:
        yield "", Note("larger than usual: `hesscli check` tells round-off from a fault", "warn")


def _blocks(result: ExactResult) -> Section:
    tensors, error = result.layout.tensors, result.blocks.relative_error
    caption = "The Frobenius norm of each block."
    if error:
        caption = f"Estimates of each block's Frobenius norm, with standard errors of up to {error:.0%}."
    if np.isnan(result.blocks.norms).any():
        caption += f" Those between the smaller tensors would cost too much; {flag('probes', 4)} gives them."
    caption += " A block's shape is its row's size by its column's."
    labels, sizes = [tensor.label for tensor in tensors], [tensor.size for tensor in tensors]
    return Section("Blocks", [BlockGrid(labels, sizes, result.blocks.norms, caption)])


def _eigenvalues(result: ExactResult) -> Section:
    if result.curvature.complete or result.hessian is None:
        return eigenvalue_section(result.curvature)
    hint = Note(
        f"Only the extreme eigenvalues were computed; {flag('all_eigenvalues')} gives the rest.", "muted"
    )
    return eigenvalue_section(result.curvature, hint)
