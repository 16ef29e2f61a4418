"""`hesscli check` as CI meets it: exit statuses, JSON, JUnit and limits."""

from xml.etree import ElementTree

import numpy as np
import pytest

import hesscli
from hesscli.analysis import planner
from hesscli.engine.exact import exact_hessian
from hesscli.errors import InputError
from tests.cli.models import random_model, write_model
from tests.commands import run, run_json
from tests.gate.hard_networks import with_block_scaled


@pytest.fixture
def model(tmp_path):
    return random_model(tmp_path / "model.h5")


def only(*words, status=0):
    (found,) = run_json("check", *words, status=status)["models"]
    return found


def test_all_three_methods_are_reported(model):
    report = run_json("check", model, "--eps", "1e-4")
    (found,) = report["models"]
    assert report["passed"]
    assert 0 < report["max_discrepancy"] < 1e-6
    assert report["max_discrepancy"] == max(pair["absolute"] for pair in found["discrepancies"])
    assert [pair["entries"] for pair in found["discrepancies"]] == [26**2] * 3
    assert found["asymmetries"][0]["absolute"] > 0
    assert {step for method in found["methods"] for step in method["steps"]} == {1e-4}
    assert found["timings"].keys() == {"exact", "four-pass", "gradient"}
    assert [found[key] for key in ("data_source", "unresolved_blocks", "cause", "factor")] == [
        "model",
        0,
        None,
        None,
    ]
    text = run("check", model, "--eps", "1e-4").stdout
    assert "row {}, column {}".format(*found["worst_entry"]) in text
    assert "Asymmetry" in text
    assert max(map(len, text.splitlines()[1:])) <= 80


def test_the_same_command_gives_the_same_numbers(model):
    first, second = (only(model) | {"timings": None} for _ in range(2))
    assert first == second


@pytest.mark.parametrize("budget", ["1e11", "3e7"], ids=["whole", "sampled"])
@pytest.mark.parametrize(
    ("eps", "cause"),
    [("1e-14", "round-off"), ("1", "truncation"), ("1e-200", "round-off"), ("1e200", "truncation")],
)
def test_a_bad_step_is_named_with_one_that_works(model, eps, cause, budget):
    found = only(model, "--eps", eps, "--budget", budget, status=1)
    assert found["cause"] == cause
    assert found["message"].startswith("no block was found wrong, but --eps")
    assert only(model, "--eps", found["message"].split()[-1], "--budget", budget)["passed"]


def test_a_real_fault_is_not_blamed_on_the_step(model, tmp_path):
    problem = hesscli.load(model)
    np.save(
        tmp_path / "H.npy",
        with_block_scaled(exact_hessian(problem.objective()), problem.layout, (0, 3), 1.03),
    )
    found = only(model, "--against", tmp_path / "H.npy", "--eps", "1", status=1)
    assert (found["cause"], found["worst_block"]) == ("fault", ["dense/kernel", "dense_1/bias"])


def test_the_sweep_shows_the_slope_and_the_floor(model):
    sweep = only(model, "--sweep")["sweep"]
    for method in ("four-pass", "gradient"):
        errors = dict(zip(sweep["steps"], sweep[method], strict=True))
        assert errors[0.1] / errors[0.01] == pytest.approx(100, rel=0.2)
        assert errors[1e-12] > 100 * min(errors.values())


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16])
def test_unscaled_inputs_and_narrow_files_pass(tmp_path, dtype):
    rng = np.random.default_rng(0)
    layers = [
        ((rng.normal(size=(3, 4)) / 1000).astype(dtype), np.zeros(4, dtype), "tanh"),
        (rng.normal(size=(4, 1)).astype(dtype), np.zeros(1, dtype), "linear"),
    ]
    x, y = rng.normal(1000, 200, (20, 3)).astype(dtype), rng.normal(size=20).astype(dtype)
    found = only(write_model(tmp_path / "model.h5", layers, x, y))
    assert found["unresolved_blocks"] == 0
    assert found["max_relative_discrepancy"] < 1e-5


def test_method_budget_and_full_set_what_is_covered(model):
    assert [test["name"] for test in only(model, "--method", "four-pass")["tests"]] == ["four-pass"]
    lean = only(model, "--budget", "1e7", status=1)
    assert lean["coverage"]["rows"] < 12
    assert not any(method["whole"] for method in lean["methods"])
    assert "--budget covers more" in " ".join(run("check", model, "--budget", "1e7").stdout.split())
    full = only(model, "--budget", "1e7", "--full")
    assert full["coverage"]["rows"] == 12
    assert all(method["whole"] for method in full["methods"])


def test_each_limit_holds_on_one_side_of_the_truth_and_breaks_on_the_other(model):
    found = run_json("exact", model)
    values = np.array(found["eigenvalues"])
    sizes = np.abs(values)[np.abs(values) > 1e-12]
    truths = {
        "--max-eigenvalue": values[-1],
        "--min-eigenvalue": values[0],
        "--max-condition": sizes.max() / sizes.min(),
        "--max-gradient-norm": found["gradient_norm"],
        "--max-discrepancy": only(model)["max_discrepancy"],
    }
    for flag, truth in truths.items():
        assert only(model, flag, 1.001 * truth)["passed"]
        assert only(model, flag, 0.999 * truth, status=1)["cause"] == "limit"


def test_a_singular_softmax_model_has_a_condition_number_and_no_negative_eigenvalue(tmp_path):
    rng = np.random.default_rng(0)
    layers, x = [(rng.normal(size=(2, 3)), np.zeros(3), "softmax")], rng.normal(size=(30, 2))
    path = write_model(tmp_path / "model.h5", layers, x, np.arange(30) % 3, "sparse_categorical_crossentropy")
    assert only(path, "--min-eigenvalue", 0, "--max-condition", 1000)["passed"]


def test_limits_without_the_matrix_pass_only_when_established(tmp_path, monkeypatch):
    path = random_model(tmp_path / "model.h5", (10, 30, 2))
    top = run_json("exact", path)["eigenvalues"][-1]
    monkeypatch.setattr(planner, "fits_in_memory", lambda values: values < 392**2)
    monkeypatch.setattr(planner, "search_budget", lambda *_: 100)
    found = only(path, "--max-eigenvalue", 1.01 * top, "--max-condition", 1e10, status=1)
    assert [test["cause"] for test in found["tests"][2:]] == [None, "unestablished"]
    for option in (["--full"], ["--against", path]):
        assert run("check", path, *option).exit_code == 2


def test_only_a_plain_check_makes_up_rows(tmp_path):
    bare = random_model(tmp_path / "bare.h5", rows=0)
    np.save(tmp_path / "H.npy", np.eye(26))
    assert only(bare)["data_source"] == "synthetic"
    for option in (["--max-eigenvalue", 9], ["--max-gradient-norm", 9], ["--against", tmp_path / "H.npy"]):
        result = run("check", bare, *option)
        assert result.exit_code == 2
        assert "no data" in result.stderr
    assert only(bare, "--max-eigenvalue", 99, "--synthetic", 10)["passed"]


def test_with_no_model_it_looks_in_two_places_and_never_passes_on_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sample_models").mkdir()
    random_model(tmp_path / "renamed.h5")
    result = run("check")
    assert result.exit_code == 2
    assert "--self-test" in result.stderr
    paths = [
        str(random_model(tmp_path / "sample_models" / name).relative_to(tmp_path))
        for name in ("a.h5", "b.h5")
    ]
    assert [found["path"] for found in run_json("check")["models"]] == paths
    (tmp_path / "renamed.h5").rename("model.h5")
    assert only()["path"] == "model.h5"


def test_the_self_test_passes_and_catches_its_planted_faults():
    models = run_json("check", "--self-test", "--budget", "1e9")["models"]
    assert [found["tests"][-1]["name"] for found in models] == ["planted-fault"] * 4


def test_an_unusable_model_hides_no_other_and_junit_has_them_all(model, tmp_path):
    odd = random_model(tmp_path / "<b>&\x07.h5", (2, 2))
    words = [tmp_path / "gone.h5", model, odd, "--max-gradient-norm", 0, "--junit", tmp_path / "out.xml"]
    report = run_json("check", *words, status=2)
    assert [found["cause"] for found in report["models"]] == ["unusable", "limit", "limit"]
    root = ElementTree.parse(tmp_path / "out.xml").getroot()
    assert [root.get(count) for count in ("tests", "failures", "errors")] == ["7", "2", "1"]
    assert [case.get("name") for case in root[1]] == ["four-pass", "gradient", "max-gradient-norm"]
    assert root[2].get("name").endswith("<b>&\\x07.h5")
    assert "gone.h5 does not exist" in run("check", *words).stderr


def test_what_exact_saves_can_be_checked_and_is_never_overwritten(model, tmp_path):
    saved = tmp_path / "H.h5"
    assert run("exact", model, "--save", saved).exit_code == 0
    before = saved.read_bytes()
    assert only(model, "--against", saved, "--against-gradient", saved)["max_discrepancy"] < 1e-14
    for target in (saved, model):
        assert run("check", model, "--against", saved, "--junit", target).exit_code == 2
    assert saved.read_bytes() == before


@pytest.mark.parametrize(
    "words",
    [
        "--eps 0",
        "--eps nan",
        "--eps small",
        "--tol 1",
        "--tol inf",
        "--budget 0",
        "--max-eigenvalue nan",
        "--max-discrepancy -1",
        "--against-order torch",
        "--self-test",
    ],
)
def test_wrong_usage_is_one_line(model, words):
    result = run("check", model, *words.split())
    assert (result.exit_code, result.stderr.count("\n"), result.stdout) == (2, 1, "")


@pytest.mark.parametrize(
    "options",
    [
        {"eps": "1e-4"},
        {"tol": None},
        {"method": "exact"},
        {"method": []},
        {"against": [[1, 2], [3]]},
        {"against": {}},
    ],
)
def test_wrong_arguments_are_input_errors(model, options):
    with pytest.raises(InputError):
        hesscli.check(model, **options)


def test_a_failed_result_is_false(model):
    assert hesscli.check(model)
    result = hesscli.check(model, max_gradient_norm=0)
    assert not result
    assert "--max-gradient-norm" in result.summary
