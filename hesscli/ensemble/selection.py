"""How many sources the data support: each must lower the cost against the best model with fewer.

A spare source seldom switches itself off. It takes over one column's noise instead, which is a local
minimum, so every number of sources is learned from starts of its own. A wide decoder can also lower its
cost by hundreds of nats where the propagated moments are wrong, so costs are corrected by sampling.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from math import inf
from typing import NamedTuple

import numpy as np

from hesscli.ensemble.candidates import Candidate
from hesscli.ensemble.updates import learn
from hesscli.progress import Advance

MIN_GAIN = 3.0  # nats a source: odds of 20 to 1
_FIRST_ROUND, _ROUND = 200, 100  # sweeps; the first reaches 100 past the hyperparameters' release
_SAMPLED_PAIRS = 32  # after each round, at about a tenth of its time
_MAX_FRUITLESS = 2  # further numbers of sources to try, past the best so far


class Selection(NamedTuple):
    best: Candidate
    candidates: list[Candidate]  # all that were tried, where each stopped
    decided: bool  # False if the sweeps ran out while another number of sources was catching up


def select(
    baseline: Candidate,
    starts: Callable[[int], Iterable[Candidate]],
    max_sources: int,
    seed: int,
    advance: Advance,
) -> Selection:
    """Return the best of the model without sources and the `starts` for each number of them.

    They learn in rounds, and one that could not catch the leader even at its present pace stops early.
    """
    field = [_continued(baseline, baseline.schedule.sweeps, seed, lambda _: None)]
    for sources in range(1, max_sources + 1):
        if sources <= _MAX_FRUITLESS + min(field, key=_score).sources:
            field += [_continued(start, _FIRST_ROUND, seed, advance) for start in starts(sources)]
    while True:
        lead = min(map(_score, field))
        racing = [_sweeps_left(one) > 0 and _score(one, _sweeps_left(one)) <= lead for one in field]
        if not any(racing):
            break
        field = [
            _continued(one, _ROUND, seed, advance) if on else one
            for one, on in zip(field, racing, strict=True)
        ]
    best = min(field, key=_score)
    return Selection(best, field, not any(_may_overtake(rival, best) for rival in field))


def _continued(candidate: Candidate, sweeps: int, seed: int, advance: Advance) -> Candidate:
    ensemble, costs, _ = candidate.learned
    schedule = replace(candidate.schedule, sweeps=min(len(costs) + sweeps, candidate.schedule.sweeps))
    learned = learn(ensemble, schedule, advance, costs)
    sampled, error = learned.ensemble.sampled_cost(np.random.default_rng(seed), _SAMPLED_PAIRS)
    return candidate._replace(learned=learned, bias=max(sampled - 2 * error - learned.ensemble.cost, 0.0))


def _sweeps_left(candidate: Candidate) -> int:
    return 0 if candidate.learned.converged else candidate.schedule.sweeps - len(candidate.learned.costs)


def _score(candidate: Candidate, sweeps: int = 0) -> float:
    """Return the cost after so many more sweeps at the present pace, plus what its sources must gain."""
    _, costs, converged = candidate.learned
    pace = candidate.schedule.pace(costs) if sweeps and not converged else 0.0
    return candidate.cost - pace * sweeps + MIN_GAIN * candidate.sources


def _may_overtake(rival: Candidate, best: Candidate) -> bool:
    """Return whether another number of sources ran out of sweeps, and would lead after as many again."""
    sweeps = rival.schedule.sweeps
    if rival.sources == best.sources or rival.learned.converged or len(rival.learned.costs) < sweeps:
        return False
    return _score(rival, sweeps) == -inf or _score(rival, sweeps) < _score(best, sweeps)
