"""Reports and help as a newcomer meets them: the answer, the next command, and a narrow terminal."""

import io
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import hesscli
from hesscli.cli import COMMANDS
from hesscli.cli.checkpoints import in_numeric_order
from hesscli.report.document import Document, Section, Table
from hesscli.report.terminal import render_for
from hesscli.text import number
from tests.commands import run, run_json
from tests.spectrum.problems import problem_of, saved

SAMPLES = Path(__file__).parents[2] / "sample_models"


def verdict_of(report):
    return " ".join(report.split("Verdict")[-1].replace("│", " ").split())


def next_commands(report):
    return [shlex.split(line) for line in re.findall(r"^  hesscli (.*)", report, re.MULTILINE)]


@pytest.mark.parametrize("name", ["exact", "spectrum"])
def test_a_point_that_is_not_stationary_is_told_how_sharp_it_is_and_where(name):
    words = name, SAMPLES / "model.h5", "--rows", 40
    found, verdict = run_json(*words), verdict_of(run(*words).stdout)
    assert found["verdict"] == "not stationary"
    assert f"is {number(found['largest']['low'])}, greatest in layer {found['sharpest_layer']}." in verdict


def test_the_next_commands_can_be_pasted_and_read_the_same_rows(tmp_path):
    model = shutil.copy(SAMPLES / "model.h5", tmp_path / "my model.h5")
    data = "--data", SAMPLES / "iris.csv", "--target", "species", "--standardize", "--rows", 40, "--seed", 3
    report = run("info", model, *data, "--weight-order").stdout
    commands = next_commands(report)
    assert [words[0] for words in commands] == ["spectrum", "stability", "prune", "posterior"]
    loss = run_json("info", model, *data)["loss"]
    assert f"Compare the loss of {number(loss)} with" in report
    for words in commands:
        assert run_json(*words)["loss"] == pytest.approx(loss)


@pytest.mark.parametrize("count", [2, 5, 9])
def test_a_narrow_terminal_breaks_no_figure(count, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    figures = [f"-{column}.234e-5 +/- 0.{column}" for column in range(count)]
    table = Table(["Layer", *["Magnitude accuracy"] * count], [["encoder/" * 6, *figures]])
    text = render_for(io.StringIO(), Document("exact", "m", [Section("Layers", [table])]), plain=True)
    assert max(map(len, text.splitlines())) == 60
    assert all(figure in text for figure in figures)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_begins_with_the_common_options(name):
    first = run(name, "--help").stdout.split("Common options:\n")[1].split("\n\n")[0]
    flags = re.findall(r"^  (?:-o, )?--([a-z-]+)", first, re.MULTILINE)
    assert flags == COMMANDS[name].common.replace("_", "-").split()


def test_the_next_command_of_prune_repeats_the_choices_and_no_output(tmp_path):
    choices = ["--layers", "dense", "--stage-rows", "50"]
    outputs = f"--html={tmp_path / 'curve.html'}", "--force"
    [words] = next_commands(run("prune", SAMPLES / "model.h5", *outputs, *choices).stdout)
    assert set(choices) < set(words)
    assert {word for word in words if word[0] == "-"} == {*choices[::2], "--sparsity", "--output"}


def test_the_next_commands_of_pack_need_no_flags(tmp_path):
    report = run("pack", SAMPLES / "model.h5", "--rows", 40, "-o", tmp_path / "p.h5").stdout
    assert next_commands(report)[0] == ["spectrum", str(tmp_path / "p.h5")]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("e-1.h5 e-10.h5 e-2.h5", "e-1.h5 e-2.h5 e-10.h5"),
        ("e-10.h5 e-1.h5 e-2.h5", "e-1.h5 e-2.h5 e-10.h5"),
        ("step-100/m.h5 step-50/m.h5", "step-50/m.h5 step-100/m.h5"),
        ("lr-0.05.h5 lr-0.1.h5", None),
        ("e-2.h5 e-10.h5 e-1.h5", None),
        ("a-10.h5 b-2.h5", None),
    ],
)
def test_only_a_shells_order_of_numbered_files_is_undone(given, expected):
    assert in_numeric_order(tuple(map(Path, given.split()))) == tuple(map(Path, (expected or given).split()))


def test_files_that_were_picked_from_among_others_keep_their_order(tmp_path):
    files = {step: tmp_path / f"[e]-{step}.h5" for step in (2, 10, 20, 100, "best")}
    for path in files.values():
        path.touch()
    for given, expected in (
        ((100, 2), (100, 2)),
        ((10, 100, 20), (10, 20, 100)),
        ((10, 100, 2, 20), (2, 10, 20, 100)),
    ):
        assert in_numeric_order(tuple(map(files.get, given))) == tuple(map(files.get, expected))


def test_the_last_checkpoint_is_the_latest_and_the_flattest_is_not_praised_for_a_poor_fit(tmp_path):
    trained = hesscli.load(SAMPLES / "model.h5")
    late, early = tmp_path / "epoch-10.h5", tmp_path / "epoch-2.h5"
    hesscli.pack(trained.at(0.01 * trained.weights), output=early)
    hesscli.pack(trained, output=late)
    found = run_json("spectrum", late, early)
    assert (found["path"], found["flatness"]["flattest"]) == (str(late), 0)
    assert (
        f"fits worse, with a loss of {number(found['checkpoints'][0]['loss'])}"
        in found["flatness"]["sentence"]
    )


@pytest.mark.parametrize(("dead", "rate_verdict"), [(4, "safe"), (7, "safe"), (9, "undecided")])
def test_a_layer_that_is_mostly_dead_is_named_in_the_verdicts(dead, rate_verdict, tmp_path):
    rng = np.random.default_rng(0)
    x, bias = rng.normal(size=(120, 3)), np.where(np.arange(10) < dead, -50.0, 1)
    layers = [(rng.normal(size=(3, 10)), bias, "relu"), (np.ones((10, 1)), np.zeros(1), "linear")]
    model = saved(problem_of(layers, x, x[:, :1]), tmp_path / "m.h5"), "--weight-decay", 1e-3
    stability = "stability", *model, "--optimizer", "sgd", "--learning-rate", 1e-4
    for words in (("spectrum", *model), stability):
        assert (f"dense, {dead} of 10 units are dead" in verdict_of(run(*words).stdout)) == (dead > 5)
    found = run_json(*stability)
    assert found["verdict"] == rate_verdict
    assert found["dead_units"] == ({"layer": "dense", "dead": dead, "units": 10} if dead > 5 else None)


def test_a_raw_table_with_a_loss_far_above_chance_gets_the_command_to_paste():
    words = (
        "info",
        SAMPLES / "iris.pt2",
        "--data",
        SAMPLES / "iris.csv",
        "--target",
        "species",
        "--loss",
        "CrossEntropyLoss",
    )
    [mended] = next_commands(run(*words).stdout)
    assert mended == [*map(str, words), "--standardize"]
    assert run_json(*mended)["advice"] is None


def test_units_without_a_gradient_for_another_reason_are_not_called_dead():
    rng = np.random.default_rng(0)
    x, kernel, few = rng.normal(size=(120, 1)), rng.normal(size=(1, 10)), np.arange(10) < 2
    head = np.ones((10, 1)), np.zeros(1), "linear"
    pruned = problem_of([(kernel * few, 1.0 * few, "relu"), head], x, x)
    hinge = problem_of(
        [(kernel / 100, 2.0 * few - 2, "linear")], x, np.eye(10)[[0] * 120], "categorical_hinge"
    )
    kinks = [(np.ones((1, 10)), np.where(few, 1, -0.5), "relu"), head]
    one_row = problem_of(kinks, x, x, sample_weight=1.0 * (np.arange(120) == abs(x).argmin()))
    assert [hesscli.info(each).setting.dead_units for each in (pruned, hinge, one_row)] == [None] * 3


def test_a_standardized_table_with_an_outlier_is_not_called_raw(tmp_path):
    x = np.random.default_rng(0).standard_t(4, size=(200, 4))
    x = (x - x.mean(0)) / x.std(0)
    table = np.c_[x, np.arange(200) % 3]
    np.savetxt(path := tmp_path / "rows.csv", table, delimiter=",", header="a,b,c,d,y", comments="")
    setting = hesscli.info(SAMPLES / "iris.pt2", data=path, target="y", loss="CrossEntropyLoss").setting
    assert abs(x).max() > 6 and setting.loss > 2 * np.log(3) and setting.advice is None
