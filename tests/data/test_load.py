"""`load` itself: the loss, the layers, made-up rows, what is missing, and options that do not apply."""

import shlex
from dataclasses import replace

import numpy as np
import pytest

from hesscli.api.load import as_problem, load
from hesscli.engine.evaluation import evaluate
from hesscli.engine.exact import exact_hessian
from hesscli.errors import InputError
from hesscli.loaders.native import write_native
from hesscli.network.loss_choice import GAUSSIANS, NAMES
from hesscli.network.records import Layer, Penalty
from tests.commands import run, run_json
from tests.small_models import (
    BINARY,
    CATEGORICAL,
    labelled_rows,
    loss_of,
    preceded_by,
    refusal,
    stack,
    token_model,
    two_heads,
)

X, Y = labelled_rows()


def test_a_named_loss_replaces_every_outputs_and_keeps_the_penalties():
    model = two_heads()
    kind, size = model.layers
    model = replace(model, layers=(kind, replace(size, penalties={"kernel": Penalty(l2=0.1)})))
    data = {"left": X[:, :2], "right": X[:, 1:], "kind": Y, "size": X[:, :2]}
    odds = np.exp(X[:, :2] @ kind.weights["kernel"])
    expected = (
        np.abs(odds / odds.sum(1, keepdims=True) - np.eye(3)[Y]).mean()
        + np.abs(X[:, 1:] @ size.weights["kernel"] - X[:, :2]).mean()
        + 0.1 * np.square(size.weights["kernel"]).sum()
    )
    assert loss_of(model, data=data, loss="MeanAbsoluteError") == pytest.approx(expected)


def test_a_named_cross_entropy_takes_a_linear_output_as_logits():
    assert loss_of(stack(final="linear", loss="mse"), data=(X, Y), loss=CATEGORICAL) == loss_of(
        stack(), data=(X, Y)
    )


def test_layers_choose_a_block_of_the_whole_hessian():
    model = stack((4, 3, 2, 3))
    whole = exact_hessian(load(model, data=(X, Y)).objective())
    for patterns in ("dense_*", "dense_2,dense_1", ["dense_[12]"]):
        problem = load(model, data=(X, Y), layers=patterns)
        assert problem.selected == ("dense_1", "dense_2")
        np.testing.assert_allclose(exact_hessian(problem.objective()), whole[15:, 15:], atol=1e-14)
    assert "those are: dense, dense_1, dense_2" in refusal(model, data=(X, Y), layers="dense,conv*")


@pytest.mark.parametrize("loss", NAMES)
@pytest.mark.parametrize("final", ["softmax", "sigmoid", "softplus"])
def test_made_up_targets_suit_every_loss(loss, final):
    if (loss, final) == ("BCELoss", "softplus"):  # as in torch, it has no value above 1
        with pytest.raises(ValueError, match="not finite"):
            loss_of(stack((4, 5, 3), final, loss), synthetic=40)
        return
    model = stack((4, 5, 2) if loss in GAUSSIANS else (4, 5, 3), final, loss)
    data = load(model, synthetic=40).data
    assert loss_of(model, data=(data.inputs[0], data.targets[0])) == loss_of(model, synthetic=40)


def test_made_up_rows_are_seeded_and_valid_token_ids():
    first, again, other = (load(token_model(), synthetic=50, seed=seed).data for seed in (None, 0, 1))
    assert first.source == "synthetic"
    assert set(first.inputs[0].ravel()) == set(range(7))
    np.testing.assert_array_equal(first.inputs[0], again.inputs[0])
    assert not np.array_equal(first.inputs[0], other.inputs[0])


def test_made_up_rows_have_a_size_that_the_model_accepts():
    pools = [Layer("wide", "MaxPooling1D", {"pool_size": 20}), Layer("all", "GlobalAveragePooling1D")]
    assert load(preceded_by(stack(), (None, 4), *pools), synthetic=2).data.inputs[0].shape == (2, 32, 4)


def test_info_needs_neither_data_nor_a_loss(tmp_path):
    write_native(tmp_path / "open.h5", token_model())
    write_native(tmp_path / "no-loss.h5", stack(loss=None))
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    facts = run_json("info", tmp_path / "open.h5")
    assert (facts["weights"], facts["samples"], facts["loss"]) == (28 + 43, None, None)
    facts = run_json("info", tmp_path / "no-loss.h5", "--data", tmp_path / "data.npz")
    assert (facts["samples"], facts["loss"]) == (30, None)


def test_the_command_to_paste_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_native(tmp_path / "my model.h5", stack(loss=None))
    np.savez("DATA.npz", x=X, y=Y)
    result = run("exact", "my model.h5", "--layers", "dense_*")
    assert result.exit_code == 2
    assert "x of shape (rows, 4), y of shape (rows, 3) or labels (rows,)" in result.stderr
    assert run_json(*shlex.split(result.stderr.splitlines()[-1])[1:])["weights"] == 18


def test_a_stored_loss_that_was_refused_is_the_reason_given():
    model = replace(stack(loss=None), loss_refusal="the loss 'focal' is the user's own")
    assert "'focal'" in refusal(model, data=(X, Y))
    assert loss_of(model, data=(X, Y), loss=CATEGORICAL) == loss_of(stack(), data=(X, Y))


@pytest.mark.parametrize(
    ("final", "options", "loss"),
    [
        ("softmax", {}, CATEGORICAL),
        ("sigmoid", {}, BINARY),
        ("tanh", {"reduction": "sum"}, "mse"),
        ("linear", {"data": (X, Y)}, CATEGORICAL),
        ("sigmoid", {"data": (X, X[:, :3])}, "mse"),
    ],
)
def test_the_fallback_loss_suits_the_output_and_its_targets(final, options, loss):
    problem = as_problem(stack(final=final, loss=None), options, fall_back=True)
    setting = problem.setting(evaluate(problem.objective()))
    assert (setting.loss_source, setting.losses[0].name) == ("fallback", loss)
    assert setting.losses[0].reduction == options.get("reduction", "mean")
    assert setting.data_source == ("file" if "data" in options else "synthetic")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"synthetic": 5, "data": (X, Y)}, "`data` does not apply to `synthetic`"),
        ({"synthetic": 5, "rows": 2}, "`rows` does not apply"),
        ({"target": "species"}, "`target` does not apply without data"),
        ({"data": (X, Y), "drop": "id"}, "`drop` does not apply to arrays"),
        ({"data": (X, Y), "header": False}, "`header=False` does not apply to arrays"),
        ({"data": (X, Y), "split": "train"}, "has no split 'train'"),
        ({"data": (X, Y), "reshape": "2,2"}, "`reshape='2,2'` does not apply"),
        ({"data": (X, Y), "standardize": True, "scale": 2}, "`scale` does not apply"),
        ({"activations": "tanh"}, "`activations` is for plain weight files"),
        ({"architecture": "model.json"}, "`architecture` does not apply"),
        ({"synthetic": 0}, "`synthetic` takes whole numbers from 1"),
        ({"synthetic": 2.5}, "`synthetic` takes whole numbers"),
        ({"synthetic": 10**13}, "MiB"),
        ({"seed": -1}, "`seed` takes whole numbers from 0"),
        ({"scale": "1/0"}, "`scale` takes a factor"),
        ({"reduction": "max"}, "`reduction` takes 'mean' or 'sum'"),
        ({"loss": "dice"}, "'dice' is not one of"),
        ({"layers": {"a": 1}.get}, "`layers` takes a name"),
    ],
)
def test_an_option_that_cannot_apply_is_an_error(options, words):
    assert words in refusal(stack(), **options)


def test_a_frozen_model_has_a_loss_but_no_hessian():
    frozen = replace(stack(), layers=tuple(replace(layer, trainable=False) for layer in stack().layers))
    assert load(frozen, data=(X, Y)).evaluation().loss == loss_of(stack(), data=(X, Y))
    assert "no trainable weights" in refusal(frozen, data=(X, Y))


def test_a_loaded_problem_takes_a_seed_but_no_other_loss():
    problem = load(stack(), data=(X, Y))
    assert as_problem(problem, {"seed": 3, "layers": (), "standardize": False}).seed == 3
    with pytest.raises(InputError, match="already loaded"):
        as_problem(problem, {"loss": "mse"})
