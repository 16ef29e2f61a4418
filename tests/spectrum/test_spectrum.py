import h5py
import numpy as np
import pytest
from scipy.sparse.linalg import eigsh

import hesscli
from hesscli.analysis import planner
from hesscli.engine.exact import exact_hessian
from hesscli.engine.operators import GaussNewton
from hesscli.linalg.stochastic import error_bar
from tests.commands import run, run_json
from tests.loaders.saved_by_keras import FIXTURES, REFERENCE
from tests.networks import relative_error
from tests.spectrum.problems import even_saddle, random_problem, reference, saved


@pytest.fixture
def model(tmp_path):
    return saved(random_problem(), tmp_path / "model.h5")


@pytest.mark.parametrize("folder", REFERENCE, ids=lambda folder: folder.name)
def test_both_routes_agree_with_keras(folder):
    problem, expected = reference(folder)
    truth = expected["eigenvalues"]
    results = [hesscli.spectrum(problem, top=4, bottom=2, route=route) for route in ("matrix", "products")]
    for result in results:
        assert result.converged and result.curvature.trace_error == 0
        found = np.r_[result.top.values, result.bottom.values]
        assert relative_error(found, np.r_[truth[::-1][:4], truth[:2]]) < 1e-8
        assert relative_error(result.diagonal.values, expected["diagonal"]) < 1e-8
    for exact, searched in zip(*(result.layers for result in results), strict=True):
        assert exact.largest * 0.99 - 1e-12 <= searched.largest <= exact.largest + 1e-12
        assert searched.share == pytest.approx(exact.share, abs=1e-6)


def test_identical_outputs_repeat_every_eigenvalue():
    problem = random_problem((40, 4), final="linear", loss="mse", rows=100)
    design = np.c_[problem.data.inputs[0], np.ones(100)]
    truth = np.linalg.eigvalsh(design.T @ design / 200)
    result = hesscli.spectrum(problem, top=6, bottom=5, route="products")
    assert np.allclose(result.top.values, truth[[-1, -1, -1, -1, -2, -2]], atol=1e-9)
    assert np.allclose(result.bottom.values, truth[[0, 0, 0, 0, 1]], atol=1e-9)


def test_the_gauss_newton_matrix_has_zeros_at_the_bottom_and_no_verdict(model):
    report = run_json(
        "spectrum", model, "--matrix", "gauss-newton", "--top", 2, "--bottom", 3, "--route", "products"
    )
    truth = np.linalg.eigvalsh(GaussNewton(hesscli.load(model).objective()).dense())
    assert report["converged"] and report["verdict"] is None
    assert np.allclose(report["top"] + report["bottom"], [truth[-1], truth[-2], 0, 0, 0], atol=1e-9)
    assert report["trace"] == pytest.approx(truth.sum())


def test_an_estimated_trace_is_seeded_and_its_error_bar_holds(monkeypatch):
    monkeypatch.setattr(planner, "cheapest", lambda *_: set())
    problem, expected = reference(FIXTURES / "reference/graph-shared-k3")

    def estimate(seed):
        result = hesscli.spectrum(problem, top=0, route="products", probes=8, seed=seed)
        assert not result.diagonal.exact.all() and any(layer.trace_error for layer in result.layers)
        return result.curvature.trace, result.curvature.trace_error

    estimates, errors = np.array([estimate(seed) for seed in range(40)]).T
    assert estimate(0) == (estimates[0], errors[0]) and len(set(estimates)) == 40
    assert np.mean(np.abs(estimates - expected["diagonal"].sum()) <= errors) >= 0.85
    assert np.median(errors) < 4 * estimates.std()


def test_an_error_bar_of_four_samples_holds_the_mean_95_times_in_100():
    samples = np.random.default_rng(0).normal(size=(4, 200_000))
    assert np.mean(np.abs(samples.mean(0)) <= error_bar(samples)) == pytest.approx(0.95, abs=0.002)


def test_the_estimated_density_has_the_moments_and_shares_of_the_true_one():
    problem = random_problem((12, 20, 4))
    exact, estimated = (
        hesscli.spectrum(problem, top=0, density=True, route=route, probes=12).density
        for route in ("matrix", "products")
    )
    assert exact.exact and not estimated.exact
    edges = np.array([-10, -0.03, 0.03, 0.3, 10])
    (truth, _), (shares, errors) = exact.shares(edges), estimated.shares(edges)
    assert (np.abs(shares - truth) <= errors + 0.02).all()
    second = [(density.weights * density.nodes**2).sum(1).mean() for density in (estimated, exact)]
    assert second[0] == pytest.approx(second[1], rel=0.25)


def test_the_loss_follows_its_parabola_near_the_weights():
    profile = hesscli.spectrum(random_problem((4, 2), final="linear", loss="mse"), figures=True).profile
    assert relative_error(profile.losses, profile.parabola) < 1e-13 and np.ptp(profile.losses) > 0.1


def test_the_same_command_twice_gives_the_same_numbers(model):
    first, second = (run_json("spectrum", model, "--route", "products", "--density") for _ in range(2))
    assert first.pop("timings").keys() == second.pop("timings").keys() and first == second
    assert first["stable_step"] == pytest.approx(2 / first["top"][0])
    assert sum(layer["share"] for layer in first["layers"]) == pytest.approx(1)


def test_a_search_cut_short_says_so(model):
    words = ("spectrum", model, "--products", 8)
    report = run_json(*words)
    assert not report["converged"] and report["top_residuals"][-1] > 1e-6
    assert "has not converged" in run(*words).stdout


def test_a_search_that_fails_gives_way_to_the_matrix(monkeypatch):
    monkeypatch.setattr(planner, "choose_route", lambda *_: "products, then matrix")
    result = hesscli.spectrum(random_problem())
    assert result.products and result.route == "matrix" and result.converged


def test_counts_default_and_are_cut_to_the_size(model, tmp_path):
    def counts(*words):
        report = run_json("spectrum", *words)
        return len(report["top"]), len(report["bottom"])

    assert [counts(model), counts(model, "--top", 2), counts(model, "--bottom", 2)] == [
        (5, 1),
        (2, 0),
        (0, 2),
    ]
    assert counts(saved(even_saddle(), tmp_path / "two.h5"), "--top", 9, "--bottom", 9) == (2, 2)
    assert run("spectrum", model, "--top", 0, "--route", "products").exit_code == 0


def test_checkpoints_give_a_row_each(tmp_path):
    paths = [saved(random_problem(seed=seed), tmp_path / f"epoch-{seed}.h5") for seed in (2, 0, 3, 1)]
    report = run_json("spectrum", *paths, "--top", 1)
    assert [row["top"] for row in report["checkpoints"]] == [
        run_json("spectrum", p, "--top", 1)["top"] for p in paths
    ]
    assert report["path"] == str(paths[-1])
    assert run("spectrum", *paths, "--html", tmp_path / "page.html").exit_code == 0
    assert "Sharpness over the checkpoints" in (tmp_path / "page.html").read_text()


def test_saved_eigenvectors_are_eigenvectors(model, tmp_path):
    for name in ("pairs.h5", "pairs.npy"):
        run_json("spectrum", model, "--route", "products", "--save", tmp_path / name)
    with h5py.File(tmp_path / "pairs.h5") as file:
        vectors, values = file["eigenvectors"][:], file["eigenvalues"][:]
    assert (np.load(tmp_path / "pairs.npy") == vectors).all() and vectors.shape == (6, 51)
    assert (
        np.abs(vectors @ exact_hessian(hesscli.load(model).objective()) - values[:, None] * vectors).max()
        < 1e-7
    )


@pytest.mark.parametrize(
    "words",
    [("--top", -1), ("--probes", 1), ("--products", 0), ("--save", "pairs.txt"), ("--save", "model.h5")],
)
def test_bad_options_are_one_line(model, words, monkeypatch):
    monkeypatch.chdir(model.parent)
    result = run("spectrum", "model.h5", *words)
    assert result.exit_code == 2 and result.stderr.count("\n") == 1


@pytest.mark.parametrize("arguments", [{"top": 1.5}, {"matrix": "fisher"}, {"route": 1}, {"scheduler": 8786}])
def test_bad_arguments_are_input_errors(arguments):
    with pytest.raises(hesscli.InputError):
        hesscli.spectrum(even_saddle(), **arguments)


def test_what_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(planner, "fits_in_memory", lambda _: False)
    for route in ("matrix", "products"):
        with pytest.raises(hesscli.LimitError, match="fit in memory"):
            hesscli.spectrum(even_saddle(), route=route)


def test_operators_serve_scipy():
    problem, expected = reference(FIXTURES / "reference/dense-iris-k3")
    hessian, outer = hesscli.hessian_operator(problem), hesscli.gauss_newton_operator(problem)
    probes, products = expected["probes"], expected["products"]
    assert relative_error(hessian @ probes.T, products.T) < 1e-12
    assert relative_error(hessian.T @ (1j * probes[0]), 1j * products[0]) < 1e-12
    assert (
        relative_error(eigsh(hessian, 3, which="LA", v0=probes[0])[0], expected["eigenvalues"][-3:]) < 1e-10
    )
    assert relative_error(outer @ np.eye(67, dtype=int), GaussNewton(problem.objective()).dense()) < 1e-13
