"""The user's numbers beside ours, block by block, and what right code may lose to round-off in each.

Entry (i, j) is divided by s_i s_j, the sizes of the inputs of its weights, so that no column hides another.
The ordinary error is that of any summation. Saturation adds to it in code that takes 1 - tanh^2 or p (1 - p).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array, Indices, tiles
from hesscli.engine.chunks import Chunk
from hesscli.engine.differences.directions import measure_round_off
from hesscli.engine.evaluation import evaluate
from hesscli.engine.objective import Objective
from hesscli.engine.operators import CurvatureOperator, FromCallable
from hesscli.engine.passes import push_forward
from hesscli.engine.products import hessian_product
from hesscli.gate import blocks
from hesscli.gate.blocks import CONFIRMED, ZERO, BlockResults, Entry
from hesscli.gate.settings import Settings
from hesscli.gate.steps import random_direction
from hesscli.loaders.matrices import Order, Supplied
from hesscli.network.layout import Layout

FLOAT32_EPSILON, _EPSILON = float(np.finfo(np.float32).eps), float(np.finfo(float).eps)
# Ordinary error is at most so many epsilons of a block's terms, or of its values. In float32 both are well
# below a 0.1% fault.
_OF_TERMS, _OF_VALUES = 20, 2000
_NUDGE = 4 * _EPSILON  # of each number: just enough to change how sums of them round
DIRECTIONS = 2  # in each tensor, since the terms of one product may cancel by chance
_MIN_GAIN = 1e-290  # keeps a sum of their inverses within a float
_STRIP_VALUES = 1 << 18  # 2 MB of a matrix at a time, so that no temporary is as large as it is


class BlockErrors(NamedTuple):
    """The largest of each in every block, in scaled units: (T, T), or (T,) for a gradient."""

    error: Array
    unexplained: Array  # the part of an error that the digits stored cannot account for
    largest: Array  # of the reference


class Allowance(NamedTuple):
    """What excuses an error past the tolerance, in each block and in scaled units."""

    error_bounds: Array  # how far the reference itself may be from the truth
    round_off: Array  # what a right computation in the supplied numbers' arithmetic may lose


@dataclass(frozen=True, eq=False)
class Trial:
    """A supplied matrix (W, W). Arrays are in our order and in the weights' own units."""

    supplied: Supplied
    hessian: CurvatureOperator
    orders: Sequence[Order]  # in which the supplied numbers may lie, the one that the user named first
    settings: Settings

    def theirs(self, order: Order) -> Array:
        """Return the supplied numbers, if they lie in this order."""
        values, is_ours = self.supplied.values, (np.diff(order.places) == 1).all()
        return values if is_ours else values[np.ix_(*[order.places] * values.ndim)]

    def ours(self, operator: CurvatureOperator) -> Array:
        """Return what would have been supplied for this operator."""
        return operator.dense()

    def sketch(self, values: Array) -> Array:
        """Return W numbers, linear in `values`, by which most explanations can be ruled out cheaply."""
        return values.diagonal()

    def their_sketch(self, order: Order) -> Array:
        return self.sketch(self.supplied.values)[order.places]

    def entry(self, row: int, column: int) -> Entry:
        """Return the weights that name a place in `values`."""
        return row, column

    @property
    def layout(self) -> Layout:
        return self.hessian.objective.network.layout

    @cached_property
    def axes(self) -> list[tuple[Indices, Array]]:
        """For each axis of `values`, where the tensors start along it, and what it is divided by."""
        return [(blocks.tensor_starts(self.layout), self.hessian.scales)] * self.supplied.values.ndim

    @cached_property
    def values(self) -> Array:
        return self.theirs(self.orders[0])

    @cached_property
    def exact(self) -> Array:
        return self.ours(self.hessian)

    @cached_property
    def errors(self) -> BlockErrors:
        return self.measure(self.values, self.exact)

    def strips(self) -> Iterator[tuple[slice, Array]]:
        """Yield some rows of `values`, and what their entries are divided by."""
        (_, first), *others = self.axes
        for rows in tiles(0, len(first), _STRIP_VALUES // self.hessian.size if others else len(first)):
            yield rows, np.outer(first[rows], self.hessian.scales) if others else first

    def measure(self, values: Array, reference: Array) -> BlockErrors:
        """Return how far `values` are from `reference`."""
        by_row, precision, starts = [], self.supplied.precision, self.axes[-1][0]
        for rows, units in self.strips():
            error = np.abs(values[rows] - reference[rows])
            parts = error, error - 2 * precision.absolute, np.abs(reference[rows])
            by_row.append([np.maximum.reduceat(np.divide(x, units, out=x), starts, -1) for x in parts])
        found = blocks.nan_as_inf(np.concatenate(by_row, axis=1))
        if values.ndim == 2:
            found = np.maximum.reduceat(found, self.axes[0][0], axis=1)
        error, unexplained, largest = found
        return BlockErrors(error, unexplained - 2 * precision.relative * largest, largest)

    def excused(self, found: BlockErrors, allowance: Allowance, factor: float = 1.0) -> Array:
        """Return the error past which each block is wrong, where the reference is `factor` times ours."""
        of_ours = blocks.ERROR_BARS_TO_FAIL * factor * allowance.error_bounds
        return np.maximum(self.settings.tol * found.largest + of_ours, factor * allowance.round_off)

    def judge(self, found: BlockErrors, allowance: Allowance, factor: float = 1.0) -> BlockResults:
        """Return the verdict on each block. Either triangle makes one wrong, or leaves it unresolved."""
        error, _, largest = found
        wrong = (found.unexplained > self.excused(found, allowance, factor)) | np.isinf(error)
        zero, agrees = (error == 0) & (largest == 0), error <= self.settings.tol * largest
        statuses = blocks.block_statuses(wrong | wrong.T, zero & zero.T, agrees & agrees.T)
        errors = np.where(error == 0, 0, error / np.where(largest > 0, largest, error))
        return BlockResults(statuses, blocks.nan_as_inf(errors))

    def standard(self, verdict: BlockResults) -> tuple[Array, Allowance]:
        """Return our blocks' statuses on all the rows, from the differences' `verdict`, and the allowance."""
        epsilon, (error, _, largest) = min(self.supplied.precision.epsilon, FLOAT32_EPSILON), self.errors
        is_zero = (verdict.statuses == blocks.ZERO_ON_SAMPLE) & (largest + largest.T == 0)
        statuses = np.where(is_zero, ZERO, verdict.statuses)
        confirmed, terms = statuses == CONFIRMED, _term_sizes(largest.diagonal())

        def noise(terms: Array) -> Array:
            """Return each block's epsilon: float32's where it cancels to nothing, and so has no tolerance."""
            return np.where(largest <= blocks.NEGLIGIBLE * terms, FLOAT32_EPSILON, epsilon)

        of_values, of_terms = _OF_VALUES * epsilon * largest, terms
        # A confirmed block is allowed the error of its terms only as far as they are seen to cancel.
        if (confirmed & (error > np.maximum(of_values, self.settings.tol * largest))).any():
            of_terms = np.where(confirmed, np.minimum(terms, self._measured_terms), terms)
        # The others have no scale of their own, so theirs is at least that of the last tensor.
        most = _term_sizes(np.maximum(largest.diagonal(), largest[-1, -1]))
        floor = np.where(confirmed, 0, np.maximum(noise(most) * most, blocks.floor_under(largest.max())))
        round_off = np.max([of_values, _OF_TERMS * noise(terms) * of_terms, floor], axis=0)
        # Our own error bound excuses an error only in the blocks that differences left unresolved.
        excuses = np.isin(statuses, blocks.UNVERIFIED) & np.isfinite(verdict.error_bounds)
        return statuses, Allowance(np.where(excuses, verdict.error_bounds, 0), round_off)

    def worst_loss(self) -> Array:
        """Return the most that right code could lose in each block, over its epsilon.

        An error of epsilon in a saturated derivative leaves a tensor's curvature c off by epsilon A c.
        """
        amplified, largest = _amplifications(self.hessian.objective), self.errors.largest
        of_terms = np.maximum(_term_sizes(amplified * largest.diagonal()), self._measured_terms)
        return _OF_TERMS * np.maximum(np.maximum.outer(amplified, amplified) * largest, of_terms)

    @cached_property
    def directions(self) -> Array:
        """(T * DIRECTIONS, W): seeded r / s, each within one tensor."""
        rng, tensors = np.random.default_rng(self.settings.seed), self.layout.tensors
        directions = np.zeros((len(tensors) * DIRECTIONS, self.hessian.size))
        for index, direction in enumerate(directions):
            tensor = tensors[index // DIRECTIONS]
            direction[tensor.span] = random_direction(rng, tensor.size) / self.hessian.scales[tensor.span]
        return directions

    @cached_property
    def _measured_terms(self) -> Array:
        """(T, T): the change in H v, over the relative size of a nudge to the weights and to v.

        It is far above a block's values where their terms cancel, and not where the block is merely small.
        """
        objective, rng = self.hessian.objective, np.random.default_rng(self.settings.seed + 1)
        weights, moved = (
            x * (1 + _NUDGE * rng.normal(size=x.shape)) for x in (objective.network.weights, self.directions)
        )
        changes = hessian_product(objective.at(weights), moved) - hessian_product(objective, self.directions)
        by_row = np.abs(changes / self.hessian.scales).reshape(-1, DIRECTIONS, objective.size).max(1)
        by_block = np.maximum.reduceat(by_row, self.axes[-1][0], axis=1)
        return np.maximum(by_block, by_block.T) / _EPSILON


class FunctionTrial(Trial):
    """A function from v to H v, seen through its products (T * DIRECTIONS, W) with `directions`."""

    def theirs(self, order: Order) -> Array:
        return self._operator(order).matmat(self.directions)

    def ours(self, operator: CurvatureOperator) -> Array:
        return operator.matmat(self.directions)

    def sketch(self, values: Array) -> Array:
        return values.sum(0)

    def their_sketch(self, order: Order) -> Array:
        return self._operator(order).matmat(self.directions.sum(0))

    def entry(self, row: int, column: int) -> Entry:
        return column, column

    @cached_property
    def axes(self) -> list[tuple[Indices, Array]]:
        starts, count = blocks.tensor_starts(self.layout), len(self.directions)
        return [(np.arange(0, count, DIRECTIONS), np.ones(count)), (starts, self.hessian.scales)]

    def _operator(self, order: Order) -> CurvatureOperator:
        """Return the function in our order. Indexing copies, so it may overwrite what it takes or gives."""
        matvec, listed = self.supplied.matvec, np.argsort(order.places)
        assert matvec is not None
        return FromCallable(self.hessian.objective, lambda vector: matvec(vector[listed])[order.places])


class GradientTrial(Trial):
    """A gradient (W,). Near a minimum it is mostly cancellation, so its round-off is measured."""

    def ours(self, operator: CurvatureOperator) -> Array:
        return evaluate(operator.objective).gradient

    def sketch(self, values: Array) -> Array:
        return values

    def standard(self, verdict: BlockResults) -> tuple[Array, Allowance]:
        epsilon, largest = min(self.supplied.precision.epsilon, FLOAT32_EPSILON), self.errors.largest
        ordinary = epsilon * np.maximum(2 * self._noise / _EPSILON, _OF_VALUES * largest)
        # Terms that cancel exactly hide their round-off, so a tensor has a floor. Its own layer sets that,
        # since a whole layer's gradient may be tiny and still have all its digits.
        layers = np.array([tensor.layer for tensor in self.layout.tensors])
        floor = [blocks.floor_under(largest[layers == layer].max() or largest.max()) for layer in layers]
        return np.full(len(layers), CONFIRMED), Allowance(self._noise, np.maximum(ordinary, floor))

    def worst_loss(self) -> Array:
        amplified = _amplifications(self.hessian.objective) * self.errors.largest
        return _OF_TERMS * np.maximum(2 * self._noise / _EPSILON, amplified)

    @cached_property
    def _noise(self) -> Array:
        """(T,): the round-off of our own gradient."""
        noise = measure_round_off(self.hessian.objective, np.random.default_rng(self.settings.seed)).gradient
        return np.maximum.reduceat(noise / self.hessian.scales, self.axes[0][0])


TRIALS = {"matrix": Trial, "function": FunctionTrial, "gradient": GradientTrial}


def _term_sizes(curvatures: Array) -> Array:
    """Return sqrt(c_i c_j), (T, T), for the largest value c of each diagonal block.

    By Cauchy-Schwarz it is about the most that the terms of block (i, j) come to, however far they cancel.
    """
    return np.outer(np.sqrt(curvatures), np.sqrt(curvatures))


def _amplifications(objective: Objective) -> Array:
    """Return A, (T,): 1 + the sum of 1 / gain over the activations after each tensor, and over the losses.

    A gain is an activation's mean absolute derivative, or a loss's mean curvature. Formed as a difference of
    numbers near 1 it errs by epsilon, which is epsilon / gain of itself.
    """
    shard, layout = objective.shard, objective.network.layout
    graph = shard.graph
    curved = [s for s in graph.steps if graph.op(s).curved and len(graph.nodes[s].inputs) == 1]
    sums, counts = objective.sum(partial(_gain_sums, curved), "Saturation")
    gains = np.divide(sums, counts, out=np.zeros(len(sums)), where=counts > 0)
    inverses = np.where(gains > 0, 1 / np.maximum(gains, _MIN_GAIN), 0)  # a gain of zero is exact
    nodes, by_weight = [*curved, *(term.node for term in shard.terms)], np.ones(layout.size)
    for matrix, uses in graph.uses.items():
        after, positions = graph.downstream(frozenset(uses)), graph.positions[matrix]
        amplified = 1 + inverses[[node in after for node in nodes]].sum()
        np.maximum.at(by_weight, positions[positions >= 0], amplified)  # a tied weight has its largest
    return np.maximum.reduceat(by_weight, blocks.tensor_starts(layout))


def _gain_sums(curved: list[int], chunk: Chunk) -> Array:
    """Return (2, ops + terms): for random signs r, the sums of |f' r| or r^T M r, and their weights."""
    rng, trace, sums = np.random.default_rng(0), chunk.trace, []
    for step in curved:
        (source,) = trace.graph.nodes[step].inputs
        signs = rng.choice([-1.0, 1.0], (1, *trace.value(source).shape))
        sums.append((np.abs(push_forward(trace, {source: signs}, [step])[step]).sum(), signs.size))
    for state in chunk.terms:
        signs = rng.choice([-1.0, 1.0], (1, *state.prediction.shape))
        curvature = abs(np.vdot(signs, state.times_curvature(signs))) if state.times_curvature else 0
        sums.append((curvature, np.broadcast_to(abs(state.weight), signs.shape[2:]).sum()))
    return np.array(sums, float).T
