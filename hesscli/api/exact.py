"""The exact Hessian, and what it says of the point that the weights are at."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Unpack

import h5py
import numpy as np

from hesscli import memory
from hesscli.analysis import effort
from hesscli.analysis.blocks import BlockNorms, block_norms, estimated_block_norms
from hesscli.analysis.curvature import Curvature, from_matrix
from hesscli.analysis.gate.spot_check import SpotCheck, spot_check
from hesscli.analysis.layer_blocks import LayerBlock, blocks_of_matrix, blocks_without_matrix
from hesscli.analysis.stopwatch import Stopwatch
from hesscli.api.array_file import savable, save_arrays
from hesscli.api.load import LoadOptions, ModelSource, Problem, as_problem
from hesscli.api.outputs import Destination
from hesscli.api.setting import Setting
from hesscli.arrays import Array
from hesscli.engine.cluster import connected
from hesscli.engine.evaluation import evaluate
from hesscli.engine.exact import exact_hessian
from hesscli.engine.objective import Objective
from hesscli.errors import LimitError
from hesscli.network.layout import Layout

_LONGEST_WAIT = 3 * effort.PATIENT  # in operations, not seconds, so that the route never varies
_PRODUCTS_INSTEAD = 1000  # about what the report takes without the matrix


@dataclass(frozen=True, eq=False)
class ExactResult:
    setting: Setting
    layout: Layout
    gradient: Array = field(repr=False)
    curvature: Curvature
    blocks: BlockNorms
    layers: tuple[LayerBlock, ...]
    discrepancy: SpotCheck
    timings: dict[str, float]  # seconds
    hessian: Array | None = field(default=None, repr=False)  # (W, W); None if the model is too large for it
    saved: Path | None = None
    why_no_matrix: str | None = None

    @property
    def eigenvalues(self) -> Array:
        """Ascending: all of them if `curvature.complete`, and otherwise both ends."""
        return self.curvature.eigenvalues

    @property
    def trace(self) -> float:
        return self.curvature.trace


def exact(
    model: ModelSource,
    *,
    save: str | Path | None = None,
    force: bool = False,
    all_eigenvalues: bool = False,
    scheduler: str | None = None,
    **options: Unpack[LoadOptions],
) -> ExactResult:
    """Compute the Hessian with its eigenvalues and blocks. A model too large for it is analysed by products.

    `save` writes the matrix to a `.npy` or `.h5` file. `all_eigenvalues` asks for them above 5,000 weights
    too, and for every layer's. `scheduler` is the address of a Dask cluster.
    """
    problem = as_problem(model, options)
    objective = problem.objective()
    obstacle = _obstacle(objective, insisted=save is not None or all_eigenvalues)
    if save is not None and obstacle:
        raise LimitError(f"cannot save: {obstacle}; choose fewer weights with --layers, or leave out --save")
    output = savable(save, "exact", "the matrix", objective.size**2, problem.files, force)
    with connected(scheduler) as cluster:
        objective = replace(objective, cluster=cluster)
        if obstacle:
            return _by_products(problem, objective, obstacle)
        return _by_matrix(problem, objective, all_eigenvalues, output)


def _obstacle(objective: Objective, insisted: bool) -> str | None:
    """Why the matrix is not to be formed."""
    matrix = f"the matrix of {objective.size:,} weights"
    if not effort.matrix_fits(objective.size):
        needed, total = 8 * objective.size**2 / 1e9, memory.total_bytes() / 1e9
        return f"{matrix} takes {needed:,.1f} GB, too much to work on in {total:,.1f} GB of memory"
    patience = max(_LONGEST_WAIT, _PRODUCTS_INSTEAD * effort.product_cost(objective))
    if not insisted and effort.matrix_cost(objective) > patience:
        return f"{matrix} would take minutes or more to form (--save and --all-eigenvalues form it anyway)"
    return None


def _by_matrix(
    problem: Problem, objective: Objective, complete: bool, output: Destination | None
) -> ExactResult:
    watch = Stopwatch()
    with watch("hessian"):  # first, so that the forward pass is part of the time
        matrix = exact_hessian(objective)
    evaluation = evaluate(objective)
    setting = problem.setting(evaluation)
    with watch("eigenvalues"):
        curvature = from_matrix(objective, evaluation, matrix, complete)
    with watch("blocks"):
        norms = block_norms(matrix, problem.layout)
    with watch("layers"):
        layers = blocks_of_matrix(objective, matrix, curvature, complete)
    with watch("differences"):
        discrepancy = spot_check(objective, matrix, problem.seed)
    if output is not None:
        with watch("save"):
            arrays = {
                "hessian": matrix,
                "labels": _labels(problem.layout),
                "weights": objective.network.weights,
                "gradient": evaluation.gradient,
                "eigenvalues": curvature.eigenvalues,
            }
            save_arrays(output, arrays, setting, eigenvalues_complete=curvature.complete)
    timings = {"load": problem.load_seconds, **watch.seconds}
    return ExactResult(
        setting,
        problem.layout,
        evaluation.gradient,
        curvature,
        norms,
        layers,
        discrepancy,
        timings,
        matrix,
        output.path if output else None,
    )


def _by_products(problem: Problem, objective: Objective, obstacle: str) -> ExactResult:
    from hesscli.analysis.spectrum import Wanted, spectrum_of

    watch, evaluation = Stopwatch(), evaluate(objective)
    with watch("eigenvalues"):
        found = spectrum_of(objective, evaluation, Wanted(route="products", seed=problem.seed))
    with watch("blocks"):
        norms = estimated_block_norms(objective, problem.seed)
    with watch("layers"):
        layers = blocks_without_matrix(objective, found.layers)
    with watch("differences"):
        discrepancy = spot_check(objective, None, problem.seed)
    setting, timings = problem.setting(evaluation), {"load": problem.load_seconds, **watch.seconds}
    return ExactResult(
        setting,
        problem.layout,
        evaluation.gradient,
        found.curvature,
        norms,
        layers,
        discrepancy,
        timings,
        why_no_matrix=obstacle,
    )


def _labels(layout: Layout) -> Array:
    """Of fixed length, since HDF5's other strings cannot hold every character that a name can."""
    labels = np.array([label.encode(errors="backslashreplace") for label in layout.labels()])
    return labels.astype(h5py.string_dtype(length=labels.itemsize))
