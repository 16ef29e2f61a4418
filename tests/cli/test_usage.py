import io
import json
import os
import shlex
import subprocess
import sys
import threading
from importlib.metadata import version

import click
import pytest

import hesscli
from hesscli import progress
from hesscli.cli import COMMANDS, main, progress_bar
from tests.cli.models import random_model
from tests.commands import run, run_process


@pytest.mark.parametrize("name", COMMANDS)
def test_every_help_fits_and_has_examples_whose_flags_exist(name):
    text = run(name, "--help").stdout
    assert max(map(len, text.splitlines())) <= 80
    examples = [shlex.split(line, comments=True) for line in text.split("Examples:\n")[1].splitlines()]
    command = main.get_command(None, name)
    assert examples
    for words in examples:
        assert words[:2] == ["hesscli", name]
        command.make_parser(click.Context(command)).parse_args(words[2:])


def test_the_version_is_the_packages():
    assert run("--version").stdout == f"hesscli {version('hesscli')}\n" == f"hesscli {hesscli.__version__}\n"


@pytest.mark.parametrize(
    ("typed", "offer"),
    [("ex", "plain,exact"), ("exact m.h5 --sa", "plain,--save"), ("exact --save no/H.npy ", "file,")],
)
def test_shell_completion(typed, offer):
    shell = {
        "_HESSCLI_COMPLETE": "bash_complete",
        "COMP_WORDS": f"hesscli {typed}",
        "COMP_CWORD": str(typed.count(" ") + 1),
    }
    assert run(env=shell).stdout.split() == [offer]


def test_every_public_name_can_be_imported():
    assert set(COMMANDS) < set(hesscli.__all__)
    assert all(getattr(hesscli, name).__name__ == name for name in hesscli.__all__)


def test_json_imports_nothing_heavy_and_prints_nothing_else(model):
    words = [sys.executable, "-X", "importtime", "-m", "hesscli", "exact", model, "--json"]
    result = subprocess.run(words, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"rich", "scipy", "pandas", "matplotlib", "jinja2", "distributed", "psutil"}
    assert json.loads(result.stdout)["schema"] == 1


def test_the_c_locale_gets_ascii(tmp_path):
    path = random_model(tmp_path / "m.h5", names=["größe", "<i>x[bold]y"])
    result = run_process("exact", path, env={**os.environ, "LC_ALL": "C"})
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.isascii()
    assert r"gr\xf6\xdfe/kernel" in result.stdout
    assert "<i>x[bold]y/bias" in result.stdout


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal
        self.half_done = threading.Event()

    def write(self, text):
        if "50%" in text:
            self.half_done.set()
        return super().write(text)


@pytest.mark.parametrize(
    ("is_terminal", "patience", "shown"), [(True, 0, True), (False, 0, False), (True, 60, False)]
)
def test_a_bar_is_shown_only_on_a_terminal_and_only_for_long_work(monkeypatch, is_terminal, patience, shown):
    screen = Screen(is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress_bar, "PATIENCE_SECONDS", patience)
    with progress_bar.progress_bars(), progress.task("[bold]Work", 4) as advance:
        advance(2)
        screen.half_done.wait(30 if shown else 0.2)
    assert ("[bold]Work" in screen.getvalue()) == screen.half_done.is_set() == shown
