"""The closing words of `stability`: how the rate compares, what to do about it, and what that rests on."""

from collections.abc import Iterator

from hesscli.analysis.stability import RateVerdict
from hesscli.api.stability import StabilityResult
from hesscli.spelling import flag
from hesscli.text import Tone, Verdict, counted, number

_HEADLINES: dict[RateVerdict | None, tuple[str, Tone]] = {
    "safe": ("The rate is safe", "good"),
    "marginal": ("The rate has little margin", "warn"),
    "too high": ("The rate is too high", "bad"),
    "undecided": ("Undecided", "warn"),
}


def stability_verdict(result: StabilityResult) -> Verdict:
    advice = "Too high a rate kills units, so ask at an earlier checkpoint."
    dead = result.setting.dead_units
    if result.collapsed:
        return Verdict("The model has collapsed", f"It gives every row the same output. {advice}", "bad")
    if dead and dead.are_nearly_all and result.verdict == "undecided":
        reason = "What is left bears rates that the whole layer may not."
        return Verdict("Undecided", " ".join([dead.sentence, reason, advice, *_findings(result)]), "warn")
    safe = result.safe_rate
    headline, tone = _HEADLINES.get(
        result.verdict, (f"{number(safe, 3)} is a safe rate" if safe else "Undecided", "plain")
    )
    return Verdict(headline, " ".join([*_findings(result), *_advice(result), *_caveats(result)]), tone)


def _findings(result: StabilityResult) -> Iterator[str]:
    simulation, rate = result.simulation, result.learning_rate
    if rate == 0:
        yield f"The file's own is 0, as at the end of a schedule; {flag('learning_rate')} judges another."
    elif rate is not None:
        ceiling = None if result.checkpoints[-1].lacks_history else result.rate_limit
        bounds = {"the safe rate": result.safe_rate, "the ceiling": ceiling}
        compared = " and ".join(
            f"{_ratio(rate / x)} {name} of {number(x, 3)}" for name, x in bounds.items() if x
        )
        yield f"{number(rate, 3)} is {compared}." if compared else f"The rate is {number(rate, 3)}."
    batches = f"batches of {counted(simulation.batch_rows, 'row')} ({flag('batch_size')})"
    if own := simulation.own:
        outcome = f"doubled within {counted(own.steps[-1], 'step')}" if own.spiked else "did not spike"
        yield f"At {number(rate, 3)}, on {batches}, the simulated loss {outcome}."
    else:
        yield f"Training was simulated on {batches}."


def _advice(result: StabilityResult) -> Iterator[str]:
    safe = number(result.safe_rate, 3)
    if result.safe_rate is None:
        if any(run.spiked for run in result.simulation.runs):
            yield "No rate that was tried is safe: the loss doubled even at the lowest."
        else:
            yield "No rate doubled this loss, which may be bounded, so none is recommended."
    elif result.verdict == "too high":
        yield f"Lower it to {safe} to avoid that."
    elif result.verdict in ("marginal", "undecided"):
        yield f"If the loss spikes in your own training, lower the rate to {safe}."


def _caveats(result: StabilityResult) -> Iterator[str]:
    row = result.checkpoints[-1]
    if dead := row.setting.dead_units:
        yield f"{dead.sentence} Too high a rate earlier in training can do that."
    if row.lacks_history:
        yield (
            f"{result.optimizer} has no history yet, so its ceiling is no guide,"
            " and the safe rate will change as it trains."
        )
    elif row.steps == 0:
        yield "If the weights are untrained, these figures will change within a few steps."
    if result.training_mode.batch_statistics:
        yield "These figures are without batch statistics, with which a higher rate is usually safe."
    elif result.training_mode.noise:
        yield "Dropout and other noise were off."


def _ratio(ratio: float) -> str:
    if ratio < 0.995:
        return f"{number(100 * ratio, 2)}% of"
    return "equal to" if ratio < 1.005 else f"{number(ratio, 3 if ratio < 1.1 else 2)} times"
