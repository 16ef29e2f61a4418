"""A model with most of its weights set to zero, and the rest repaired from the curvature."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Unpack

import numpy as np

from hesscli.analysis import planner
from hesscli.analysis.pruning_scores import PrunedScores, PruningJudge
from hesscli.analysis.sparsity import (
    TensorSparsity,
    prunable_weights,
    sparsity_by_tensor,
    sparsity_of,
)
from hesscli.analysis.staged_surgeon import CURVE, VECTORS, StagedSurgeon
from hesscli.api.held_out import HeldOutSource, held_out_rows
from hesscli.api.load import LoadOptions, ModelSource, as_problem
from hesscli.api.outputs import Destination, destination
from hesscli.api.problem import Problem, Setting
from hesscli.api.result import Result
from hesscli.arrays import Array
from hesscli.engine.evaluation import Score, evaluate, require_not_diverged
from hesscli.engine.objective import Objective
from hesscli.errors import InputError, LimitError
from hesscli.keywords import Force, with_options
from hesscli.loaders.data.options import Data
from hesscli.loaders.rewriting import copy_ending, require_rewritable, write_with_weights
from hesscli.network.layout import Layout
from hesscli.options import FRACTION, Count, FileOrValue, FilePath, Number, OutputFile
from hesscli.progress import Stopwatch
from hesscli.spelling import option


@dataclass(frozen=True, eq=False)
class PruneResult(Result, command="prune"):
    setting: Setting  # at the saved weights, on the training rows
    layout: Layout
    prunable: Array  # a mask, (W,)
    sparsity_before: float
    held_out: HeldOutSource | None
    measured_rows: int  # of those, or else of the training rows. A long curve takes a sample.
    before: Score
    pruned: PrunedScores | None  # this and the next two need `sparsity`
    weights: Array | None  # (W,), rounded as the file stores them
    tensors: tuple[TensorSparsity, ...] | None
    curve: tuple[PrunedScores, ...]  # without `sparsity`
    stages: int
    stage_rows: int
    output: Path | None
    usual_output: str | None  # a name to offer for it; None if this model cannot be written
    timings: dict[str, float]

    @property
    def suggested(self) -> PrunedScores | None:
        """The sparsest point of the curve that does no harm."""
        return next((point for point in reversed(self.curve) if point.is_harmless), None)


@with_options
def prune(
    model: ModelSource,
    *,
    sparsity: Annotated[
        float | None,
        Number(
            "Set this share of the kernels' and tables' weights to zero.",
            "S",
            FRACTION,
            by_default="show the curve",
        ),
    ] = None,
    output: Annotated[
        FilePath, OutputFile("Write the pruned model, as the same kind of file.", short="-o")
    ] = None,
    validate: Annotated[
        Data | None, FileOrValue("Measure on these held-out rows, which are prepared as the data are.")
    ] = None,
    stage_rows: Annotated[
        int | None, Count("Take the curvature of each stage from N rows.", "N", by_default="by their cost")
    ] = None,
    force: Force = False,
    **options: Unpack[LoadOptions],
) -> PruneResult:
    """Return the weights pruned to `sparsity`, with their loss beside that of pruning by magnitude.

    Without `sparsity` it returns both losses along a curve. No label is used, except to measure.
    """
    if output is not None and sparsity is None:
        raise InputError(
            f"{option('output')} needs {option('sparsity')}; leave out both to see the loss at each sparsity"
        )
    problem = as_problem(model, options)
    objective = problem.objective()
    held_out = None if validate is None else held_out_rows(problem, validate)
    target = (
        None if output is None else _destination(Path(output), problem, (held_out or problem).files, force)
    )
    if not planner.fits_in_memory(VECTORS * objective.size):
        raise LimitError(
            f"pruning {objective.size:,} weights takes about {8e-9 * VECTORS * objective.size:,.1f} GB, which"
            f" does not fit in memory; choose fewer with {option('layers')}"
        )
    prunable = _prunable(problem)
    evaluation = evaluate(objective)
    require_not_diverged(objective.network.weights, problem.layout, evaluation)

    rows = min(stage_rows or planner.rows_per_stage(objective), len(objective.data))
    surgeon, watch = StagedSurgeon(objective, prunable, rows, problem.seed), Stopwatch()
    measured = held_out.objective if held_out else objective
    judged = measured if sparsity else _affordable_sample(measured, 2 * len(CURVE), problem.seed)
    judge, curve = PruningJudge(judged, prunable), list[PrunedScores]()

    def add_to_curve(share: float, repaired: Array) -> None:
        curve.append(judge.compared(share, _as_stored(problem, repaired))[0])

    pruned = weights = tensors = None
    with watch("pruning"):
        repaired = surgeon.run(sparsity or CURVE[-1], None if sparsity else add_to_curve)
    if sparsity:
        with watch("measuring"):
            pruned, weights = judge.compared(sparsity, _as_stored(problem, repaired))
        if target is not None:
            with watch("writing"):
                written = _write(target, problem, weights)
            if not np.array_equal(written, weights):  # bfloat16 is rounded only now
                pruned, weights = judge.measured_again(pruned, written), written
        tensors = sparsity_by_tensor(problem.layout, prunable, weights, judge.by_magnitude(sparsity))

    return PruneResult(
        setting=problem.setting(evaluation),
        layout=problem.layout,
        prunable=prunable,
        sparsity_before=sparsity_of(objective.network.weights, prunable),
        held_out=held_out.source if held_out else None,
        measured_rows=len(judged.data),
        before=judge.before,
        pruned=pruned,
        weights=weights,
        tensors=tensors,
        curve=tuple(curve),
        stages=len(surgeon.schedule(sparsity or CURVE[-1])),
        stage_rows=rows,
        output=target.path if target else None,
        usual_output=_usual_output(problem.path),
        timings={"load": problem.load_seconds, **watch.seconds},
    )


def _destination(path: Path, problem: Problem, inputs: tuple[Path, ...], force: bool) -> Destination:
    if problem.path is None:
        raise InputError(
            f"{option('output')} copies the model's file, and this model is in memory; take the result's"
            " `weights`, or write them with `pack(problem.at(result.weights), output=...)`"
        )
    require_rewritable(problem.path, path)
    return destination(path, "prune", inputs, force, size=problem.path.stat().st_size)


def _usual_output(model: Path | None) -> str | None:
    if model is None or (ending := copy_ending(model)) is None:
        return None
    return f"{model.name.removesuffix(ending)}-pruned{ending}"


def _prunable(problem: Problem) -> Array:
    prunable = prunable_weights(problem.objective())
    if not prunable.any():
        whose = (
            f"{problem.path or 'the model'}" if problem.selected is None else f"what {option('layers')} chose"
        )
        raise InputError(
            f"{whose} has no trainable kernel or embedding to prune; biases, normalisation scales and"
            " kernels that are computed from other weights are never removed"
        )
    return prunable


def _affordable_sample(objective: Objective, passes: int, seed: int) -> Objective:
    """Return the objective on as many of its rows as so many forward passes can take."""
    rows, total = planner.rows_to_measure(objective, passes), len(objective.data)
    if rows >= total:
        return objective
    chosen = np.sort(np.random.default_rng(seed).choice(total, rows, replace=False))
    return replace(objective, data=objective.data.take(chosen))


def _as_stored(problem: Problem, weights: Array) -> Array:
    """Return the weights (W,), each rounded to the type of float that its tensor was read in."""
    arrays, rounded = {layer.name: layer.weights for layer in problem.model.layers}, weights.copy()
    for tensor in problem.layout.tensors:
        if (dtype := arrays[tensor.layer][tensor.name].dtype).kind == "f":
            rounded[tensor.span] = weights[tensor.span].astype(dtype)
    return rounded


def _write(target: Destination, problem: Problem, weights: Array) -> Array:
    """Return the weights (W,) as they read back from the copy of the model's file."""
    assert problem.path is not None and problem.read_again is not None
    model = problem.at(weights).model
    written = write_with_weights(problem.path, target.path, problem.read_again, model, target.trailer)
    return replace(problem, model=written).weights
