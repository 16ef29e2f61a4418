import json
import re
import tracemalloc

import h5py
import numpy as np
import pytest

import hesscli
from hesscli.analysis import planner
from hesscli.analysis.blocks import norms_of_matrix
from hesscli.network.layout import Layout
from hesscli.report.page.drawing import pooled
from tests.cli.models import random_model, write_model
from tests.commands import run, run_json


def headings(text):
    return re.findall(r"^(\w+) [─-]+$", text, re.MULTILINE)


@pytest.fixture
def no_room(monkeypatch):
    """Matrices of more than 12 weights do not fit."""
    cost = planner.matrix_cost

    def limited(matrix, work):
        return cost(matrix, work) if matrix.size <= 12 else np.inf

    return lambda: monkeypatch.setattr(planner, "matrix_cost", limited)


def test_least_squares_gives_its_closed_form_and_is_called_a_minimum(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 3)) * [1, 10, 0.1], rng.normal(size=(30, 1))
    design = np.c_[x, np.ones(30)]
    best = np.linalg.lstsq(design, y)[0]
    path = write_model(tmp_path / "m.h5", [(best[:3], best[3], "linear")], x, y)
    expected = 2 * design.T @ design / 30

    found = run_json("exact", path, "--save", tmp_path / "H.npy")

    assert np.load(tmp_path / "H.npy") == pytest.approx(expected)
    assert found["eigenvalues"] == pytest.approx(np.linalg.eigvalsh(expected))
    assert found["trace"] == pytest.approx(np.trace(expected))
    assert (
        found["condition"]["low"]
        == found["layers"][0]["condition"]
        == pytest.approx(np.linalg.cond(expected))
    )
    assert (found["verdict"], found["eigenvalues_complete"]) == ("minimum", True)
    assert found["max_discrepancy"] < 1e-7
    assert all(found["timings"][stage] > 0 for stage in ("load", "hessian", "eigenvalues"))


def test_a_saddle_shows_both_ends_and_exits_0(tmp_path):
    zero = np.zeros((1, 1))
    path = write_model(tmp_path / "m.h5", [(zero, None, "linear")] * 2, [[1.0]], [[1.0]])
    result = run("exact", path)
    assert result.exit_code == 0
    assert re.search(r"Largest +2, -2\n +Smallest +-2, 2\n", result.stdout)
    assert "saddle" in result.stdout.split("Verdict")[1]


def test_a_zero_matrix_has_no_condition_number(tmp_path):
    path = write_model(tmp_path / "m.h5", [(np.ones((2, 1)), None, "linear")], np.zeros((3, 2)), np.ones(3))
    found = run_json("exact", path, "--html", tmp_path / "H.html")
    assert (found["eigenvalues"], found["condition"], found["stable_step"]) == ([0, 0], None, None)
    assert "every eigenvalue is zero" in run("exact", path).stdout


def test_blocks_and_layers_are_those_of_the_saved_matrix(model, tmp_path):
    found = run_json("exact", model, "--save", tmp_path / "H.npy")
    matrix = np.load(tmp_path / "H.npy")
    spans = {t["label"]: slice(t["start"], t["start"] + t["size"]) for t in found["tensors"]}
    assert len(found["blocks"]) == 16
    for block in found["blocks"]:
        part = matrix[spans[block["row"]], spans[block["column"]]]
        assert (block["norm"], block["shape"]) == (pytest.approx(np.linalg.norm(part)), list(part.shape))
    for layer, span in zip(found["layers"], (slice(16), slice(16, 26)), strict=True):
        values = np.linalg.eigvalsh(matrix[span, span])
        assert [layer["smallest"], layer["largest"], layer["trace"]] == pytest.approx(
            [*values[[0, -1]], values.sum()]
        )
        assert layer["condition"] == pytest.approx(np.linalg.cond(matrix[span, span]))


def test_the_layer_with_badly_scaled_inputs_is_named(tmp_path):
    rng = np.random.default_rng(0)
    layers = [(np.diag([1e-2, 1e2]), None, "linear"), (np.ones((2, 1)), None, "linear")]
    x = rng.normal(size=(50, 2)) * [1e2, 1e-2]
    path = write_model(tmp_path / "m.h5", layers, x, x[:, 0], names=["raw", "head"])
    assert re.search(r"greatest in raw.*\n.*worst in raw", run("exact", path).stdout)


def test_hdf5_holds_the_matrix_with_what_explains_it(tmp_path):
    path = random_model(tmp_path / "m.h5", names=["größe", "out"])
    result = hesscli.exact(path, save=tmp_path / "H.h5", layers="größe")
    with h5py.File(tmp_path / "H.h5") as file:
        assert np.array_equal(file["hessian"], result.hessian)
        assert np.array_equal(file["gradient"], result.gradient)
        assert np.array_equal(file["eigenvalues"], result.eigenvalues)
        assert list(file["labels"].asstr()[11:13]) == ["größe/kernel[2,3]", "größe/bias[0]"]
        settings = json.loads(file.attrs["settings"])
    assert (settings["layers"], settings["losses"][0]["reduction"]) == (["größe"], "mean")
    assert result.hessian == pytest.approx(hesscli.exact(path).hessian[:16, :16])


@pytest.mark.parametrize(
    ("name", "cause"), [("model.h5", "is an input"), ("H.txt", r"\.npy"), ("no/H.npy", "no folder")]
)
def test_the_function_refuses_a_bad_save_before_any_work(model, monkeypatch, name, cause):
    monkeypatch.setattr("hesscli.engine.operators.exact_hessian", None)
    with pytest.raises(hesscli.InputError, match=cause):
        hesscli.exact(model, save=model.parent / name)


def test_saving_a_matrix_that_cannot_fit_is_refused_with_its_size_and_the_way_out(tmp_path):
    path = random_model(tmp_path / "m.h5", (1000, 1000, 1), rows=2)
    result = run("exact", path, "--save", tmp_path / "H.npy")
    assert result.exit_code == 2
    assert re.fullmatch(r".*1,002,001 weights takes 8,032.0 GB.*--layers.*\n", result.stderr)
    assert list(tmp_path.iterdir()) == [path]


def test_a_model_too_large_gets_the_same_headings_and_numbers_from_products(model, no_room):
    dense, dense_text = run_json("exact", model), run("exact", model).stdout
    no_room()
    found, text = run_json("exact", model), run("exact", model).stdout

    assert (
        headings(text)
        == headings(dense_text)
        == ["Setting", "Hessian", "Blocks", "Eigenvalues", "Layers", "Next"]
    )
    assert "not formed" in text
    assert (found.keys(), found["timings"]["hessian"]) == (dense.keys(), None)
    assert found["eigenvalues"][-5:] == pytest.approx(dense["eigenvalues"][-5:])
    assert [found["eigenvalues"][0], found["trace"]] == pytest.approx(
        [dense["eigenvalues"][0], dense["trace"]]
    )
    assert [layer["condition"] for layer in found["layers"]] == [
        None,
        pytest.approx(dense["layers"][1]["condition"]),
    ]
    for estimate, block in zip(found["blocks"], dense["blocks"], strict=True):
        assert estimate["norm"] == pytest.approx(block["norm"], rel=2 * found["block_norm_error"])


def test_above_the_limit_only_the_ends_are_found_unless_all_are_asked_for(tmp_path, monkeypatch):
    def route(matrix, work, products, welcome=0):
        return "matrix" if work == planner.FORMING or welcome == np.inf else "products"

    path = random_model(tmp_path / "m.h5", (12, 12, 2), rows=40)
    monkeypatch.setattr(planner, "NEGLIGIBLE_FLOPS", 1e8)  # less than a product for each weight
    monkeypatch.setattr(planner, "layer_flops", lambda *_: 2 * 30**3)
    monkeypatch.setattr(planner, "choose_route", route)
    ends, every = run_json("exact", path), run_json("exact", path, "--all-eigenvalues")
    assert (ends["eigenvalues_complete"], every["eigenvalues_complete"]) == (False, True)
    assert ends["eigenvalues"] == pytest.approx(every["eigenvalues"][:1] + every["eigenvalues"][-5:])
    assert [layer["rank"] for layer in ends["layers"] + every["layers"]] == [None, 26, 156, 26]
    assert ends["layers"][0]["largest"] == pytest.approx(every["layers"][0]["largest"])
    assert "--all-eigenvalues gives the rest" in run("exact", path).stdout


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_block_norms_hold_at_any_scale(scale):
    layout = Layout.of([("a", "kernel", (4,)), ("a", "bias", (1,))])
    assert norms_of_matrix(np.full((5, 5), -scale), layout).norms / scale == pytest.approx(
        np.array([[4, 2], [2, 1]])
    )


def test_block_norms_and_the_heat_map_make_no_second_matrix():
    matrix, layout = np.ones((1000, 1000)), Layout.of([("a", "kernel", (990,)), ("a", "bias", (10,))])
    tracemalloc.start()
    norms_of_matrix(matrix, layout)
    pooled(matrix, 100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < matrix.nbytes / 10


def test_the_same_command_twice_gives_the_same_numbers(model):
    first, second = (run_json("exact", model) | {"timings": None} for _ in range(2))
    assert first == second
