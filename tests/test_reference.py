"""docs/python.md gives every public function's signature."""

import inspect
import re
from pathlib import Path

import pytest

import hesscli

PAGE = (Path(__file__).parents[1] / "docs/python.md").read_text("utf-8")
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
