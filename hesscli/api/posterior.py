"""How well the data determine each weight: by mean-field variational inference, and by Laplace's method."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Unpack

import numpy as np

from hesscli.analysis.laplace import Laplace, too_large
from hesscli.analysis.laplace import laplace as laplace_approximation
from hesscli.analysis.likelihood import sample_weight_caution
from hesscli.api.error_bars import Predictions, Predictor
from hesscli.api.load import LoadOptions, ModelSource, as_problem
from hesscli.api.outputs import Destination, destination
from hesscli.api.problem import Setting
from hesscli.api.result import Result
from hesscli.arrays import Array
from hesscli.engine.evaluation import evaluate, require_not_diverged
from hesscli.ensemble.rules import DEFAULT_RULE, RuleName
from hesscli.ensemble.stack import NotAStackError, regression_stack
from hesscli.ensemble.supervised import SWEEPS, PosteriorSettings, WeightPosterior, weight_posterior
from hesscli.errors import InputError, LimitError
from hesscli.keywords import Force, with_options
from hesscli.loaders.data.options import Data
from hesscli.loaders.native import write_native
from hesscli.network.layout import Layout
from hesscli.network.records import Dataset, Model
from hesscli.options import PRECISION, Choice, Count, FileOrValue, FilePath, Number, OutputFile, Switch
from hesscli.progress import Stopwatch
from hesscli.spelling import flag
from hesscli.text import Verdict, counted, number


@dataclass(frozen=True, eq=False)
class PosteriorResult(Result, command="posterior"):
    setting: Setting  # at the saved weights
    layout: Layout
    settings: PosteriorSettings
    saved_weights: Array
    loss_at_means: float  # the setting's loss again, after any fit
    ensemble: WeightPosterior | None
    why_no_ensemble: str | None
    laplace: Laplace | None  # at `mean`
    why_no_laplace: str | None
    sample_weight_caution: str | None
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
        """The root mean square over the outputs, by `variance`'s method; None without a squared error."""
        if self.ensemble is not None:
            return self.ensemble.run.noise_std
        return self.laplace.noise_std if self.laplace else None

    @property
    def means_moved(self) -> bool:
        return self.settings.fit and self.ensemble is not None

    @property
    def cautions(self) -> list[str]:
        """A sentence for each reason to distrust the result."""
        found = [text for method in (self.ensemble, self.laplace) if method for text in method.cautions()]
        found += filter(None, [self.sample_weight_caution])
        if reason := self.why_no_laplace:
            return [f"These variances ignore correlations between weights, since {reason}.", *found]
        return found

    @property
    def verdict(self) -> Verdict:
        """How many weights the data determine."""
        headline, *sentences = self._finding()
        if self.noise_std is not None:
            units = ", in scaled units" if any(bars.unscaled for bars in self.own_rows.error_bars) else ""
            sentences.append(f"The noise std is {number(self.noise_std, 3)}{units}.")
        return Verdict(headline, " ".join(sentences), "warn" if self.cautions else "good")

    def _finding(self) -> tuple[str, ...]:
        """Return a headline, and then any sentences that explain it."""
        ensemble, gaussian = self.ensemble, self.laplace and self.laplace.gaussian
        weights = counted(self.layout.size, "weight")
        effective = gaussian and f"{gaussian.effective_weights:,.1f}"
        if ensemble is None:
            if gaussian is None:
                return "No posterior", "Ensemble learning does not apply."
            return f"{effective} of {weights} effective", "By Laplace's method."
        held = f"With the other weights held, the data fix {ensemble.conditionally_determined.sum():,}."
        if ensemble.well_determined is None:
            why = "Learning did not finish." if gaussian else "No marginal variance is known."
            return "Undecided how many weights are well determined", why, held
        well = f"{ensemble.well_determined.sum():,} of {weights} well determined"
        if ensemble.astray:
            return "Variances in doubt", f"The exact curvature shows {well}."
        if (ensemble.conditionally_determined & ~ensemble.well_determined).any():
            return well, held, f"In all, they constrain {effective} combinations of weights."
        return (well,)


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
    settings = PosteriorSettings(fit, alpha, beta, moments, sweeps, problem.seed)
    objective = problem.objective()
    new_inputs = None if predict is None else problem.read_inputs(predict)
    inputs = [*problem.files, *([predict] if isinstance(predict, Path) else [])]
    output = destination(Path(save), "posterior", inputs, force) if save else None
    evaluation = evaluate(objective)
    require_not_diverged(objective.network.weights, problem.layout, evaluation)
    why_no_laplace = too_large(objective) if laplace else f"{flag('laplace', False)} was given"

    watch, stack, ensemble, why_no_ensemble, found = Stopwatch(), None, None, None, None
    with watch("ensemble"):
        try:
            stack = regression_stack(objective)
            ensemble = weight_posterior(objective, stack, settings)
            objective = objective.at(ensemble.mean)
        except NotAStackError as error:
            why_no_ensemble = str(error)
    if why_no_ensemble and why_no_laplace:
        refusal = LimitError if laplace else InputError
        raise refusal(f"ensemble learning does not apply ({why_no_ensemble}), and {why_no_laplace}")
    with watch("laplace"):
        if not why_no_laplace:
            found = laplace_approximation(objective, settings.alpha, settings.beta)
    if ensemble and found and found.gaussian and not ensemble.run.is_unfinished:
        ensemble = ensemble.with_marginals(found.gaussian, objective.scales)
    if found and not (ensemble or found.gaussian) and (output or new_inputs):
        raise InputError(f"there is no posterior to save or predict from: {found.undefined}")

    predictor = Predictor(objective.network, found, ensemble, stack, problem.output_scalings)
    result = PosteriorResult(
        setting=problem.setting(evaluation),
        layout=problem.layout,
        settings=settings,
        saved_weights=problem.weights,
        loss_at_means=(evaluate(objective) if fit else evaluation).loss,
        ensemble=ensemble,
        why_no_ensemble=why_no_ensemble,
        laplace=found,
        why_no_laplace=why_no_laplace,
        sample_weight_caution=sample_weight_caution(objective.data),
        own_rows=predictor.on_own_rows(objective.data),
        new_rows=None if new_inputs is None else predictor.on_rows(new_inputs, {}),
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
    extras = {f"posterior/{name}": array for name, array in arrays.items()}
    write_native(output.path, model, data, extras, output.hdf5_attributes)
