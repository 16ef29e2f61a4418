"""How well the data determine each weight: ensemble learning, beside the Laplace approximation."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Unpack

import numpy as np

from hesscli.analysis.divergence import require_not_diverged
from hesscli.analysis.laplace import Laplace, too_large
from hesscli.analysis.laplace import laplace as laplace_approximation
from hesscli.analysis.likelihood import likelihood_of
from hesscli.api.error_bars import Predictions, on_new_rows, on_own_rows
from hesscli.api.load import LoadOptions, ModelSource, as_problem
from hesscli.api.outputs import Destination, destination
from hesscli.api.problem import Setting
from hesscli.arrays import Array
from hesscli.engine.evaluation import evaluate
from hesscli.ensemble.determined import well_determined
from hesscli.ensemble.rules import DEFAULT_RULE, RuleName
from hesscli.ensemble.stack import NotAStackError, regression_stack
from hesscli.ensemble.supervised import SWEEPS, Settings, WeightPosterior, weight_posterior
from hesscli.errors import InputError, LimitError
from hesscli.keywords import Force, with_options
from hesscli.loaders.data.options import Data
from hesscli.network.layout import Layout
from hesscli.network.records import Dataset, Model
from hesscli.options import PRECISION, Choice, Count, FileOrValue, FilePath, Number, OutputFile, Switch
from hesscli.progress import Stopwatch
from hesscli.spelling import flag


@dataclass(frozen=True, eq=False)
class PosteriorResult:
    setting: Setting  # at the saved weights
    layout: Layout
    settings: Settings
    saved_weights: Array
    loss_at_means: float  # the setting's loss again, after any fit
    ensemble: WeightPosterior | None
    why_no_ensemble: str | None
    laplace: Laplace | None  # at `mean`
    why_no_laplace: str | None
    own_rows: Predictions  # on some of the rows that were fitted
    new_rows: Predictions | None  # on those given as `predict`
    saved: Path | None
    timings: dict[str, float]

    @property
    def costs(self) -> Array:
        return np.empty(0) if self.ensemble is None else self.ensemble.run.costs

    @property
    def mean(self) -> Array:
        return self.saved_weights if self.ensemble is None else self.ensemble.mean

    @property
    def variance(self) -> Array | None:
        """Ensemble learning's where it applies, and otherwise Laplace's marginal variances."""
        if self.ensemble is not None:
            return self.ensemble.variance
        gaussian = self.laplace and self.laplace.gaussian
        return gaussian.variance if gaussian else None

    @property
    def noise_std(self) -> float | None:
        """Likewise. The root mean square over the outputs; None unless the loss is a squared error."""
        if self.ensemble is not None:
            return self.ensemble.run.noise_std
        return self.laplace.noise_std if self.laplace else None


Moments = Annotated[
    RuleName,
    Choice(
        "How a mean and variance pass an activation: gauss-hermite, or for tanh the original taylor.", "RULE"
    ),
]
Sweeps = Annotated[int, Count("Stop after N sweeps at the latest.", "N")]


@with_options
def posterior(
    model: ModelSource,
    *,
    fit: Annotated[bool, Switch("Move the means too, instead of keeping the saved weights.")] = False,
    alpha: Annotated[
        float | None, Number("Fix the precision of every weight's prior.", "A", PRECISION)
    ] = None,
    beta: Annotated[
        float | None, Number("Fix the precision of the noise, 1 / std^2.", "B", PRECISION)
    ] = None,
    predict: Annotated[Data | None, FileOrValue("Predict these new rows, with error bars.")] = None,
    moments: Moments = DEFAULT_RULE,
    sweeps: Sweeps = SWEEPS,
    laplace: Annotated[bool, Switch("Leave out the Laplace approximation.")] = True,
    save: Annotated[
        FilePath, OutputFile("Write the model, its data and the posterior to a native file.")
    ] = None,
    force: Force = False,
    **options: Unpack[LoadOptions],
) -> PosteriorResult:
    """Return a Gaussian posterior of the weights, at the saved weights unless `fit` lets the means move.

    `alpha` and `beta` fix the precisions of the prior and of the noise, which are otherwise learned.
    `predict` is a file or an array of new rows, which get predictions with error bars.
    """
    problem = as_problem(model, options)
    settings = Settings(fit=fit, alpha=alpha, beta=beta, rule=moments, sweeps=sweeps, seed=problem.seed)
    objective = problem.objective()
    new_inputs = None if predict is None else problem.read_inputs(predict)
    inputs = [*problem.files, *([predict] if isinstance(predict, Path) else [])]
    output = destination(Path(save), "posterior", inputs, force) if save else None
    evaluation = evaluate(objective)
    require_not_diverged(objective.network.weights, problem.layout, evaluation)
    why_no_laplace = too_large(objective) if laplace else f"{flag('laplace', False)} was given"

    watch, ensemble, why_no_ensemble, found = Stopwatch(), None, None, None
    with watch("ensemble"):
        try:
            ensemble = weight_posterior(objective, regression_stack(problem.model, objective), settings)
            objective = objective.at(ensemble.mean)
        except NotAStackError as error:
            why_no_ensemble = str(error)
    if why_no_ensemble and why_no_laplace:
        refusal = LimitError if laplace else InputError
        raise refusal(f"ensemble learning does not apply ({why_no_ensemble}), and {why_no_laplace}")
    with watch("laplace"):
        if not why_no_laplace:
            found = laplace_approximation(likelihood_of(objective, settings.beta), settings.alpha)
    if ensemble and found and found.gaussian and not ensemble.run.is_unfinished:
        well = well_determined(ensemble, found.gaussian, problem.layout, found.likelihood.objective.scales)
        ensemble = replace(ensemble, well_determined=well)
    if found and not (ensemble or found.gaussian) and (output or new_inputs):
        raise InputError(f"there is no posterior to save or predict from: {found.undefined}")

    result = PosteriorResult(
        setting=problem.setting(evaluation),
        layout=problem.layout,
        settings=settings,
        saved_weights=problem.objective().network.weights,
        loss_at_means=(evaluate(objective) if fit else evaluation).loss,
        ensemble=ensemble,
        why_no_ensemble=why_no_ensemble,
        laplace=found,
        why_no_laplace=why_no_laplace,
        own_rows=on_own_rows(objective, found, ensemble),
        new_rows=None if new_inputs is None else on_new_rows(objective.network, new_inputs, found, ensemble),
        saved=output.path if output else None,
        timings={"load": problem.load_seconds, **watch.seconds},
    )
    if output:
        assert result.variance is not None
        fitted = problem.at(result.mean).trained_model
        save_posterior(output, fitted, problem.data, mean=result.mean, variance=result.variance)
    return result


def save_posterior(output: Destination, model: Model, data: Dataset | None, **arrays: Array) -> None:
    """Write a native file with these arrays in its `posterior` group, flat and in its weights' order."""
    from hesscli.loaders.native import write_native

    extras = {f"posterior/{name}": array for name, array in arrays.items()}
    write_native(output.path, model, data, extras, output.hdf5_attributes)
