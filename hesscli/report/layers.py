"""The curvature of each layer, as a table and a figure."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hesscli.analysis.layers import LayerCurvature, Layers
from hesscli.report.document import Fact, Facts, Part, Section, Table
from hesscli.report.figures import Axis, Bars
from hesscli.report.formats import pick
from hesscli.text import MISSING, counted, number


def layer_section(layers: Layers, unsolved_hint: str = "") -> Section:
    columns: dict[str, Callable[[LayerCurvature], str]] = {
        "Layer": lambda layer: layer.name,
        "Weights": lambda layer: f"{layer.weights:,}",
        "Trace": _trace,
    }
    captions = ["The eigenvalues of each layer's diagonal block."]
    bars = [("trace", 100 * layers.trace_shares)]
    if layers[0].largest is not None:
        columns["Largest"] = _largest
    if any(layer.rank is not None for layer in layers):
        columns |= {"Smallest": lambda layer: number(layer.smallest, 3), "Condition": _condition}
        captions.append("Condition is over the non-zero ones.")
        if any(layer.is_singular for layer in layers):
            captions.append("Singular: the smallest are lost in round-off.")
        if any(layer.rank is None for layer in layers):
            captions.append(f"A dash marks what would cost too much{unsolved_hint}.")
        if layers[0].share is None:  # 80 columns have no room for both
            columns["Rank"] = lambda layer: MISSING if layer.rank is None else f"{layer.rank:,}"
    if layers[0].share is not None:
        columns["Share"] = lambda layer: f"{layer.share:.1%}"
        bars.append(("top eigenvector", 100 * np.array([layer.share for layer in layers])))
        captions.append("Share is the layer's part of the top eigenvector.")
    if any(layer.is_estimate for layer in layers):
        captions.append(">= marks a lower bound from a few products.")
    if any(layer.trace_error for layer in layers):
        captions.append("A trace with +/- is an estimate, with its 95% error bar.")
    if any(layer.trace is None for layer in layers):
        captions.append("One that is smaller than its error bar is left out.")
    rows = [[cell(layer) for cell in columns.values()] for layer in layers]
    parts: list[Part] = [Table(list(columns), rows, " ".join(captions))]
    if facts := list(_standouts(layers)):
        parts.append(Facts(facts))
    names = [layer.name for layer in layers]
    return Section("Layers", [*parts, Bars("Each layer's share", Axis("share (%)"), names, bars)])


def layer_keys(layers: Layers) -> dict[str, Any]:
    names = "name weights trace trace_error largest largest_residual share smallest rank condition"
    return {
        "layers": [pick(layer, names) for layer in layers],
        "sharpest_layer": layers.sharpest and layers.sharpest.name,
        "between_layers": layers.is_spread,
    }


def _standouts(layers: Layers) -> Iterator[Fact]:
    """Yield the answers to "which layer?", where there is more than one to choose from."""
    if layers.sharpest:
        spread = "spread between layers; " if layers.is_spread else ""
        yield "Sharpness", f"{spread}greatest in {layers.sharpest.name}, at {_largest(layers.sharpest)}"
    elif layers.is_spread:
        yield "Sharpness", "lies between layers: it takes weights of several to move together"
    if worst := layers.worst_conditioned:
        unknown = sum(layer.condition is None for layer in layers)
        others = f" (leaving out {counted(unknown, 'layer')})" if unknown else ""
        yield "Condition", f"worst in {worst.name}, at {_condition(worst)}{others}"


def _trace(layer: LayerCurvature) -> str:
    if layer.trace is not None and layer.trace_error:
        return f"{number(layer.trace, 3)} +/- {number(layer.trace_error, 2)}"
    return number(layer.trace)


def _largest(layer: LayerCurvature) -> str:
    return f">= {number(layer.largest, 3)}" if layer.is_estimate else number(layer.largest)


def _condition(layer: LayerCurvature) -> str:
    return "singular" if layer.is_singular else number(layer.condition, 3)
