"""A loaded problem at other weights, over other layers, and in another process."""

import pickle

import numpy as np
import pytest

import hesscli
from tests.cli.models import write_model

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(40, 3)), RNG.normal(size=(40, 2))
SAVED, OTHER = RNG.normal(size=(2, 26)) / 2


def model_at(path, flat):
    first, bias, second, offset = np.split(flat, [12, 16, 24])
    layers = [(first.reshape(3, 4), bias, "tanh"), (second.reshape(4, 2), offset, "linear")]
    return write_model(path, layers, X, Y, names=["hidden", "out"])


@pytest.fixture
def problem(tmp_path):
    return hesscli.load(model_at(tmp_path / "saved.h5", SAVED))


@pytest.mark.parametrize(
    "numbers",
    [
        lambda model: hesscli.info(model).setting.loss,
        lambda model: hesscli.exact(model).hessian,
        lambda model: hesscli.exact(model, layers="hidden").hessian,
        lambda model: hesscli.spectrum(model).top.values,
        lambda model: hesscli.approx(model).diagonal,
        lambda model: hesscli.check(model).models[0].setting.gradient_norm,
        lambda model: hesscli.posterior(model, sweeps=5).variance,
        lambda model: hesscli.gauss_newton_operator(model) @ SAVED,
    ],
)
def test_at_other_weights_it_is_the_model_saved_with_them(problem, numbers, tmp_path):
    before = numbers(problem)  # which fills its caches
    np.testing.assert_array_equal(numbers(problem.at(OTHER)), numbers(model_at(tmp_path / "other.h5", OTHER)))
    np.testing.assert_array_equal(numbers(problem), before)


def test_pack_and_posterior_write_the_other_weights(problem, tmp_path):
    hesscli.pack(problem.at(OTHER), output=tmp_path / "packed.h5")
    hesscli.posterior(problem.at(OTHER), sweeps=5, save=tmp_path / "posterior.h5")
    for name in ("packed.h5", "posterior.h5"):
        np.testing.assert_array_equal(hesscli.load(tmp_path / name).weights, OTHER)
    with pytest.raises(hesscli.InputError, match="is an input"):
        hesscli.pack(problem.at(OTHER), output=problem.path, force=True)


def test_the_weights_are_copies_of_the_chosen_layers(problem):
    given = OTHER[16:].copy()
    moved = hesscli.load(problem, layers="out").at(given)
    given[:] = moved.weights[:] = 0
    np.testing.assert_array_equal(hesscli.load(moved, layers="*").weights, np.r_[SAVED[:16], OTHER[16:]])
    np.testing.assert_array_equal(moved.objective().network.weights, OTHER[16:])


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        (OTHER[1:], r"of shape \(26,\)"),
        (OTHER[None], r"\(1, 26\)"),
        (OTHER * 1j, "complex"),
        ([OTHER[:3], OTHER[3:]], "flat"),
        (np.where(np.arange(26) == 13, np.nan, OTHER), r"hidden/bias\[1\] is not finite"),
    ],
)
def test_unusable_weights_are_refused(problem, weights, words):
    with pytest.raises(hesscli.InputError, match=words):
        problem.at(weights)


def test_layers_and_reduction_apply_to_a_loaded_problem(problem):
    whole = hesscli.exact(problem).hessian
    np.testing.assert_allclose(hesscli.exact(problem, layers="out").hessian, whole[16:, 16:], atol=1e-14)
    np.testing.assert_allclose(hesscli.exact(problem, reduction="sum").hessian, len(X) * whole, atol=1e-12)


def test_it_pickles_without_its_caches(problem):
    size, hessian = len(pickle.dumps(problem)), hesscli.exact(problem).hessian
    assert len(pickle.dumps(problem)) < 1.2 * size
    np.testing.assert_array_equal(hesscli.exact(pickle.loads(pickle.dumps(problem))).hessian, hessian)


def test_its_repr_is_short(problem):
    assert repr(problem) == f"<Problem {problem.path}: 26 weights, 40 rows>"


def test_factor_takes_rows_and_no_problem(problem):
    for given in (problem, None):
        with pytest.raises(hesscli.InputError, match="a table's path or an array of rows, not"):
            hesscli.factor(given)
