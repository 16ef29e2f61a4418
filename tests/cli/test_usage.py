import json
import os
import shlex
import subprocess
import sys
from importlib.metadata import version

import click
import pytest

import hesscli
from hesscli.cli import COMMANDS, main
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
    [("ex", "plain,exact"), ("exact m.h5 --sav", "plain,--save"), ("exact --save no/H.npy ", "file,")],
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
