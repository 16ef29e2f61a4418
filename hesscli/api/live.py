"""Problems from models that are alive in this process, held against those models' own results."""

from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from hesscli.api.load import FALLBACK_ROWS, LoadOptions, as_problem
from hesscli.api.problem import Problem
from hesscli.arrays import Array
from hesscli.engine.evaluation import predict
from hesscli.engine.objective import Objective
from hesscli.errors import InputError, UnsupportedError
from hesscli.keywords import with_options
from hesscli.live.agreement import require_agreement, require_same_loss, rows_to_compare
from hesscli.loaders.data.synthetic import synthetic_data
from hesscli.loaders.lowering import lower
from hesscli.network.graph import Network
from hesscli.network.loss_choice import SPARSE
from hesscli.network.records import Dataset, LossSpec, Model, WeightDecay


@with_options
def from_torch(
    module: Any, example: Any = None, optimizer: Any = None, **options: Unpack[LoadOptions]
) -> Problem:
    """Return the problem of a torch.nn.Module in eval mode. The module is left as it was.

    `example` is a batch of its inputs: a tensor, a tuple of them, or a dict of keywords. By default it is
    taken from `data`, which may also be tensors, a Dataset or a DataLoader. `loss` may be a loss of torch.nn.
    `optimizer` is the one that trains it, for its weight decay and for `stability`.
    """
    from hesscli.live.torch_criteria import loss_of
    from hesscli.live.torch_inputs import example_and_data
    from hesscli.live.torch_module import LiveModule, optimizer_of, unwrapped

    module, given = unwrapped(module), dict[str, Any](options)
    loss = None if isinstance(given.get("loss"), str | None) else loss_of(given.pop("loss"))
    example, data = example_and_data(module, example, given.get("data"), given.get("target") is not None)
    live = LiveModule(module, example)
    outputs = tuple(replace(output, loss=loss) for output in live.model.outputs)
    if isinstance(data, tuple) and isinstance(data[1], tuple) and len(data[1]) > len(outputs):
        raise InputError(
            f"the data hold {len(data[1])} tensors after the module's inputs, which is more than its outputs;"
            " pass an example with all of its inputs, or leave the others out"
        )
    stored = None if optimizer is None else optimizer_of(optimizer, module, live.model)
    problem = as_problem(replace(live.model, outputs=outputs).trained_by(stored), given | {"data": data})
    inputs = live.rows if problem.data is None or problem.data.source == "synthetic" else problem.data.inputs
    unscored = replace(
        live.model, outputs=tuple(replace(y, loss=None, class_axis=-1) for y in problem.model.outputs)
    )
    network = lower(unscored, [x.shape[1:] for x in inputs], problem.selected)
    note = require_agreement(network, rows_to_compare(network, inputs), live)
    return replace(problem, loss_source=problem.loss_source and "option", notes=(*problem.notes, note))


@with_options
def from_keras(model: Any, example: Any = None, **options: Unpack[LoadOptions]) -> Problem:
    """Return the problem of a Keras model, with its compiled loss and its penalties. It is left as it was.

    `data` may also be tensors, a tf.data.Dataset, a PyDataset or a DataLoader, and `loss` a loss of Keras's.
    The model's own layers and Lambdas need the torch back end, and where it does not state its inputs' sizes
    and `data` is a file, an `example` batch of them.
    """
    from hesscli.live.keras_model import LiveKerasModel

    given = dict[str, Any](options)
    loss = None if isinstance(given.get("loss"), str | None) else given.pop("loss")
    live = LiveKerasModel(model, example, given.get("data"), loss)
    if loss is not None and live.model.loss_refusal:
        raise UnsupportedError(live.model.loss_refusal.replace("the stored loss", "the loss"))
    problem = as_problem(live.model, given | {"data": live.data})
    source = "option" if loss is not None else problem.loss_source
    if type(model).train_step is not live.keras.Model.train_step:
        problem = replace(
            problem, notes=(*problem.notes, "What only its own `train_step` adds is not in the loss.")
        )
    if live.looks_up_tokens:
        note = "It looks its inputs up in a vocabulary, so it was not compared with the live model."
        return replace(problem, loss_source=source, notes=(*problem.notes, note))

    undecayed = replace(live.model, weight_decay=WeightDecay())
    data = problem.data or synthetic_data(undecayed, FALLBACK_ROWS, problem.seed, None)[0]
    network = lower(undecayed, [x.shape[1:] for x in data.inputs], problem.selected)
    inputs = rows_to_compare(network, data.inputs)
    note = require_agreement(network, inputs, live)
    _require_keras_loss(undecayed if given.get("loss") is None else None, network, inputs, live)
    return replace(problem, loss_source=source, notes=(*problem.notes, note))


def _require_keras_loss(model: Model | None, network: Network, inputs: list[Array], live: Any) -> None:
    """Refuse a model whose penalties, or if `model` is given its compiled loss, are not Keras's own."""
    outputs, rng = predict(network, inputs), np.random.default_rng(0)
    losses = [None] * len(outputs) if model is None or model.loss_refusal else [y.loss for y in model.outputs]
    targets = [_mild_targets(a, loss, rng) for a, loss in zip(outputs, losses, strict=True)]
    theirs = live.loss(inputs, targets if any(losses) else None)
    terms = tuple(loss or LossSpec("sse", weight=0) for loss in losses)
    require_same_loss(
        Objective(network, Dataset(tuple(inputs), tuple(targets)), terms), theirs, live.precision
    )


def _mild_targets(a: Array, loss: LossSpec | None, rng: np.random.Generator) -> Array:
    """Return targets at which float32 keeps the loss's digits: none that the probabilities rule out."""
    name = "" if loss is None else loss.name
    if name == SPARSE:
        return a.argmax(-1)
    return a if "crossentropy" in name and ((a >= 0) & (a <= 1)).all() else rng.uniform(0.1, 0.9, a.shape)
