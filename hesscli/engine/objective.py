"""The function that is differentiated: a network's loss on some data, plus its penalties."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from hesscli.arrays import Array
from hesscli.engine import gpu
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.cluster import Cluster
from hesscli.engine.compute import Compute
from hesscli.engine.input_scales import input_scales
from hesscli.engine.terms import activity_terms, loss_term, with_spreads
from hesscli.errors import InputError
from hesscli.network.graph import Network, WeightPenalty
from hesscli.network.loss_choice import ChosenLoss, choose_loss
from hesscli.network.optimizer import Optimizer
from hesscli.network.records import Dataset, LossSpec
from hesscli.threads import Result


@dataclass(frozen=True, eq=False)
class Objective:
    """E(w) = sum_t c_t sum_n u_tn l_t(a_t(x_n, w), y_tn) + sum_i (l1_i |w_i| + l2_i w_i^2)

    Each term t is an output's loss or an activity penalty, which reads the node a_t. u is the sample weight
    times the mask, and c_t the loss weight over a divisor (terms.py). Vary E with `dataclasses.replace`.
    """

    network: Network
    data: Dataset
    losses: tuple[LossSpec | None, ...]  # one for each output
    cluster: Cluster | None = None
    compute: Compute = field(default_factory=Compute)
    linearised: bool = False  # second derivatives take the outputs as linear in w, and so are Gauss-Newton's
    optimizer: Optimizer | None = None  # that led to the weights. It is no part of E.

    @property
    def size(self) -> int:
        return self.network.layout.size

    def __getstate__(self) -> dict[str, Any]:
        """Return what is pickled: the fields, without the passes that have been kept."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def at(self, weights: Array) -> "Objective":
        return replace(self, network=replace(self.network, weights=weights))

    def on(self, device: gpu.Device) -> "Objective":
        """Return a copy, with no passes kept yet, whose gradient and products run on this device."""
        if device == "cuda":
            gpu.require()
        return replace(self, compute=replace(self.compute, device=device))

    def varied(self, *, linearised: bool | None = None, **compute: Any) -> "Objective":
        """Return the same function, linearised or with some fields of `compute` changed.

        Unlike a copy from `replace`, it shares the first forward pass with this one.
        """
        linearised = self.linearised if linearised is None else linearised
        other = replace(self, compute=replace(self.compute, **compute), linearised=linearised)
        vars(other)["shard"] = self.shard.varied(other.compute, linearised)
        return other

    def without_penalties(self) -> "Objective":
        nothing = WeightPenalty(np.zeros(self.size), np.zeros(self.size))
        return replace(self, network=replace(self.network, penalty=nothing, activity_penalties=()))

    def restricted(self, layers: Collection[str]) -> "Objective":
        """Return the same loss with the other layers frozen, less their penalty, which is then a constant."""
        return replace(self, network=self.network.restricted(layers))

    def total(self, job: Callable[..., Result], *arguments: Any) -> Result:
        """Return `job(shard, *arguments)`, an array or a tuple of them, summed over all the rows.

        The weight penalty is left out. Overflow is not warned of: callers use `require_finite`.
        """
        if self.cluster is not None:
            return self.cluster.total(self.shard, job, *arguments)
        with np.errstate(all="ignore"):
            return job(self.shard, *arguments)

    def sum(self, work: Callable[[Chunk], Result], description: str) -> Result:
        """Return the `total` of `work` on each chunk, in float64 on the graph as it was read."""
        return self.total(Shard.sum, work, description)

    @cached_property
    def scales(self) -> Array:
        """`input_scales`, (W,), measured once."""
        return input_scales(self)

    @cached_property
    def chosen_losses(self) -> dict[int, ChosenLoss]:
        """By output, for those that have a loss."""
        network = with_spreads(self.network, self.losses)
        return {i: choose_loss(spec, network, i, self.data) for i, spec in enumerate(self.losses) if spec}

    @cached_property
    def shard(self) -> Shard:
        network = with_spreads(self.network, self.losses)
        rows = Shard(network.graph, network.weights, self.data, (), self.compute, self.linearised)
        terms = [loss_term(rows, i, loss, network.outputs[i].mask) for i, loss in self.chosen_losses.items()]
        terms += activity_terms(network, len(self.data))
        graph = network.graph.pruned(node for term in terms for node in term.nodes)
        return replace(rows, graph=graph, terms=tuple(terms))


@np.errstate(all="ignore")
def require_finite(values: Array | float, name: str) -> None:
    if not np.isfinite(np.sum(values)):
        raise InputError(
            f"the {name} is not finite on these data; check their scale, and that the loss suits the output"
        )
