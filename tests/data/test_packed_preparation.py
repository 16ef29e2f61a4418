"""New rows for a packed model are prepared as the packed ones were, or refused."""

from itertools import permutations

import h5py
import numpy as np
import pytest

import hesscli
from hesscli.errors import InputError
from hesscli.loaders.data.following import positions_of
from tests.small_models import image_model, labelled_rows, preceded_by, refusal, stack

X, Y = labelled_rows()
X = X * [1, 10, 100, 0.1] + [50, 0, 900, 0]
STANDARD = (X - X.mean(0)) / X.std(0)
NAMES = ["sepal_length", "sepal_width", "petal_length", "petal_width", "kind"]
CELLS = np.c_[X, Y]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(cells, names=(), path="new.csv"):
    np.savetxt(path, cells, "%.17g", ",", header=",".join(names), comments="")
    return path


def packed(model=None, output="packed.h5", **options):
    options = options or {"data": table(CELLS, NAMES, "train.csv"), "target": "kind", "standardize": True}
    return hesscli.pack(model or stack(), output=output, **options).output


def assert_read_as(x, model, y=Y, **options):
    data = hesscli.load(model, **options).data
    np.testing.assert_allclose(data.inputs[0], x, atol=1e-12)
    np.testing.assert_allclose(data.targets[0], y, atol=1e-12)


def predicted_from(model, rows, **options):
    return hesscli.load(model, **options).read_inputs(rows)[0]


class Frame:
    """What hesscli uses of a pandas data frame."""

    def __init__(self, cells, columns):
        self.cells, self.columns = cells, columns

    def __array__(self, dtype=None, copy=None):
        return self.cells


@pytest.mark.parametrize("joint", [" ", ".", "-", ""])
def test_a_reworded_header_keeps_the_scaling_in_any_order(joint):
    model, names = packed(), np.array([name.title().replace("_", joint) for name in NAMES])
    for order in map(list, list(permutations(range(5)))[::17]):
        path = table(CELLS[:9, order], names[order])
        assert_read_as(STANDARD[:9], model, Y[:9], data=path)
        assert_read_as(STANDARD[:9], model, Y[:9], data=path, standardize=True)
        np.testing.assert_allclose(predicted_from(model, path), STANDARD[:9])


def test_names_are_matched_only_where_one_pairing_is_possible():
    assert positions_of(["a_b", "ab"], ["ab", "A B"]) == [1, 0]
    assert positions_of(["a_b", "ab"], ["A B"]) == [None, None]
    assert positions_of(["a_b"], ["A B", "a.b"]) == [None]
    assert positions_of(["x1.1", "lag_-1", "w (cm)"], ["x11", "lag_1", "w_cm"]) == [None, None, 2]


def test_other_names_need_features_in_the_models_order():
    model, path = packed(), table(CELLS, [*"pqrs", "kind"])
    assert "`features`" in refusal(model, data=path)
    assert_read_as(STANDARD, model, data=path, features="p,q,r,s")
    with pytest.raises(InputError, match="lacks columns"):
        predicted_from(model, path)
    path = table(CELLS[:, ::-1], NAMES[::-1])
    assert "`features` moves 'sepal_length'" in refusal(model, data=path, features="2-5")
    assert "is an input of the model" in refusal(model, data=path, drop="sepal_width")


@pytest.mark.parametrize("names", [["extra", *NAMES], ()], ids=["header", "no header"])
def test_a_table_without_names_has_the_packed_layout(names):
    wide, order = np.c_[-X[:, 0], CELLS], [2, 0, 1, 3]
    options = {"features": "4,2,3,5", "target": 6, "standardize": True}
    model = packed(data=table(wide, names, "train.csv"), **options)
    assert_read_as(STANDARD[:, order], model, data=table(wide))
    assert_read_as(STANDARD[:, order], model, data=table(CELLS), target=5)
    for cells in (X, CELLS):  # the model's order or the table's; without the extra column or the target
        with pytest.raises(InputError, match="positions do not show"):
            predicted_from(model, table(cells))


def test_positions_are_not_taken_for_the_numbers_in_a_header():
    model = packed(data=table(CELLS, path="train.csv"), target=5, standardize=True)
    assert_read_as(STANDARD, model, data=table(CELLS, "01234"), header=True)


def test_columns_that_moved_without_their_names_are_noticed_by_their_size():
    model, moved = packed(), CELLS[:, [3, 2, 1, 0, 4]]
    for data in (table(moved), (moved[:, :4], Y)):
        assert "check the columns' order" in refusal(model, data=data)


@pytest.mark.parametrize(
    ("scaling", "scaled", "flag"),
    [
        ({"standardize": True}, STANDARD, "`standardize=True`"),
        ({"scale": "1/255"}, X / 255, "`scale='1/255'`"),
    ],
)
def test_arrays_are_scaled_once(scaling, scaled, flag):
    model = packed(data=(X, Y), **scaling)
    assert_read_as(scaled[:12], model, Y[:12], data=(X[:12], Y[:12]))
    assert_read_as(scaled, model, data=table(CELLS, NAMES), target="kind")
    assert_read_as(scaled, model, data=(scaled, Y))
    assert f"add {flag} to apply it" in refusal(model, data=(X * 30, Y))
    assert_read_as(scaled, model, data=(scaled, Y), scale=1)


def test_arrays_that_could_be_raw_or_scaled_need_a_flag():
    raw = 1.3 * STANDARD + 0.2
    model = packed(data=(raw, Y), standardize=True)
    assert "cannot tell" in refusal(model, data=(raw, Y))
    assert_read_as(STANDARD[:5], model, Y[:5], data=(raw[:5], Y[:5]), standardize=True)


def test_a_data_frame_is_matched_by_name():
    model, frame = packed(), Frame(CELLS[:, ::-1], NAMES[::-1])
    assert_read_as(STANDARD, model, data=(frame, Y))
    np.testing.assert_allclose(predicted_from(model, frame), STANDARD)
    assert "lacks columns" in refusal(model, data=(Frame(X, list("pqrs")), Y))


@pytest.mark.parametrize("options", [{"data": (X, Y)}, {"synthetic": 5}])
def test_the_record_outlasts_rows_that_have_no_columns(options):
    path = table(CELLS[:, ::-1], NAMES[::-1])
    np.testing.assert_allclose(predicted_from(packed(), path, **options), STANDARD)
    assert_read_as(STANDARD, packed("packed.h5", "again.h5", **options), data=path)


def test_rows_that_were_packed_otherwise_are_refused():
    model = packed(data=(X, Y), standardize=True, classes="2,1,0")
    assert_read_as(STANDARD, model, 2 - Y, data=model)
    other = packed(output="other.h5", data=(X[:9], Y[:9]), standardize=True)
    assert "another scaling" in refusal(model, data=other)
    with pytest.raises(InputError, match="another scaling"):
        predicted_from(model, other)
    assert "the classes 1, 2, 0" in refusal(model, data=packed(output=other, data=(X, Y), classes="1,2,0"))


def test_arrays_keep_the_packed_names_shape_and_target():
    arrays = {"x": X, "y": Y, "logs": np.log(X), "reversed": 2 - Y}
    assert_read_as(np.log(X), packed(data=arrays, features="logs", target="reversed"), 2 - Y, data=arrays)
    flat = np.c_[X, X[:, :2] + 1]
    model = packed(image_model((3, 2)), data=(flat, Y), reshape="2,3")
    assert_read_as(flat.reshape(-1, 2, 3).transpose(0, 2, 1), model, data=(flat, Y))
    autoencoder = preceded_by(stack((4, 2, 4), "linear", "mse"), (4,))
    for options in ({"data": X, "target": "input"}, {"data": (X, X)}):
        model = packed(autoencoder, standardize=True, **options)
        assert_read_as(STANDARD, model, STANDARD, data=options["data"])


def test_a_file_of_release_0_1_is_matched_without_its_list_of_columns():
    with h5py.File(model := packed(), "r+") as file:
        del file["data/preparation/columns"]
    assert_read_as(STANDARD, model, data=table(CELLS[:, ::-1], [name.upper() for name in NAMES[::-1]]))
    assert_read_as(STANDARD, model, data=table(CELLS), target=5)
    np.testing.assert_allclose(predicted_from(model, table(X)), STANDARD)


def test_a_named_table_that_is_scaled_already_is_not_scaled_again():
    model, path = packed(), table(np.c_[STANDARD, Y], NAMES)
    assert "`scale=1` if it has been applied" in refusal(model, data=path)
    assert_read_as(STANDARD, model, data=path, scale=1)
    assert_read_as((STANDARD - X.mean(0)) / X.std(0), model, data=path, standardize=True)


def test_raw_rows_of_unit_size_that_have_drifted_are_scaled():
    rate = 1 + STANDARD / 100
    model = packed(data=table(np.c_[rate, Y], NAMES, "train.csv"), target="kind", standardize=True)
    assert_read_as(STANDARD + 10, model, data=table(np.c_[rate + 0.1, Y], NAMES))
