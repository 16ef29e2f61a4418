"""Why training may have come to rest where the loss still slopes: the optimiser's weight decay."""

from collections.abc import Iterator
from textwrap import shorten

from hesscli.arrays import Array
from hesscli.engine.objective import Objective
from hesscli.linalg.quadrature import safe_norm
from hesscli.spelling import flag

_UNEXPLAINED = 0.1  # the share of a slope that a cause may leave, and still be named


def slopes_from_decay(objective: Objective, gradient: Array) -> Iterator[str]:
    """Yield a sentence for a decay that the loss leaves out, and for one that training may have left out."""
    optimizer, network = objective.optimizer, objective.network
    if optimizer and optimizer.omitted_decay and not (optimizer.coupled_decay and network.penalty.decay):
        yield f"{optimizer.omitted_decay}, and may keep the gradient from reaching zero."
    if network.penalty.decay is None:
        return
    # A tensor that was not decayed is left with the slope of its penalty, and the others with none.
    pull, rest, spared = network.penalty.decay.curvature * network.weights, gradient.copy(), []
    for tensor in network.layout.tensors:
        own = pull[tensor.span]
        if safe_norm(gradient[tensor.span] - own) < _UNEXPLAINED * safe_norm(own):
            rest[tensor.span] -= own
            spared.append(tensor.label)
    if safe_norm(rest) < _UNEXPLAINED * safe_norm(gradient):
        is_all = len(spared) == len(network.layout.tensors)
        remedy = flag("weight_decay", 0) if is_all else flag("exclude_from_weight_decay")
        names = shorten(", ".join(spared), 100, placeholder=" ...")
        yield (
            f"The gradient is that of the weight decay on {names}; if training did not decay those, see"
            f" {remedy}."
        )
