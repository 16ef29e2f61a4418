"""The table of `exact` that says which layer is sharp, and which is ill-conditioned."""

from collections.abc import Sequence
from math import isfinite
from typing import Any

from hesscli.analysis.curvature import Curvature
from hesscli.analysis.layer_blocks import LayerBlock
from hesscli.report.document import Cell, Facts, Section, Table
from hesscli.report.layer_curvature import sharpness_facts
from hesscli.report.text import MISSING, counted, number, percent

_SETTLED = 1e-4  # a residual that is this share of an eigenvalue changes no digit that is shown


def layer_section(layers: Sequence[LayerBlock], whole: Curvature, has_matrix: bool) -> Section:
    headings = (
        "Layer",
        "Weights",
        "Trace",
        "Largest",
        "Smallest",
        "Condition",
        "Rank" if has_matrix else "Share",
    )
    caption = "Each layer's diagonal block. Condition is over its non-zero eigenvalues."
    if any(
        block and block.condition and _condition(LayerBlock(summary, block)) is None
        for summary, block in layers
    ):
        caption += " A singular block's run down into round-off."
    if not has_matrix:
        caption += " Share is of the model's sharpest direction."
    if any(layer.summary.trace_error or _is_rough(layer) for layer in layers):
        caption += " ~ and +/- mark estimates."
    if any(layer.curvature is None for layer in layers):
        caption += " A dash marks what would cost too much" + (
            " unless --all-eigenvalues asks." if has_matrix else "."
        )
    table = Table(headings, [_row(layer, has_matrix) for layer in layers], caption)
    standouts = [*sharpness_facts([layer.summary for layer in layers], whole), *_worst_condition(layers)]
    return Section("Layers", [table, Facts(standouts)] if standouts else [table])


def layer_keys(layer: LayerBlock) -> dict[str, Any]:
    block = layer.curvature
    return {
        **layer.summary._asdict(),
        "smallest": block and block.smallest.low,
        "rank": block and block.size - block.signs.zero,
        "condition": _condition(layer),
    }


def _row(layer: LayerBlock, has_matrix: bool) -> list[Cell]:
    summary, block = layer
    trace = number(summary.trace)
    if summary.trace_error:
        trace = f"{number(summary.trace, 3)} +/- {number(summary.trace_error, 1)}"
    smallest = condition = last = MISSING
    if block is not None:
        smallest = number(_beyond_round_off(block.smallest.low, layer), 3)
        condition = number(_condition(layer), 3) if _condition(layer) or not block.condition else "singular"
        last = f"{block.size - block.signs.zero:,}"
    if not has_matrix:
        last = percent(summary.share or 0)
    return [summary.name, f"{summary.weights:,}", trace, _largest(layer), smallest, condition, last]


def _is_rough(layer: LayerBlock) -> bool:
    return (layer.summary.largest_residual or 0) > _SETTLED * abs(layer.summary.largest or 0)


def _beyond_round_off(value: float, layer: LayerBlock) -> float:
    return 0.0 if layer.curvature and abs(value) <= layer.curvature.zero_tolerance else value


def _sharpness(layer: LayerBlock) -> float:
    return _beyond_round_off(layer.summary.largest or 0.0, layer)


def _largest(layer: LayerBlock) -> str:
    return f"~{number(_sharpness(layer), 3)}" if _is_rough(layer) else number(_sharpness(layer))


def _condition(layer: LayerBlock) -> float | None:
    """None where it is unknown, or would only measure the threshold of zero."""
    condition = layer.curvature and layer.curvature.condition
    return condition.low if condition and isfinite(condition.high) else None


def _worst_condition(layers: Sequence[LayerBlock]) -> list[tuple[str, Cell]]:
    conditions = [(condition, layer.summary.name) for layer in layers if (condition := _condition(layer))]
    if len(conditions) < 2:
        return []
    (condition, name), unknown = max(conditions), len(layers) - len(conditions)
    doubt = f" (leaving out {counted(unknown, 'layer')})" if unknown else ""
    return [("Condition", f"worst in {name}, at {number(condition, 3)}{doubt}")]
