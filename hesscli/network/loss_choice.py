"""From a loss's name and options to its formula, and to the node of the graph that it reads."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from hesscli.arrays import Array
from hesscli.errors import InputError, UnsupportedError
from hesscli.network import losses, torch_losses
from hesscli.network.activations import SIGMOID
from hesscli.network.graph import Graph, Network, NetworkOutput
from hesscli.network.ops.base import Elementwise, Linear
from hesscli.network.ops.linear import Add, Concatenate
from hesscli.network.ops.softmax import Softmax
from hesscli.network.records import Dataset, LossSpec, Reduction

BINARY = "binary_crossentropy"
CATEGORICAL = "categorical_crossentropy"
SPARSE = "sparse_categorical_crossentropy"
BINARY_FOCAL = "binary_focal_crossentropy"
CATEGORICAL_FOCAL = "categorical_focal_crossentropy"
CATEGORICAL_HINGE = "categorical_hinge"
COSINE = "cosine_similarity"

OF_LABELS = (BINARY, BINARY_FOCAL, *torch_losses.OF_LABELS)  # each unit has its own probability
OF_CLASSES = (
    CATEGORICAL,
    SPARSE,
    CATEGORICAL_FOCAL,
    *torch_losses.OF_CLASSES,
)  # the units share one distribution
HINGES = ("hinge", "squared_hinge")
CLASSIFYING = (*OF_LABELS, *OF_CLASSES, *HINGES, CATEGORICAL_HINGE)
GAUSSIANS: dict[str, losses.Spread] = {
    "gaussian_nll": "variance",
    "gaussian_nll_log_variance": "log_variance",
    "gaussian_nll_std": "std",
    "gaussian_nll_log_std": "log_std",
}
_OF_KERAS = [name for name in CLASSIFYING if name not in torch_losses.OPTIONS]
NAMES = (*losses.WITHOUT_OPTIONS, "huber", COSINE, *_OF_KERAS, *GAUSSIANS, *torch_losses.OPTIONS)

# from_logits  None: a linear output is taken as logits.
# shortcut     Keras on TensorFlow reads the logits under any final sigmoid or softmax, even one that does
#              not suit the loss, and even with from_logits. Without it, only under the one that suits.
# hides_logits It reads none: off TensorFlow, and where Keras 3 copies the output to blank an ignored class.
_CROSS_ENTROPY: dict[str, Any] = {
    "from_logits": None,
    "label_smoothing": 0.0,
    "shortcut": True,
    "hides_logits": False,
}
# second_epsilon    Keras 2 adds 1e-7 again inside each logarithm.
# clips_in_float32  There 1 - 1e-7 is 1 - 1.19e-7, so a sure and wrong answer costs 15.94, and not 16.12.
_CLIPPING: dict[str, Any] = {"second_epsilon": False, "clips_in_float32": False}
_FOCAL: dict[str, Any] = {**_CROSS_ENTROPY, "shortcut": False, "alpha": 0.25, "gamma": 2.0}
# counts_masked       A mean divides by the count of all the terms, as in Keras 2.3 to 2.10.
# skips_zero_weights  A mean also divides by the share of sample weights that are not zero, as before 2.3.
_SHARED: dict[str, Any] = {"counts_masked": False, "skips_zero_weights": False}
_OWN: dict[str, dict[str, Any]] = {
    "huber": {"delta": 1.0},
    COSINE: {"epsilon": losses.EPSILON},  # the least length that it divides by
    BINARY: {**_CROSS_ENTROPY, **_CLIPPING},
    CATEGORICAL: _CROSS_ENTROPY,
    # TensorFlow `clips_first`, and then divides the probabilities by their sum. The `shortcut` implies it.
    SPARSE: {**_CROSS_ENTROPY, "ignore_class": None, "clips_first": False},
    BINARY_FOCAL: {**_FOCAL, "apply_class_balancing": False, **_CLIPPING},
    CATEGORICAL_FOCAL: _FOCAL,
    **{name: {"converts_labels": True} for name in HINGES},  # 0 to -1, as from Keras 2.3
    # spread_output  The index of the output that holds the spreads; None: they follow the means.
    **{name: {"spread_output": None, "fisher": False} for name in GAUSSIANS},
    **torch_losses.OPTIONS,
}
OPTIONS = {name: _SHARED | _OWN.get(name, {}) for name in NAMES}

_SPELLINGS = {
    spelling.replace("_", "").lower(): name
    for spelling, name in (torch_losses.SPELLINGS | dict(zip(NAMES, NAMES, strict=True))).items()
} | {
    "meansquarederror": "mse",
    "meanabsoluteerror": "mae",
    "meanabsolutepercentageerror": "mape",
    "meansquaredlogarithmicerror": "msle",
    "huberloss": "huber",
    "kld": "kl_divergence",
    "kullbackleiblerdivergence": "kl_divergence",
    "bce": BINARY,
    "cosine": COSINE,
    "cosineproximity": COSINE,
}

FinalActivation = Literal["softmax", "sigmoid", "linear", "other"]


@dataclass(frozen=True)
class ChosenLoss:
    name: str
    formula: losses.Loss
    node: int  # the output, or the logits beneath it
    options: dict[str, Any]  # all of them
    reduction: Reduction
    weight: float
    from_logits: bool
    squeezed: int  # the steps that make one term where Keras squeezes the output, and otherwise 1
    channels: int  # of the target

    @property
    def averaged(self) -> int:
        """The count of values that each term is the mean of."""
        is_summed = self.formula.summed or self.name in torch_losses.OPTIONS  # a sum of torch's is of all
        return 1 if is_summed else self.channels * self.squeezed

    @property
    def is_changed_by_squeezing(self) -> bool:
        """Whether its size may differ. A mean of means, or a sum of sums, does not."""
        return self.squeezed > 1 and self.reduction != ("sum" if self.formula.summed else "mean")


def canonical_name(name: str | losses.Loss) -> str:
    """Return our name for any of Keras's or torch's spellings of a loss, or a loss object's class name."""
    if not isinstance(name, str):
        return type(name).__name__
    if (bare := torch_losses.without_module(name)) in NAMES:
        return bare
    if (key := re.sub("[_-]", "", bare.lower())) in _SPELLINGS:
        return _SPELLINGS[key]
    from difflib import get_close_matches

    nearest = get_close_matches(key, _SPELLINGS, 1, cutoff=0.85)
    guess = f" (did you mean {_SPELLINGS[nearest[0]]}?)" if nearest else ""
    raise UnsupportedError(f"the loss {name!r}{guess} is not one of {', '.join(NAMES)}")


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


def is_squeezed(output: NetworkOutput, target: Array | None, weights: Array | None) -> bool:
    """Return whether Keras drops the output's last axis of one, as it does for a target without that axis.

    The steps then play the part of the channels. With a mask or weights by step, Keras fails, and we do not.
    """
    rank = len(output.shape)
    if target is None or rank < 2 or output.shape[-1] != 1 or target.ndim != rank:
        return False
    is_by_step = weights is not None and weights.shape[rank - 1 : rank] not in ((), (1,))
    if (is_by_step or output.mask is not None) and rank > 2 and output.shape[0] == 1:
        raise UnsupportedError(
            f"Keras would mix the rows of {output.name!r}, since its targets lack the last axis of one and"
            " its first axis is one too; give the targets that last axis"
        )
    return output.mask is None and not is_by_step


def choose_loss(spec: LossSpec, network: Network, index: int, data: Dataset | None = None) -> ChosenLoss:
    """Return the formula for an output, and the node that it reads."""
    name, graph, output = canonical_name(spec.loss), network.graph, network.outputs[index]
    options, squeezed = {**OPTIONS.get(name, _SHARED), **spec.options}, 1
    if name in torch_losses.OPTIONS:
        found = torch_losses.torch_loss(name, options, reduction := reduction_of(spec), graph, output)
        weight, channels = spec.weight * found.factor, graph.nodes[found.node].shape[0]
        return ChosenLoss(
            name, found.formula, found.node, options, reduction, weight, found.from_logits, 1, channels
        )
    if (
        data
        and name not in ("sse", *GAUSSIANS)
        and is_squeezed(output, data.targets[index], data.sample_weights.get(index))
    ):
        output, squeezed = replace(output, logits=None), output.shape[-2]
        if name == CATEGORICAL_HINGE:
            raise UnsupportedError(
                f"{name} along the steps of {output.name!r} is not read; end the model with Flatten"
            )
    formula, node, from_logits = spec.loss, output.node, False
    if not isinstance(formula, losses.Loss):
        if "from_logits" in options:
            formula, node, from_logits = _cross_entropy(name, options, graph, output)
        else:
            formula = _formula(name, options)
    channels = graph.nodes[node].shape[0] // formula.values_per_target
    return ChosenLoss(
        name, formula, node, options, reduction_of(spec), spec.weight, from_logits, squeezed, channels
    )


def _formula(name: str, options: dict[str, Any]) -> losses.Loss:
    """Return a loss that reads the output as it is."""
    if name in GAUSSIANS:
        return losses.GaussianLikelihood(GAUSSIANS[name], options["fisher"])
    if name in HINGES:
        return losses.hinge(name == "squared_hinge", options["converts_labels"])
    if name == COSINE:
        return losses.CosineSimilarity(options["epsilon"])
    if name == CATEGORICAL_HINGE:
        return losses.CategoricalHinge()
    return losses.huber(options["delta"]) if name == "huber" else losses.without_options(name)


def _cross_entropy(
    name: str, options: dict[str, Any], graph: Graph, output: NetworkOutput
) -> tuple[losses.Loss, int, bool]:
    """Return the formula, the node that it reads, and whether the framework takes that for logits."""
    suited: FinalActivation = "sigmoid" if name in OF_LABELS else "softmax"
    if options["hides_logits"]:
        output = replace(output, logits=None)
    logits, is_suited = _logits(graph, output, suited, options), final_activation(graph, output) == suited
    unclipped = logits is not None
    has_two_parts = name == BINARY_FOCAL or (name == SPARSE and options["label_smoothing"])
    if has_two_parts and logits not in (None, output.node) and (options["from_logits"] or not is_suited):
        raise UnsupportedError(
            f"Keras takes one part of {name} from {output.name!r} and the other from the logits beneath it,"
            " which hesscli does not reproduce"
        )
    if logits is None and is_suited:  # the same clipped loss, but with the usual Gauss-Newton matrix
        (logits,) = graph.nodes[output.node].inputs
    node = output.node if logits is None else logits

    formula: losses.Loss
    if name in OF_LABELS:
        margin = 2.0**-23 if options["clips_in_float32"] else losses.EPSILON
        clipping = (
            losses.clipped_binary_cross_entropy if logits is None else losses.clipped_sigmoid_cross_entropy
        )
        formula = (
            losses.sigmoid_cross_entropy()
            if unclipped
            else clipping(losses.EPSILON * options["second_epsilon"], margin)
        )
        if name == BINARY_FOCAL:
            alpha = options["alpha"] if options["apply_class_balancing"] else None
            formula = losses.binary_focal(formula, logits is not None, options["gamma"], alpha)
    elif name == CATEGORICAL_FOCAL:
        alphas = tuple(listed) if isinstance(listed := options["alpha"], list) else (listed,)
        if len(alphas) not in (1, classes := graph.nodes[node].shape[0]):
            raise InputError(
                f"{name} has {len(alphas)} values of alpha, and {output.name!r} has {classes} classes"
            )
        formula = losses.CategoricalFocal(options["gamma"], alphas, logits is not None)
    elif unclipped:
        formula = losses.SoftmaxCrossEntropy()
    else:
        clips_first = name == SPARSE and (options["shortcut"] or options["clips_first"])
        formula = (losses.ClippedCrossEntropy if logits is None else losses.ClippedSoftmaxCrossEntropy)(
            clips_first
        )
    return formula, node, unclipped


def _logits(
    graph: Graph, output: NetworkOutput, suited: FinalActivation, options: dict[str, Any]
) -> int | None:
    """Return the node that a cross-entropy reads as logits; None if it reads the output as probabilities."""
    final, from_logits = final_activation(graph, output), options["from_logits"]
    if output.logits is not None and (options["shortcut"] or (final == suited and not from_logits)):
        return output.logits
    return output.node if from_logits or (from_logits is None and final == "linear") else None
