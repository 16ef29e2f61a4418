"""A loaded model with its data and loss: what every analysis starts from."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from hesscli.analysis.dead_layer import DeadUnits, mostly_dead_layer
from hesscli.api.chance import advice_on_scaling
from hesscli.api.loss_setting import LossSetting, decay_note, loss_notes, loss_settings
from hesscli.arrays import Array
from hesscli.engine.evaluation import Evaluation, evaluate, require_variances
from hesscli.engine.objective import Objective
from hesscli.errors import InputError
from hesscli.loaders.data.choice import chosen_data, held_out_options, read_new_inputs, wanted_of
from hesscli.loaders.data.options import Data, DataOptions
from hesscli.loaders.data.records import Preparation, PreparedData, Scaling
from hesscli.loaders.data.rows import listed, shape_text
from hesscli.loaders.data.targets import Head, suited_loss
from hesscli.loaders.lowering import lower, weight_layout, with_others_frozen
from hesscli.network import torch_losses
from hesscli.network.graph import Network
from hesscli.network.layout import Layout
from hesscli.network.loss_choice import BINARY, CATEGORICAL, GAUSSIANS
from hesscli.network.records import DataSource, Model, Penalty, WeightDecay
from hesscli.spelling import flag, option, retry_with

LossSource = Literal["model", "option", "fallback"]
_TORCH_NAMES = {  # by the loss and the output's last activation
    (CATEGORICAL, "linear"): torch_losses.CROSS_ENTROPY,
    (BINARY, "linear"): torch_losses.BCE_WITH_LOGITS,
    (BINARY, "sigmoid"): torch_losses.BCE,
}
_MOVED = "The weights are the caller's, and not those that were read."


@dataclass(frozen=True)
class Setting:
    """What was differentiated: the facts that every report opens with."""

    path: str | None  # None for a model made in memory
    origin: str
    weights: int  # that are differentiated
    trainable_weights: int  # in the whole model
    layers: tuple[str, ...] | None  # chosen by `layers`; None: all
    losses: tuple[LossSetting, ...]
    loss_source: LossSource | None
    penalties: bool  # whether the model has weight or activity penalties, which the loss includes
    weight_decay: WeightDecay  # which it includes too
    decay_note: str | None  # on the optimiser's own
    stored_optimizer: str | None  # its name
    data_source: DataSource | None
    data_path: str | None
    samples: int | None
    classes: Mapping[str, tuple[str, ...]]  # by output, in the order of the labels
    notes: tuple[str, ...]  # what was done to the weights and the rows
    seed: int
    loss: float | None  # this and the rest need data and a loss
    weight_penalty: float | None
    decay_penalty: float | None  # the part of that which is weight decay
    gradient_norm: float | None
    accuracy: Mapping[str, float]  # by output, for classifiers
    weighted_accuracy: Mapping[str, float]  # for those that have sample weights
    dead_units: DeadUnits | None  # of a layer in which most are
    advice: str | None  # a likely cause of a poor fit, and on its second line what to run


@dataclass(frozen=True, eq=False)
class Problem:
    path: Path | None  # None for a model made in memory
    model: Model  # with the loss and reduction that were asked for
    selected: tuple[str, ...] | None  # the layers that are differentiated; None: all
    data: PreparedData | None
    network: Network | None  # None only if there are no data and the model leaves sizes open
    loss_source: LossSource | None
    seed: int
    files: tuple[Path, ...]  # every input, none of which an output may replace
    data_path: Path | None
    notes: tuple[str, ...]  # on how the model was read
    load_seconds: float
    text_format: Mapping[str, str | None]  # the decimal mark and encoding, which new rows share
    read_again: Callable[[Path], Model] | None = None  # reads a copy of the model's file, as that was read

    def __repr__(self) -> str:
        rows = "no data" if self.data is None else f"{len(self.data):,} rows"
        return f"<Problem {self.path or 'in memory'}: {self.layout.size:,} weights, {rows}>"

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields to pickle, without the cached objective and the passes that it keeps."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def layout(self) -> Layout:
        return weight_layout(self.model, self.selected)

    @property
    def weights(self) -> Array:
        """A copy of the weights that are differentiated, (W,), in the order of `layout`."""
        layers = {layer.name: layer for layer in self.model.layers}
        tensors = [layers[tensor.layer].weights[tensor.name].ravel() for tensor in self.layout.tensors]
        return np.concatenate([np.empty(0), *tensors])

    def at(self, weights: ArrayLike) -> "Problem":
        """Return the same problem at other weights, (W,), in the order of `layout`."""
        expected = f"the weights must be one flat array of real numbers, of shape ({self.layout.size},)"
        try:
            flat = np.asarray(weights)
        except ValueError:  # a list of tensors, as Keras's `get_weights` gives
            raise InputError(expected) from None
        if flat.shape != (self.layout.size,) or flat.dtype.kind not in "iuf":
            raise InputError(f"{expected}, not {flat.dtype} of shape {flat.shape}")
        flat = flat.astype(np.float64)  # a copy, which the caller cannot change
        if not (finite := np.isfinite(flat)).all():
            raise InputError(f"the weight {self.layout.label(int(finite.argmin()))} is not finite")
        arrays = {layer.name: dict(layer.weights) for layer in self.model.layers}
        for tensor in self.layout.tensors:
            arrays[tensor.layer][tensor.name] = tensor.of(flat)
        layers = tuple(replace(layer, weights=arrays[layer.name]) for layer in self.model.layers)
        network = self.network and replace(self.network, weights=flat)
        notes = self.notes if _MOVED in self.notes else (*self.notes, _MOVED)
        return replace(self, model=replace(self.model, layers=layers), network=network, notes=notes)

    def of_layers(self, selected: tuple[str, ...] | None) -> "Problem":
        """Return the same problem with only these layers differentiated, or all of them for None."""
        network = self.network and lower(self.model, [x.shape for x in self.network.inputs], selected)
        return replace(self, selected=selected, network=network)

    @property
    def trained_model(self) -> Model:
        """The model with the layers that are not differentiated frozen, as a file should store it."""
        return self.model if self.selected is None else with_others_frozen(self.model, self.selected)

    @property
    def missing(self) -> str | None:
        """What must be added before there is a loss to differentiate, and how to add it."""
        lacks, needed = [], {}
        hints: tuple[str, ...] = ()
        if self.loss_source is None:
            refusal = self.model.loss_refusal
            lacks.append(
                f"no usable loss ({refusal})" if refusal else "no loss (name the one it was trained with)"
            )
        if self.data is None:
            lacks.append(
                f"no data (it takes {self._expected_arrays()}; {option('synthetic', 200)} makes up rows)"
            )
            needed["data"] = "DATA.npz"
            hints = (f"A table needs {option('data', 'TABLE.csv')} with {option('target', 'COLUMN')}.",)
        elif self._outputs_without_targets():
            own_input = option("target", "input")
            lacks.append(f"no targets (it takes {self._expected_arrays()}; an autoencoder takes {own_input})")
            needed["target"] = "COLUMN_OR_FILE"
            hints = self.data.notes  # they list the columns, or the arrays that are left
            if len(self.model.outputs) > 1:
                hints += (f"{option('outputs', self.model.outputs[0].name)} leaves the other outputs out.",)
        if self.loss_source is None:
            suited = self._suggested_losses() or ["NAME"]
            needed["loss"] = ",".join(suited if len(set(suited)) > 1 else suited[:1])
            if self.network:
                verb = "is not" if self.model.loss_refusal else "may not be"
                hints += (
                    f"{needed['loss']} suits the output, but {verb} the loss that the model was trained"
                    " with.",
                )
        if not lacks:
            return None
        lack, retry = f"{self.path or 'the model'} has {' and '.join(lacks)}.", retry_with(**needed)
        return " ".join([lack, *hints, retry[0].upper() + retry[1:]])

    @property
    def suited_losses(self) -> list[str]:
        """For each output, the name of a loss that suits its activation and any targets."""
        return list(map(suited_loss, self._heads, repeat(None) if self.data is None else self.data.targets))

    def _suggested_losses(self) -> list[str]:
        """Return the suited losses, by torch's names for a PyTorch model."""
        own = _TORCH_NAMES if self.layout.qualified else {}
        pairs = zip(self.suited_losses, self._heads, strict=True)
        return [own.get((name, head.final), name) for name, head in pairs]

    def objective(self) -> Objective:
        if self.missing is not None:
            raise InputError(self.missing)
        if not self.layout.size:
            raise InputError(f"{self.path or 'the model'} has no trainable weights, so it has no Hessian")
        return self._objective

    def evaluation(self) -> Evaluation | None:
        """Return the loss and accuracy, which even a frozen model has; None without data or a loss."""
        return evaluate(self._objective) if self.missing is None else None

    def setting(self, evaluation: Evaluation | None = None) -> Setting:
        model, data = self.model, self.data
        classes = self.preparation.classes
        return Setting(
            path=None if self.path is None else str(self.path),
            origin=model.origin,
            weights=self.layout.size,
            trainable_weights=weight_layout(model).size,
            layers=self.selected,
            losses=tuple(loss_settings(model, self.network, data)),
            loss_source=self.loss_source,
            penalties=any(
                penalty not in (None, Penalty())
                for layer in model.layers
                for penalty in (layer.activity_penalty, *layer.penalties.values())
            ),
            weight_decay=model.weight_decay,
            decay_note=decay_note(model),
            stored_optimizer=(model.optimizer and model.optimizer.name) or None,
            data_source=None if data is None else data.source,
            data_path=None if self.data_path is None else str(self.data_path),
            samples=None if data is None else len(data),
            classes={model.outputs[index].name: names for index, names in classes.items()},
            notes=(
                *self.notes,
                *(() if self.network is None else loss_notes(model, self.network, data)),
                *(() if data is None else data.notes),
                *(() if evaluation is None else self._notes_on_accuracy(evaluation)),
            ),
            seed=self.seed,
            loss=None if evaluation is None else evaluation.loss,
            weight_penalty=None if evaluation is None else evaluation.weight_penalty,
            decay_penalty=None if evaluation is None else evaluation.decay_penalty,
            gradient_norm=None if evaluation is None else evaluation.gradient_norm,
            accuracy={} if evaluation is None else evaluation.accuracy,
            weighted_accuracy={} if evaluation is None else evaluation.weighted_accuracy,
            dead_units=mostly_dead_layer(self._objective, evaluation.gradient) if evaluation else None,
            advice=None if evaluation is None else advice_on_scaling(model, self._objective, evaluation),
        )

    @property
    def preparation(self) -> Preparation:
        return Preparation() if self.data is None else self.data.preparation

    @property
    def output_scalings(self) -> dict[int, Scaling]:
        """By output, the scaling of its targets, unless it gives spreads too, which scale otherwise."""
        scalings = self.preparation.target_scalings.items()
        return {index: scaling for index, scaling in scalings if self._heads[index].loss not in GAUSSIANS}

    def read_inputs(self, rows: Data) -> tuple[Array, ...]:
        """Return new inputs from a file or memory, prepared as this problem's were."""
        options = DataOptions.parse({"data": rows, **self.text_format})
        return read_new_inputs(options, self.model, self.preparation)

    def held_out(self, rows: Data) -> "Problem":
        """Return the same problem on other rows and targets, with this one's columns, scaling and classes.

        Its `files` include theirs. Of a file with splits, the validation split is read, or else the test one.
        """
        done = self.preparation
        options = held_out_options(rows, self.text_format)
        data, network, files = chosen_data(self.path, self.model, options, self.seed, self.selected, done)
        path = files[0] if files else None
        problem = replace(self, data=data, network=network, files=(*self.files, *files), data_path=path)
        if problem._outputs_without_targets():
            columns = f", or the column {listed(done.target)}" if done.target else ""
            raise InputError(
                f"the held-out rows{f' in {path}' if path else ''} have no targets: they need"
                f" {self._expected_arrays()}{columns}"
            )
        return problem

    @cached_property
    def _objective(self) -> Objective:
        assert self.network is not None and self.data is not None
        losses = tuple(output.loss for output in self.model.outputs)
        objective = Objective(self.network, self.data, losses, optimizer=self.model.optimizer)
        require_variances(objective)
        return objective

    @property
    def _heads(self) -> list[Head]:
        network, outputs = self.network, self.model.outputs
        return [Head.of(network, i, output.loss) for i, output in enumerate(outputs)] if network else []

    def _outputs_without_targets(self) -> bool:
        assert self.data is not None
        return any(
            target is None and (output.loss is not None or self.loss_source is None)
            for output, target in zip(self.model.outputs, self.data.targets, strict=True)
        )

    def _expected_arrays(self) -> str:
        model = self.model
        arrays = [
            f"{'x' if len(model.inputs) == 1 else x.name} {'as text ' if x.is_text else ''}of shape"
            f" {shape_text(x.shape)}"
            for x in wanted_of(model).inputs
        ]
        names = ["y"] if len(model.outputs) == 1 else [output.name for output in model.outputs]
        if self.network is None:
            return listed(arrays + names)
        for name, head, output in zip(names, self._heads, model.outputs, strict=True):
            if self.loss_source and not output.loss:
                continue
            labels = f" or labels {shape_text(head.shape[:-1])}" if head.classifies and head.units > 1 else ""
            arrays.append(f"{name} of shape {shape_text(head.own_shape)}{labels}")
        return listed(arrays)

    def _notes_on_accuracy(self, evaluation: Evaluation) -> Iterator[str]:
        """Yield a note on each accuracy at chance, which is how wrongly prepared rows most often show."""
        if self.data is None or self.data.source != "file":
            return
        for head in self._heads:
            if evaluation.accuracy.get(head.name, 1.0) <= 1 / head.classes:
                yield (
                    f"The accuracy of {head.name} is no better than chance. If the model is trained, prepare"
                    f" the rows as for training: see {flag('standardize')}, {flag('scale')},"
                    f" {flag('features')} and {flag('classes')}."
                )
