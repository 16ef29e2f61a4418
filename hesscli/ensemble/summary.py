"""What both kinds of learning report about a finished run."""

from dataclasses import dataclass

import numpy as np

from hesscli.arrays import Array, Indices
from hesscli.ensemble.start import root_mean_square
from hesscli.ensemble.updates import Learned
from hesscli.ensemble.usage import switched_off
from hesscli.network.layout import Layout

_HARMLESS_GAP = 3.0  # nats
_LATELY = 50  # sweeps


@dataclass(frozen=True, eq=False)
class Run:
    rule: str
    costs: Array  # in nats, after each sweep
    converged: bool
    sampled_cost: float  # the last cost again, estimated from draws of the posterior
    sampled_cost_error: float  # its standard error
    noise_stds: Array  # for each output
    switched_off: dict[str, Indices]  # units, by hidden layer

    @property
    def noise_std(self) -> float:
        return root_mean_square(self.noise_stds)

    @property
    def is_unfinished(self) -> bool:
        """Whether it was stopped while the cost was falling by amounts that matter."""
        return not self.converged and (
            len(self.costs) <= _LATELY or self.costs[-_LATELY] - self.costs[-1] > _HARMLESS_GAP
        )

    @property
    def moments_hold(self) -> bool:
        """Whether the cost agrees with its sampled value, as it would if the moments were exact."""
        return bool(abs(self.sampled_cost - self.costs[-1]) <= _HARMLESS_GAP + 3 * self.sampled_cost_error)


def summarise(learned: Learned, layout: Layout, rule: str, seed: int, unit: Array | float = 1.0) -> Run:
    """In the data's own units, where learning saw them divided by `unit`, which may differ by output."""
    ensemble = learned.ensemble
    change_of_units = ensemble.observations.targets.size * float(np.mean(np.log(unit)))
    sampled, error = ensemble.sampled_cost(np.random.default_rng(seed))
    return Run(
        rule=rule,
        costs=learned.costs + change_of_units,
        converged=learned.converged,
        sampled_cost=sampled + change_of_units,
        sampled_cost_error=error,
        noise_stds=ensemble.noise_std * unit,
        switched_off=switched_off(ensemble, layout, seed),
    )
