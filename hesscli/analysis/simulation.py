"""Resumes training for a few steps at each of several rates, to find the highest that causes no spike.

A run *spikes* when the loss on all the rows, measured from its floor, doubles. Every run takes the same
batches in the same order, but the last, which puts the recommended rate to a second test.
"""

from dataclasses import dataclass
from itertools import chain, count, islice
from math import floor, inf, log10
from typing import NamedTuple

import numpy as np

from hesscli import progress, threads
from hesscli.analysis import planner
from hesscli.arrays import Array, Indices, short_repr
from hesscli.engine.evaluation import Evaluation, loss_floor
from hesscli.engine.mini_batches import MiniBatches
from hesscli.engine.objective import Objective
from hesscli.engine.updates import Updates
from hesscli.network.graph import WeightPenalty

STEPS = 50  # twenty once missed by a factor of four
MARGIN = 2  # below the highest rate that survived, which another order of batches has moved so far

_ROUND_RATES = (1, 1.5, 2, 3, 5, 7)  # in each decade; rate number 6 d + k is the k-th of these times 10^d
_REACH = 8 * len(_ROUND_RATES)  # how far the search goes from its first guess, either way
_USUAL_RUNS, _MAX_RUNS = 7, 20
_RETESTS = 4
_ROUND_OFF = 1e-24  # of a squared error in float64, so that a perfect fit does not spike by it
_FLOAT32_SHARE = 1e-3  # of the rise that makes a spike, by which float32 may miss the first loss


@short_repr
class SimulatedRun(NamedTuple):
    rate: float
    steps: Array  # after which the loss was taken, from 0
    losses: Array  # the last may be infinite
    spiked: bool
    is_retest: bool  # on the second order of batches

    @property
    def peak(self) -> float:
        return float(self.losses.max())


@short_repr
@dataclass(frozen=True, eq=False)
class Simulation:
    runs: tuple[SimulatedRun, ...]  # by rising rate
    own: SimulatedRun | None  # the one at the optimiser's rate
    highest_rate: float | None  # below every spike, that survived; None if none did
    safe_rate: float | None  # None if every run spiked, or none did and there is no ceiling to go by
    spike_level: float
    batch_rows: int
    watched_rows: int  # on which the loss was taken. With fewer than all, its change is an estimate.
    precision: str


def simulate(
    objective: Objective,
    evaluation: Evaluation,
    updates: Updates,
    batch_rows: int,
    guess: float,
    ceiling: float,
    seed: int,
) -> Simulation:
    """Return the runs, from a `guess` at where spikes begin. No rate above the `ceiling` is recommended."""
    with (
        np.errstate(all="ignore"),
        threads.single_threaded_blas(),
        progress.task("Simulated training", _MAX_RUNS * STEPS, _USUAL_RUNS * STEPS) as advance,
    ):
        trainer = _Trainer(objective, evaluation, updates, batch_rows, seed, advance)
        own_rate = updates.rule.learning_rate
        own = trainer.run(float(f"{own_rate:.6g}")) if own_rate else None  # float32 stores no round number
        highest = _highest_surviving(trainer, own, guess, MARGIN * ceiling)
        safe = None
        if highest and ceiling < inf:
            safe = _retested(trainer, min(highest / MARGIN, _round_rate(_rate_number(ceiling))))
        elif highest and any(run.spiked for run in trainer.runs.values()):
            safe = _retested(trainer, highest / MARGIN)
    runs = tuple(trainer.runs[key] for key in sorted(trainer.runs))
    return Simulation(
        runs, own, highest, safe, trainer.level, batch_rows, trainer.watched_rows, trainer.precision
    )


def _highest_surviving(
    trainer: "_Trainer", own: SimulatedRun | None, guess: float, most: float
) -> float | None:
    """Return the round rate just below the first that spikes, by bisection, or the first past `most`."""
    start = _rate_number(guess)
    top = start + _REACH if most == inf else _rate_number(most) + 1
    low: int | None = None
    high: int | None = None
    if own is not None and own.spiked:
        high = min(_rate_number(own.rate) + (_round_rate(_rate_number(own.rate)) < own.rate), top + 1)
    elif own is not None:
        low = _rate_number(own.rate)
    stride, bottom = len(_ROUND_RATES) // 2, min(start, top if high is None else high) - _REACH
    while low is None or (low < top and (high is None or high - low > 1)):
        if low is None:
            probe, stride = start if high is None else min(high - stride, start), 2 * stride
            if probe < bottom:
                return None
        elif high is None:  # a run far too high ends within a few steps, so that it is cheap to overshoot
            probe, stride = top if most < inf else min(max(low + 2 * stride, start), top), 2 * stride
        else:
            probe = (low + high + 1) // 2
        low, high = (low, probe) if trainer.run(_round_rate(probe)).spiked else (probe, high)
    return _round_rate(low)


def _retested(trainer: "_Trainer", rate: float) -> float | None:
    """Return the rate, halved until it survives another order of batches too."""
    rates = (rate / MARGIN**halvings for halvings in range(_RETESTS))
    return next((each for each in rates if not trainer.run(each, is_retest=True).spiked), None)


def _round_rate(number: int) -> float:
    decade, place = divmod(number, len(_ROUND_RATES))
    return float(f"{_ROUND_RATES[place]}e{decade}")


def _rate_number(rate: float) -> int:
    """Return that of the highest round rate that is no higher."""
    first = (floor(log10(rate)) + 1) * len(_ROUND_RATES)
    return next(number for number in count(first, -1) if _round_rate(number) <= rate)


class _Trainer:
    """Runs from the saved weights. The loss that it watches leaves out weight decay, as a log does."""

    def __init__(
        self,
        objective: Objective,
        evaluation: Evaluation,
        updates: Updates,
        batch_rows: int,
        seed: int,
        advance: progress.Advance,
    ) -> None:
        self.updates, self.advance, self.runs = updates, advance, dict[tuple[float, bool], SimulatedRun]()
        rng, rows, penalty = np.random.default_rng(seed), len(objective.data), objective.network.penalty
        self.orders = [_batches(rng, rows, batch_rows) for _ in range(2)]
        decay = penalty.decay or WeightPenalty(penalty.l1, np.zeros_like(penalty.l2))
        self.penalty = WeightPenalty(penalty.l1, penalty.l2 - decay.l2, penalty.constant - decay.constant)
        self.is_penalised, self.has_l1 = (
            bool(self.penalty.l2.any() or penalty.l1.any()),
            bool(penalty.l1.any()),
        )
        self.start = evaluation.loss - evaluation.decay_penalty
        rise = max(self.start - (loss_floor(objective) - decay.constant), _ROUND_OFF)
        self.level = self.start + rise

        plan = planner.simulation_plan(objective, batch_rows)
        self.watched_rows, self.period = plan.watched_rows, plan.period
        watched = np.sort(rng.choice(rows, plan.watched_rows, replace=False))
        firsts: list[float] = []
        for dtype in (np.float64, np.float32)[: 1 + plan.gains_from_float32]:
            passes = MiniBatches(objective, dtype)
            batch = passes.of_rows(watched)
            firsts.append(passes.loss(passes.weights, batch))
            if abs(firsts[-1] - firsts[0]) <= _FLOAT32_SHARE * rise or dtype == np.float64:
                self.passes, self.watched, self.precision = passes, batch, np.dtype(dtype).name
                # The watched rows give the change in the loss, and all the rows its first value.
                self.offset = self.start - firsts[-1] - self._penalty(passes.weights)
        self.curvature = self.passes.compute.converted(penalty.curvature) if penalty.is_curved else None

    def run(self, rate: float, is_retest: bool = False) -> SimulatedRun:
        if (key := (rate, is_retest)) not in self.runs:
            losses = self._losses(rate, self.orders[is_retest])
            values = np.nan_to_num(list(losses.values()), nan=inf, posinf=inf)
            self.runs[key] = SimulatedRun(
                rate, np.array([*losses]), values, bool(values[-1] > self.level), is_retest
            )
        return self.runs[key]

    def _losses(self, rate: float, batches: list[Indices]) -> dict[int, float]:
        """Return the loss by step, up to any spike. It is taken every `period`, and after a suspect batch."""
        passes, losses, alarm = self.passes, {0: self.start}, self.level
        weights, updates = passes.weights.copy(), self.updates.resumed(passes.compute.dtype)

        def spikes(step: int) -> bool:
            losses[step] = passes.loss(weights, self.watched) + self._penalty(weights) + self.offset
            return not losses[step] <= self.level

        for step, rows in enumerate(batches):
            loss, gradient = passes.loss_and_gradient(weights, passes.of_rows(rows))
            if step not in losses and not (loss := loss + self._penalty(weights)) <= alarm:
                if spikes(step):
                    break
                alarm = loss  # a hard batch, then, and it takes a harder one to look again
            if self.curvature is not None:
                gradient += self.curvature * weights
            if self.has_l1:
                gradient += self.penalty.l1 * np.sign(weights)
            updates.step(weights, gradient, rate)
            self.advance(1)
            if not (step + 1) % self.period or step + 1 == len(batches):
                if spikes(step + 1):
                    break
                alarm = self.level
        return losses

    def _penalty(self, weights: Array) -> float:
        return (
            float(self.penalty.value(weights, np.sign(weights)))
            if self.is_penalised
            else self.penalty.constant
        )


def _batches(rng: np.random.Generator, rows: int, batch_rows: int) -> list[Indices]:
    """Return the rows of each step, from shuffled epochs without their last short batch."""
    each = rows // batch_rows
    epochs = (
        rng.choice(rows, min(each, STEPS) * batch_rows, replace=False).reshape(-1, batch_rows)
        for _ in count()
    )
    return list(islice(chain.from_iterable(epochs), STEPS))
