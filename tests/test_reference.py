"""The reference gives every public function's signature, and names every option."""

import inspect
import re
from pathlib import Path

import pytest

import hesscli
from hesscli.cli import COMMANDS, main

DOCS = Path(__file__).parents[1] / "docs"
PAGE = (DOCS / "python.md").read_text("utf-8")
FUNCTIONS = [name for name in hesscli.__all__ if inspect.isfunction(getattr(hesscli, name))]


def section(title):
    return PAGE.partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def documented_parameters(name):
    """With `**options` replaced by the table of loading options."""
    options = ", ".join(re.findall(r"`(\w+=[^`]+)`", section("Loading options")))
    listed = re.search(rf"^{name}\((.*?)\)$", section("Functions and results"), re.MULTILINE | re.DOTALL)[1]
    has_keywords = re.search(r"(?<!\*)\*(?!\*|options)", listed)
    listed = listed.replace("**options", options if has_keywords else f"*, {options}")
    namespace = {}
    exec(f"def documented({listed}): ...", namespace)
    return parameters(namespace["documented"])


def parameters(function):
    """The positional names in order, and each parameter's kind and default."""
    found = inspect.signature(function).parameters
    positional = [name for name, each in found.items() if each.kind != each.KEYWORD_ONLY]
    return positional, {name: (each.kind, each.default) for name, each in found.items()}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_documented_signature_is_the_functions(name):
    assert documented_parameters(name) == parameters(getattr(hesscli, name))


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_is_in_the_manual(command):
    manual = " ".join(page.read_text("utf-8") for page in DOCS.glob("*.md"))
    named = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", manual))
    options = [each for each in main.get_command(None, command).params if each.param_type_name == "option"]
    assert [each.name for each in options if named.isdisjoint(each.opts + each.secondary_opts)] == []
