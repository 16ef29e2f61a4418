"""What docs/contributing.md promises: its examples work, and the package keeps to its conventions."""

import ast
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import hesscli
from hesscli.engine import operators
from hesscli.loaders.keras.layers import registry
from hesscli.network.builder import Builder
from hesscli.network.ops.base import Op
from hesscli.network.records import Layer
from tests.commands import run_json
from tests.small_models import preceded_by, stack
from tests.spectrum.problems import random_problem, saved

ROOT = Path(__file__).parent.parent
SOURCES = {path: path.read_text() for path in (ROOT / "hesscli").rglob("*.py")}


def run_example(start, names):
    page = (ROOT / "docs/contributing.md").read_text()
    exec(re.search(rf"```text\n({start}.*?)```", page, re.DOTALL)[1], names)


@pytest.mark.parametrize("route", ["matrix", "products"])
def test_a_new_kind_of_matrix_needs_only_its_products(route, tmp_path, monkeypatch):
    monkeypatch.setitem(operators.MATRICES, "squared", None)
    run_example("class Squared", dict(vars(operators)))
    problem = random_problem()
    hessian = hesscli.exact(problem).hessian
    squared = hessian @ hessian
    found = run_json("spectrum", saved(problem, tmp_path / "m.h5"), "--matrix", "squared", "--route", route)
    assert found["top"] == pytest.approx(np.linalg.eigvalsh(squared)[::-1][:5])
    assert found["trace"] == pytest.approx(np.trace(squared))
    assert found["layers"][0]["largest"] == pytest.approx(np.linalg.eigvalsh(squared[:30, :30])[-1])


def test_a_new_op_needs_only_its_rules(monkeypatch):
    monkeypatch.setitem(registry.KINDS, "Cube", None)
    run_example("class Cube", {**vars(registry), "Builder": Builder, "Op": Op, "__name__": __name__})
    rng = np.random.default_rng(0)
    first = Layer("first", "Dense", {"use_bias": False}, {"kernel": rng.normal(size=(2, 4)) / 2})
    model = preceded_by(stack((4, 1), "linear", "mse"), (2,), first, Layer("cube", "Cube"))
    problem = hesscli.load(model, data=(rng.normal(size=(9, 2)), rng.normal(size=(9, 1))))
    assert hesscli.check(problem).passed
    assert hesscli.approx(problem).errors["diagonal_entries"].value < 1e-12


def test_no_two_classes_share_a_name():
    nodes = (node for text in SOURCES.values() for node in ast.walk(ast.parse(text)))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_flag_is_spelled_below_the_command_line():
    below = {path: text for path, text in SOURCES.items() if "cli" not in (path.parent.name, path.stem)}
    spelled = {path.name for path, text in below.items() if re.search(r"(?<![-\w])--[a-z]{2}", text)}
    assert spelled <= {"spelling.py"}
