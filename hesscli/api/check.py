"""The gate: the exact Hessian against differences and the user's own, and limits on curvature."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar, Unpack

from hesscli import progress
from hesscli.api.load import LoadOptions, ModelSource, Request, as_problem
from hesscli.api.problem import Problem, Setting
from hesscli.api.result import Result
from hesscli.api.self_test import built_in_models, planted_fault_outcome
from hesscli.arrays import short_repr
from hesscli.engine.cluster import Cluster, connected
from hesscli.engine.evaluation import evaluate
from hesscli.errors import InputError
from hesscli.gate.blocks import UNVERIFIED, BlockStatus, Outcome, block_labels, entry_labels
from hesscli.gate.settings import METHODS, GateKeywords, Settings
from hesscli.gate.verdict import Findings, judge, require_room
from hesscli.keywords import Scheduler, with_options
from hesscli.loaders.lowering import lower
from hesscli.loaders.matrices import Kind, OrderName, Source, read_supplied, weight_orders
from hesscli.options import Choice, FileOrValue, Switch
from hesscli.spelling import option

Named = TypeVar("Named", bound=ModelSource)

MODEL_SUFFIXES = (".h5", ".hdf5", ".keras")
_MAX_ROW_VALUES = 1 << 27  # 1 GB of float64 in one forward pass


@short_repr
@dataclass(frozen=True)
class ModelCheck:
    path: str
    setting: Setting
    findings: Findings

    @property
    def passed(self) -> bool:
        return self.findings.failure is None

    @property
    def cause(self) -> str | None:
        return self.findings.failure.cause if self.findings.failure else None

    @property
    def factor(self) -> float | None:
        """The supplied numbers over the right ones, where a named cause has explained them."""
        return self.findings.failure.factor if self.findings.failure else None

    @property
    def message(self) -> str:
        if self.findings.failure is not None:
            return self.findings.failure.message
        blocks, matrix = self.findings.blocks, self.findings.matrix
        tally = f"no block was found wrong: {blocks.tally}"
        if matrix and matrix.confirmed and not blocks.count(BlockStatus.CONFIRMED):
            tally += f", and {matrix.confirmed:,} confirmed in a sample of the matrix"
        return "; ".join([*(each.outcome.message for each in self.findings.comparisons), tally, *self.scope])

    @property
    def scope(self) -> list[str]:
        """What a pass does not cover, as clauses."""
        rows, total, is_cropped = self.findings.plan.rows, self.setting.samples, self.findings.cropped_to
        sample = f"finite differences were taken on {rows:,} of {total:,} rows" + (
            ", cropped" if is_cropped else ""
        )
        clauses = self.made_up, sample if rows != total or is_cropped else None, self.untested_matrix
        return [clause for clause in clauses if clause]

    @property
    def made_up(self) -> str | None:
        rows, loss = self.setting.data_source == "synthetic", self.setting.loss_source == "fallback"
        made_up = {"made-up (synthetic) rows": rows, "a made-up loss": loss}
        what = " and ".join(words for words, is_so in made_up.items() if is_so)
        return f"this holds for {what}, not for what the model was trained on" if what else None

    @property
    def untested_matrix(self) -> str | None:
        matrix = self.findings.matrix
        if matrix is None:
            return "only Hessian-vector products were tested, and the matrix was not formed"
        if not matrix.confirmed and self.findings.blocks.having(BlockStatus.CONFIRMED, BlockStatus.GROUPED):
            return "only Hessian-vector products agreed, and the sample of the matrix confirmed no block"
        if matrix.layers is None:
            return None
        layers = f"{len(matrix.layers):,} of {len(self.findings.layout.layer_spans()):,} layers"
        return f"the matrix was formed for only {layers}, and the rest was tested by Hessian-vector products"

    @property
    def tests(self) -> list[Outcome]:
        """The outcomes, where each pass carries the scope that bears on it."""

        def scoped(outcome: Outcome) -> Outcome:
            clauses = self.scope if outcome.test in METHODS else [*filter(None, [self.made_up])]
            if outcome.test == "max-discrepancy" and self.findings.samples_entries:
                clauses.append("only a sample of the entries was tested")
            return replace(outcome, message="; ".join([outcome.message, *clauses]))

        return [scoped(outcome) if outcome.passed else outcome for outcome in self.findings.outcomes]

    @property
    def max_discrepancy(self) -> float:
        return max(discrepancy.absolute for discrepancy in self.findings.discrepancies)

    @property
    def max_relative_discrepancy(self) -> float:
        return max(discrepancy.relative for discrepancy in self.findings.discrepancies)

    @property
    def worst_block(self) -> tuple[str, str]:
        return block_labels(self.findings.layout, self.findings.worst_block)

    @property
    def worst_entry(self) -> tuple[str, str]:
        return entry_labels(self.findings.layout, self.findings.worst_entry)

    @property
    def unresolved_blocks(self) -> int:
        return self.findings.blocks.count(*UNVERIFIED)


@dataclass(frozen=True)
class UnusableModel:
    """One of several models, which could not be checked."""

    path: str
    message: str
    passed = False
    cause = "unusable"


@dataclass(frozen=True)
class CheckResult(Result, command="check"):
    models: tuple[ModelCheck | UnusableModel, ...]
    settings: Settings
    is_self_test: bool = False

    def __bool__(self) -> bool:
        """Return `passed`, so that `assert hesscli.check(...)` cannot pass on a failure."""
        return self.passed

    @property
    def passed(self) -> bool:
        return all(model.passed for model in self.models)

    @property
    def checked(self) -> list[ModelCheck]:
        return [model for model in self.models if isinstance(model, ModelCheck)]

    @property
    def max_discrepancy(self) -> float | None:
        return max((model.max_discrepancy for model in self.checked), default=None)

    @property
    def max_relative_discrepancy(self) -> float | None:
        return max((model.max_relative_discrepancy for model in self.checked), default=None)

    @property
    def summary(self) -> str:
        """A line for each model, as an assertion's message."""
        return "\n".join(f"{model.path}: {model.message}" for model in self.models)


class CheckOptions(GateKeywords, LoadOptions): ...


@with_options
def check(
    *models: ModelSource,
    against: Annotated[Source | None, FileOrValue("Your own Hessian: .npy, .npz, HDF5 or text.")] = None,
    against_gradient: Annotated[Source | None, FileOrValue("Your own gradient, to verify likewise.")] = None,
    against_order: Annotated[
        OrderName, Choice("How your files lay out a kernel: keras is (in, out), and torch is (out, in).")
    ] = "keras",
    self_test: Annotated[
        bool, Switch("Check built-in networks, and that a planted error is caught.")
    ] = False,
    scheduler: Scheduler = None,
    **options: Unpack[CheckOptions],
) -> CheckResult:
    """Return the verdict on each model's Hessian, and on `against`: a file, an array or a function v -> H v.

    A failure is a result, not an exception. A model that cannot be used raises `InputError` if it is the
    only one, and is otherwise listed as an `UnusableModel`, which does not pass.
    """
    settings, request = Settings.parse(options), Request.parse(options)
    sources: dict[Kind, Source | None] = {"matrix": against, "gradient": against_gradient}
    given = {kind: source for kind, source in sources.items() if source is not None}
    if against_order != "keras" and not given:
        raise InputError(
            f"{option('against_order')} needs {option('against')} or {option('against_gradient')}"
        )
    if self_test:
        if models or given or settings.limits_curvature or set(request.given()) - {"seed"}:
            raise InputError(
                f"{option('self_test')} has networks and rows of its own; it takes no MODEL, data or limits"
            )
        tested = (_self_test(name, model, settings) for name, model in built_in_models(request.seed).items())
        return CheckResult(tuple(tested), settings, is_self_test=True)
    chosen = models_to_check(models)
    with connected(scheduler) as cluster:
        checks: list[ModelCheck | UnusableModel] = []
        show_row = progress.sweep(len(chosen))
        for model in chosen:
            try:
                checks.append(_check_one(model, options, settings, given, against_order, cluster))
            except InputError as error:
                if len(chosen) == 1:
                    raise
                checks.append(UnusableModel(_name(model), str(error)))
            show_row(f"{checks[-1].path}: {checks[-1].cause or 'passed'}")
    return CheckResult(tuple(checks), settings)


def models_to_check(models: Sequence[Named]) -> list[Named | Path]:
    """Return those named, with a folder standing for its models. Never none, which would be a pass."""
    if models:
        return [each for model in models for each in _models_in(model) or [model]]
    found = [Path("model.h5")] if os.path.lexists("model.h5") else _models_in("sample_models")
    if not found:
        raise InputError(
            "no MODEL was named, and there is neither ./model.h5 nor a model in ./sample_models/;"
            f" name one, or test hesscli itself with {option('self_test', True)}"
        )
    return list(found)


def _models_in(folder: ModelSource) -> list[Path]:
    """Return the model files in a folder. One with a config.json is itself an unzipped Keras model."""
    if not isinstance(folder, str | Path) or not folder or os.path.lexists(Path(folder, "config.json")):
        return []
    return sorted(path for path in Path(folder).glob("[!.]*") if path.suffix.lower() in MODEL_SUFFIXES)


def _check_one(
    model: ModelSource,
    options: Mapping[str, Any],
    settings: Settings,
    given: Mapping[Kind, Source],
    order: OrderName = "keras",
    cluster: Cluster | None = None,
) -> ModelCheck:
    # Made-up rows test derivatives as well as real ones do, but say nothing of a user's matrix or a limit.
    problem = as_problem(model, options, fall_back=not given and not settings.limits_curvature)
    objective, layout = replace(problem.objective(), cluster=cluster), problem.layout
    if "matrix" in given:
        require_room(objective, "against", is_function=callable(given["matrix"]))
    supplied = [read_supplied(source, kind, layout.size) for kind, source in given.items()]
    kinds = {layer.name: layer.kind for layer in problem.model.layers}
    orders = weight_orders(layout, kinds, order) if given else []
    is_needed = bool(given) or settings.limits_curvature or settings.full
    is_affordable = objective.shard.graph.values_per_sample <= _MAX_ROW_VALUES
    evaluation = evaluate(objective) if is_needed or is_affordable else None
    if evaluation is None:
        note = "One whole row takes over 1 GB, so the loss is left out; `hesscli info` gives it."
        problem = replace(problem, notes=(*problem.notes, note))
    relower = partial(lower, problem.model, selected=problem.selected)
    findings = judge(objective, evaluation, replace(settings, seed=problem.seed), supplied, orders, relower)
    return ModelCheck(_name(model), problem.setting(evaluation), findings)


def _self_test(name: str, model: ModelSource, settings: Settings) -> ModelCheck:
    problem = as_problem(model, {"seed": settings.seed}, fall_back=True)
    found = _check_one(problem, {}, settings, {})
    outcomes = (*found.findings.outcomes, planted_fault_outcome(problem.objective(), settings.seed))
    return replace(found, path=name, findings=replace(found.findings, outcomes=outcomes))


def _name(model: ModelSource) -> str:
    path = model.path if isinstance(model, Problem) else model
    return str(path) if isinstance(path, str | os.PathLike) else "(a model in memory)"
