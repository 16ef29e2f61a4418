"""Reports and help as a newcomer meets them: the answer, the next command, and a narrow terminal."""

import io
import re
import shlex
import shutil
from pathlib import Path

import pytest

from hesscli.cli import COMMANDS
from hesscli.report.document import Document, Section, Table
from hesscli.report.terminal import render_for
from hesscli.text import number
from tests.commands import run, run_json

SAMPLES = Path(__file__).parents[2] / "sample_models"


@pytest.mark.parametrize("name", ["exact", "spectrum"])
def test_a_point_that_is_not_stationary_is_told_how_sharp_it_is_and_where(name):
    words = name, SAMPLES / "model.h5", "--rows", 40
    found, verdict = run_json(*words), run(*words).stdout.split("Verdict")[-1]
    verdict = " ".join(verdict.replace("│", " ").split())
    assert found["verdict"] == "not stationary"
    assert f"is {number(found['largest']['low'])}, greatest in layer {found['sharpest_layer']}." in verdict


def test_the_next_commands_can_be_pasted_and_read_the_same_rows(tmp_path):
    model = shutil.copy(SAMPLES / "model.h5", tmp_path / "my model.h5")
    data = "--data", SAMPLES / "iris.csv", "--target", "species", "--standardize", "--rows", 40, "--seed", 3
    report = run("info", model, *data, "--weight-order").stdout
    commands = [shlex.split(line) for line in re.findall(r"^  hesscli (.*)", report, re.MULTILINE)]
    assert [words[0] for words in commands] == ["spectrum", "stability", "prune", "posterior"]
    loss = run_json("info", model, *data)["loss"]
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
