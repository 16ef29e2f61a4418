"""Whether the learning rate is too high, for one model or over the checkpoints of its training."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Annotated, Any, NamedTuple, Unpack

from hesscli import progress
from hesscli.analysis.simulation import Simulation, simulate
from hesscli.analysis.stability import (
    Ceiling,
    RateVerdict,
    as_trained,
    has_collapsed,
    rate_ceiling,
    rate_verdict,
)
from hesscli.api.load import LoadOptions, ModelSource, as_problem, several_models
from hesscli.api.optimizer_options import chosen_optimizer, optimizer_word, with_decay_apart
from hesscli.api.problem import Problem, Setting
from hesscli.api.result import Result
from hesscli.arrays import short_repr
from hesscli.engine.evaluation import evaluate, require_not_diverged
from hesscli.engine.updates import Updates, leading_group
from hesscli.keywords import with_options
from hesscli.loaders.training_mode import TrainingMode, training_mode
from hesscli.network.optimizer import Optimizer, UpdateRule
from hesscli.options import PRECISION, Count, Name, Number
from hesscli.text import number

_USUAL_RATE = 0.01  # where the search begins if the curvature gives no ceiling


@short_repr
class StabilityCheckpoint(NamedTuple):
    setting: Setting
    optimizer: str
    rules: tuple[UpdateRule, ...]  # of its groups, from the leading one, whose rate is the one reported
    steps: int | None  # that it has taken; None where the file does not count them
    ceiling: Ceiling

    @property
    def learning_rate(self) -> float | None:
        return self.rules[0].learning_rate

    @property
    def lacks_history(self) -> bool:
        """Whether its preconditioner would come from one gradient alone, so that the ceiling is no guide."""
        return self.steps == 0 and self.rules[0].family != "SGD"

    @property
    def rate_over_limit(self) -> float | None:
        """1 at the edge of stability."""
        rate, limit = self.learning_rate, self.ceiling.rate_limit
        return None if rate is None or limit is None else rate / limit

    @property
    def summary(self) -> str:
        """Its row, as one line. A tilde marks an estimate."""
        ceiling, mark = self.ceiling, "" if self.ceiling.converged else "~"
        return (
            f"{self.setting.path}: loss {number(self.setting.loss)}, rate {number(self.learning_rate, 3)},"
            f" sharpness {mark}{number(ceiling.preconditioned_sharpness)},"
            f" ceiling {mark}{number(ceiling.rate_limit, 3)}"
        )


@dataclass(frozen=True, eq=False)
class StabilityResult(Ceiling, Result, command="stability"):
    """All that was found of the last model, and a row for every one."""

    setting: Setting
    optimizer: str
    learning_rate: float | None  # None for a new optimiser that was given none
    safe_rate: float | None
    verdict: RateVerdict | None
    simulation: Simulation
    training_mode: TrainingMode  # what training did, and the simulation does not
    collapsed: bool  # whether training has left it with one output for every row
    notes: tuple[str, ...]  # on the optimiser
    checkpoints: tuple[StabilityCheckpoint, ...]
    timings: dict[str, float]


@with_options
def stability(
    model: ModelSource | Sequence[ModelSource],
    *,
    optimizer: Annotated[
        str | None,
        Name(
            "sgd, nesterov, rmsprop, adam or adamw. Unless it is the file's, it starts without a history.",
            "NAME",
            by_default="the file's",
            then=optimizer_word,
        ),
    ] = None,
    learning_rate: Annotated[
        float | None, Number("The rate to judge.", "X", PRECISION, by_default="the file's")
    ] = None,
    momentum: Annotated[
        float | None,
        Number(
            "The momentum, or Adam's beta_1.",
            "X",
            ("a number from 0 to below 1", lambda x: 0 <= x < 1),
            by_default="the file's",
        ),
    ] = None,
    batch_size: Annotated[int, Count("The rows of a batch in training, which no file stores.", "N")] = 32,
    **options: Unpack[LoadOptions],
) -> StabilityResult:
    """Return the ceiling on the optimiser's rate, a rate that survives simulated training, and a verdict.

    Each of several models gets its ceiling, and the last is simulated.
    """
    *earlier, last = models = several_models(model)

    def read(source: ModelSource) -> tuple[Problem, Optimizer]:
        problem = as_problem(source, options, with_state=True)
        problem.objective()  # a lack of data or of a loss comes first
        return problem, chosen_optimizer(problem, optimizer, learning_rate, momentum)

    problem, chosen = read(last)  # first, since it may be a data file that lacks its option
    for source in earlier:  # read now to refuse a bad one early, and again later so that few are in memory
        read(source)
    rows, show_row = [], progress.sweep(len(models))
    for source in earlier:
        rows.append(_Resumed(*read(source), batch_size).row)
        show_row(rows[-1].summary)
    resumed = _Resumed(problem, chosen, batch_size)
    show_row((row := resumed.row).summary)
    simulation, mode = resumed.simulated(), training_mode(problem.model)
    collapsed = row.steps != 0 and has_collapsed(resumed.objective)  # a head may well start from zeros
    is_ruined = collapsed or bool(row.setting.dead_units and row.setting.dead_units.are_nearly_all)
    fields: dict[str, Any] = vars(row.ceiling)
    return StabilityResult(
        **fields,
        setting=row.setting,
        optimizer=chosen.name,
        learning_rate=row.learning_rate,
        safe_rate=simulation.safe_rate,
        verdict=rate_verdict(simulation, row.learning_rate, bool(mode.batch_statistics), is_ruined),
        simulation=simulation,
        training_mode=mode,
        collapsed=collapsed,
        notes=resumed.notes,
        checkpoints=(*rows, row),
        timings={"load": problem.load_seconds, **resumed.watch.seconds},
    )


class _Resumed:
    """A problem with its optimiser, ready for the next step, and the ceiling there."""

    def __init__(self, problem: Problem, optimizer: Optimizer, batch_size: int) -> None:
        self.watch, self.seed, self.notes = progress.Stopwatch(), problem.seed, optimizer.notes
        leading, loss = leading_group(optimizer.groups), problem.objective()
        rules = tuple(dict.fromkeys(group.rule for group in (leading, *optimizer.groups)))
        self.batch_rows = min(batch_size * leading.rule.accumulation, len(loss.data))
        with self.watch("sharpness"):
            optimizer, decay = with_decay_apart(problem, optimizer)
            self.objective, self.updates = (
                as_trained(loss, decay, batch_size),
                Updates(optimizer.groups, problem.layout),
            )
            evaluation = evaluate(loss)
            self.evaluation = evaluation if self.objective is loss else evaluate(self.objective)
            require_not_diverged(loss.network.weights, problem.layout, self.evaluation)
            ceiling = rate_ceiling(self.objective, self.evaluation.gradient, self.updates, self.seed)
        if self.objective.losses != loss.losses:
            self.notes += ("The loss is a sum, so the figures below are for the sum over one batch.",)
        self.row = StabilityCheckpoint(
            problem.setting(evaluation), optimizer.name, rules, leading.steps, ceiling
        )

    def simulated(self) -> Simulation:
        """Return the runs. Without a history the ceiling errs both ways, and is only a first guess."""
        limit = self.row.ceiling.rate_limit
        bound = inf if limit is None or self.row.lacks_history else limit
        with self.watch("simulation"):
            return simulate(
                self.objective,
                self.evaluation,
                self.updates,
                self.batch_rows,
                limit or _USUAL_RATE,
                bound,
                self.seed,
            )
