"""What was read from a model's file, without any Hessian."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple, Unpack

from hesscli.api.load import LoadOptions, ModelSource, as_problem
from hesscli.api.problem import Setting
from hesscli.api.result import Result
from hesscli.keywords import with_options
from hesscli.network.layout import Layout
from hesscli.network.records import Input, Layer
from hesscli.options import Switch


class LayerSummary(NamedTuple):
    name: str
    kind: str
    activation: str | None
    weights: int  # those in the Hessian
    fixed_weights: int  # frozen, not trainable, or left out by `layers`


@dataclass(frozen=True)
class InfoResult(Result, command="info"):
    setting: Setting
    inputs: tuple[Input, ...]
    outputs: tuple[str, ...]
    layers: tuple[LayerSummary, ...]
    layout: Layout
    labels: list[str] | None  # of every weight in order, if asked for
    missing: str | None  # what must be added before a Hessian can be computed


@with_options
def info(
    model: ModelSource,
    *,
    weight_order: Annotated[bool, Switch("List every weight, in the order of the Hessian's rows.")] = False,
    **options: Unpack[LoadOptions],
) -> InfoResult:
    """Return the layers, the weight order and the loss; with data, also the loss value and accuracy."""
    problem = as_problem(model, options)
    spans = problem.layout.layer_spans()
    return InfoResult(
        setting=problem.setting(problem.evaluation()),
        inputs=problem.model.inputs,
        outputs=tuple(output.name for output in problem.model.outputs),
        layers=tuple(_summary(layer, spans.get(layer.name, slice(0, 0))) for layer in problem.model.layers),
        layout=problem.layout,
        labels=problem.layout.labels() if weight_order else None,
        missing=problem.missing,
    )


def _summary(layer: Layer, span: slice) -> LayerSummary:
    weights, stored = span.stop - span.start, sum(array.size for array in layer.weights.values())
    activation = layer.options.get("activation")
    return LayerSummary(
        layer.name, layer.kind, activation if isinstance(activation, str) else None, weights, stored - weights
    )
