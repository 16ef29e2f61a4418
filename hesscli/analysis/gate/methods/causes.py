"""How the exact Hessian fared against each difference method, as outcomes with their causes."""

from hesscli.analysis.gate.blocks import Blocks, block_labels, entry_labels
from hesscli.analysis.gate.methods.three_ways import Sweep, ThreeWays
from hesscli.analysis.gate.outcomes import Outcome
from hesscli.analysis.gate.rule.probing import Rule
from hesscli.analysis.gate.settings import METHOD_NAMES, Method


def misses_at_given_step(rule: Rule, three_ways: ThreeWays) -> bool:
    """One method within the tolerance is enough: four-pass has too few digits at most steps."""
    closest = min(run.discrepancy.relative for run in three_ways.runs)
    return rule.settings.eps is not None and not closest <= rule.settings.tol


def method_outcome(
    method: Method, rule: Rule, three_ways: ThreeWays | None, sweep: Sweep | None, is_starved: bool
) -> Outcome:
    own, overall = rule.readings.blocks(method), rule.readings.blocks(*rule.settings.methods)
    if own.is_wrong:
        return _fault(method, own, rule, three_ways)
    if three_ways and sweep and not overall.is_wrong and misses_at_given_step(rule, three_ways):
        return _bad_step(method, rule, three_ways, sweep)
    if is_starved:
        message = f"{overall.tally}: --budget {rule.settings.budget:g} ran out before any block was confirmed"
        return Outcome(method, f"{message}; raise it", "inconclusive")
    if overall.is_inconclusive:
        message = (
            f"{overall.tally}: round-off hides most blocks at --tol {rule.settings.tol:g}, as it does when"
            " the units are saturated or --tol is too strict"
        )
        return Outcome(method, message, "inconclusive")
    return Outcome(method, f"no block was found wrong: {own.tally}")


def _fault(method: Method, blocks: Blocks, rule: Rule, three_ways: ThreeWays | None) -> Outcome:
    block, entry, layout = blocks.worst, None, rule.objective.network.layout
    message = (
        f"the exact Hessian is off by {blocks.error(block):.2g} of the block"
        f" {' against '.join(block_labels(layout, block))}, where the steps of {METHOD_NAMES[method]} agree"
        " with one another"
    )
    if len(rule.groups) < len(layout.tensors):
        message += "; the directions spanned several tensors, so the fault may lie in a neighbouring block"
    rows, columns = (layout.tensors[index].span for index in block)
    for run in three_ways.runs if three_ways else ():
        entry = run.misses.largest_within(rows, columns) or run.misses.largest_within(columns, rows) or entry
    if entry is not None:
        message += f"; the worst entry is {' against '.join(entry_labels(layout, entry))}"
    return Outcome(method, f"{message}. This is a bug in hesscli", "fault", block=block, entry=entry)


def _bad_step(method: Method, rule: Rule, three_ways: ThreeWays, sweep: Sweep) -> Outcome:
    """The sweep is the test of the cause: it shows on which side of the step the discrepancy falls."""
    run = next(run for run in three_ways.runs if run.method == method)
    eps, better = run.steps[0], sweep.best_step(method)
    cause = run.limited_by
    if better != eps:
        cause = "round-off" if better > eps else "truncation"
    message = (
        f"no block was found wrong, but --eps {eps:g} is too"
        f" {'small' if cause == 'round-off' else 'large'} for these data; {cause} leaves"
        f" {METHOD_NAMES[method]} off by {run.discrepancy.relative:.2g}"
    )
    if better != eps:
        message += f", against {sweep.errors[method].min():.2g} at --eps {better:g}"
    return Outcome(method, message, cause, entry=run.discrepancy.entry)
