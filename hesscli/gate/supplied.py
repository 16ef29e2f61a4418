"""What a trial of the user's numbers comes to: a pass, or a failure with its cause, in words."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from hesscli.arrays import Array, short_repr
from hesscli.gate import blocks
from hesscli.gate.blocks import CONFIRMED, UNVERIFIED, WRONG, ZERO, BlockResults, Discrepancy, Outcome
from hesscli.gate.causes import diagnose
from hesscli.gate.trial import DIRECTIONS, FLOAT32_EPSILON, Allowance, Trial
from hesscli.spelling import flag

_LOOSEST_ADVICE = 0.05  # a relative error past which a tolerance that passes it would test nothing


@short_repr
@dataclass(frozen=True)
class Comparison:
    kind: str
    errors: Array  # |theirs - ours|, in our order
    discrepancy: Discrepancy
    asymmetry: Discrepancy | None  # of a matrix, as it was supplied
    blocks: BlockResults
    outcome: Outcome


@np.errstate(all="ignore")  # zero blocks divide, and the supplied numbers may be anything
def compare(trial: Trial, verdict: BlockResults) -> Comparison:
    """Return how the supplied numbers fare. They agree only in blocks of ours that `verdict` verifies."""
    kind, values, largest = trial.supplied.kind, trial.values, blocks.largest_magnitude(trial.exact)
    ours, allowance = trial.standard(verdict)
    found = trial.judge(trial.errors, allowance)
    is_settled = np.isin(ours, (CONFIRMED, ZERO)) | (found.statuses == WRONG)
    found = replace(found, statuses=np.where(is_settled, found.statuses, ours))
    if found.is_wrong:
        outcome = _failure(trial, found, allowance)
    else:
        coarse = _too_coarse(trial, found, allowance, ours == CONFIRMED)
        outcome = coarse or _nonlinearity(trial, allowance) or _agreement(trial, found, ours)
    between = partial(blocks.discrepancy, largest=largest, entry_at=trial.entry)
    asymmetry = between("your matrix", "its transpose", abs(values - values.T)) if kind == "matrix" else None
    errors = np.abs(values - trial.exact)
    return Comparison(kind, errors, between("exact", f"your {kind}", errors), asymmetry, found, outcome)


def _failure(trial: Trial, found: BlockResults, allowance: Allowance) -> Outcome:
    """Return the failure: by a cause that explains every entry, or by the arithmetic, or else a `fault`."""
    values, name, epsilon = trial.values, f"your {trial.supplied.kind}", trial.supplied.precision.epsilon
    fault, difference = _located(trial, found)
    if count := np.count_nonzero(~np.isfinite(values)):
        message = f"{name} is not finite in {count:,} of its entries, as in {difference}"
        return replace(fault, message=message, cause="not-finite")
    named = diagnose(trial, allowance, fault)
    if named and named.cause != "cross-layer":  # saturation too can round the blocks between layers to zero
        return named
    loss, is_narrow = trial.worst_loss(), epsilon >= FLOAT32_EPSILON
    lenient, in_float32 = (
        allowance._replace(round_off=np.maximum(allowance.round_off, each * loss))
        for each in (epsilon, FLOAT32_EPSILON)
    )
    if not (beyond := trial.judge(trial.errors, lenient)).is_wrong:
        message = (
            f"{name} differs in {difference}. Correct code can have that much round-off here in"
            f" {'float32 or less' if is_narrow else 'float64'}, so this shows no fault and confirms nothing;"
            f" {'compute it in float64' if is_narrow else 'try weights at which fewer units are saturated'}"
        )
        return replace(fault, cause="precision", message=message)
    if named := named or (diagnose(trial, lenient, fault) if is_narrow else None):
        return named
    fault, difference = _located(trial, beyond)
    message = f"{name} is wrong in {difference}"
    if trial.supplied.kind == "matrix" and trial.judge(trial.measure(values, values.T), allowance).is_wrong:
        message += f". It is asymmetric, by up to {(values - values.T).max():.3g}"
    if not trial.judge(trial.errors, in_float32).is_wrong:
        message += ". If any of it was computed in float32, that could explain this"
    return replace(fault, message=message)


def _located(trial: Trial, found: BlockResults) -> tuple[Outcome, str]:
    """Return a fault at the worst entry of the worst block, and words for how it differs."""
    layout, block, ndim = trial.layout, found.worst, trial.values.ndim
    places, units = [], np.ones(())
    for (starts, scales), tensor in zip(trial.axes, block, strict=False):
        places.append(np.split(np.arange(len(scales)), starts[1:])[tensor])
        units = np.multiply.outer(units, scales[places[-1]])
    errors = np.abs(trial.values[np.ix_(*places)] - trial.exact[np.ix_(*places)])
    row, column = blocks.place_of_largest((errors - 2 * trial.supplied.precision.absolute) / units)
    at = int(places[0][row]), int(places[-1][column])
    entry, value, exact = trial.entry(*at), trial.values[at[:ndim]], trial.exact[at[:ndim]]
    place = " against ".join(blocks.entry_labels(layout, entry)[: trial.supplied.values.ndim])
    if trial.supplied.kind == "function":
        place = f"along a direction in {layout.tensors[block[0]].label}, {place} of the product"
    difference = f"{_named(trial, block)}: {place} is {value:.8g}, and should be {exact:.8g}"
    return Outcome(_test(trial), "", "fault", block=block, entry=entry), difference


def _too_coarse(trial: Trial, found: BlockResults, allowance: Allowance, confirmed: Array) -> Outcome | None:
    """Return a failure if the numbers have too few digits to show that a block of ours agrees."""
    (error, _, largest), precision, tolerance = trial.errors, trial.supplied.precision, trial.settings.tol
    coarse = confirmed & (error > tolerance * largest)
    # A Hessian's ordinary error is excused only if its digits were enough to confirm something.
    if error.ndim == 1 or (found.count(CONFIRMED) and precision.relative <= tolerance):
        coarse &= error > allowance.round_off + blocks.ERROR_BARS_TO_FAIL * allowance.error_bounds
    if not coarse.any():
        return None
    block, worst = blocks.place_of_largest(np.where(coarse, found.errors, -1)), found.errors[coarse].max()
    message = (
        f"your {trial.supplied.kind} has too few digits ({precision.name}) for {flag('tol')} {tolerance:g}:"
        f" {_named(trial, block)} is off by {worst:.2g} of its largest value; keep more"
    )
    if worst < _LOOSEST_ADVICE:
        message += f", or pass {flag('tol')} {2 * worst:.1g}"
    return Outcome(_test(trial), message, "precision", block=block)


def _nonlinearity(trial: Trial, allowance: Allowance) -> Outcome | None:
    """Return a failure if a function that is right along each direction is wrong along their sum."""
    if trial.supplied.kind != "function":
        return None
    errors = np.abs(trial.their_sketch(trial.orders[0]) - trial.sketch(trial.exact)) / trial.hessian.scales
    allowed = DIRECTIONS * trial.excused(trial.errors, allowance).sum(0)
    if (np.maximum.reduceat(errors, trial.axes[-1][0]) <= allowed).all():
        return None
    message = "your function is not linear: it is right where one tensor moves, and wrong where they all do"
    return Outcome(_test(trial), message, "fault")


def _agreement(trial: Trial, found: BlockResults, ours: Array) -> Outcome:
    """Return a pass with what it leaves out, unless differences verified too few blocks of `ours`."""
    kind, hidden, own = trial.supplied.kind, found.having(*UNVERIFIED), replace(found, statuses=ours)
    message, is_short = f"your {kind} agrees with the exact one", found.count(blocks.ZERO_ON_SAMPLE)
    if hidden and kind == "gradient":
        tensors = ", ".join(_named(trial, block) for block in hidden)
        message += f", but only to round-off in {tensors}, which says little of the code for them"
    elif hidden and (not found.count(CONFIRMED) or own.count(*UNVERIFIED) > own.count(CONFIRMED, ZERO)):
        advice = f"round-off hides them here, so try other weights or data, or a looser {flag('tol')}"
        advice = f"raise {flag('budget')}" if is_short else advice
        message = f"too few blocks of your {kind} could be verified ({found.tally}); {advice}"
        return Outcome(_test(trial), message, "inconclusive")
    elif hidden:
        settled = found.count(CONFIRMED, ZERO)
        reason = f"{flag('budget')} was too short for" if is_short else "round-off hides"
        message += f" in {settled:,} of {settled + len(hidden):,} blocks, and {reason} the rest"
    return Outcome(_test(trial), message)


def _test(trial: Trial) -> str:
    return "against-gradient" if trial.supplied.kind == "gradient" else "against"


def _named(trial: Trial, block: blocks.Block) -> str:
    return " against ".join(blocks.block_labels(trial.layout, block)[: trial.values.ndim])
