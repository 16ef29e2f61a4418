"""Rows from .npz, .npy and HDF5 files and from memory: how they are found, shaped, checked and scaled."""

import tracemalloc

import h5py
import numpy as np
import pytest

from hesscli.api.load import load, load_rows
from hesscli.network.records import Layer
from tests.commands import run
from tests.small_models import (
    cross_entropy_of_stack,
    image_model,
    labelled_rows,
    loss_of,
    preceded_by,
    refusal,
    stack,
    token_model,
    two_heads,
)

X, Y = labelled_rows()
EXPECTED = pytest.approx(cross_entropy_of_stack(stack(), X, Y), rel=1e-13)


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def test_every_container_gives_the_same_loss(tmp_path):
    np.savez(tmp_path / "plain.npz", x=X, y=Y)
    np.savez(tmp_path / "capitals.npz", X=np.asfortranarray(X), Y=Y.astype(">i2")[:, None])
    np.savez(tmp_path / "layers.npz", input=X, dense_1=Y)
    np.savez(tmp_path / "other.npz", data=X, labels=Y)
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", Y)
    for options in (
        {"data": (X, Y)},
        {"data": (X.tolist(), Y.tolist())},
        {"data": {"x": X, "y": Y}},
        {"data": tmp_path / "plain.npz"},
        {"data": tmp_path / "capitals.npz"},
        {"data": tmp_path / "layers.npz"},
        {"data": tmp_path / "other.npz", "features": "data", "target": "labels"},
        {"data": tmp_path / "x.npy", "target": tmp_path / "y.npy"},
        {"data": X, "target": tmp_path / "plain.npz"},
        {"data": write_hdf5(tmp_path / "root.h5", x=X, y=Y)},
        {"data": write_hdf5(tmp_path / "group.h5", **{"data/x": X, "data/y": Y})},
    ):
        assert loss_of(stack(), **options) == EXPECTED, options


def test_several_inputs_and_outputs_are_found_by_name():
    arrays = {"size": X[:, :2], "right": X[:, 1:], "kind": Y, "left": X[:, :2]}
    data = load(two_heads(), data=arrays).data
    assert [x.shape[1] for x in data.inputs] == [2, 3]
    assert [y.shape for y in data.targets] == [(30,), (30, 2)]
    assert "left and right" in refusal(two_heads(), data=(X, Y))


def test_a_split_is_chosen_and_standardised_by_the_training_rows():
    arrays = {"x_train": X[:20], "y_train": Y[:20], "x_test": X[20:], "y_test": Y[20:]}
    assert "`split='train'` or `split='test'`" in refusal(stack(), data=arrays)
    data = load(stack(), data=arrays, split="test", standardize=True).data
    np.testing.assert_allclose(data.inputs[0], (X[20:] - X[:20].mean(0)) / X[:20].std(0))
    np.testing.assert_array_equal(data.targets[0], Y[20:])


def test_rows_keep_their_type_and_are_not_copied():
    x = X.astype(np.float32)
    data = load(stack(), data=(x, Y)).data
    assert np.shares_memory(data.inputs[0], x)
    assert np.shares_memory(data.targets[0], Y)


def test_scaling_leaves_the_callers_array_alone():
    x = np.column_stack([X[:, :3], np.full(30, 0.1)])
    before = x.copy()
    standard = load(stack(), data=(x, Y), standardize=True).data.inputs[0]
    np.testing.assert_allclose(standard[:, :3], ((x - x.mean(0)) / x.std(0))[:, :3])
    assert not standard[:, 3].any()
    np.testing.assert_array_equal(load(stack(), data=(x, Y), scale="1/255").data.inputs[0], x / 255)
    np.testing.assert_array_equal(x, before)


def test_a_scale_that_was_meant_to_divide_is_questioned():
    pixels = np.arange(256, dtype=np.uint8).reshape(-1, 4)
    data = (pixels, np.arange(64) % 3)
    assert "`scale='1/255'`" in refusal(stack(), data=data, scale=255)
    assert load(stack(), data=data, scale="255/1").data.inputs[0].max() == pytest.approx(255**2)


def test_a_subsample_is_seeded_and_changes_nothing_else():
    whole = load(stack(), data=(X, Y), standardize=True).data
    some, again, other = (
        load(stack(), data=(X, Y), standardize=True, rows=7, seed=s).data for s in (1, 1, 2)
    )
    rows = [whole.inputs[0].tolist().index(row) for row in some.inputs[0].tolist()]
    assert len(set(rows)) == 7
    np.testing.assert_array_equal(some.targets[0], Y[rows])
    np.testing.assert_array_equal(some.inputs[0], again.inputs[0])
    assert not np.array_equal(some.inputs[0], other.inputs[0])
    assert "7 of the 30 rows" in some.notes[-1]


@pytest.mark.parametrize("options", [{"data": X, "target": "input"}, {"data": (X, X.copy())}])
def test_an_autoencoders_target_is_scaled_with_its_input(options):
    data = load(stack((4, 2, 4), "linear", "mse"), scale=0.1, **options).data
    np.testing.assert_allclose(data.targets[0], X / 10)


@pytest.mark.parametrize(("stored", "taken"), [((12,), (3, 4, 1)), ((3, 4), (3, 4, 1)), ((3, 4), (12,))])
def test_rows_are_reshaped_where_there_is_one_way(stored, taken):
    x = np.arange(60.0).reshape(5, 12)
    inputs = load(image_model(taken), data=(x.reshape(5, *stored), Y[:5])).data.inputs
    np.testing.assert_array_equal(inputs[0], x.reshape(5, *taken))


def test_flat_colour_images_need_their_order():
    images = np.arange(240.0).reshape(5, 4, 4, 3)
    planes = images.transpose(0, 3, 1, 2).reshape(5, -1)
    model = image_model((4, 4, 3))
    assert "`reshape='4,4,3'` or `reshape='3,4,4'`" in refusal(model, data=(planes, Y[:5]))
    for flat, order in ((planes, "3,4,4"), (images.reshape(5, -1), "4,4,3")):
        np.testing.assert_array_equal(load(model, data=(flat, Y[:5]), reshape=order).data.inputs[0], images)


def test_open_sizes_come_from_the_data_and_token_ids_are_checked():
    ids = np.arange(15).reshape(3, 5) % 7
    assert load(token_model(), data=(ids, Y[:3])).network.inputs[0].shape == (5,)
    for bad in (7, -1, 1.5):
        message = refusal(token_model(), data=(np.where(ids == 6, bad, ids), Y[:3]))
        assert f"[1, 1] of 'x' in the data holds {bad}, which is not a token id from 0 to 6" in message
    assert "token ids" in refusal(token_model(), data=(ids, Y[:3]), standardize=True)


def test_ids_in_some_columns_are_made_up_checked_and_never_scaled():
    ids = Layer("ids", "Cropping1D", {"cropping": [1, 0]})
    table = Layer("embedding", "Embedding", weights={"embeddings": np.eye(7, 2)})
    model = preceded_by(stack(), (2, 2), ids, table, Layer("flatten", "Flatten"))
    x = load(model, synthetic=30).data.inputs[0]
    assert set(x[:, 1].flat) == set(range(7))
    assert (x[:, 0] % 1).all()
    for options in ({"standardize": True}, {"scale": 0.01}):
        scaled = load(model, data=(x, Y), **options).data.inputs[0]
        np.testing.assert_array_equal(scaled[:, 1], x[:, 1])
        assert (scaled[:, 0] != x[:, 0]).all()
    x[3, 1, 1] = 0.5
    assert "[3, 1, 1] of 'x' in the data holds 0.5, which is not a token id" in refusal(model, data=(x, Y))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ((np.where(X[4, 2] == X, np.nan, X), Y), "entry [4, 2] of 'x' in the data holds nan"),
        ((X, np.where(np.arange(30) == 9, np.inf, Y)), "entry [9] of 'y' in the data holds inf"),
        ((X, Y[:-1]), "has 30 rows, and 'y' in the data has 29"),
        ((X[:, :3], Y), "shape (30, 3), and input 'input' takes (rows, 4)"),
        ((X[:, :1], Y), "shape (30, 1), and input 'input' takes (rows, 4)"),
        ((X, X[:, :2]), "shape (30, 2), and output 'dense_1' needs (rows, 3)"),
        ((X[:0], Y[:0]), "holds no rows"),
        ((X * 1j, Y), "not real numbers"),
        (([[1, 2], [3]], Y), "is not an array"),
        ((np.ma.masked_less(X, 1), Y), "masked"),
        ({"features": X}, "needs the inputs as x, and holds: features"),
        (X, "no targets"),
        ("a\0.npy", "NUL"),
    ],
)
def test_bad_rows_are_refused_by_name(data, words):
    assert words in refusal(stack(), data=data)


def test_a_pickled_array_is_refused_and_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    np.savez(tmp_path / "weights.npz", W1=np.ones((4, 3)), b1=np.ones(3))
    np.savez(tmp_path / "data.npz", x=X, y=np.array([Trap()] * 30))
    np.savez(tmp_path / "trap.npz", W1=np.array([Trap()]))
    flags = ["--activations", "softmax", "--loss", "mse"]
    for words in ([tmp_path / "weights.npz", "--data", tmp_path / "data.npz"], [tmp_path / "trap.npz"]):
        result = run("info", *words, *flags)
        assert result.exit_code == 2
        assert "pickled array" in result.stderr
    assert not (tmp_path / "sprung").exists()


def test_memory_beyond_the_rows_does_not_grow_with_them():
    def peak(count):
        data = np.ones((count, 4), np.float32), np.arange(count, dtype=np.float32) % 3
        tracemalloc.start()
        load(stack(), data=data)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak(1_000_000) < peak(100_000) + 100_000


def test_rows_load_without_a_model():
    data = load_rows(X.reshape(30, 2, 2), standardize=True)
    np.testing.assert_allclose(data.inputs[0], (X - X.mean(0)) / X.std(0))


def test_arrays_that_are_not_used_are_named():
    problem = load(stack(), data={"x": X, "y": Y, "sizes": Y})
    assert problem.setting().notes == ("Arrays not used: sizes.",)
