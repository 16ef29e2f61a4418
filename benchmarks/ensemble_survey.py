"""How `posterior` and `factor` do on fresh draws of problems with known answers, and how a sweep scales.

python -m benchmarks.ensemble_survey [--draws N] [--first-seed S] [PROBLEM...]
"""

import time
from functools import partial
from itertools import pairwise

import click
import numpy as np

from benchmarks.harness import scratch
from hesscli.ensemble.stack import regression_stack
from hesscli.ensemble.supervised import PosteriorSettings, starting_ensemble
from hesscli.ensemble.updates import Schedule, learn
from hesscli.network.records import LossSpec, dense_stack
from tests.ensemble.acceptance import Figure, linear_figures, sine_figures, source_figures
from tests.ensemble.problems import SOURCE_PROBLEMS
from tests.networks import objective_of

PROBLEMS = {
    "linear": partial(linear_figures, correlation=0),
    "correlated": partial(linear_figures, correlation=0.9),
    "sine": sine_figures,
    **{name: partial(source_figures, name=name) for name in SOURCE_PROBLEMS},
}
SWEEPS_TIMED = 5


def survey(name, seeds):
    """Print each figure's range, and return how many draws missed one."""
    draws = []
    for seed in seeds:
        start = time.process_time()
        figures = PROBLEMS[name](seed, scratch(""))
        draws.append([*figures, Figure("CPU seconds", time.process_time() - start, high=30)])
    for figures in zip(*draws, strict=True):
        values, first = [figure.value for figure in figures], figures[0]
        misses = [seed for seed, figure in zip(seeds, figures, strict=True) if not figure.holds]
        measured = f"{min(values):.4g} to {max(values):.4g}"
        print(
            f"| {name} | {first.name} | {measured} | {first.low:g} to {first.high:g} | {misses or ''} |",
            flush=True,
        )
    return sum(not all(figure.holds for figure in figures) for figures in draws)


def sweep_seconds(rows, hidden):
    rng, sizes = np.random.default_rng(0), (50, hidden, 10)
    layers = [(rng.normal(size=(m, n)) / np.sqrt(m), np.zeros(n), "tanh") for m, n in pairwise(sizes)]
    model = dense_stack(layers, LossSpec("mse"))
    objective = objective_of(model, [rng.normal(size=(rows, 50))], [rng.normal(size=(rows, 10))])
    ensemble = starting_ensemble(objective, regression_stack(objective), PosteriorSettings())
    start = time.process_time()
    learn(ensemble, Schedule(SWEEPS_TIMED), lambda amount: None)
    return objective.size, (time.process_time() - start) / SWEEPS_TIMED


def scaling():
    print("\n| Rows | Weights | CPU ms a sweep | ns a row and weight |\n|---|---|---|---|")
    for rows, hidden in ((2000, 32), (8000, 32), (32000, 32), (2000, 128), (2000, 512)):
        weights, seconds = sweep_seconds(rows, hidden)
        print(f"| {rows:,} | {weights:,} | {seconds * 1e3:.0f} | {seconds * 1e9 / rows / weights:.1f} |")


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*PROBLEMS, "scaling"]))
@click.option("--draws", default=10)
@click.option("--first-seed", default=1000)
def main(names, draws, first_seed):
    """Exit 1 if a draw misses a figure."""
    print("| Problem | Figure | Measured | Accepted | Seeds that missed |\n|---|---|---|---|---|")
    seeds = range(first_seed, first_seed + draws)
    missed = sum(survey(name, seeds) for name in PROBLEMS if name in names or not names)
    if "scaling" in names or not names:
        scaling()
    raise SystemExit(int(missed > 0))


if __name__ == "__main__":
    main()
