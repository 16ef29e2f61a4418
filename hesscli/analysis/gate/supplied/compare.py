"""The user's own Hessian or gradient against ours, which differences have verified in turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from hesscli.analysis.gate.blocks import (
    NEGLIGIBLE,
    Blocks,
    Status,
    floor_under,
    place_of_largest,
    tensor_starts,
)
from hesscli.analysis.gate.outcomes import Discrepancy, Outcome, largest_magnitude, nan_as_inf, relative
from hesscli.analysis.gate.settings import Settings
from hesscli.analysis.gate.supplied.causes import reordered
from hesscli.analysis.gate.supplied.orders import Order
from hesscli.analysis.gate.supplied.outcome import Trial, outcome_of
from hesscli.analysis.gate.supplied.round_off import (
    FLOAT32_EPSILON,
    OF_TERMS,
    OF_VALUES,
    amplifications,
    measured_terms,
    term_sizes,
)
from hesscli.analysis.gate.supplied.standard import Standard, strips
from hesscli.arrays import Array
from hesscli.engine.differences.directions import measure_round_off
from hesscli.engine.evaluation import evaluate
from hesscli.engine.objective import Objective
from hesscli.loaders.matrices import Supplied


@dataclass(frozen=True)
class Comparison:
    supplied: Supplied
    misses: Array  # |theirs - ours|, in our order
    discrepancy: Discrepancy
    asymmetry: Discrepancy | None  # of a matrix, as it was supplied
    blocks: Blocks
    outcome: Outcome


@np.errstate(all="ignore")  # zero blocks divide, and the supplied numbers may be anything
def compare_matrix(
    supplied: Supplied,
    exact: Array,
    objective: Objective,
    orders: Sequence[Order],
    settings: Settings,
    ours: Blocks,
    doubts: Array,
) -> Comparison:
    """`ours` and `doubts` are what differences showed of the exact matrix. It can confirm no more."""
    trial = _measure(supplied, exact, objective, orders, settings)
    epsilon, largest = min(supplied.precision.epsilon, FLOAT32_EPSILON), trial.found.largest
    confirmed = ours.statuses == Status.CONFIRMED
    is_zero = np.isin(ours.statuses, (Status.ZERO, Status.ZERO_ON_SAMPLE))
    verified = confirmed | is_zero & (largest == 0)  # zero on some rows is not enough
    terms = term_sizes(largest)
    measured = cache(lambda: measured_terms(objective, trial.standard.scales, settings.seed))

    # Where a block cancels to nothing, --tol allows it nothing: let it have float32's noise.
    noise = np.where(largest <= NEGLIGIBLE * terms, FLOAT32_EPSILON, epsilon)
    of_values, of_terms = OF_VALUES * epsilon * largest, OF_TERMS * noise * terms
    # A confirmed block is allowed the error of its terms only as far as they are seen to cancel.
    if (confirmed & (trial.found.miss > np.maximum(of_values, settings.tol * largest))).any():
        of_terms = np.where(confirmed, np.minimum(of_terms, OF_TERMS * noise * measured()), of_terms)
    # The others have no scale of their own, so theirs is at least that of the last tensor.
    most = term_sizes(np.maximum(largest, largest[-1, -1]))
    of_most = np.where(largest <= NEGLIGIBLE * most, FLOAT32_EPSILON, epsilon) * most
    floor = np.where(confirmed, 0, np.maximum(of_most, floor_under(largest.max())))
    standard = replace(
        trial.standard,
        # Our own doubt excuses a miss only in the blocks that differences left unresolved.
        doubts=np.where(verified | np.isinf(doubts), 0, doubts),
        round_off=np.max([of_values, of_terms, floor], axis=0),
    )

    def worst_loss() -> Array:
        """An error of epsilon in a saturated slope leaves a tensor's curvature c off by epsilon A c."""
        amplified = amplifications(objective)
        of_own = np.maximum.outer(amplified, amplified) * largest
        return OF_TERMS * np.max([of_own, term_sizes(np.diag(amplified * largest.diagonal())), measured()], 0)

    return _compare(
        replace(trial, standard=standard),
        np.where(verified & is_zero, Status.ZERO, ours.statuses),
        worst_loss,
    )


@np.errstate(all="ignore")
def compare_gradient(
    supplied: Supplied, objective: Objective, orders: Sequence[Order], settings: Settings
) -> Comparison:
    """Near a minimum a gradient is what is left of cancelling terms, so its round-off is measured."""
    trial = _measure(supplied, evaluate(objective).gradient, objective, orders, settings)
    standard, largest = trial.standard, trial.found.largest
    noise = measure_round_off(objective, np.random.default_rng(settings.seed)).gradient
    noise = np.maximum.reduceat(noise / standard.scales, standard.starts)
    terms = 2 * noise / np.finfo(float).eps
    ordinary = min(supplied.precision.epsilon, FLOAT32_EPSILON) * np.maximum(terms, OF_VALUES * largest)
    # Terms that cancel exactly hide their round-off, so a tensor has a floor. Its own layer sets that, since
    # a whole layer's gradient may be tiny and still have all its digits.
    layers = np.array([tensor.layer for tensor in objective.network.layout.tensors])
    floor = [floor_under(largest[layers == layer].max() or largest.max()) for layer in layers]
    standard = replace(standard, doubts=noise, round_off=np.maximum(ordinary, floor))

    def worst_loss() -> Array:
        return np.asarray(OF_TERMS * np.maximum(terms, amplifications(objective) * largest))

    return _compare(replace(trial, standard=standard), np.full(len(largest), Status.CONFIRMED), worst_loss)


def _measure(
    supplied: Supplied, exact: Array, objective: Objective, orders: Sequence[Order], settings: Settings
) -> Trial:
    starts, values = tensor_starts(objective.network.layout), reordered(supplied.values, orders[0].places)
    standard = Standard(starts, objective.scales, settings.tol, supplied.precision)
    found = standard.measure((rows, values[rows], exact[rows]) for rows in strips(exact))
    return Trial(supplied, values, exact, objective, orders, standard, found)


def _compare(trial: Trial, ours: Array, worst_loss: Callable[[], Array]) -> Comparison:
    """`ours` are the statuses of our own blocks. Only those that are confirmed or zero can agree."""
    values, name, largest = trial.values, f"your {trial.supplied.kind}", largest_magnitude(trial.exact)
    asymmetry = None
    if values.ndim == 2:
        asymmetry = _discrepancy(name, "its transpose", np.abs(values - values.T), largest)
    blocks = trial.standard.judge(trial.found)
    is_settled = (ours >= Status.ZERO) | (blocks.statuses == Status.WRONG)
    blocks = replace(blocks, statuses=np.where(is_settled, blocks.statuses, ours))
    outcome = outcome_of(trial, blocks, ours, asymmetry, worst_loss)
    misses = np.abs(values - trial.exact)
    discrepancy = _discrepancy("exact", name, misses, largest)
    return Comparison(trial.supplied, misses, discrepancy, asymmetry, blocks, outcome)


def _discrepancy(first: str, second: str, misses: Array, largest: float) -> Discrepancy:
    entry = place_of_largest(misses)
    miss = float(nan_as_inf(misses[entry[: misses.ndim]]))
    return Discrepancy(first, second, miss, relative(miss, largest), entry, misses.size)
