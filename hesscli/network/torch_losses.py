"""torch's losses by name. Each reads the output as it is, as torch does, and looks for no logits beneath it.

The exceptions change no value: a loss of a final sigmoid or log-softmax is stated in its logits, which keeps
its digits and makes its Gauss-Newton matrix the Fisher matrix.
"""

import re
from typing import Any, NamedTuple

from hesscli.errors import InputError
from hesscli.network import losses
from hesscli.network.activations import SIGMOID
from hesscli.network.graph import Graph, NetworkOutput
from hesscli.network.losses import pytorch
from hesscli.network.ops.softmax import LogSoftmax
from hesscli.network.records import Reduction

CROSS_ENTROPY, NLL, BCE, BCE_WITH_LOGITS = "CrossEntropyLoss", "NLLLoss", "BCELoss", "BCEWithLogitsLoss"
KL_DIVERGENCE, POISSON = "KLDivLoss", "PoissonNLLLoss"
OF_CLASSES, OF_LABELS = (CROSS_ENTROPY, NLL), (BCE, BCE_WITH_LOGITS)

_CLASSES: dict[str, Any] = {"weight": [1.0], "ignore_class": -100}
_LOSSES: dict[str, tuple[str, dict[str, Any]]] = {  # by class: its function, and its options
    CROSS_ENTROPY: ("cross_entropy", {**_CLASSES, "label_smoothing": 0.0}),
    NLL: ("nll_loss", _CLASSES),
    BCE: ("binary_cross_entropy", {"weight": [1.0]}),
    BCE_WITH_LOGITS: ("binary_cross_entropy_with_logits", {"weight": [1.0], "pos_weight": [1.0]}),
    "MSELoss": ("mse_loss", {}),
    "L1Loss": ("l1_loss", {}),
    "HuberLoss": ("huber_loss", {"delta": 1.0}),
    "SmoothL1Loss": ("smooth_l1_loss", {"beta": 1.0}),
    KL_DIVERGENCE: ("kl_div", {"batchmean": False}),
    POISSON: ("poisson_nll_loss", {}),
}
OPTIONS = {name: options for name, (_, options) in _LOSSES.items()}
SPELLINGS = {spelling: name for name, (function, _) in _LOSSES.items() for spelling in (name, function)}


class TorchLoss(NamedTuple):
    formula: losses.Loss
    node: int
    from_logits: bool
    factor: float  # on the formula, to make Keras's sum or mean of terms into torch's of elements


def without_module(name: str) -> str:
    """Return the name in `nn.MSELoss()` or `F.mse_loss`."""
    return re.sub(r"^(torch\.)?(nn\.)?(functional\.|F\.)?|\(\)$", "", name)


def torch_loss(
    name: str, options: dict[str, Any], reduction: Reduction, graph: Graph, output: NetworkOutput
) -> TorchLoss:
    last = graph.nodes[output.node]
    channels = last.shape[0]
    weights, positive = (tuple(options.get(key, [1.0])) for key in ("weight", "pos_weight"))
    for given in (weights, positive):
        if len(given) not in (1, channels):
            raise InputError(f"{name} has {len(given)} weights, and {output.name!r} has {channels} classes")
    is_log_softmax = isinstance(last.op, LogSoftmax) and last.op.axis == -len(last.shape) - 1
    beneath = (name in (NLL, KL_DIVERGENCE) and is_log_softmax) or (name == BCE and last.op is SIGMOID)
    from_logits = beneath or name in (CROSS_ENTROPY, BCE_WITH_LOGITS)
    formula = _formula(name, options, from_logits, weights, positive)

    factor = (1 if formula.summed else channels) / (options.get("beta") or 1)  # for a sum over the channels
    if reduction != "sum" and options.get("batchmean"):
        factor *= graph.size(output.node) // channels
    elif reduction != "sum" and name not in OF_CLASSES:
        factor /= channels
    return TorchLoss(formula, last.inputs[0] if beneath else output.node, from_logits, factor)


def _formula(
    name: str, options: dict[str, Any], from_logits: bool, weights: pytorch.Weights, positive: pytorch.Weights
) -> losses.Loss:
    if name in OF_LABELS:
        if from_logits:
            return pytorch.weighted_sigmoid_cross_entropy(weights, positive)
        return pytorch.clamped_binary_cross_entropy(weights)
    if name in (*OF_CLASSES, KL_DIVERGENCE):
        if not from_logits:
            return pytorch.of_log_probabilities(weights, name == KL_DIVERGENCE)
        if name == KL_DIVERGENCE:
            return pytorch.SoftmaxDivergence()
        return losses.SoftmaxCrossEntropy() if weights == (1,) else pytorch.WeightedCrossEntropy(weights)
    if name == POISSON:
        return pytorch.poisson_of_log_rate()
    if delta := options.get("delta", options.get("beta")):  # SmoothL1Loss is HuberLoss over its beta
        return losses.huber(delta)
    return losses.without_options("mse" if name == "MSELoss" else "mae")
