"""One-hot columns, partial and target scaling, and windows: alone, together, and packed."""

import shlex
from itertools import product
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import hesscli
from hesscli.loaders.data import storage
from hesscli.loaders.native import write_native
from hesscli.network.records import Layer
from tests.commands import run, run_json
from tests.small_models import preceded_by, refusal, stack, token_model

RNG = np.random.default_rng(0)
COUNT = 24
PRICE, SIZE, WEIGHT = RNG.uniform(50, 90, COUNT).round(2), RNG.normal(size=COUNT).round(3), RNG.random(COUNT)
KIND = np.arange(COUNT) * 7 % 11 % 3
COLUMNS = {
    "day": [f"2020-01-{day + 1:02}" for day in range(COUNT)],
    "kind": np.array(["Oak", "ash", "elm"])[KIND],
    "price": PRICE,
    "size": SIZE,
    "w": WEIGHT,
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(columns=COLUMNS, path="rows.csv", separator=",", header=True):
    rows = [*[list(columns)] * header, *zip(*columns.values(), strict=True)]
    Path(path).write_text("".join(separator.join(map(str, row)) + "\n" for row in rows))
    return path


def taking(*shape):
    return preceded_by(stack((int(np.prod(shape)), 1), "linear", "mse"), shape, Layer("flat", "Flatten"))


def min_max(x):
    return (x - x.min(0)) / (x.max(0) - x.min(0))


def standard(x):
    return (x - x.mean(0)) / x.std(0)


def windows(series, length):
    return np.stack([series[t - length : t] for t in range(length, len(series))])


def inputs_of(model, **options):
    return hesscli.load(model, **options).data.inputs[0]


class Frame:
    """What hesscli uses of a pandas data frame that it reads as a table."""

    def __init__(self, columns):
        self.columns, self.__arrow_c_stream__ = list(columns), pa.table(columns).__arrow_c_stream__


@pytest.mark.parametrize(
    ("cells", "codes"),  # as pandas.get_dummies gives them after pandas.read_csv
    [
        (["b", "B", "a", "b"], [2, 0, 1, 2]),
        (["10", "9", "-1", "9.0"], [2, 1, 0, 1]),
        (["10", "9", "3+", "9"], [0, 2, 1, 2]),
        (["True", "false", "TRUE", "False"], [1, 0, 1, 0]),
        (["x", "", "NA", "?"], [1, -1, -1, 0]),
        (["2", "nan", "10", "None"], [0, -1, 1, -1]),
    ],
)
def test_categories_are_sorted_and_missing_as_in_pandas(cells, codes):
    dummies = np.equal.outer(codes, range(max(codes) + 1))
    path = table({"c": cells, "x": SIZE[:4], "y": PRICE[:4]})
    for kept in (dummies, dummies[:, 1:]):
        found = inputs_of(taking(1 + kept.shape[1]), data=path, target="y", one_hot="c")
        np.testing.assert_array_equal(found, np.c_[SIZE[:4], kept])


def test_categories_are_the_same_in_every_form_of_table():
    columns = {
        "rate": np.array([10.5, 2.25, 1000.5])[KIND],
        "new": KIND > 0,
        "x": np.arange(COUNT),
        "y": KIND,
    }
    expected = np.c_[columns["x"], KIND == 0, KIND > 0, np.eye(3)[[1, 0, 2]][KIND]]
    pyarrow.parquet.write_table(pa.table(columns), "rows.parquet")
    commas = Path(table(columns, "commas.csv", ";"))
    commas.write_text(commas.read_text().replace(".", ","))
    for data in (table(columns), commas, "rows.parquet", Frame(columns)):
        np.testing.assert_array_equal(
            inputs_of(taking(6), data=data, target="y", one_hot="new,rate"), expected
        )
    inputs = Frame({name: columns[name] for name in ("rate", "new", "x")})
    np.testing.assert_array_equal(inputs_of(taking(6), data=(inputs, KIND), one_hot="new,rate"), expected)


def test_scaling_spares_the_one_hot_columns_unless_they_are_named():
    options = {"data": table(), "target": "w", "drop": "day", "one_hot": "kind"}
    numbers, dummies = np.c_[PRICE, SIZE], np.eye(3)[KIND]
    for more, expected in (
        ({"min_max": True}, [min_max(numbers), dummies]),
        ({"standardize": True, "scale_columns": "size"}, [PRICE, standard(SIZE), dummies]),
        ({"scale": 0.5, "scale_columns": "price"}, [PRICE / 2, SIZE, dummies]),
        ({"standardize": True, "scale_columns": "*"}, [standard(numbers), standard(dummies)]),
    ):
        np.testing.assert_allclose(inputs_of(taking(5), **options, **more), np.column_stack(expected))


def test_another_split_gets_the_training_range_and_a_constant_is_only_shifted():
    x = np.c_[PRICE, np.full(COUNT, 3)]
    splits = {"x_train": x, "y_train": SIZE, "x_test": x[:5] + 1, "y_test": SIZE[:5]}
    data = hesscli.load(taking(2), data=splits, split="test", min_max=True, scale_target=True).data
    np.testing.assert_allclose(data.inputs[0], np.c_[min_max(PRICE)[:5] + 1 / np.ptp(PRICE), np.ones(5)])
    np.testing.assert_allclose(data.targets[0].ravel(), min_max(SIZE)[:5])


@pytest.mark.parametrize(
    ("shape", "rows", "scaler"), list(product([(4, 5), (5, 4), (20,)], [None, 7], ["min_max", "standardize"]))
)
def test_windows_with_categories_scaling_and_weights(shape, rows, scaler):
    scaled = min_max if scaler == "min_max" else standard
    series = np.c_[scaled(np.c_[PRICE, SIZE]), np.eye(3)[KIND]]
    x = windows(series, 4).transpose(0, 2, 1) if shape == (5, 4) else windows(series, 4).reshape(-1, *shape)
    options = {"target": "price", "drop": "day", "one_hot": "kind", "sample_weight": "w", scaler: True}
    problem = hesscli.load(taking(*shape), data=table(), window=4, scale_target=True, rows=rows, **options)
    packed = hesscli.pack(problem, output="packed.h5").output
    again = hesscli.load(packed, data=table(dict(reversed(COLUMNS.items())), "new.csv"), rows=rows)
    for data in (problem.data, hesscli.load(packed).data, again.data):
        chosen = [WEIGHT[4:].tolist().index(weight) for weight in data.sample_weights[0]]
        assert len(chosen) == (rows or COUNT - 4)
        np.testing.assert_allclose(data.inputs[0], x[chosen], atol=1e-12)
        np.testing.assert_allclose(data.targets[0].ravel(), series[4:, 0][chosen], atol=1e-12)
    if rows is None:  # the windows hold no more than the series
        low, high = np.lib.array_utils.byte_bounds(problem.data.inputs[0])
        assert high - low <= series.nbytes


def test_the_width_tells_whether_the_target_is_an_input_too():
    options = {"data": table(), "target": "price", "window": 3}
    np.testing.assert_array_equal(inputs_of(taking(3), drop="day,kind,w", **options), windows(SIZE, 3))
    both = inputs_of(taking(3, 2), drop="day,kind,w", **options)
    np.testing.assert_array_equal(both, windows(np.c_[PRICE, SIZE], 3))
    assert "list them with `features`" in refusal(taking(3, 4), drop="day,w", one_hot="kind", **options)


def test_a_series_of_token_ids_keeps_its_faults_in_place():
    ids = np.arange(COUNT) % 7
    data = hesscli.load(token_model(), data=(ids, KIND), window=5, class_weight="balanced").data
    np.testing.assert_array_equal(data.inputs[0], windows(ids, 5))
    np.testing.assert_allclose(np.bincount(KIND[5:], data.sample_weights[0]), 19 / 3)
    assert "entry [6] of 'x'" in refusal(token_model(6), data=(ids, KIND), window=5)


def test_new_rows_get_the_packed_categories():
    options = {"target": "w", "drop": "day", "one_hot": "kind", "min_max": True}
    packed = hesscli.pack(taking(4), data=table(), output="packed.h5", **options).output
    problem, elms = hesscli.load(packed), {name: np.array(x)[KIND == 2] for name, x in COLUMNS.items()}
    expected = problem.data.inputs[0][KIND == 2]
    for data in (table(elms), table(elms, "bare.csv", header=False), Frame(elms)):
        np.testing.assert_array_equal(inputs_of(packed, data=data), expected)
        np.testing.assert_array_equal(problem.read_inputs(data)[0], expected)
    np.testing.assert_array_equal(inputs_of(packed, data=table(elms), **options), expected)
    renamed = table(dict(zip("abcde", elms.values(), strict=True)))
    np.testing.assert_array_equal(inputs_of(packed, data=renamed, features="c,d,b", target="e"), expected)
    unseen = table(elms | {"kind": ["elm", "yew", *elms["kind"][2:]]})
    assert "row 3, column 'kind' of rows.csv holds 'yew', which is not among" in refusal(packed, data=unseen)
    assert "differs from the packed" in refusal(packed, data=table(elms), one_hot="size")
    assert "made with other options" in refusal(packed, data=table(elms), scale_target=True)


@pytest.mark.parametrize("options", [{"window": 4}, {"one_hot": "kind"}])
def test_packed_windows_and_categories_are_scaled_only_from_their_table(options):
    options |= {"data": table(), "features": "price", "target": "w"}
    packed = hesscli.pack(taking(4), output="packed.h5", **options).output
    assert "give the table" in refusal(packed, standardize=True)
    expected = inputs_of(taking(4), standardize=True, **options)
    np.testing.assert_array_equal(inputs_of(packed, data=table(), standardize=True), expected)


def test_a_series_of_categories_may_be_its_own_target():
    data = hesscli.load(
        stack((6, 3)), data=table({"kind": COLUMNS["kind"]}), target=1, one_hot=1, window=2
    ).data
    np.testing.assert_array_equal(data.inputs[0], windows(np.eye(3)[KIND], 2).reshape(-1, 6))
    np.testing.assert_array_equal(data.targets[0], KIND[2:])


def test_predictions_are_in_the_targets_own_units_and_reach_past_the_series():
    options = {"features": "price", "target": "price", "window": 3, "min_max": True, "scale_target": True}
    packed = hesscli.pack(taking(3), data=table(), output="packed.h5", **options).output
    x = windows(min_max(np.r_[PRICE, PRICE[0]]), 3)
    plain = hesscli.posterior(taking(3), data=(x[:-1], min_max(PRICE)[3:]), predict=x).new_rows.error_bars[0]
    found = run_json("posterior", packed, "--predict", table({"price": PRICE}, "new.csv"))["predictions"][0]
    np.testing.assert_allclose(found["mean"], plain.mean * np.ptp(PRICE) + PRICE.min())
    np.testing.assert_allclose(found["std"], plain.std * np.ptp(PRICE))
    assert found["unscaled"] and not plain.unscaled
    for raw in ((PRICE, PRICE), (windows(PRICE, 3), PRICE[3:]), (x[:-1], min_max(PRICE)[3:])):
        data = hesscli.load(packed, data=raw).data
        np.testing.assert_allclose(np.c_[data.inputs[0], data.targets[0]], np.c_[x[:-1], min_max(PRICE)[3:]])
    assert "cannot tell" in refusal(packed, data=(x[:-1], PRICE[3:]))


@pytest.mark.parametrize(
    ("shape", "options", "version"),
    [
        ((2,), {"min_max": True, "scale_columns": "size"}, 1),
        ((2,), {"min_max": True, "scale_target": True}, 2),
        ((5,), {"one_hot": "kind"}, 2),
        ((2,), {"window": 1}, 2),
    ],
)
def test_format_2_is_written_only_where_it_is_needed(shape, options, version):
    hesscli.pack(
        taking(*shape), data=table(), features="price,size", target="w", output="packed.h5", **options
    )
    with h5py.File("packed.h5") as file:
        assert file.attrs["hesscli_format"] == version


@pytest.mark.parametrize(
    ("shape", "names", "words", "added"),
    [
        ((5,), "kind price size w", "--target w", "--one-hot kind"),
        ((4,), "day kind price size w", "--target w", "--drop day --one-hot kind"),
        ((4,), "code size w", "--target w", "--one-hot code"),
        ((6, 1), "day price", "--target price", "--drop day --window 6"),
        ((6,), "day price", "--target price --features price", "--window 6"),
        ((6, 4), "kind price", "--target price", "--one-hot kind --window 6"),
        ((6, 4), "kind price", "--target price --window 6", "--one-hot kind"),
    ],
)
def test_a_table_that_would_fit_gets_the_command_to_paste(shape, names, words, added):
    write_native(Path("model.h5"), taking(*shape))
    table({name: (COLUMNS | {"code": KIND})[name] for name in names.split()})
    typed = f"info model.h5 --data rows.csv {words}"
    result = run(*typed.split())
    assert result.exit_code == 2 and result.stderr.endswith(f"run:\n  hesscli {typed} {added}\n")
    assert run(*shlex.split(f"{typed} {added}")).exit_code == 0


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((6,), {"features": "price,size"}, "gives inputs of shape (rows, 2) (price, size)"),
        ((9,), {"features": "price", "one_hot": "kind"}, "(price, kind (Oak, ash, elm))"),
        ((2,), {"features": "price,size", "scale_target": True}, "needs a scaling"),
        ((2,), {"features": "price,size", "min_max": True, "standardize": True}, "choose one"),
        (
            (1,),
            {"features": "price", "min_max": True, "scale_columns": "size"},
            "'size' is not among the inputs",
        ),
        ((4, 2), {"features": "price,size", "window": 3}, "`window=3` does not fit"),
        ((24,), {"features": "price", "window": 24}, "no target"),
        ((25,), {"features": "price", "window": 25}, "has 24 rows, and a window takes 25"),
        ((4,), {"one_hot": "kind,w", "drop": "day"}, "given twice"),
    ],
)
def test_refusals_name_their_cause(shape, options, message):
    assert message in refusal(taking(*shape), data=table(), target="w", **options)


def test_labels_are_not_scaled_and_arrays_have_no_columns():
    assert "class labels" in refusal(stack((1, 3)), data=(PRICE, KIND), min_max=True, scale_target=True)
    assert "only to a table's columns" in refusal(stack((1, 3)), data=(PRICE, KIND), one_hot=1)


def test_a_last_row_of_totals_is_no_category():
    path = table({"kind": [*COLUMNS["kind"], "Total"], "size": [*SIZE, 1], "w": [*WEIGHT, 2]})
    assert "remove this row" in refusal(taking(4), data=path, target="w", one_hot="kind")


@pytest.mark.parametrize("slip", ["birhc", "Birch", "<b>birch</b>"])
def test_a_misspelt_category_is_not_taken_for_a_dropped_first_one(slip):
    kinds = np.array([slip, *["birch"] * 12, *["elm"] * 11])
    options = {"data": table({"kind": kinds, "w": WEIGHT}), "target": "w", "one_hot": "kind"}
    assert f"correct {slip!r} if it means 'birch'" in refusal(taking(2), **options)
    encoded = kinds[:, None] == np.unique(kinds)
    np.testing.assert_array_equal(inputs_of(taking(2), drop_first=True, **options), encoded[:, 1:])
    np.testing.assert_array_equal(inputs_of(taking(3), **options), encoded)
    assert "the model takes" in refusal(taking(3), drop_first=True, **options)
    assert "the model takes" in refusal(taking(2), drop_first=False, **options)


@pytest.mark.parametrize("kinds", [["type3", *["type1"] * 12, *["type2"] * 11], ["male", "female", "x"] * 8])
def test_categories_that_are_only_alike_are_no_misspellings(kinds):
    path = table({"kind": kinds, "w": WEIGHT})
    assert inputs_of(taking(2), data=path, target="w", one_hot="kind").shape == (COUNT, 2)


@pytest.mark.parametrize("shape", [(3, 2), (2, 3), (6,), (1, 6)])
def test_many_windows_are_packed_as_their_series(shape, monkeypatch):
    monkeypatch.setattr(storage, "MAX_WINDOW_VALUES", 10)
    options = {"data": table(), "features": "price,size", "target": "w", "window": 3, "min_max": True}
    for rows, stored in ((None, COUNT - 1), (5, 5)):
        hesscli.pack(taking(*shape), rows=rows, output=f"{rows}.h5", **options)
        x = inputs_of(taking(*shape), rows=rows, **options)
        np.testing.assert_array_equal(inputs_of(f"{rows}.h5"), x)
        np.testing.assert_array_equal(inputs_of(f"{rows}.h5", data=f"{rows}.h5"), x)
        with h5py.File(f"{rows}.h5", "r+") as file:
            assert len(file["data/x"]) == stored
            file["data/x"].attrs["windows"] = [99, 0]
        assert "/data/x is damaged" in refusal(f"{rows}.h5")


def test_the_target_alone_can_be_scaled():
    options = {"features": "size", "target": "price", "scale_columns": "price", "scale_target": True}
    packed = hesscli.pack(taking(1), data=table(), min_max=True, output="packed.h5", **options).output
    data = hesscli.load(packed, data=table()).data
    np.testing.assert_allclose(np.c_[data.inputs[0], data.targets[0]], np.c_[SIZE, min_max(PRICE)])
    assert "The inputs are not scaled." in hesscli.load(packed).data.notes
    assert "training targets were scaled" in " ".join(hesscli.load(packed, data=table(), scale=1).data.notes)
