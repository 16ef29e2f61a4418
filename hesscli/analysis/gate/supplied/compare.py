"""The user's own Hessian or gradient against ours, which differences have verified in turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce

import numpy as np

from hesscli.analysis.gate.blocks import (
    BARS_TO_BE_WRONG,
    NEGLIGIBLE,
    Block,
    Blocks,
    Status,
    block_labels,
    block_of,
    entry_labels,
    floor_under,
    place_of_largest,
    tensor_starts,
)
from hesscli.analysis.gate.outcomes import Discrepancy, Outcome, largest_magnitude, nan_as_inf, relative
from hesscli.analysis.gate.settings import Settings
from hesscli.analysis.gate.supplied.causes import diagnose, reordered
from hesscli.analysis.gate.supplied.orders import Order
from hesscli.analysis.gate.supplied.round_off import (
    OF_TERMS,
    OF_VALUES,
    amplifications,
    measured_terms,
    term_sizes,
)
from hesscli.analysis.gate.supplied.standard import Misses, Standard, strips
from hesscli.arrays import Array
from hesscli.engine.differences.directions import measure_round_off
from hesscli.engine.evaluation import evaluate
from hesscli.engine.input_scales import input_scales
from hesscli.engine.objective import Objective
from hesscli.loaders.matrices import Supplied
from hesscli.network.layout import Layout

_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
_LOOSEST_ADVICE = 0.05  # a relative error past which a --tol that passes it would test nothing


@dataclass(frozen=True)
class Comparison:
    supplied: Supplied
    misses: Array  # |theirs - ours|, in our order
    discrepancy: Discrepancy
    asymmetry: Discrepancy | None  # of a matrix, as it was supplied
    blocks: Blocks
    outcome: Outcome


@dataclass(frozen=True)
class _Trial:
    """The supplied numbers beside ours, both in our order and in the weights' own units."""

    supplied: Supplied
    values: Array
    exact: Array
    objective: Objective
    orders: Sequence[Order]
    standard: Standard  # its round-off is the ordinary error
    found: Misses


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
    epsilon, largest = min(supplied.precision.epsilon, _FLOAT32_EPSILON), trial.found.largest
    confirmed, verified = ours.statuses == Status.CONFIRMED, ours.statuses >= Status.ZERO
    terms = term_sizes(largest)
    measured = cache(lambda: measured_terms(objective, trial.standard.scales, settings.seed))

    # Where a block cancels to nothing, --tol allows it nothing: let it have float32's noise.
    noise = np.where(largest <= NEGLIGIBLE * terms, _FLOAT32_EPSILON, epsilon)
    of_values, of_terms = OF_VALUES * epsilon * largest, OF_TERMS * noise * terms
    # A confirmed block is allowed the error of its terms only as far as they are seen to cancel.
    if (confirmed & (trial.found.miss > np.maximum(of_values, settings.tol * largest))).any():
        of_terms = np.where(confirmed, np.minimum(of_terms, OF_TERMS * noise * measured()), of_terms)
    # The others have no scale of their own, so theirs is at least that of the last tensor.
    most = term_sizes(np.maximum(largest, largest[-1, -1]))
    of_most = np.where(largest <= NEGLIGIBLE * most, _FLOAT32_EPSILON, epsilon) * most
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

    return _compare(replace(trial, standard=standard), verified, confirmed, worst_loss)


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
    ordinary = min(supplied.precision.epsilon, _FLOAT32_EPSILON) * np.maximum(terms, OF_VALUES * largest)
    standard = replace(standard, doubts=noise, round_off=np.maximum(ordinary, floor_under(largest.max())))

    def worst_loss() -> Array:
        return np.asarray(OF_TERMS * np.maximum(terms, amplifications(objective) * largest))

    everywhere = np.ones(len(largest), bool)
    return _compare(replace(trial, standard=standard), everywhere, everywhere, worst_loss)


def _measure(
    supplied: Supplied, exact: Array, objective: Objective, orders: Sequence[Order], settings: Settings
) -> _Trial:
    starts, values = tensor_starts(objective.network.layout), reordered(supplied.values, orders[0].places)
    standard = Standard(starts, input_scales(objective), settings.tol, supplied.precision)
    found = standard.measure((rows, values[rows], exact[rows]) for rows in strips(exact))
    return _Trial(supplied, values, exact, objective, orders, standard, found)


def _compare(trial: _Trial, verified: Array, confirmed: Array, worst_loss: Callable[[], Array]) -> Comparison:
    """`worst_loss` returns the most that right code could lose in each block, over its epsilon."""
    values, name, largest = trial.values, f"your {trial.supplied.kind}", largest_magnitude(trial.exact)
    asymmetry = None
    if values.ndim == 2:
        asymmetry = _discrepancy(name, "its transpose", np.abs(values - values.T), largest)
    blocks = trial.standard.judge(trial.found)
    is_settled = verified | (blocks.statuses == Status.WRONG)
    blocks = replace(blocks, statuses=np.where(is_settled, blocks.statuses, Status.UNRESOLVED))
    if blocks.is_wrong:
        outcome = _failure(trial, blocks, asymmetry, worst_loss)
    else:
        outcome = _too_coarse(trial, blocks, confirmed) or _agreement(trial, blocks)
    misses = np.abs(values - trial.exact)
    discrepancy = _discrepancy("exact", name, misses, largest)
    return Comparison(trial.supplied, misses, discrepancy, asymmetry, blocks, outcome)


def _failure(
    trial: _Trial, blocks: Blocks, asymmetry: Discrepancy | None, worst_loss: Callable[[], Array]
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
        for each in (epsilon, _FLOAT32_EPSILON)
    )
    beyond = lenient.judge(trial.found)
    if not beyond.is_wrong:
        is_narrow = epsilon >= _FLOAT32_EPSILON
        message = (
            f"{name} differs in {difference}. Right code can lose that much here in"
            f" {'float32 or less' if is_narrow else 'float64'}, so this shows no fault and confirms nothing;"
            f" {'compute it in float64' if is_narrow else 'try weights at which fewer units are saturated'}"
        )
        return replace(outcome, cause="precision", message=message)
    if epsilon >= _FLOAT32_EPSILON and (named := diagnosed(lenient)):
        return named
    outcome, difference = _located(trial, beyond)
    message = f"{name} is wrong in {difference}"
    if asymmetry is not None and _is_asymmetric(trial):
        message += f". It is asymmetric, by up to {asymmetry.absolute:.3g}"
    if not in_float32.judge(trial.found).is_wrong:
        message += ". If any of it was computed in float32, that could explain this"
    return replace(outcome, message=message)


def _located(trial: _Trial, blocks: Blocks) -> tuple[Outcome, str]:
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


def _is_asymmetric(trial: _Trial) -> bool:
    values, standard = trial.values, trial.standard
    found = standard.measure((rows, values[rows], values.T[rows]) for rows in strips(values))
    return standard.judge(found).is_wrong


def _too_coarse(trial: _Trial, blocks: Blocks, confirmed: Array) -> Outcome | None:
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


def _agreement(trial: _Trial, blocks: Blocks) -> Outcome:
    name, hidden = f"your {trial.supplied.kind}", blocks.having(Status.UNRESOLVED)
    message = f"{name} agrees with the exact one"
    if hidden and trial.values.ndim == 1:
        tensors = ", ".join(trial.objective.network.layout.tensors[index].label for index, _ in hidden)
        message += f", but only to round-off in {tensors}, which says little of the code for them"
    elif hidden and not blocks.having(Status.CONFIRMED):
        message = (
            f"no block of {name} could be confirmed: here the values are too near their round-off;"
            " try other weights or data, or a looser --tol"
        )
        return Outcome(_test(trial), message, "inconclusive")
    elif hidden:
        settled = len(blocks.having(Status.CONFIRMED, Status.ZERO))
        message += f" in {settled:,} of {settled + len(hidden):,} blocks, and round-off hides the rest"
    return Outcome(_test(trial), message)


def _test(trial: _Trial) -> str:
    return "against" if trial.values.ndim == 2 else "against-gradient"


def _named(layout: Layout, block: Block, ndim: int) -> str:
    return " against ".join(block_labels(layout, block)[:ndim])


def _discrepancy(first: str, second: str, misses: Array, largest: float) -> Discrepancy:
    entry = place_of_largest(misses)
    miss = float(nan_as_inf(misses[entry[: misses.ndim]]))
    return Discrepancy(first, second, miss, relative(miss, largest), entry, misses.size)
