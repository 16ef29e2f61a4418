"""Sample and class weights are found, checked, kept with their rows and packed."""

import h5py
import numpy as np
import pytest

import hesscli
from hesscli.network.records import Layer
from tests.commands import run
from tests.small_models import BINARY, labelled_rows, loss_of, preceded_by, refusal, stack, two_heads

X, _ = labelled_rows()
Y = np.arange(30) % 5 % 3  # 12, 12 and 6 rows
W = np.arange(30) / 10
BALANCED = np.array([30 / 36, 30 / 36, 30 / 18])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(path="rows.csv", **columns):
    np.savetxt(
        path, np.column_stack(list(columns.values())), "%.17g", ",", header=",".join(columns), comments=""
    )
    return path


def features():
    return dict(zip("abcd", X.T, strict=True))


def weights_of(model=None, **options):
    return {k: w.tolist() for k, w in hesscli.load(model or stack(), **options).data.sample_weights.items()}


def test_every_way_to_give_weights_means_the_weighted_mean():
    each = [loss_of(stack(), data=(X[[row]], Y[[row]])) for row in range(30)]
    np.savez("named.npz", x=X, y=Y, sample_weight=W[:, None])
    np.savez("other.npz", x=X, y=Y, w=W)
    np.savez("split.npz", x_train=X, y_train=Y, sample_weight=W, x_test=X[:4], y_test=Y[:4])
    np.save("w.npy", W)
    for options in (
        {"data": (X, Y, W)},
        {"data": (X, Y), "sample_weight": W.tolist()},
        {"data": (X, Y), "sample_weight": "w.npy"},
        {"data": (X, Y), "sample_weight": table("w.csv", w=W)},
        {"data": "named.npz"},
        {"data": "other.npz", "sample_weight": "w"},
        {"data": "split.npz", "split": "train"},
        {"data": table(w=W, **features(), y=Y), "target": "y", "sample_weight": "w"},
        {"data": table("named.csv", sample_weight=W, **features(), y=Y), "target": "y"},
    ):
        setting = hesscli.info(stack(), **options).setting
        assert setting.loss == pytest.approx(np.mean(W * each))
        assert any(note.startswith("Sample weights") for note in setting.notes)
    assert (
        weights_of(data="split.npz", split="test") == weights_of(data="named.npz", sample_weight="none") == {}
    )
    assert weights_of(data="named.csv", target="y", sample_weight="none") == {}


def test_weights_follow_their_rows_through_a_subsample():
    data = hesscli.load(stack(), data=(X, Y, X[:, 0]), class_weight="balanced", rows=7).data
    np.testing.assert_allclose(data.sample_weights[0], data.inputs[0][:, 0] * BALANCED[data.targets[0]])


def test_weights_by_step():
    model, steps = preceded_by(stack((2, 3)), (2, 2), Layer("same", "Identity")), np.c_[W, 1 - W / 3]
    labels = np.c_[Y, 2 - Y]
    assert weights_of(model, data=(X, labels, steps[..., None])) == {0: steps.tolist()}
    path = table(**features(), y1=Y, y2=2 - Y, w1=steps[:, 0], w2=steps[:, 1])
    assert weights_of(model, data=path, target="y*", sample_weight="w*") == {0: steps.tolist()}
    by_class = weights_of(model, data=(X, labels, W), class_weight=[1, 5, 2])[0]
    np.testing.assert_allclose(by_class, W[:, None] * np.array([1, 5, 2])[labels])
    assert "needs (rows,), or (rows, 2) by step" in refusal(model, data=(X, labels, X))


def test_several_outputs_are_paired_as_keras_pairs_them():
    model, x, y = two_heads(), {"left": X[:, :2], "right": X[:, 1:]}, {"kind": Y, "size": X[:, 2:]}
    both, second = {0: W.tolist(), 1: (2 * W).tolist()}, {1: W.tolist()}
    assert weights_of(model, data=(x, y, W)) == {0: W.tolist(), 1: W.tolist()}
    assert weights_of(model, data=([*x.values()], [*y.values()], [W, 2 * W])) == both
    assert weights_of(model, data=(x, y, {"size": W})) == weights_of(model, data=(x, y, [None, W])) == second
    assert weights_of(model, data=x | y | {"u": W, "v": 2 * W}, sample_weight="u,v") == both
    assert "names none of the outputs" in refusal(model, data=(x, y, {"sise": W}))
    assert "several outputs" in refusal(model, data=(x, y), class_weight="1,2,3")
    path = table(**features(), e=W, k=Y, s=W, t=W, w=W)
    options = {"data": path, "features": "1-5", "target": ["k", "s,t"], "sample_weight": ["none", "w"]}
    packed = hesscli.pack(model, output="packed.h5", **options).output
    assert weights_of(packed) == weights_of(packed, data=path) == second


@pytest.mark.parametrize(
    "y", [Y, np.eye(3)[Y], np.array(["a", "b", "c"])[Y]], ids=["labels", "one-hot", "names"]
)
def test_class_weights_go_by_label(y):
    assert weights_of(data=(X, y), class_weight="1,5,2") == {0: np.array([1, 5, 2])[Y].tolist()}
    assert weights_of(data=(X, y), class_weight={1: 5}) == {0: np.array([1, 5, 1])[Y].tolist()}
    np.testing.assert_allclose(weights_of(data=(X, y), class_weight="balanced")[0], BALANCED[Y])


def test_balanced_weights_count_the_classes_present_in_the_training_rows():
    some, single = Y > 0, stack((4, 1), "sigmoid", BINARY)
    assert set(weights_of(data=(X[some], Y[some]), class_weight="balanced")[0]) == {18 / 24, 18 / 12}
    assert set(weights_of(single, data=(X, some), class_weight="balanced")[0]) == {30 / 24, 30 / 36}
    splits = {"x_train": X, "y_train": Y, "x_test": X[:3], "y_test": Y[:3]}
    np.testing.assert_allclose(weights_of(data=splits, split="test", class_weight="balanced")[0], BALANCED)


def test_a_packed_file_keeps_the_weights_and_weighs_new_rows_alike():
    options = {"target": "y", "sample_weight": "w", "class_weight": "balanced", "output": "packed.h5"}
    packed = hesscli.pack(stack(), data=table(w=W, **features(), y=Y), **options).output
    with h5py.File(packed) as file:
        assert file.attrs["hesscli_format"] == 2
    for options in ({}, {"data": packed}):
        np.testing.assert_allclose(weights_of(packed, **options)[0], W * BALANCED[Y])
    new = table("new.csv", y=2 - Y, **features(), W=3 - W)
    np.testing.assert_allclose(weights_of(packed, data=new)[0], (3 - W) * BALANCED[2 - Y])
    bare = hesscli.load(packed, data=table("bare.csv", **features(), y=Y)).data
    np.testing.assert_allclose(bare.sample_weights[0], BALANCED[Y])
    assert "these have none" in " ".join(bare.notes)
    assert "weighted by class when they were packed" in refusal(packed, class_weight="1,2,3")
    assert "weights" not in " ".join(hesscli.load(packed, sample_weight="none").data.notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": (X, Y, W[:5])}, "has 30 rows, and 'sample_weight' in the data has 5"),
        ({"data": (X, Y, np.where(W > 1, np.nan, W))}, "entry [11] of 'sample_weight'"),
        ({"data": (X, Y, 0 * W)}, "every row that is used has weight 0"),
        ({"data": (X, Y), "sample_weight": "w"}, "'w' is not an array"),
        ({"data": (X, Y), "class_weight": "1,2"}, "gives 2 weights, and output 'dense_1' has 3 classes"),
        ({"data": (X, Y), "class_weight": "1,-2,3"}, "not negative"),
        ({"data": (X, Y), "class_weight": {3: 1}}, "names '3'"),
        ({"synthetic": 4, "class_weight": "balanced"}, "does not apply"),
    ],
)
def test_refusals_name_their_cause(options, message):
    assert message in refusal(stack(), **options)


def test_class_weights_need_classes():
    assert "needs class labels" in refusal(stack((4, 1), "linear", "mse"), data=(X, W), class_weight="1,2")


def test_a_negative_weight_gets_one_line():
    model = hesscli.pack(stack(), synthetic=1, output="model.h5").output
    result = run(
        "exact", model, "--data", table(**features(), y=Y, w=W - 1), "--target", "y", "--sample-weight", "w"
    )
    line = "hesscli: row 2, column 'w' of rows.csv holds -1, but a sample weight cannot be negative\n"
    assert (result.exit_code, result.stderr) == (2, line)
