"""The curvature of each layer, as a table and a figure."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hesscli.analysis.curvature import Curvature
from hesscli.analysis.layer_curvature import LayerCurvature, Sharpest, sharpest_layer
from hesscli.report.document import Cell, Facts, Part, Section, Table
from hesscli.report.figures import Axis, Bars
from hesscli.report.text import number, percent


def sharpness_facts(layers: Sequence[LayerCurvature], whole: Curvature) -> list[tuple[str, Cell]]:
    """The answer to "which layer?", where there is more than one to choose from."""
    if (sharpest := _sharpest(layers, whole)) is None:
        return []
    if sharpest.layer is None:
        return [("Sharpness", "lies between layers: it takes weights of several to move together")]
    layer = sharpest.layer
    text = f"greatest in {layer.name}, at {'>= ' * _is_rough(layer)}{number(layer.largest)}"
    return [("Sharpness", f"spread between layers; {text}" if sharpest.is_spread else text)]


def sharpness_keys(layers: Sequence[LayerCurvature], whole: Curvature) -> dict[str, Any]:
    sharpest = _sharpest(layers, whole)
    return {
        "sharpest_layer": sharpest and sharpest.layer and sharpest.layer.name,
        "between_layers": sharpest is not None and sharpest.is_spread,
    }


def _sharpest(layers: Sequence[LayerCurvature], whole: Curvature) -> Sharpest | None:
    return sharpest_layer(layers, whole.largest.low - whole.zero_tolerance)


def layer_section(layers: Sequence[LayerCurvature], whole: Curvature) -> Section:
    headings = ["Layer", "Weights", "Trace"]
    rows = [[layer.name, f"{layer.weights:,}", _trace(layer)] for layer in layers]
    traces = np.abs([layer.trace for layer in layers])
    groups = [("trace", 100 * traces / (traces.sum() or 1.0))]
    caption = []
    if layers[0].share is not None:
        headings += ["Largest", "Share"]
        for row, layer in zip(rows, layers, strict=True):
            row += [">= " * _is_rough(layer) + number(layer.largest), percent(layer.share or 0.0)]
        groups.append(("top eigenvector", 100 * np.array([layer.share for layer in layers])))
        caption.append(
            "Largest is the top eigenvalue of the layer's own block; share is of the top eigenvector."
        )
    if any(map(_is_rough, layers)):
        caption.append(">= marks a lower bound from a few products.")
    if any(layer.trace_error for layer in layers):
        caption.append("A trace with +/- is an estimate, with its 95% error bar.")
    parts: list[Part] = [
        Table(headings, rows, " ".join(caption)),
        *([Facts(facts)] if (facts := sharpness_facts(layers, whole)) else []),
        Bars("Each layer's share", Axis("share (%)"), [layer.name for layer in layers], groups),
    ]
    return Section("Layers", parts)


def _is_rough(layer: LayerCurvature) -> bool:
    return (layer.largest_residual or 0.0) > 1e-4 * abs(layer.largest or 0.0)


def _trace(layer: LayerCurvature) -> str:
    return number(layer.trace) + f" +/- {number(layer.trace_error, 2)}" * bool(layer.trace_error)
