"""A model, its loss and its prepared data in one native file."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

from hesscli.api.load import LoadOptions, Problem, as_problem
from hesscli.api.load_options import as_path
from hesscli.api.outputs import destination
from hesscli.api.setting import Setting
from hesscli.engine.evaluation import evaluate
from hesscli.files import require_writable
from hesscli.loaders.native import write_native
from hesscli.network.records import Model


@dataclass(frozen=True)
class PackResult:
    setting: Setting
    output: Path
    size_bytes: int


def pack(
    model: str | Path | Problem, *, output: str | Path, force: bool = False, **options: Unpack[LoadOptions]
) -> PackResult:
    """Write everything that an analysis needs to `output`. Layers left out by `layers` are stored frozen."""
    path = as_path(output, "output")
    require_writable(path)
    problem = as_problem(model, options)
    objective = problem.objective()
    arrays = [array for layer in problem.model.layers for array in layer.weights.values()]
    arrays += [rows for rows in (*objective.data.inputs, *objective.data.targets) if rows is not None]
    target = destination(path, "pack", problem.files, force, size=sum(array.nbytes for array in arrays))
    setting = problem.setting(evaluate(objective))
    write_native(
        path, _frozen_except(problem.model, problem.selected), objective.data, remarks=target.hdf5_attributes
    )
    return PackResult(setting, path, path.stat().st_size)


def _frozen_except(model: Model, selected: tuple[str, ...] | None) -> Model:
    if selected is None:
        return model
    layers = tuple(
        layer if layer.name in selected else replace(layer, trainable=False) for layer in model.layers
    )
    return replace(model, layers=layers)
