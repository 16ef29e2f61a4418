"""Text and category columns give Keras's loss and gradient, from arrays, from a table and once packed."""

import csv
import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import hesscli
from hesscli.errors import InputError
from hesscli.loaders.keras.layers import KINDS, lookups
from hesscli.loaders.model import read_model
from hesscli.network.records import Call, Layer, Ref
from tests.data.saved_by_keras import model_names, unpacked
from tests.small_models import loss_of, preceded_by, refusal, stack

NAMES = sorted(model_names())
FLOAT32 = 2e-6


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return unpacked(tmp_path_factory.mktemp("keras"))


def case(saved, name):
    return saved / f"{name}.keras", dict(np.load(saved / f"{name}.npz"))


def as_table(path, columns, separator=","):
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = zip(*(np.reshape(x, (len(x), -1)).tolist() for x in columns.values()), strict=True)
        names = [name for name, x in columns.items() for _ in range(x[0].size)]
        csv.writer(file, delimiter=separator).writerows([names, *(sum(row, []) for row in rows)])  # noqa: RUF017
    return path


def looking_up(kind, shape=(1,), width=4, **options):
    return preceded_by(stack((width, 1), "linear", "mse"), shape, Layer("lookup", kind, options))


@pytest.mark.parametrize("name", NAMES)
def test_the_loss_and_gradient_are_those_of_keras(saved, name, tmp_path):
    model, arrays = case(saved, name)
    problem = hesscli.load(model, data=saved / f"{name}.npz")
    found = problem.evaluation()
    assert found.loss == pytest.approx(arrays["loss"], rel=FLOAT32)
    np.testing.assert_allclose(found.gradient, arrays["gradient"], atol=FLOAT32 * abs(found.gradient).max())
    packed = hesscli.pack(problem, output=tmp_path / "packed.h5").output
    assert loss_of(packed) == loss_of(packed, data=arrays) == loss_of(model, data=packed) == found.loss


@pytest.mark.parametrize("separator", ",\t;")
@pytest.mark.parametrize("name", ["masked_sequence", "texts_as_counts", "structured"])
def test_a_table_gives_the_same_and_new_rows_are_looked_up_alike(saved, name, separator, tmp_path):
    model, arrays = case(saved, f"keras-3.16/{name}")
    columns = {key: x for key, x in arrays.items() if key not in ("loss", "gradient")}
    path = as_table(tmp_path / "rows.csv", columns, separator)
    packed = hesscli.pack(model, data=path, target="y", output=tmp_path / "packed.h5").output
    problem = hesscli.load(packed)
    assert problem.evaluation().loss == pytest.approx(arrays["loss"], rel=FLOAT32)
    filled = [5, 4, 2, 1, 0]  # a row of nothing but empty texts would be a blank line
    new = {key: columns[key][filled] for key in reversed(columns) if key != "y"}
    read = problem.read_inputs(as_table(tmp_path / "new.csv", new))
    for found, stored in zip(read, problem.data.inputs, strict=True):
        np.testing.assert_array_equal(found, stored[filled])


@pytest.mark.parametrize("name", ["texts_as_counts", "structured"])
def test_made_up_rows_pass_the_check(saved, name):
    assert hesscli.check(saved / f"keras-3.16/{name}.keras", synthetic=6).passed


def test_a_table_of_nothing_but_text_may_have_titles_and_tabs(saved, tmp_path):
    model, texts = (
        saved / "keras-3.16/masked_sequence.keras",
        ["good, 2, 3, good", "bad; all", "wit", "the, end"],
    )
    lines = ["Reviews", "Saved on:\tMonday", "mood\ttext", *map("\t".join, zip("abab", texts, strict=True))]
    (path := tmp_path / "rows.tsv").write_text("\n".join(lines))
    assert loss_of(model, data=path, target="mood") == loss_of(model, data=(texts, [0, 1, 0, 1]))


def test_every_kind_and_option_has_a_case(saved):
    layers = [layer for name in NAMES for layer in read_model(saved / f"{name}.keras").layers]
    own = {name: kind for name, kind in KINDS.items() if kind.lower.__module__ == lookups.__name__}
    assert own.keys() <= {layer.kind for layer in layers}
    tried = {
        k
        for x in layers
        if x.kind in own
        for k, v in x.options.items()
        if v != own[x.kind].options[k].default
    }
    assert {option for kind in own.values() for option in kind.options} - tried == {
        "invert",
        "ragged",
        "oov_method",
    }


def test_the_vocabulary_comes_with_an_unzipped_model_or_its_architecture(saved, tmp_path):
    model, arrays = case(saved, "keras-3.16/nested_and_shared")
    with zipfile.ZipFile(model) as archive:
        archive.extractall(tmp_path / "model")
    weights, expected = tmp_path / "model/model.weights.h5", pytest.approx(arrays["loss"], rel=FLOAT32)
    assert (
        loss_of(tmp_path / "model", data=arrays)
        == loss_of(weights, architecture=model, data=arrays)
        == expected
    )
    assert "vocabulary is not in the file" in refusal(weights, architecture=tmp_path / "model/config.json")
    (words,) = (tmp_path / "model/assets").rglob("text_vectorization/vocabulary.txt")
    words.write_bytes(words.read_bytes().replace(b"\n", b"\r\n"))  # as Keras writes it on Windows
    assert loss_of(tmp_path / "model", data=arrays) == expected
    words.write_bytes(words.read_bytes() + b"\nbroken")
    assert "line break" in refusal(tmp_path / "model", data=arrays)
    config = (tmp_path / "model/config.json").read_text()
    function = json.dumps({"class_name": "function", "config": "clean"})
    (tmp_path / "model/config.json").write_text(config.replace('"lower_and_strip_punctuation"', function))
    assert "never runs code" in refusal(tmp_path / "model")


def test_ids_are_not_scaled_and_unknown_words_are_counted(saved):
    model, arrays = case(saved, "keras-3.16/structured")
    plain, scaled = (hesscli.load(model, data=arrays, standardize=on).data for on in (False, True))
    assert [np.array_equal(*pair) for pair in zip(plain.inputs, scaled.inputs, strict=True)] == [True] * 4 + [
        False
    ]
    assert "20% of the tokens of colour are not in the vocabulary" in " ".join(plain.notes)


def test_a_series_of_words_is_cut_into_windows():
    model = looking_up("StringLookup", (2,), 3, vocabulary=["a", "b"], output_mode="count")
    data = hesscli.load(model, data=(list("abxa"), np.arange(4.0)), window=2).data
    assert (data.inputs[0].tolist(), data.targets[0].tolist()) == ([[1, 2], [2, 0]], [[2], [3]])


@pytest.mark.parametrize(
    ("kind", "options", "x", "message"),
    [
        (
            "StringLookup",
            {"vocabulary": list("abc")},
            [1, 2],
            "holds numbers, and layer 'lookup' looks up text",
        ),
        ("StringLookup", {"vocabulary": list("abcd"), "num_oov_indices": 0}, ["a", "z"], "'z', which layer"),
        ("StringLookup", {"vocabulary": list("ab"), "num_oov_indices": 2}, ["a", "z"], "hash"),
        ("StringLookup", {"vocabulary": "/words.txt"}, ["a", "b"], "a file's name is not followed"),
        ("StringLookup", {"vocabulary": list("aab")}, ["a", "b"], "a word twice"),
        ("IntegerLookup", {"vocabulary": [1, 2, 3]}, [1, 2.5], "entry [1] of 'x' in the data holds 2.5"),
        (
            "IntegerLookup",
            {"vocabulary": [1, 2], "num_oov_indices": 2, "oov_method": "farmhash"},
            [1, 9],
            "hash",
        ),
        ("CategoryEncoding", {"num_tokens": 4}, [1, 4], "holds 4, which is not a token id from 0 to 3"),
        ("Discretization", {"num_bins": 4}, [1, 4], "bin_boundaries are not in the file"),
    ],
)
def test_refusals_name_their_cause(kind, options, x, message):
    assert message in refusal(looking_up(kind, output_mode="one_hot", **options), data=(x, [0.0, 1.0]))


def test_a_lookup_must_have_an_input_to_itself():
    lookup = Layer("lookup", "IntegerLookup", {"vocabulary": [1, 2, 3], "output_mode": "one_hot"})
    late = preceded_by(stack((4, 1), "linear", "mse"), (1,), Layer("relu", "ReLU"), lookup)
    assert "only where it takes one of the model's inputs" in refusal(late, synthetic=3)
    model = preceded_by(stack((4, 1), "linear", "mse"), (1,), lookup)
    for layer in (Layer("other", "ReLU"), replace(lookup, name="other", options={"vocabulary": [3, 2, 1]})):
        calls = (*model.calls, Call("other", "other", (Ref("rows"),)))
        shared = replace(model, layers=(*model.layers, layer), calls=calls)
        assert "give each an input of its own" in refusal(shared, synthetic=3)


def test_ids_packed_with_another_vocabulary_are_refused(tmp_path):
    first, second = (
        looking_up("IntegerLookup", vocabulary=x, output_mode="one_hot") for x in ([1, 2, 3], [3, 2, 1])
    )
    packed = hesscli.pack(first, data=([1, 3], [0.0, 1.0]), output=tmp_path / "packed.h5").output
    with pytest.raises(InputError, match="other vocabularies"):
        hesscli.load(second, data=packed)
