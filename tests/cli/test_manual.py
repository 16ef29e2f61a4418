"""docs/json.md and docs/python.md against the program."""

import inspect
import re
from pathlib import Path

import pytest

import hesscli
from hesscli.cli import COMMANDS
from tests.cli.every_command import arguments_by_command
from tests.commands import run_json

ROOT = Path(__file__).parents[2]
KEYED_BY_THE_USERS_NAMES = {"accuracy", "classes", "options", "switched_off"}
KEYED_BY_THE_USERS_NAMES |= {"output_losses_before", "output_losses_after", "magnitude_output_losses"}


def keys_in(value):
    if isinstance(value, list):
        return set().union(*map(keys_in, value))
    if not isinstance(value, dict):
        return set()
    return set(value).union(*(keys_in(value[key]) for key in value.keys() - KEYED_BY_THE_USERS_NAMES))


def documented_keys(command):
    """Those in the tables' first column and those in braces, with the sections that are linked."""
    text = (ROOT / "docs/json.md").read_text()
    sections = dict(re.findall(r"^## (.+?)\n(.*?)(?=^## |\Z)", text, re.MULTILINE | re.DOTALL))
    titles = ["Every command", command, *re.findall(r"\[(\w+)\]\(#", sections[command])]
    text = "".join(sections[title] for title in titles)
    outer, inner = re.findall(r"^\| (`.*?`) \|", text, re.MULTILINE), re.findall(r"`\{(.*?)\}`", text)
    return (set(re.findall(r"[\w-]+", " ".join(found))) for found in (outer, inner))


@pytest.mark.parametrize("command", COMMANDS)
def test_the_documented_json_keys_are_the_ones_printed(command, tmp_path):
    printed = run_json(command, *arguments_by_command(tmp_path)[command])
    outer, inner = documented_keys(command)
    assert (printed["schema"], printed["command"]) == (1, command)
    assert printed.keys() <= outer
    assert keys_in(printed) == outer | inner


@pytest.mark.parametrize("command", COMMANDS)
def test_the_documented_fields_are_the_results(command):
    row = re.search(rf"^\| `{command}` \|.*\|(.*)\|$", (ROOT / "docs/python.md").read_text(), re.MULTILINE)
    fields = re.findall(r"\w+", row[1])
    signature = inspect.signature(getattr(hesscli, command))
    result = getattr(hesscli, f"{command.title()}Result")
    assert signature.return_annotation is result
    assert set(fields) <= {*dir(result), *inspect.signature(result).parameters}


def test_the_python_examples_run(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    examples = re.findall(r"```python\n(.*?)```", Path("docs/python.md").read_text(), re.DOTALL)
    exec("".join(examples), {})
    assert capsys.readouterr().out.startswith("minimum ")
