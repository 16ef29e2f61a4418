"""What a comparison with the user's numbers comes to: a pass, or a failure with its cause, in words."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from hesscli.analysis.gate.blocks import (
    BARS_TO_BE_WRONG,
    UNVERIFIED,
    Block,
    Blocks,
    Status,
    block_labels,
    block_of,
    entry_labels,
    place_of_largest,
)
from hesscli.analysis.gate.outcomes import Discrepancy, Outcome
from hesscli.analysis.gate.supplied.causes import diagnose
from hesscli.analysis.gate.supplied.orders import Order
from hesscli.analysis.gate.supplied.round_off import (
    FLOAT32_EPSILON,
)
from hesscli.analysis.gate.supplied.standard import Misses, Standard, strips
from hesscli.arrays import Array
from hesscli.engine.objective import Objective
from hesscli.loaders.matrices import Supplied
from hesscli.network.layout import Layout

_LOOSEST_ADVICE = 0.05  # a relative error past which a --tol that passes it would test nothing


@dataclass(frozen=True)
class Trial:
    """The supplied numbers beside ours, both in our order and in the weights' own units."""

    supplied: Supplied
    values: Array
    exact: Array
    objective: Objective
    orders: Sequence[Order]
    standard: Standard  # its round-off is the ordinary error
    found: Misses


def outcome_of(
    trial: Trial,
    blocks: Blocks,
    ours: Array,
    asymmetry: Discrepancy | None,
    worst_loss: Callable[[], Array],
) -> Outcome:
    """Return the outcome for the supplied `blocks`, where `ours` are the statuses of our own.

    `worst_loss` returns the most that right code could lose in each block, over its epsilon.
    """
    if blocks.is_wrong:
        return _failure(trial, blocks, asymmetry, worst_loss)
    return _too_coarse(trial, blocks, ours == Status.CONFIRMED) or _agreement(trial, blocks, ours)


def _failure(
    trial: Trial, blocks: Blocks, asymmetry: Discrepancy | None, worst_loss: Callable[[], Array]
) -> Outcome:
    """A cause that explains every entry comes first, then the arithmetic, and `fault` is what is left."""
    values, standard, name = trial.values, trial.standard, f"your {trial.supplied.kind}"
    if not np.isfinite(values).all():
        entry, count = place_of_largest(~np.isfinite(values)), np.count_nonzero(~np.isfinite(values))
        layout = trial.objective.network.layout
        place = " against ".join(entry_labels(layout, entry)[: values.ndim])
        message = f"{name} is not finite in {count:,} of its entries, such as {place}"
        return Outcome(_test(trial), message, "not-finite", block=block_of(layout, entry), entry=entry)

    outcome, difference = _located(trial, blocks)

    def diagnosed(standard: Standard) -> Outcome | None:
        if found := diagnose(trial.supplied.values, trial.exact, trial.objective, trial.orders, standard):
            return replace(
                outcome, cause=found.cause, factor=found.factor, message=f"{name} is {found.explanation}"
            )
        return None

    if named := diagnosed(standard):
        return named
    loss, epsilon = worst_loss(), standard.precision.epsilon
    lenient, in_float32 = (
        replace(standard, round_off=np.maximum(standard.round_off, each * loss))
        for each in (epsilon, FLOAT32_EPSILON)
    )
    beyond = lenient.judge(trial.found)
    if not beyond.is_wrong:
        is_narrow = epsilon >= FLOAT32_EPSILON
        message = (
            f"{name} differs in {difference}. Right code can lose that much here in"
            f" {'float32 or less' if is_narrow else 'float64'}, so this shows no fault and confirms nothing;"
            f" {'compute it in float64' if is_narrow else 'try weights at which fewer units are saturated'}"
        )
        return replace(outcome, cause="precision", message=message)
    if epsilon >= FLOAT32_EPSILON and (named := diagnosed(lenient)):
        return named
    outcome, difference = _located(trial, beyond)
    message = f"{name} is wrong in {difference}"
    if asymmetry is not None and _is_asymmetric(trial):
        message += f". It is asymmetric, by up to {asymmetry.absolute:.3g}"
    if not in_float32.judge(trial.found).is_wrong:
        message += ". If any of it was computed in float32, that could explain this"
    return replace(outcome, message=message)


def _located(trial: Trial, blocks: Blocks) -> tuple[Outcome, str]:
    """Return a fault at the worst entry of the worst block, and words for how it differs."""
    values, exact, layout, block = trial.values, trial.exact, trial.objective.network.layout, blocks.worst
    spans = tuple(layout.tensors[index].span for index in block[: values.ndim])
    misses = np.abs(values[spans] - exact[spans]) - 2 * trial.standard.precision.absolute
    within = place_of_largest(misses / reduce(np.multiply.outer, (trial.standard.scales[s] for s in spans)))
    entry = spans[0].start + within[0], spans[-1].start + within[-1]
    at = entry[: values.ndim]
    place = " against ".join(entry_labels(layout, entry)[: values.ndim])
    difference = (
        f"{_named(layout, block, values.ndim)}: {place} is {values[at]:.8g}, and should be {exact[at]:.8g}"
    )
    return Outcome(_test(trial), "", "fault", block=block, entry=entry), difference


def _is_asymmetric(trial: Trial) -> bool:
    values, standard = trial.values, trial.standard
    found = standard.measure((rows, values[rows], values.T[rows]) for rows in strips(values))
    return standard.judge(found).is_wrong


def _too_coarse(trial: Trial, blocks: Blocks, confirmed: Array) -> Outcome | None:
    """A failure if the numbers have too few digits to show that a confirmed block agrees."""
    standard, found, is_matrix = trial.standard, trial.found, trial.values.ndim == 2
    coarse = confirmed & (found.miss > standard.tolerance * found.largest)
    # A matrix's ordinary error is excused only if its digits were enough to confirm something.
    if not is_matrix or (
        blocks.having(Status.CONFIRMED) and standard.precision.relative <= standard.tolerance
    ):
        coarse &= found.miss > standard.round_off + BARS_TO_BE_WRONG * standard.doubts
    if not coarse.any():
        return None
    block, error = place_of_largest(np.where(coarse, blocks.errors, -1)), blocks.errors[coarse].max()
    message = (
        f"your {trial.supplied.kind} has too few digits ({standard.precision.name}) for --tol"
        f" {standard.tolerance:g}: {_named(trial.objective.network.layout, block, found.miss.ndim)} is off by"
        f" {error:.2g} of its largest value; keep more"
    )
    if error < _LOOSEST_ADVICE:
        message += f", or pass --tol {2 * error:.1g}"
    return Outcome(_test(trial), message, "precision", block=block)


def _agreement(trial: Trial, blocks: Blocks, ours: Array) -> Outcome:
    name, hidden = f"your {trial.supplied.kind}", blocks.having(*UNVERIFIED)
    is_short, own = bool(blocks.having(Status.ZERO_ON_SAMPLE)), Blocks(ours, blocks.errors)
    message = f"{name} agrees with the exact one"
    if hidden and trial.values.ndim == 1:
        tensors = ", ".join(trial.objective.network.layout.tensors[index].label for index, _ in hidden)
        message += f", but only to round-off in {tensors}, which says little of the code for them"
    elif hidden and (
        not blocks.having(Status.CONFIRMED)
        or len(own.having(*UNVERIFIED)) > len(own.having(Status.CONFIRMED, Status.ZERO))
    ):
        advice = "raise --budget" if is_short else "try other weights or data, or a looser --tol"
        message = f"too few blocks of {name} could be verified ({blocks.tally}); {advice}"
        return Outcome(_test(trial), message, "inconclusive")
    elif hidden:
        settled = len(blocks.having(Status.CONFIRMED, Status.ZERO))
        message += f" in {settled:,} of {settled + len(hidden):,} blocks"
        message += (
            ", and --budget was too short for the rest" if is_short else ", and round-off hides the rest"
        )
    return Outcome(_test(trial), message)


def _test(trial: Trial) -> str:
    return "against" if trial.values.ndim == 2 else "against-gradient"


def _named(layout: Layout, block: Block, ndim: int) -> str:
    return " against ".join(block_labels(layout, block)[:ndim])
