"""The float32 search through the commands, and what the figures beside the eigenvalues may cost."""

import re

import numpy as np
import pytest

import hesscli
from hesscli.analysis import planner
from hesscli.analysis.traces import informative
from hesscli.engine import operators
from hesscli.engine.operators import GaussNewton, Hessian
from hesscli.network.records import Layer, Penalty
from tests.commands import run, run_json
from tests.loaders.saved_by_keras import REFERENCE
from tests.small_models import preceded_by, stack
from tests.spectrum.problems import problem_of, random_problem, reference, saved
from tests.spectrum.test_claims import ridge_saddle


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(planner, "NEGLIGIBLE_FLOPS", 0)
    monkeypatch.setattr(planner, "gains_from_float32", lambda _: True)
    monkeypatch.setattr(planner, "choose_route", lambda *_: "products")


@pytest.fixture
def products(monkeypatch):
    """The dtype of each product that is taken."""
    taken, product = [], operators.hessian_product

    def counted(objective, directions):
        taken.extend([objective.compute.dtype] * len(np.atleast_2d(directions)))
        return product(objective, directions)

    monkeypatch.setattr(operators, "hessian_product", counted)
    return taken


def convolutions(depth):
    """Normalised convolutions, which the engine folds together, with a penalty."""
    rng, layers = np.random.default_rng(0), []
    for index in range(depth):
        weights = {"kernel": rng.normal(size=(3, 2, 2)) / 2, "bias": rng.normal(size=2) / 3}
        layers.append(Layer(f"conv{index}", "Conv1D", {"padding": "same"}, weights))
        layers[-1].penalties["kernel"] = Penalty(l2=1e-3)
        names = ("gamma", "beta", "moving_mean", "moving_variance")
        layers.append(
            Layer(f"norm{index}", "BatchNormalization", {}, {name: rng.uniform(0.5, 1, 2) for name in names})
        )
        layers.append(Layer(f"tanh{index}", "Activation", {"activation": "tanh"}))
    model = preceded_by(stack((10, 1), "linear", "mse"), (5, 2), *layers, Layer("flat", "Flatten"))
    return hesscli.load(model, data=(rng.normal(size=(12, 5, 2)), rng.normal(size=(12, 1))))


@pytest.mark.parametrize("folder", REFERENCE, ids=lambda folder: folder.name)
def test_the_values_are_kerass(folder):
    problem, expected = reference(folder)
    found, truth = hesscli.spectrum(problem, top=3, bottom=1, eigenvalues_only=True), expected["eigenvalues"]
    assert found.converged
    errors = np.r_[found.top.values - truth[::-1][:3], found.bottom.values - truth[0]]
    assert np.abs(errors).max() <= 1e-8 * np.abs(truth).max()


def test_the_eigenvalues_alone_take_no_product_and_no_scales_beyond_the_search(products, monkeypatch):
    monkeypatch.delattr("hesscli.engine.objective.input_scales")
    report = hesscli.spectrum(random_problem((8, 20, 4)), top=5, eigenvalues_only=True).to_dict()
    assert products == [np.float32] * report["float32_products"] + [np.float64] * 5
    assert (report["precision"], report["products"]) == ("float32", len(products))
    assert (report["verdict"], report["trace"], report["layers"]) == ("not stationary", None, [])


@pytest.mark.parametrize("seed", range(4))
def test_every_printed_digit_is_true(seed, tmp_path):
    problem = random_problem((8, 20, 4), seed=seed)
    truth = np.linalg.eigvalsh(Hessian(problem.objective()).dense())[::-1]
    text = run("spectrum", saved(problem, tmp_path / "m.h5"), "--top", 12, "--eigenvalues-only").stdout
    rows = re.findall(r"Top +\d+ +(\d+\.(\d+)) .* yes", text)
    assert len(rows) == 12 and "in float32" in text and "Trace" not in text
    for (value, decimals), true in zip(rows, truth, strict=False):
        assert abs(float(value) - true) <= 1.5 * 10.0 ** -len(decimals)


def scaled_linear(size):
    x = np.random.default_rng(0).normal(size=(40, 12)) * size
    return problem_of([(np.zeros((12, 1)), None, "linear")], x, x[:, :1])


@pytest.mark.parametrize(
    "problem",
    [
        ridge_saddle(np.random.default_rng(0), 20, 3e4)[0],
        scaled_linear(1e25),
        scaled_linear(1e-25),
        scaled_linear(1e-21),
        random_problem((12, 3), final="linear", loss="mse"),
    ],
    ids=["raw column", "overflow", "underflow", "subnormal", "repeated"],
)
def test_float64_takes_over_unasked(problem):
    found, plain = (hesscli.spectrum(problem, precision=each).to_dict() for each in ("auto", "float64"))
    assert found["precision"] == "float64" and found["converged"] and not plain["float32_products"]
    assert all(found[key] == plain[key] for key in ("top", "bottom", "verdict", "trace"))


def test_saved_vectors_and_small_models_stay_in_float64_unless_asked(tmp_path, monkeypatch):
    problem = random_problem()
    assert hesscli.spectrum(problem, save=tmp_path / "v.h5", eigenvalues_only=True).top.residuals.max() < 1e-7
    monkeypatch.undo()
    found = [hesscli.spectrum(problem, route="products", precision=each) for each in ("auto", "float32")]
    assert [each.precision for each in found] == ["float64", "float32"]


def test_the_damping_of_a_formed_matrix_needs_no_other_eigenvalue(monkeypatch):
    monkeypatch.setattr(planner, "products_before_matrix", lambda *_: 200)
    monkeypatch.delattr("hesscli.analysis.approximations.dense_extremes")
    found = hesscli.approx(random_problem((8, 20, 4)))
    lowest = np.linalg.eigvalsh(found.matrices.hessian / np.outer(found.scales, found.scales))[0]
    low, high = found.definite_damping
    assert low <= -lowest <= high <= low * (1 + 1e-6)


def test_the_eigenvalues_alone_need_some():
    with pytest.raises(hesscli.InputError, match="nothing to find"):
        hesscli.spectrum(random_problem(), top=0, eigenvalues_only=True)


@pytest.mark.parametrize("kind", [Hessian, GaussNewton])
def test_quotients_from_tangents_are_those_of_the_matrix(kind):
    for problem in (convolutions(2), *(reference(folder)[0] for folder in REFERENCE[1::2])):
        operator, size = kind(problem.objective()), problem.layout.size
        spans = [*problem.layout.layer_spans().values(), slice(0, size)]
        matrix, vector = operator.dense(), np.random.default_rng(0).normal(size=size)
        expected = [vector[span] @ matrix[span, span] @ vector[span] for span in spans]
        assert operator.block_quotients(spans, vector) == pytest.approx(expected, rel=1e-9, abs=1e-12)


def test_many_layers_take_no_more_products_than_the_search(products, tmp_path, monkeypatch):
    problem = convolutions(7)
    matrix, path = Hessian(problem.objective()).dense(), saved(problem, tmp_path / "m.h5")
    searched = run_json("spectrum", path, "--eigenvalues-only")["products"]
    products.clear()
    found = hesscli.exact(path)
    assert found.curvature.converged and len(products) <= 2 * searched
    for layer, span in zip(found.layers, problem.layout.layer_spans().values(), strict=True):
        largest = np.linalg.eigvalsh(matrix[span, span])[-1]
        assert layer.largest <= largest * (1 + 1e-5) + 1e-9
        assert layer.is_estimate or layer.largest == pytest.approx(largest, rel=1e-4)
    assert 0 < np.isnan(found.blocks.norms).mean() < 1
    assert "? left out" in run("exact", path).stdout
    assert None not in [block["norm"] for block in run_json("exact", path, "--probes", 4)["blocks"]]


def test_the_exact_diagonal_takes_only_the_layers_that_it_can_afford(monkeypatch):
    problem = random_problem((6, 30, 30, 30, 3))
    hessian, spans = Hessian(problem.objective()), problem.layout.layer_spans().values()
    truth, taken = hessian.dense().diagonal(), set()
    for flops in np.geomspace(1e3, 1e8, 20):
        values, known = hessian.diagonal(flops)
        np.testing.assert_allclose(values[known], truth[known], atol=1e-14)
        taken.add(sum(known[span].all() * 2**place for place, span in enumerate(spans)))
    assert {0b0000, 0b1100, 0b1110, 0b1111} <= taken  # the first layers have the most after them
    monkeypatch.setattr(planner, "diagonal_flops", lambda _: 1e6)
    monkeypatch.setattr(planner, "cheapest", lambda *_: set())
    found = hesscli.spectrum(problem, probes=100)
    assert 0 < abs(found.curvature.trace - truth.sum()) < 2 * found.curvature.trace_error


def test_a_trace_within_its_error_bar_of_zero_is_left_out(monkeypatch, tmp_path):
    assert [informative(*each) for each in ((-0.7, 1.1), (-0.7, 0.5), (0.0, 0.0))] == [None, -0.7, 0.0]
    monkeypatch.setattr("hesscli.analysis.traces.error_bar", lambda samples: np.full(samples.shape[1:], 1e9))
    monkeypatch.setattr(planner, "cheapest", lambda *_: set())
    path = saved(convolutions(1), tmp_path / "m.h5")
    report = run_json("spectrum", path, "--top", 1)
    assert (report["trace"], report["trace_error"], report["layers"][0]["trace"]) == (
        None,
        pytest.approx(1e9),
        None,
    )
    assert re.search(
        "Trace +left out", run("spectrum", path, path, "--top", 1, "--html", tmp_path / "p.html").stdout
    )
