"""The exact Hessian, and what it says of the point that the weights are at."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Unpack

import h5py
import numpy as np

from hesscli import memory, progress
from hesscli.analysis import planner
from hesscli.analysis.blocks import BlockNorms
from hesscli.analysis.curvature import Curvature, Ends
from hesscli.analysis.layers import Layers
from hesscli.analysis.spectrum import Wanted, spectrum_of
from hesscli.api.load import LoadOptions, ModelSource, as_problem
from hesscli.api.outputs import savable, save_arrays
from hesscli.api.problem import Setting
from hesscli.api.result import Result
from hesscli.arrays import Array
from hesscli.engine.cluster import connected
from hesscli.engine.evaluation import evaluate
from hesscli.engine.operators import CurvatureOperator, Formed, Hessian
from hesscli.errors import LimitError
from hesscli.gate.steps import SpotCheck, spot_check
from hesscli.keywords import Force, Scheduler, with_options
from hesscli.network.layout import Layout
from hesscli.options import Count, FilePath, OutputFile, Switch
from hesscli.progress import Stopwatch
from hesscli.spelling import flag, option

STAGES = ("load", "hessian", "eigenvalues", "blocks", "layers", "differences", "save")

_ALL_EIGENVALUES_FLOPS = planner.EIGENVALUES.cubes * 5000**3  # beyond, they cost far more than the matrix did
_PRODUCTS_INSTEAD = 200  # about what the report takes without the matrix
_SUSPICIOUS = 1e-5  # a relative discrepancy ten times that at which the differences count as settled


@dataclass(frozen=True, eq=False)
class ExactResult(Result, command="exact"):
    setting: Setting
    layout: Layout
    gradient: Array
    curvature: Curvature
    blocks: BlockNorms
    layers: Layers
    discrepancy: SpotCheck
    timings: dict[str, float]  # seconds
    hessian: Array | None = None  # (W, W); None if the model is too large for it
    saved: Path | None = None
    why_no_matrix: str | None = None

    @property
    def eigenvalues(self) -> Array:
        """Ascending: all of them if `curvature.complete`, and otherwise both ends."""
        return self.curvature.eigenvalues

    @property
    def trace(self) -> float | None:
        return self.curvature.trace

    @property
    def discrepancy_is_suspicious(self) -> bool:
        return not self.discrepancy.max_relative_discrepancy <= _SUSPICIOUS


@with_options
def exact(
    model: ModelSource,
    *,
    all_eigenvalues: Annotated[
        bool,
        Switch(
            "Find every eigenvalue, of each layer too, however long it takes. Without this, a model of over "
            "5,000 weights gets only both ends."
        ),
    ] = False,
    probes: Annotated[
        int | None,
        Count(
            "Without the matrix: random vectors for the trace, and for each tensor's blocks.",
            "N",
            least=4,
            by_default="by size",
        ),
    ] = None,
    save: Annotated[
        FilePath,
        OutputFile("Write the matrix: H.npy alone, or H.h5 with labels, gradient, eigenvalues and settings."),
    ] = None,
    force: Force = False,
    scheduler: Scheduler = None,
    **options: Unpack[LoadOptions],
) -> ExactResult:
    """Return the Hessian, (W, W), with its eigenvalues and blocks, or for a large model their estimates."""
    problem = as_problem(model, options)
    objective = problem.objective()
    obstacle = _obstacle(Hessian(objective), insisted=save is not None or all_eigenvalues)
    if save is not None and obstacle:
        advice = f"choose fewer weights with {option('layers')}, or leave out {option('save')}"
        raise LimitError(f"cannot save: {obstacle}; {advice}")
    output = savable(save, "exact", "the matrix", objective.size**2, problem.files, force)
    watch, matrix = Stopwatch(), None
    with connected(scheduler) as cluster:
        objective = replace(objective, cluster=cluster)
        hessian: CurvatureOperator = Hessian(objective)
        ends = Ends(route="products", seed=problem.seed, precision="auto")
        if not obstacle:
            with watch("hessian"):  # first, so that the forward pass is part of the time
                hessian = Formed(hessian, matrix := hessian.dense())
            ends = Ends(vectors=False, all_within=np.inf if all_eigenvalues else _ALL_EIGENVALUES_FLOPS)
        evaluation = evaluate(objective)
        wanted = Wanted(ends, blocks=True, solve_layers=all_eigenvalues and not obstacle, probes=probes)
        found = spectrum_of(hessian, evaluation, wanted)
        assert found.blocks is not None
        with watch("differences"), progress.task("Differences", 1):
            # Each direction costs about ten of the search's products.
            discrepancy = spot_check(objective, matrix, problem.seed, count=1 if obstacle else 2)
    setting, curvature = problem.setting(evaluation), found.curvature
    if output is not None and matrix is not None:
        with watch("save"):
            arrays = {
                "hessian": matrix,
                "labels": _labels(problem.layout),
                "weights": objective.network.weights,
                "gradient": evaluation.gradient,
                "eigenvalues": curvature.eigenvalues,
            }
            save_arrays(output, arrays, setting, eigenvalues_complete=curvature.complete)
    seconds = {"load": problem.load_seconds, **watch.seconds, **found.timings}
    seconds["eigenvalues"] += seconds["verdict"] + seconds["trace"]
    return ExactResult(
        setting=setting,
        layout=problem.layout,
        gradient=evaluation.gradient,
        curvature=curvature,
        blocks=found.blocks,
        layers=found.layers,
        discrepancy=discrepancy,
        timings={stage: seconds[stage] for stage in STAGES if stage in seconds},
        hessian=matrix,
        saved=None if output is None else output.path,
        why_no_matrix=obstacle,
    )


def _obstacle(hessian: Hessian, insisted: bool) -> str | None:
    """Return why the matrix is not to be formed, if so."""
    matrix, welcome = f"the matrix of {hessian.size:,} weights", np.inf if insisted else 3 * planner.MAX_FLOPS
    if planner.choose_route(hessian, planner.FORMING, _PRODUCTS_INSTEAD, welcome) == "matrix":
        return None
    if planner.matrix_cost(hessian, planner.FORMING) < np.inf:
        insisting = f"{flag('save')} and {flag('all_eigenvalues')}"
        return f"{matrix} would take minutes or more to form ({insisting} form it anyway)"
    needed, total = 8 * (hessian.size**2 + hessian.held_values) / 1e9, memory.total_bytes() / 1e9
    return f"{matrix} takes {needed:,.1f} GB, too much to work on in {total:,.1f} GB of memory"


def _labels(layout: Layout) -> Array:
    """Return the labels, (W,), of fixed length: HDF5's other strings cannot hold every character."""
    labels = np.array([label.encode(errors="backslashreplace") for label in layout.labels()])
    return labels.astype(h5py.string_dtype(length=labels.itemsize))
