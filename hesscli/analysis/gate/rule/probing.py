"""The rule that judges a Hessian block by block. It needs only the matrix's products with directions.

Each block is read from both sides by gradient differences along seeded probes, and once more by four-pass
differences, which alone would see a gradient and a matrix that are wrong together.

All of it is in scaled units, H_ij / (s_i s_j) with s from `input_scales`, so that the weights of one raw
column do not hide the others.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from time import perf_counter

import numpy as np

from hesscli import progress, threads
from hesscli.analysis.gate.blocks import Status, floor_under
from hesscli.analysis.gate.rule.ladder import (
    FOUR_PASS_RUNGS,
    GRADIENT_STEPS,
    Ladder,
    four_pass_ladder,
    gradient_ladder,
    random_direction,
)
from hesscli.analysis.gate.rule.plan import Plan
from hesscli.analysis.gate.rule.readings import Readings
from hesscli.analysis.gate.settings import Method, Settings
from hesscli.arrays import Array, tiles
from hesscli.engine.differences.directions import count_crossings, measure_round_off
from hesscli.engine.objective import Objective
from hesscli.engine.products import hessian_product

# Where a tensor has no curvature to choose a step by.
_USUAL_STEP: dict[Method, float] = {"gradient": 1e-5, "four-pass": 1e-4}
# A relative error bar at which a smaller step is preferred to a better one, since it crosses fewer kinks.
_GOOD_ENOUGH: dict[Method, float] = {"gradient": 1e-9, "four-pass": 1e-7}
_RUNGS_WITHOUT_GRADIENT = 10  # of four-pass, when no gradient step says where to begin


@dataclass(frozen=True)
class Probe:
    group: int
    direction: Array  # r, within its group's weights, which move by r / s
    product: Array  # H (r / s) / s: (W,)


class Rule:
    """One matrix under test: `matrix`, or else the engine's products. `run` fills `readings`.

    A probe lies within one group of tensors. A group is a single tensor unless the budget is short.
    """

    @np.errstate(all="ignore")
    def __init__(self, objective: Objective, matrix: Array | None, plan: Plan, settings: Settings) -> None:
        self.objective, self.matrix, self.plan, self.settings = objective, matrix, plan, settings
        self.scales = objective.scales
        self.rng = np.random.default_rng(settings.seed)
        self.readings = Readings(objective.network.layout)
        tensors = objective.network.layout.tensors
        self.groups = tiles(0, len(tensors), -(-len(tensors) // plan.groups))
        self.spans = [slice(tensors[g.start].start, tensors[g.stop - 1].span.stop) for g in self.groups]
        self.has_gradients = "gradient" in settings.methods
        self.group_steps = {method: np.full(len(self.groups), step) for method, step in _USUAL_STEP.items()}
        start = perf_counter()
        self.probes = self._draw_probes()
        self.seconds = {"exact": perf_counter() - start}
        self.round_off = measure_round_off(objective, self.rng, plan.nudges)

    @np.errstate(all="ignore")  # large steps overflow and zero blocks divide; both are then judged as such
    def run(self) -> None:
        for method, read in (("gradient", self._read_gradients), ("four-pass", self._read_losses)):
            if method in self.settings.methods:
                start = perf_counter()
                read()
                self.seconds[method] = perf_counter() - start

    def times(self, directions: Array) -> Array:
        """Return v^T H in the weights' own units, for directions (W,) or (B, W)."""
        if self.matrix is None:
            return hessian_product(self.objective, directions)
        moved = np.flatnonzero(np.atleast_2d(directions).any(0))
        rows = slice(moved[0], moved[-1] + 1)
        with threads.single_threaded_blas():  # or its idle threads spin through the differences that follow
            return directions[..., rows] @ self.matrix[rows]

    def steps(self, method: Method) -> Array:
        """(W,): the user's step, or the one that suited each weight's tensor, over s as a power of ten."""
        if self.settings.eps is not None:
            return np.full(self.objective.size, self.settings.eps)
        scaled = np.repeat(self.group_steps[method], [span.stop - span.start for span in self.spans])
        return scaled / 10 ** np.log10(self.scales).round()

    def crossings(self) -> int:
        """Along one probe of each group, by twice the larger step, as four-pass moves on the diagonal."""
        steps = 2 * np.max([self.steps(method) for method in self.settings.methods], axis=0)
        shifts = [
            steps * self.scales * self._placed(p.group, p.direction) for p in self.probes[:: self.plan.probes]
        ]
        return count_crossings(self.objective, np.array([sign * s for s in shifts for sign in (1, -1)]))

    def examine_column(self, weight: int, block_scales: Array) -> None:
        """A second look at a column in which whole matrices disagreed. One column can only object."""
        direction = np.eye(1, self.objective.size, weight)[0] / self.scales
        product = self.times(direction) / self.scales
        ladder = gradient_ladder(self.objective, self.round_off, self.scales, direction, product, None)
        floor = np.maximum(self.settings.tol * block_scales, self._gradient_floor)
        statuses = ladder.statuses(self.settings.tol, floor)
        tensor = int(np.searchsorted(self.readings.starts, weight, "right")) - 1
        self.readings.add_column("gradient", ladder, statuses, slice(tensor, tensor + 1), only_wrong=True)

    def _draw_probes(self) -> list[Probe]:
        probes = []
        with progress.task("Hessian products", len(self.spans) * self.plan.probes) as advance:
            for group, span in enumerate(self.spans):
                for _ in range(self.plan.probes):
                    direction = random_direction(self.rng, span.stop - span.start)
                    product = self.times(self._placed(group, direction)) / self.scales
                    probes.append(Probe(group, direction, product))
                    advance(1)
        return probes

    def _first_probe(self, group: int) -> Probe:
        return self.probes[group * self.plan.probes]

    @cached_property
    def _gradient_floor(self) -> float:
        """Terms that cancel exactly hide their round-off, so no miss counts below the largest measured."""
        largest = max(np.abs(p.product).max() for p in self.probes)
        return max(floor_under(largest), float((self.round_off.gradient / self.scales).max()))

    def _read_gradients(self) -> None:
        tolerance, floor = self.settings.tol, self._gradient_floor

        def is_settled(ladder: Ladder) -> bool:
            statuses = ladder.statuses(tolerance, floor)
            negligible = (ladder.scales <= floor) & (ladder.misses <= ladder.bars).all(0)
            return bool(((statuses == Status.CONFIRMED) | (statuses == Status.ZERO) | negligible).all())

        # Whole matrices are formed at the best steps, unless one is given, and only whole ladders find those.
        stop = None if self.plan.whole and self.settings.eps is None else is_settled
        with progress.task("Gradient differences", len(self.probes)) as advance:
            for p in self.probes:
                direction = self._placed(p.group, p.direction)
                ladder = gradient_ladder(
                    self.objective, self.round_off, self.scales, direction, p.product, stop
                )
                statuses = ladder.statuses(tolerance, floor)
                self.readings.add_column("gradient", ladder, statuses, self.groups[p.group])
                self._choose_steps(p, ladder)
                advance(1)

    def _read_losses(self) -> None:
        pairs = list(self._four_pass_pairs())
        floor = floor_under(max(np.abs(p.product).sum() for p in self.probes))
        with progress.task("Four-pass differences", len(pairs)) as advance:
            for first, second in pairs:
                ladder = self._four_pass_ladder(first, self._first_probe(second))
                status = ladder.statuses(self.settings.tol, floor)[0]
                self.readings.add_block("four-pass", ladder, status, self.groups[first], self.groups[second])
                step = ladder.suited_step(_GOOD_ENOUGH["four-pass"])
                if step and first == second and not self.has_gradients:
                    self.group_steps["four-pass"][first] = step
                advance(1)

    def _four_pass_pairs(self) -> Iterator[tuple[int, int]]:
        """The diagonal, then as many other blocks as the plan allows."""
        count = len(self.groups)
        yield from ((group, group) for group in range(count))
        others = list(combinations(range(count), 2))
        for index in self.rng.permutation(len(others))[: max(0, self.plan.four_pass_blocks - count)]:
            yield others[index]

    def _four_pass_ladder(self, group: int, along: Probe) -> Ladder:
        """u^T H v, where u takes the signs of H v: every row takes part, and nothing cancels."""
        product = along.product[self.spans[group]]
        sizes = self._first_probe(group).direction
        across = np.where(product == 0, sizes, np.copysign(sizes, product))
        directions = np.array([self._placed(group, across), self._placed(along.group, along.direction)])
        steps = np.tile(GRADIENT_STEPS[:_RUNGS_WITHOUT_GRADIENT], (2, 1))
        if self.has_gradients:
            # A second difference loses twice the digits, so it needs larger steps than the gradient did.
            tops = np.minimum(1, 1e4 * self.group_steps["gradient"][[group, along.group]])
            steps = np.outer(tops, GRADIENT_STEPS[:FOUR_PASS_RUNGS])

        def cannot_object(ladder: Ladder) -> bool:
            return bool(ladder.agrees(self.settings.tol).all())

        is_settled = cannot_object if self.has_gradients and not self.plan.whole else None
        return four_pass_ladder(
            self.objective, self.round_off, directions, steps, float(across @ product), is_settled
        )

    def _choose_steps(self, along: Probe, ladder: Ladder) -> None:
        """Four-pass errs by T h^2 + round-off / h^2. One weight alone can go further than a whole probe."""
        step = ladder.suited_step(_GOOD_ENOUGH["gradient"])
        if step is None:
            return
        noise = np.float64(self.round_off.loss) * len(along.direction)
        balanced = (noise / ladder.truncation_near(step)) ** 0.25
        self.group_steps["gradient"][along.group] = step
        if np.isfinite(balanced):
            self.group_steps["four-pass"][along.group] = float(f"{np.clip(balanced, step, 1e3 * step):.0e}")

    def _placed(self, group: int, values: Array) -> Array:
        """Return a group's scaled direction as a move of all the weights, (W,), in their own units."""
        whole, span = np.zeros(self.objective.size), self.spans[group]
        whole[span] = values / self.scales[span]
        return whole
