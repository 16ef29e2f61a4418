"""From a loss's name and options to its formula, and to the node of the graph that it reads."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from hesscli.errors import UnsupportedError
from hesscli.network import losses
from hesscli.network.activations import SIGMOID
from hesscli.network.clipped_logits import ClippedSoftmaxCrossEntropy, clipped_sigmoid_cross_entropy
from hesscli.network.graph import Graph, NetworkOutput
from hesscli.network.ops.base import Elementwise, Linear
from hesscli.network.ops.linear import Add, Concatenate
from hesscli.network.ops.softmax import Softmax
from hesscli.network.records import LossSpec, Reduction

BINARY = "binary_crossentropy"
CATEGORICAL = "categorical_crossentropy"
SPARSE = "sparse_categorical_crossentropy"
NAMES = (*losses.WITHOUT_OPTIONS, "huber", BINARY, CATEGORICAL, SPARSE)

# from_logits  None: a linear output is taken as logits.
# shortcut     Keras on TensorFlow reads the logits under any final sigmoid or softmax, even one that does
#              not suit the loss, and even with from_logits. Without it, only under the one that suits.
_CROSS_ENTROPY: dict[str, Any] = {"from_logits": None, "label_smoothing": 0.0, "shortcut": True}
# counts_masked       A mean divides by the count of all the terms, as in Keras 2.3 to 2.10.
# skips_zero_weights  A mean also divides by the share of sample weights that are not zero, as before 2.3.
_SHARED: dict[str, Any] = {"counts_masked": False, "skips_zero_weights": False}
_OWN: dict[str, dict[str, Any]] = {
    "huber": {"delta": 1.0},
    BINARY: {**_CROSS_ENTROPY, "second_epsilon": False},  # Keras 2 adds 1e-7 again inside each logarithm
    CATEGORICAL: _CROSS_ENTROPY,
    SPARSE: _CROSS_ENTROPY,
}
OPTIONS = {name: _SHARED | _OWN.get(name, {}) for name in NAMES}

_SPELLINGS = {name.replace("_", ""): name for name in NAMES} | {
    "meansquarederror": "mse",
    "meanabsoluteerror": "mae",
    "meanabsolutepercentageerror": "mape",
    "meansquaredlogarithmicerror": "msle",
    "huberloss": "huber",
    "kld": "kl_divergence",
    "kullbackleiblerdivergence": "kl_divergence",
    "bce": BINARY,
}

FinalActivation = Literal["softmax", "sigmoid", "linear", "other"]


@dataclass(frozen=True)
class ChosenLoss:
    formula: losses.Loss
    node: int  # the output, or the logits beneath it
    reduction: Reduction
    weight: float
    counts_masked: bool
    skips_zero_weights: bool
    from_logits: bool = False
    # Label smoothing: y becomes y * (1 - smoothing) + smoothing / classes.
    smoothing: float = 0.0
    classes: int = 1


def canonical_name(name: str | losses.Loss) -> str:
    """Return our name for any of Keras's spellings of a loss, or a loss object's class name."""
    if not isinstance(name, str):
        return type(name).__name__
    try:
        return _SPELLINGS[re.sub("[_-]", "", name.lower())]
    except KeyError:
        raise UnsupportedError(f"the loss {name!r} is not one of {', '.join(NAMES)}") from None


def reduction_of(spec: LossSpec) -> Reduction:
    """Return the reduction asked for, or else the loss's own."""
    return spec.reduction or ("sum" if canonical_name(spec.loss) == "sse" else "mean")


def final_activation(graph: Graph, output: NetworkOutput) -> FinalActivation:
    node = graph.nodes[output.node]
    if isinstance(node.op, Softmax):
        return "softmax" if node.op.axis == -len(node.shape) - 1 else "other"
    if isinstance(node.op, Elementwise):
        return "sigmoid" if node.op.name == SIGMOID.name else "other"
    return "other" if _holds_probabilities(graph, output.node) else "linear"


def _holds_probabilities(graph: Graph, output: int) -> bool:
    """Return whether the output only rearranges or averages the results of softmaxes and sigmoids."""
    sources = {output}
    for step in range(output, -1, -1):
        if step in sources and isinstance(graph.nodes[step].op, Linear | Add | Concatenate):
            sources = sources - {step} | set(graph.nodes[step].inputs)
    ops = (graph.nodes[source].op for source in sources)
    return all(isinstance(op, Softmax) or op is SIGMOID for op in ops)


def choose_loss(spec: LossSpec, graph: Graph, output: NetworkOutput) -> ChosenLoss:
    """Return the formula for this output, and the node that it reads."""
    name = canonical_name(spec.loss)
    options = {**OPTIONS.get(name, _SHARED), **spec.options}
    reduction = (reduction_of(spec), spec.weight, options["counts_masked"], options["skips_zero_weights"])
    if isinstance(spec.loss, losses.Loss):
        return ChosenLoss(spec.loss, output.node, *reduction)
    if name == "huber":
        return ChosenLoss(losses.huber(options["delta"]), output.node, *reduction)
    if name in losses.WITHOUT_OPTIONS:
        return ChosenLoss(losses.without_options(name), output.node, *reduction)

    suited: FinalActivation = "sigmoid" if name == BINARY else "softmax"
    logits = _logits(graph, output, suited, options)
    guard, clip_first = (
        losses.EPSILON * options.get("second_epsilon", 0),
        name == SPARSE and options["shortcut"],
    )
    node = output.node if logits is None else logits
    formula: losses.Loss
    if logits is not None:
        formula = losses.sigmoid_cross_entropy() if name == BINARY else losses.SoftmaxCrossEntropy()
    elif final_activation(graph, output) == suited:
        formula = (
            clipped_sigmoid_cross_entropy(guard) if name == BINARY else ClippedSoftmaxCrossEntropy(clip_first)
        )
        (node,) = graph.nodes[node].inputs
    elif name == BINARY:
        formula = losses.clipped_binary_cross_entropy(guard)
    else:
        formula = losses.ClippedCrossEntropy(clip_first)
    classes = 2 if name == BINARY else graph.nodes[node].shape[0]
    return ChosenLoss(formula, node, *reduction, logits is not None, options["label_smoothing"], classes)


def _logits(
    graph: Graph, output: NetworkOutput, suited: FinalActivation, options: dict[str, Any]
) -> int | None:
    """Return the node that a cross-entropy reads as logits; None if it reads the output as probabilities."""
    final, from_logits = final_activation(graph, output), options["from_logits"]
    if output.logits is not None and (options["shortcut"] or (final == suited and not from_logits)):
        return output.logits
    return output.node if from_logits or (from_logits is None and final == "linear") else None
