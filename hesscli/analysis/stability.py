"""The ceiling that the curvature puts on an optimiser's rate, and what that and a simulation say of its own.

Near the weights, with the preconditioner P held still, full-batch steps diverge once

    rate * lambda > threshold        lambda = the top eigenvalue of P^-1/2 H P^-1/2

Training tends to raise lambda until the two meet, at the edge of stability (Cohen et al. 2021, 2022).
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from hesscli.analysis.curvature import Ends, solve
from hesscli.analysis.simulation import Simulation
from hesscli.arrays import Array, short_repr
from hesscli.engine.evaluation import predict
from hesscli.engine.objective import Objective
from hesscli.engine.operators import Hessian, Rescaled
from hesscli.engine.updates import Updates, stability_threshold
from hesscli.network.graph import WeightPenalty
from hesscli.network.records import Penalty

RateVerdict = Literal["safe", "marginal", "too high", "undecided"]
_COMPARED_ROWS = 32  # spread over the data; one batch's forward pass
_SAME_OUTPUT = 1e-7  # relative; float32, in which models are trained, tells no closer outputs apart


class LayerShare(NamedTuple):
    name: str
    weights: int
    share: float  # of the top eigenvector's squared norm


@short_repr
@dataclass(frozen=True, eq=False)
class Ceiling:
    preconditioned_sharpness: float
    threshold: float
    rate_limit: float | None  # None where the loss curves up in no direction
    converged: bool  # if not, the sharpness may be higher and the limit lower
    layers: tuple[LayerShare, ...]  # from the largest share
    products: int


def as_trained(objective: Objective, decay: Array, batch_size: int) -> Objective:
    """Return the function whose gradient a batch gives on average; the same object if that is the loss.

    `decay` (W,) takes the place of the loss's weight decay. A loss that is summed is summed over one batch.
    """
    network, share = objective.network, min(batch_size / len(objective.data), 1.0)
    penalty, own = network.penalty, network.penalty.decay or WeightPenalty(decay, np.zeros_like(decay))
    if not np.array_equal(own.curvature, decay):
        added = WeightPenalty(np.zeros_like(decay), decay / 2)
        penalty = WeightPenalty(
            penalty.l1, penalty.l2 - own.l2 + added.l2, penalty.constant - own.constant, added
        )
    summed = {index for index, loss in objective.chosen_losses.items() if loss.reduction == "sum"}
    losses = tuple(
        replace(loss, weight=share * loss.weight) if loss and index in summed else loss
        for index, loss in enumerate(objective.losses)
    )
    activity = tuple(
        replace(a, penalty=Penalty(share * a.penalty.l1, share * a.penalty.l2)) if a.reduction == "sum" else a
        for a in network.activity_penalties
    )
    if penalty is network.penalty and (losses, activity) == (objective.losses, network.activity_penalties):
        return objective
    return replace(
        objective, losses=losses, network=replace(network, penalty=penalty, activity_penalties=activity)
    )


def rate_ceiling(objective: Objective, gradient: Array, updates: Updates, seed: int) -> Ceiling:
    """Return the ceiling, with P as the next step would have it on this full-batch gradient (W,)."""
    operator = Rescaled(Hessian(objective), np.sqrt(updates.step_scales(gradient)))
    extremes, _, cost, _ = solve(operator, Ends(top=1, bottom=0, seed=seed, precision="auto"))
    sharpness, threshold = float(extremes.top.values[0]), stability_threshold(updates.rule)
    layers = [
        LayerShare(name, span.stop - span.start, float(np.square(extremes.top.vectors[0, span]).sum()))
        for name, span in objective.network.layout.layer_spans().items()
    ]
    if sharpness <= extremes.zero_tolerance:
        return Ceiling(min(sharpness, 0.0), threshold, None, extremes.converged, (), cost.products)
    layers.sort(key=lambda layer: -layer.share)
    return Ceiling(
        sharpness, threshold, threshold / sharpness, extremes.converged, tuple(layers), cost.products
    )


def has_collapsed(objective: Objective) -> bool:
    """Return whether rows that differ all get one output, as they do once a layer's units have died."""
    stride = -(-len(objective.data) // _COMPARED_ROWS)
    inputs = [x[::stride] for x in objective.data.inputs]
    outputs = predict(objective.network, inputs)
    return any((x != x[0]).any() for x in inputs) and all(
        np.allclose(a, a[0], rtol=_SAME_OUTPUT, atol=0) for a in outputs
    )


def rate_verdict(
    simulation: Simulation, rate: float | None, has_batch_statistics: bool, is_collapsed: bool
) -> RateVerdict | None:
    """Return what the simulation shows of a rate; None without one, or for 0.

    Batch statistics rescale a layer as its weights move, so a spike without them may be none with them.
    A collapsed model bears almost any rate, and so the one that ruined it.
    """
    if not rate:
        return None
    if simulation.own is not None and simulation.own.spiked:
        return "undecided" if has_batch_statistics else "too high"
    if simulation.safe_rate is None or is_collapsed:
        return "undecided"
    return "safe" if rate <= simulation.safe_rate * (1 + 1e-6) else "marginal"
