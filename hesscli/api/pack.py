"""A model, its loss and its prepared data in one native file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Unpack

from hesscli.api.load import LoadOptions, ModelSource, as_problem
from hesscli.api.outputs import destination
from hesscli.api.problem import Setting
from hesscli.api.result import Result
from hesscli.files import require_writable
from hesscli.keywords import Force, with_options
from hesscli.loaders.native import write_native
from hesscli.options import OutputFile


@dataclass(frozen=True)
class PackResult(Result, command="pack"):
    setting: Setting
    output: Path
    size_bytes: int


@with_options
def pack(
    model: ModelSource,
    *,
    output: Annotated[str | Path, OutputFile("The native file to write.", short="-o")],
    force: Force = False,
    **options: Unpack[LoadOptions],
) -> PackResult:
    """Return what was written to `output`: all that an analysis needs, with layers not selected frozen."""
    path = Path(output)
    require_writable(path)
    problem = as_problem(model, options, with_state=True)
    objective = problem.objective()
    arrays = [array for layer in problem.model.layers for array in layer.weights.values()]
    arrays += [rows for rows in (*objective.data.inputs, *objective.data.targets) if rows is not None]
    groups = problem.model.optimizer.groups if problem.model.optimizer else ()
    arrays += [array for group in groups for slot in (group.state or {}).values() for array in slot]
    target = destination(path, "pack", problem.files, force, size=sum(array.nbytes for array in arrays))
    setting = problem.setting(problem.evaluation())
    write_native(path, problem.trained_model, objective.data, remarks=target.hdf5_attributes)
    return PackResult(setting, path, path.stat().st_size)
