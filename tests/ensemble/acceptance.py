"""The figures that each problem must reach, measured through the commands with their default settings."""

from typing import NamedTuple

import numpy as np

from hesscli.loaders.native import write_native
from hesscli.network.records import Dataset
from tests.commands import run_json
from tests.ensemble import problems


class Figure(NamedTuple):
    name: str
    value: float
    low: float = -np.inf
    high: float = np.inf

    @property
    def holds(self):
        return self.low <= self.value <= self.high


def saved(problem, folder):
    path = folder / "model.h5"
    write_native(path, problem.model, Dataset((problem.x,), (problem.y,)))
    return path


def _never_rises(report):
    return Figure("largest rise of the cost", np.diff(report["costs"]).max(), high=0)


def _gap(report):
    return abs(report["sampled_cost"] - report["costs"][-1])


def linear_figures(seed, folder, correlation):
    problem = problems.linear(seed, correlation)
    exact = problems.closed_form(problem.x, problem.y)
    words = ("--fit", "--alpha", problems.ALPHA, "--beta", problems.BETA)
    report = run_json("posterior", saved(problem, folder), *words)
    return [
        Figure("error of the means", np.abs(report["mean"] - exact.mean).max(), high=1e-6),
        Figure(
            "relative error of the variances",
            np.abs(report["variance"] / exact.variance - 1).max(),
            high=1e-6,
        ),
        Figure("error of the cost", abs(report["costs"][-1] - exact.cost), high=1e-6),
        Figure(
            "error of Laplace's evidence",
            abs(report["laplace"]["log_evidence"] - exact.log_evidence),
            high=1e-6,
        ),
        _never_rises(report),
    ]


def sine_figures(seed, folder):
    problem = problems.sine(seed)
    report = run_json("posterior", saved(problem, folder), "--fit")
    ensemble = report["ensemble"]
    least, most = ensemble["well_determined_ratios"]
    return [
        Figure("sweeps to settle", len(report["costs"]) if ensemble["converged"] else np.inf, high=1500),
        Figure("median R", ensemble["median_ratio"], 0.98, 1.02),
        Figure("least well-determined R", least, 0.95, 1.05),
        Figure("largest well-determined R", most, 0.95, 1.05),
        Figure("fitted over realised noise", report["noise_std"] / problem.noise.std(), 0.93, 1.07),
        Figure("gap to the sampled cost", _gap(report | ensemble), high=3),
        _never_rises(report),
    ]


def source_figures(seed, folder, name, words=()):
    problem, path = problems.SOURCE_PROBLEMS[name], folder / "rows.npy"
    np.save(path, problem.rows(seed))
    report = run_json("factor", path, "--sources", problem.sources, "--hidden", problem.hidden, *words)
    return [
        Figure(
            "error over PCA's", report["reconstruction_mse"] / report["pca_mse"], high=problem.highest_ratio
        ),
        Figure("noise std", report["noise_std"], *problem.noise_range),
        Figure("sources in use", report["sources_in_use"], problem.sources, problem.sources),
        # Finished runs are within 3 nats, a helix cut short about 30, and exploited moments hundreds.
        Figure("gap to the sampled cost", _gap(report), high=50),
        _never_rises(report),
    ]
