import h5py
import numpy as np
import pytest
from scipy.linalg import block_diag

import hesscli
from hesscli.analysis import planner
from hesscli.engine.diagonal_approximation import approximate_diagonal
from hesscli.linalg.inverses import sequential_inverse
from tests.commands import run, run_json
from tests.loaders.saved_by_keras import FIXTURES, REFERENCE
from tests.networks import relative_error
from tests.spectrum.problems import even_saddle, least_squares, problem_of, random_problem, reference, saved

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("final", "loss"), [("linear", "mse"), ("sigmoid", "binary_crossentropy"), ("tanh", "huber")]
)
def test_the_diagonal_is_exact_for_one_hidden_layer_and_a_diagonal_loss(final, loss):
    assert hesscli.approx(random_problem(final=final, loss=loss)).errors["diagonal_entries"].value < 1e-14


def test_the_diagonal_is_exact_just_under_a_softmax():
    assert hesscli.approx(random_problem((4, 3), loss="mse")).errors["diagonal_entries"].value < 1e-14


def test_the_diagonal_is_bishops_for_a_softmax_network():
    problem = random_problem()
    (u, a), (w, b) = ((layer.weights["kernel"], layer.weights["bias"]) for layer in problem.model.layers)
    x, t = problem.data.inputs[0], problem.data.targets[0]
    z = np.tanh(x @ u + a)
    y = np.exp(z @ w + b) / np.exp(z @ w + b).sum(1, keepdims=True)
    outer = y * (1 - y)
    hidden = (1 - z**2) ** 2 * (outer @ w.T**2) - 2 * z * (1 - z**2) * ((y - t) @ w.T)
    expected = np.r_[(x.T**2 @ hidden).ravel(), hidden.sum(0), (z.T**2 @ outer).ravel(), outer.sum(0)] / len(
        x
    )
    assert relative_error(approximate_diagonal(problem.objective()), expected) < 1e-13
    assert hesscli.approx(problem).errors["diagonal_entries"].value > 0.01


def test_blocks_of_updates_equal_one_at_a_time():
    vectors, signs = RNG.normal(size=(300, 6)), np.where(np.arange(300) % 50 == 49, -1.0, 1.0)
    inverse = np.eye(6) / 0.1
    for b, sign in zip(vectors, signs, strict=True):
        inverse -= np.outer(inverse @ b, inverse @ b) / (sign + b @ inverse @ b)
    assert relative_error(sequential_inverse(np.full(6, 0.1), [(vectors, signs)]), inverse) < 1e-10


@pytest.mark.parametrize("folder", REFERENCE, ids=lambda folder: folder.name)
def test_every_kind_of_layer(folder):
    problem, expected = reference(folder)
    result = hesscli.approx(problem, alpha=0.01, prune=1)
    matrices = result.matrices
    assert matrices.inverse_method == "sequential"
    assert (
        relative_error(
            matrices.inverse, np.linalg.inv(matrices.outer_product + 0.01 * np.diag(result.scales**2))
        )
        < 1e-10
    )
    assert relative_error(result.exact_diagonal, expected["diagonal"]) < 1e-8
    assert result.errors["diagonal_entries"].value < 0.8


def test_everything_is_exact_for_a_linear_model_at_its_minimum():
    x = RNG.normal(size=(50, 4)) @ RNG.normal(size=(4, 4))
    result = hesscli.approx(least_squares(x, RNG.normal(size=(50, 2))), alpha=1e-8, prune=10)
    assert result.errors["outer_product"].value < 1e-14 and result.errors["inverse"].value < 1e-5
    for pruning in (result.damage, result.surgeon):
        saliencies = [removal.saliency for removal in pruning.cheapest]
        assert saliencies == sorted(pruning.saliencies)
        assert [removal.actual for removal in pruning.cheapest] == pytest.approx(saliencies, rel=1e-4)
    assert (result.surgeon.saliencies <= result.damage.saliencies).all()


def test_the_verdict_names_the_close_approximation(tmp_path):
    linear, deep = random_problem((4, 2), final="linear", loss="mse"), random_problem()
    assert "The Gauss-Newton matrix is close" in run("approx", saved(linear, tmp_path / "a.h5")).stdout
    assert "No approximation is close" in run("approx", saved(deep, tmp_path / "b.h5")).stdout


def test_the_slope_explains_the_change_away_from_a_minimum():
    result = hesscli.approx(random_problem((4, 2), final="linear", loss="mse"))
    for removal in result.damage.cheapest:
        assert removal.actual == pytest.approx(removal.with_slope) != pytest.approx(removal.saliency)


def test_singular_and_zero_curvature_divide_by_nothing(tmp_path):
    x = np.c_[np.ones(9), np.arange(9), np.arange(9)]
    layers = [(np.ones((3, 1)), np.ones(1), "linear")]
    assert hesscli.approx(problem_of(layers, x, x[:, :1])).matrices.inverse_residual < 1e-6
    for problem in (problem_of(layers, x, x[:, :1], "mae"), even_saddle()):
        path = saved(problem, tmp_path / "model.h5")
        assert run("approx", path).exit_code == 0
    assert run_json("approx", path, "--alpha", 2)["errors"]["inverse"]["value"] is None


def test_a_large_model_gets_estimates_and_no_inverse(monkeypatch, tmp_path):
    problem = random_problem((8, 12, 4))
    truth = hesscli.approx(problem).errors
    monkeypatch.setattr(planner, "fits_in_memory", lambda _: False)
    result = hesscli.approx(problem)
    assert result.surgeon is None and "inverse" not in result.errors
    for name in ("diagonal", "exact_diagonal", "outer_product", "kronecker", "kronecker_to_outer_product"):
        assert abs(result.errors[name].value - truth[name].value) <= 1.5 * result.errors[name].error_bar < 0.1
    shared = saved(reference(FIXTURES / "reference/conv-1d-k3")[0], tmp_path / "conv.h5")
    assert "left out" in " ".join(run("approx", shared).stdout.split())


def test_the_kronecker_error_is_that_of_the_blocks_between_layers_in_a_linear_network():
    result = hesscli.approx(random_problem(hidden="linear", final="linear", loss="mse"))
    outer, hessian = result.matrices.outer_product, result.matrices.hessian
    blocks = block_diag(outer[:30, :30], outer[30:, 30:])
    for name, truth in (("kronecker", hessian), ("kronecker_to_outer_product", outer)):
        assert result.errors[name].value == pytest.approx(
            np.linalg.norm(blocks - truth) / np.linalg.norm(truth)
        )


@pytest.mark.parametrize("column", [1, 1e5])
def test_the_damping_just_makes_the_hessian_definite(column, monkeypatch):
    first, last = RNG.normal(size=(3, 4)) / [[column], [1], [1]], RNG.normal(size=(4, 1))
    x, y = RNG.normal(size=(30, 3)) * [column, 1, 1], RNG.normal(size=(30, 1))
    problem = problem_of([(first, None, "tanh"), (last, None, "linear")], x, y)
    result = hesscli.approx(problem)
    lowest = np.linalg.eigvalsh(result.matrices.hessian / np.outer(result.scales, result.scales))[0]
    assert result.definite_damping == pytest.approx((-lowest, -lowest)) and lowest < 0
    assert hesscli.approx(least_squares(x, y)).definite_damping == (0, 0)
    monkeypatch.setattr(planner, "INVERSES", planner.MatrixWork(np.inf, 8))
    searched = hesscli.approx(problem)
    assert searched.matrices is None and searched.definite_damping == pytest.approx((-lowest, -lowest))


def test_weights_that_are_cheap_alone_are_also_removed_together():
    x = RNG.normal(size=(50, 1)) + 0.01 * RNG.normal(size=(50, 2))
    y = x.sum(1, keepdims=True)
    result = hesscli.approx(problem_of([(np.ones((2, 1)), None, "linear")], x, y), alpha=1e-9, prune=2)
    assert max(removal.actual for removal in result.surgeon.cheapest) < 1e-3
    assert [result.surgeon.together, result.damage.together] == pytest.approx([np.mean(y**2)] * 2)


def test_too_many_updates_give_way_to_a_direct_inverse(monkeypatch):
    sequential = hesscli.approx(random_problem()).matrices
    monkeypatch.setattr(planner, "affords_sequential_inverse", lambda _: False)
    direct = hesscli.approx(random_problem()).matrices
    assert direct.inverse_method == "direct" and relative_error(direct.inverse, sequential.inverse) < 1e-7


@pytest.mark.parametrize("alpha", [0, -1, np.nan, np.inf, "1", 1e-300])
def test_a_useless_alpha_is_refused(alpha):
    with pytest.raises(hesscli.InputError, match="`alpha`"):
        hesscli.approx(random_problem(), alpha=alpha)


def test_the_command_saves_and_draws(tmp_path):
    model = saved(random_problem(), tmp_path / "model.h5")
    report = run_json(
        "approx", model, "--prune", 3, "--save", tmp_path / "all.h5", "--html", tmp_path / "page.html"
    )
    with h5py.File(tmp_path / "all.h5") as file:
        assert report["brain_surgeon"][0]["saliency"] == file["brain_surgeon"][:].min()
    assert len(report["brain_damage"]) == 3
    assert "Gauss-Newton against the exact values" in (tmp_path / "page.html").read_text()
