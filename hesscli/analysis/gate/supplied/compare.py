"""The user's own Hessian or gradient against ours, which differences have verified in turn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hesscli.analysis.gate.blocks import (
    Block,
    Blocks,
    Entry,
    Status,
    block_labels,
    entry_labels,
    place_of_largest,
    tensor_starts,
)
from hesscli.analysis.gate.outcomes import Discrepancy, Outcome, largest_magnitude, nan_as_inf, relative
from hesscli.analysis.gate.settings import Settings
from hesscli.analysis.gate.supplied.causes import diagnose, reordered
from hesscli.analysis.gate.supplied.orders import Order
from hesscli.analysis.gate.supplied.standard import Standard, matrix_round_off, strips
from hesscli.arrays import Array
from hesscli.engine.differences.directions import measure_round_off
from hesscli.engine.evaluation import evaluate
from hesscli.engine.objective import Objective
from hesscli.loaders.matrices import Supplied
from hesscli.network.layout import Layout


@dataclass(frozen=True)
class Comparison:
    supplied: Supplied
    misses: Array  # |theirs - ours|, in our order
    discrepancy: Discrepancy
    asymmetry: Discrepancy | None  # of a matrix, as it was supplied
    blocks: Blocks
    outcome: Outcome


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
    verified = ours.statuses != Status.UNRESOLVED
    # Our own doubt excuses a miss only in the blocks that differences left unresolved.
    doubts = np.where(verified | np.isinf(doubts), 0, doubts)
    starts, precision = tensor_starts(objective.network.layout), supplied.precision
    round_off = matrix_round_off(exact, starts, precision.epsilon)
    standard = Standard(starts, settings.tol, precision, doubts, round_off)
    return _compare(supplied, exact, objective, orders, standard, verified)


def compare_gradient(
    supplied: Supplied, objective: Objective, orders: Sequence[Order], settings: Settings
) -> Comparison:
    """Near a minimum a gradient is what is left of cancelling terms, so its round-off is measured."""
    starts, precision = tensor_starts(objective.network.layout), supplied.precision
    noise = np.maximum.reduceat(
        measure_round_off(objective, np.random.default_rng(settings.seed)).gradient, starts
    )
    round_off = 2 * noise * precision.epsilon / np.finfo(float).eps
    standard = Standard(starts, settings.tol, precision, noise, round_off)
    return _compare(supplied, evaluate(objective).gradient, objective, orders, standard, np.array(True))


@np.errstate(all="ignore")  # zero blocks divide, and the supplied numbers may be anything
def _compare(
    supplied: Supplied,
    exact: Array,
    objective: Objective,
    orders: Sequence[Order],
    standard: Standard,
    verified: Array,
) -> Comparison:
    layout, name = objective.network.layout, f"your {supplied.kind}"
    values, largest = reordered(supplied.values, orders[0].places), largest_magnitude(exact)
    asymmetry = None
    if values.ndim == 2:
        asymmetry = _discrepancy(name, "its transpose", np.abs(values - values.T), largest)
    misses = np.abs(values - exact)
    blocks = standard.judge((values[part], exact[part]) for part in strips(exact))
    is_settled = verified | (blocks.statuses == Status.WRONG)
    blocks = replace(blocks, statuses=np.where(is_settled, blocks.statuses, Status.UNRESOLVED))
    outcome = _outcome(supplied, values, exact, blocks, standard, layout)
    if outcome.cause == "fault":
        if found := diagnose(supplied.values, exact, objective, orders, standard):
            message = f"{name} is {found.explanation}"
            outcome = replace(outcome, cause=found.cause, factor=found.factor, message=message)
        else:
            outcome = replace(outcome, message=outcome.message + _clues(asymmetry, standard))
    return Comparison(
        supplied, misses, _discrepancy("exact", name, misses, largest), asymmetry, blocks, outcome
    )


def _outcome(
    supplied: Supplied, values: Array, exact: Array, blocks: Blocks, standard: Standard, layout: Layout
) -> Outcome:
    test, name = "against" if values.ndim == 2 else "against-gradient", f"your {supplied.kind}"
    if blocks.is_wrong:
        block = blocks.worst
        entry = _worst_entry(values, exact, block, layout)
        at = entry[: values.ndim]
        place = " against ".join(entry_labels(layout, entry)[: values.ndim])
        if not np.isfinite(values[at]):
            count = np.count_nonzero(~np.isfinite(values))
            message = f"{name} is not finite in {count:,} of its entries, such as {place}"
            return Outcome(test, message, "not-finite", block=block, entry=entry)
        message = (
            f"{name} is wrong in {' against '.join(block_labels(layout, block)[: values.ndim])}:"
            f" {place} is {values[at]:.8g}, and should be {exact[at]:.8g}"
        )
        return Outcome(test, message, "fault", block=block, entry=entry)
    largest = largest_magnitude(exact)
    needed = float(standard.precision.resolution(largest) / largest) if largest else 0.0
    if needed > standard.tolerance and (blocks.statuses == Status.UNRESOLVED).any():
        message = (
            f"{name} agrees as far as it can, but it is stored too coarsely ({standard.precision.name}) for"
            f" --tol {standard.tolerance:g}; save more digits, or pass --tol {min(2 * needed, 0.9):.1g}"
        )
        return Outcome(test, message, "precision")
    if blocks.is_inconclusive:
        message = (
            f"no part of {name} could be confirmed: here the values are too near their round-off;"
            " try other weights or data, or a looser --tol"
        )
        return Outcome(test, message, "inconclusive")
    message = f"{name} agrees with the exact one"
    if values.ndim == 1 and (hidden := blocks.having(Status.UNRESOLVED)):
        message += (
            f", but round-off leaves unresolved {', '.join(layout.tensors[t].label for t, _ in hidden)}"
        )
    return Outcome(test, message)


def _clues(asymmetry: Discrepancy | None, standard: Standard) -> str:
    """What else is known of a fault that no cause explains."""
    clues = ""
    if asymmetry is not None and asymmetry.relative > standard.tolerance:
        clues += f". It is asymmetric, by up to {asymmetry.absolute:.3g}"
    if standard.precision.name == "float32":
        clues += ". If it was computed in float32, try float64 to rule out round-off"
    return clues


def _worst_entry(values: Array, exact: Array, block: Block, layout: Layout) -> Entry:
    spans = tuple(layout.tensors[index].span for index in block[: values.ndim])
    at = place_of_largest(np.abs(values[spans] - exact[spans]))
    return spans[0].start + at[0], spans[-1].start + at[-1]


def _discrepancy(first: str, second: str, misses: Array, largest: float) -> Discrepancy:
    entry = place_of_largest(misses)
    miss = float(nan_as_inf(misses[entry[: misses.ndim]]))
    return Discrepancy(first, second, miss, relative(miss, largest), entry, misses.size)
