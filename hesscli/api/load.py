"""Reads a model with its data and loss, and checks that they fit one another."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict, Unpack

from hesscli.api.loss_options import (
    ignoring_class,
    known_names,
    named_losses,
    require_weighable,
    with_class_axis,
    with_weight_decay,
)
from hesscli.api.problem import LossSource, Problem
from hesscli.errors import InputError
from hesscli.keywords import ParsedOptions, SeedKeyword, declared_options, under, with_options
from hesscli.loaders.assembly import assembled
from hesscli.loaders.data.choice import chosen_data, read_bare_rows
from hesscli.loaders.data.options import Data, DataKeywords, DataOptions, RowOptions, split_list
from hesscli.loaders.data.records import PreparedData
from hesscli.loaders.data.rows import listed, quoted
from hesscli.loaders.data.synthetic import synthetic_data
from hesscli.loaders.data.targets import OtherClassAxisError
from hesscli.loaders.lowering import lower, weight_layout
from hesscli.loaders.model import NoArchitectureError, model_files, read_model, read_on_graph
from hesscli.network.graph import Network
from hesscli.network.records import ClassAxis, LossSpec, Model, Reduction
from hesscli.options import Choice, Count, File, FilePath, Name, Names, Number, Words, as_path, at_least
from hesscli.spelling import option

ModelSource = str | Path | Model | Problem
FALLBACK_ROWS = 32  # one batch, at Keras's default size


@under("Model and loss")
class ModelKeywords(TypedDict, total=False):
    loss: Annotated[
        str | None,
        Name("Replace the stored loss: one name, or one for each output.", "NAME", then=known_names),
    ]
    reduction: Annotated[
        Reduction | None,
        Choice(
            "Reduce the rows' losses by their mean, sum or mean_with_sample_weight.",
            "NAME",
            by_default="as the loss does",
        ),
    ]
    ignore_class: Annotated[
        int | None, Count("Leave out the terms with this label, such as -100.", "LABEL", least=-(2**31))
    ]
    class_axis: Annotated[
        ClassAxis | None,
        Choice("Where a PyTorch output has its classes.", by_default="from the labels and the graph"),
    ]
    weight_decay: Annotated[
        float | None,
        Number("Add X/2 times the squared weights.", "X", at_least(0), by_default="the optimiser's"),
    ]
    exclude_from_weight_decay: Annotated[
        Words | None, Names("Spare the tensors with this in their names, such as bias.", "NAME")
    ]
    layers: Annotated[
        Words | None, Names("Differentiate only these layers' weights, such as 'dense_*,head'.", "PATTERN")
    ]
    outputs: Annotated[
        Words | None, Names("Take only these of the model's outputs.", "NAME", by_default="all")
    ]
    architecture: Annotated[
        FilePath, File("For a file of weights: a .pt2, a whole Keras model, or Keras's JSON.", "FILE")
    ]
    state_dict: Annotated[
        str | None, Name("Which state dict of a checkpoint, such as ema.", "KEY", by_default="the only one")
    ]


@under("Plain weight files")
class PlainWeightKeywords(TypedDict, total=False):
    activations: Annotated[
        Words | None, Names("Each layer's activation, for a plain weight file.", "A,B,...")
    ]
    weights: Annotated[Words | None, Names("A plain weight file's arrays, in order.", "W1,b1,...")]
    layout: Annotated[
        Literal["in-out", "out-in"] | None,
        Choice("The axes of its kernels; PyTorch's are out-in.", by_default="from their shapes"),
    ]


class LoadOptions(DataKeywords, ModelKeywords, PlainWeightKeywords, SeedKeyword):
    """The keywords that load a model with its data."""


class Request(ParsedOptions, of=LoadOptions): ...


@with_options
def load(model: ModelSource, **options: Unpack[LoadOptions]) -> Problem:
    """Return a model and its data, read once for any number of analyses.

    `data` is a file, `(x, y)`, or a mapping from the names of inputs and outputs to arrays.
    """
    return as_problem(model, options, with_state=True)


def several_models(given: ModelSource | Sequence[ModelSource]) -> Sequence[ModelSource]:
    models = [given] if isinstance(given, str) or not isinstance(given, Sequence) else given
    if not models:
        raise InputError("no model was given")
    return models


def as_problem(
    model: ModelSource, options: Mapping[str, Any], fall_back: bool = False, with_state: bool = False
) -> Problem:
    """Return what the loading keywords among `options` make of a model, or of a problem.

    With `fall_back`, missing data become seeded rows and a missing loss one that suits the output.
    `with_state` reads the optimiser's state too.
    """
    request = Request.parse(options)
    if isinstance(model, Problem):
        problem = _varied(model, request, model.seed if options.get("seed") is None else request.seed)
    else:
        problem = _load(model, request, DataOptions.parse(options), with_state)
    if fall_back:
        problem = _with_fallbacks(problem, request.reduction)
    if request.reduction is not None and problem.loss_source is None:
        raise InputError(
            f"{option('reduction')} does not apply without a loss; name one with {option('loss')}"
        )
    return problem


def load_rows(data: Data, **options: Unpack[RowOptions]) -> PreparedData:
    """Return rows without a model: `inputs[0]` is (N, D), and `preparation.features` names the columns."""
    return read_bare_rows(DataOptions.parse({**options, "data": data}), Request.parse(options).seed)


def _varied(problem: Problem, request: Request, seed: int) -> Problem:
    """Return a loaded problem with those options that need nothing to be read again."""
    if fixed := [name for name in request.given() if name not in ("seed", "layers", "reduction")]:
        raise InputError(f"{option(fixed[0])} must be passed to `load`, since this problem is already loaded")
    if seed != problem.seed:
        problem = replace(problem, seed=seed)
    if request.reduction:
        problem = replace(problem, model=_with_requested_loss(problem.model, request)[0])
    return problem.of_layers(_selected_layers(problem.model, request.layers)) if request.layers else problem


def _load(
    source: str | Path | Model, request: Request, data_options: DataOptions, with_state: bool
) -> Problem:
    start = time.perf_counter()
    path, model, notes = _read(source, request, with_state)
    model, loss_source = _with_requested_loss(_with_outputs(model, request.outputs), request)
    if request.ignore_class is not None:
        model = ignoring_class(model, request.ignore_class)
    if request.class_axis is not None:
        model = with_class_axis(model, request.class_axis)
    model = with_weight_decay(
        model, request.weight_decay, split_list(request.exclude_from_weight_decay or ())
    )
    selected = _selected_layers(model, request.layers)
    seed = request.seed
    try:
        model, data, network, data_files = _with_data(path, model, data_options, seed, selected)
    except InputError as error:
        if model.loss_refusal is None:
            raise
        # The targets may be just what that loss takes, so it is the likelier cause.
        raise type(error)(
            f"{path or 'the model'} has no usable loss ({model.loss_refusal}); name another with"
            f" {option('loss')}. Without a loss, {error}"
        ) from None
    if data and network and loss_source == "model":
        require_weighable(model, network, data)
    if network is None and not any(None in x.shape for x in model.inputs):
        network = lower(model, model.input_shapes(1), selected)
    read = [
        *(file for named in (path, request.architecture) if named for file in model_files(named)),
        *data_files,
    ]
    files = tuple(dict.fromkeys(filter(None, read)))
    data_path = request.data if isinstance(request.data, Path) else None
    text_format = {"decimal": request.decimal, "encoding": request.encoding}
    seconds = time.perf_counter() - start
    problem = Problem(
        path, model, selected, data, network, loss_source, seed, files, data_path, notes, seconds, text_format
    )
    if request.data is not None and loss_source is not None and problem.missing:
        raise InputError(problem.missing)
    without_data = replace(request, **dict.fromkeys(DataOptions.options))
    return replace(problem, read_again=partial(_model_in, without_data)) if path else problem


def _model_in(request: Request, path: Path) -> Model:
    return _read(path, request)[1]


def _with_data(
    path: Path | None, model: Model, options: DataOptions, seed: int, selected: tuple[str, ...] | None
) -> tuple[Model, PreparedData | None, Network | None, tuple[Path, ...]]:
    """Return the model, with its classes on the axis that the labels fit, and what `chosen_data` gives."""
    try:
        data, network, files = chosen_data(path, model, options, seed, selected)
    except OtherClassAxisError as error:
        if any(y.class_axis for y in model.outputs if y.name in error.class_axes):
            raise
        return _with_data(path, _with_class_axes(model, error.class_axes), options, seed, selected)
    found = {y.name: y.class_axis for y in network.outputs} if network else {}
    return _with_class_axes(model, found), data, network, files


def _with_class_axes(model: Model, axes: Mapping[str, int | None]) -> Model:
    outputs = (replace(y, class_axis=axes.get(y.name, y.class_axis)) for y in model.outputs)
    return replace(model, outputs=tuple(outputs))


def _read(
    source: str | Path | Model, request: Request, with_state: bool = False
) -> tuple[Path | None, Model, tuple[str, ...]]:
    plain = request.given(*declared_options(PlainWeightKeywords), "state_dict")
    if isinstance(source, Model):
        if request.architecture is not None:
            raise InputError(f"{option('architecture')} does not apply to a model in memory")
        path, model = None, assembled(source)
    else:
        path = as_path(source, "the model")
        try:
            model = read_model(path, request.architecture, with_state)
        except NoArchitectureError as error:
            if error.keras_weights and not plain:
                raise
            if request.architecture is not None:
                if strays := request.given(*declared_options(PlainWeightKeywords)):
                    raise InputError(
                        f"{option(strays[0])} does not apply with {option('architecture')}"
                    ) from None
                return path, *read_on_graph(path, request.architecture, request.state_dict, with_state)
            from hesscli.loaders.plain_weights import read_plain_weights

            activations, has_loss = tuple(split_list(request.activations)), request.loss is not None
            return path, *read_plain_weights(
                path, activations, request.weights, request.layout, request.state_dict, has_loss
            )
    if plain:
        raise InputError(
            f"{option(plain[0])} is for plain weight files, and {path or 'the model'} states its own layers"
        )
    return path, model, ()


def _with_outputs(model: Model, wanted: tuple[str, ...]) -> Model:
    outputs = {output.name: output for output in model.outputs}
    chosen = split_list(wanted, outputs)
    if unknown := [name for name in chosen if name not in outputs]:
        raise InputError(f"{option('outputs')} {quoted(unknown[0])} is not one of: {listed(outputs)}")
    return replace(model, outputs=tuple(outputs[name] for name in outputs if name in (chosen or outputs)))


def _with_requested_loss(model: Model, request: Request) -> tuple[Model, LossSource | None]:
    if request.loss is not None:
        return _with_losses(model, named_losses(model, request.loss), request.reduction), "option"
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
        matches = [name for name in names if _matches(name, pattern)]
        if not matches:
            raise InputError(
                f"{option('layers')} {quoted(pattern)} matches no layer with trainable weights;"
                f" those are: {listed(names, 60)}"
            )
        chosen.update(matches)
    return tuple(name for name in names if name in chosen)


def _matches(layer: str, pattern: str) -> bool:
    """Return whether a pattern names the layer or, as `encoder` does `encoder.0.norm`, a module around it."""
    return layer == pattern or fnmatchcase(layer, pattern) or fnmatchcase(layer, f"{pattern}[./]*")


def _with_fallbacks(problem: Problem, reduction: Reduction | None) -> Problem:
    if problem.data is None:
        data, network = synthetic_data(problem.model, FALLBACK_ROWS, problem.seed, problem.selected)
        problem = replace(problem, data=data, network=network)
    if problem.loss_source is not None:
        return problem
    losses = [LossSpec(name) for name in problem.suited_losses]
    refusal = problem.model.loss_refusal
    notes = (*problem.notes, f"The stored loss is not used: {refusal}.") if refusal else problem.notes
    return replace(
        problem, model=_with_losses(problem.model, losses, reduction), loss_source="fallback", notes=notes
    )
