"""Reads a model with its data and loss, and checks that they fit one another."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Unpack

from hesscli.api.load_options import Data, LoadOptions, Request, RowOptions, as_path, checked, given_options
from hesscli.api.problem import Problem
from hesscli.api.setting import LossSource, Setting
from hesscli.errors import InputError
from hesscli.loaders.assembly import assembled
from hesscli.loaders.data.choice import chosen_data
from hesscli.loaders.data.new_rows import read_bare_rows
from hesscli.loaders.data.options import split_list
from hesscli.loaders.data.records import PreparedData
from hesscli.loaders.data.rows import listed, quoted
from hesscli.loaders.data.synthetic import synthetic_data
from hesscli.loaders.data.targets import Head, suited_loss
from hesscli.loaders.model import NoArchitectureError, model_files, read_model
from hesscli.network.lowering import lower_at_any_length, weight_layout
from hesscli.network.records import LossSpec, Model, Reduction

__all__ = [
    "LoadOptions",
    "ModelSource",
    "Problem",
    "RowOptions",
    "Setting",
    "as_problem",
    "load",
    "load_rows",
]

ModelSource = str | Path | Model | Problem
FALLBACK_ROWS = 32


def load(model: str | Path | Model, **options: Unpack[LoadOptions]) -> Problem:
    """Read a model and its data once, for any number of analyses. Options are the command line's flags.

    `data` is a file, `(x, y)`, or a mapping from the names of inputs and outputs to arrays.
    """
    return as_problem(model, options)


def as_problem(model: ModelSource, options: Mapping[str, Any], fall_back: bool = False) -> Problem:
    """With `fall_back`, missing data become seeded rows and a missing loss one that suits the output."""
    request = checked(options)
    if isinstance(model, Problem):
        for name in given_options(options).keys() - {"seed"}:
            raise InputError(f"the option {name!r} belongs to `load`, and this problem is already loaded")
        problem = model if request.seed is None else replace(model, seed=request.seed)
    else:
        problem = _load(model, request)
    if fall_back:
        problem = _with_fallbacks(problem, request.reduction)
    if request.reduction is not None and problem.loss_source is None:
        raise InputError("--reduction does not apply without a loss; name one with --loss")
    return problem


def load_rows(data: Data, **options: Unpack[RowOptions]) -> PreparedData:
    """Rows without a model. `inputs[0]` is (N, D), and `preparation.features` names a table's columns."""
    request = checked({**options, "data": data}, [*RowOptions.__annotations__, "data"])
    return read_bare_rows(request.data, request.seed or 0)


def _load(source: str | Path | Model, request: Request) -> Problem:
    start = time.perf_counter()
    path, model, notes = _read(source, request)
    model, loss_source = _with_requested_loss(model, request)
    selected = _selected_layers(model, request.layers)
    seed = request.seed or 0
    data, network, data_files = chosen_data(path, model, request.data, seed, selected)
    if network is None and not any(None in x.shape for x in model.inputs):
        network = lower_at_any_length(model, selected)
    read = [*(model_files(path) if path else ()), request.architecture, *data_files]
    files = tuple(dict.fromkeys(filter(None, read)))
    data_path = request.data.data if isinstance(request.data.data, Path) else None
    text_format = {"decimal": request.data.decimal, "encoding": request.data.encoding}
    seconds = time.perf_counter() - start
    problem = Problem(
        path, model, selected, data, network, loss_source, seed, files, data_path, notes, seconds, text_format
    )
    if request.data.data is not None and loss_source is not None and problem.missing:
        raise InputError(problem.missing)
    return problem


def _read(source: str | Path | Model, request: Request) -> tuple[Path | None, Model, tuple[str, ...]]:
    plain_flags = [name for name in ("activations", "weights", "layout") if getattr(request, name)]
    if isinstance(source, Model):
        if request.architecture is not None:
            raise InputError("--architecture does not apply to a model in memory")
        path, model = None, assembled(source)
    else:
        path = as_path(source, "the model")
        try:
            model = read_model(path, request.architecture)
        except NoArchitectureError as error:
            if error.keras_weights and not plain_flags:
                raise
            from hesscli.loaders.plain_weights import read_plain_weights

            has_loss = request.loss is not None
            return path, *read_plain_weights(
                path, request.activations, request.weights, request.layout, has_loss
            )
    for flag in plain_flags:
        raise InputError(
            f"--{flag} is for plain weight files, and {path or 'the model'} states its own layers"
        )
    return path, model, ()


def _with_requested_loss(model: Model, request: Request) -> tuple[Model, LossSource | None]:
    if request.loss is not None:
        return _with_losses(model, [LossSpec(request.loss)] * len(model.outputs), request.reduction), "option"
    stored = [None if model.loss_refusal else output.loss for output in model.outputs]
    if not any(stored):
        return replace(_with_losses(model, stored, None), loss_refusal=model.loss_refusal), None
    return _with_losses(model, stored, request.reduction), "model"


def _with_losses(model: Model, losses: Sequence[LossSpec | None], reduction: Reduction | None) -> Model:
    outputs = tuple(
        replace(output, loss=loss and replace(loss, reduction=reduction or loss.reduction))
        for output, loss in zip(model.outputs, losses, strict=True)
    )
    return replace(model, outputs=outputs, loss_refusal=None)


def _selected_layers(model: Model, patterns: tuple[str, ...]) -> tuple[str, ...] | None:
    if not patterns:
        return None
    names = tuple(weight_layout(model).layer_spans())
    chosen: set[str] = set()
    for pattern in split_list(patterns, names):
        matches = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
        if not matches:
            raise InputError(
                f"--layers {quoted(pattern)} matches no layer with trainable weights;"
                f" those are: {listed(names, 60)}"
            )
        chosen.update(matches)
    return tuple(name for name in names if name in chosen)


def _with_fallbacks(problem: Problem, reduction: Reduction | None) -> Problem:
    if problem.data is None:
        data, network = synthetic_data(problem.model, FALLBACK_ROWS, problem.seed, problem.selected)
        problem = replace(problem, data=data, network=network)
    if problem.loss_source is not None:
        return problem
    assert problem.data is not None and problem.network is not None
    losses = [
        LossSpec(suited_loss(Head.of(problem.network, index, None), target))
        for index, target in enumerate(problem.data.targets)
    ]
    refusal = problem.model.loss_refusal
    notes = (*problem.notes, f"The stored loss is not used: {refusal}.") if refusal else problem.notes
    return replace(
        problem, model=_with_losses(problem.model, losses, reduction), loss_source="fallback", notes=notes
    )
