"""One declaration of an option serves the command line and Python, and each hears of it in its own words."""

import inspect
import pickle
import re
import sys
from importlib import import_module
from pkgutil import walk_packages
from types import SimpleNamespace
from typing import Annotated, TypedDict, Unpack

import pytest

import hesscli
from hesscli.api.result import Result
from hesscli.cli import COMMANDS
from hesscli.engine.operators import MATRICES, Hessian
from hesscli.keywords import ParsedOptions, declared_options, under, with_options
from hesscli.options import Count, Names, Number, Switch, at_least
from tests.cli.models import random_model
from tests.commands import run, run_json

OF_THE_REPORT = {"--json", "--html", "--junit", "--force"}  # a function returns its result instead


@pytest.mark.parametrize("name", COMMANDS)
def test_every_keyword_is_a_flag_and_every_flag_a_keyword(name):
    parameters = inspect.signature(getattr(hesscli, name)).parameters.values()
    keywords = {each.name for each in parameters if each.kind == each.KEYWORD_ONLY} - {"figures"}
    shown = set(re.findall(r"^  (?:-o, )?(--[a-z-]+)", run(name, "--help").stdout, re.MULTILINE))
    flags = {flag.replace("--no-", "--") for flag in shown}
    assert flags | OF_THE_REPORT == {f"--{word.replace('_', '-')}" for word in keywords} | OF_THE_REPORT


def test_a_new_command_and_its_options_need_only_their_declarations(monkeypatch):
    @under("Tables")
    class Keywords(TypedDict, total=False):
        one_hot: Annotated[list[str], Names("Columns of categories.", "COLUMNS")]

    class Parsed(ParsedOptions, of=Keywords): ...

    class ToyResult(dict, Result, command="toy"): ...

    @with_options
    def toy(
        model,
        *,
        batch_size: Annotated[int, Count("Rows in a batch.", "B", least=2)] = 32,
        decay: Annotated[float | None, Number("A penalty.", "X", at_least(0), by_default="stored")] = None,
        momentum: Annotated[bool, Switch("Leave it out.")] = True,
        **options: Unpack[Keywords],
    ):
        return ToyResult(values=[batch_size, decay, momentum, list(Parsed.parse(options).one_hot)])

    monkeypatch.setitem(COMMANDS, "toy", COMMANDS["info"])
    monkeypatch.setattr("hesscli.cli.command.import_quickly", import_module)
    monkeypatch.setitem(sys.modules, "hesscli.api.toy", SimpleNamespace(toy=toy))
    monkeypatch.setitem(sys.modules, "hesscli.report.toy", SimpleNamespace(json_keys=dict))

    assert run_json("toy", "m")["values"] == toy("m")["values"] == [32, None, True, []]
    typed = run_json("toy", "m", "--batch-size", 8, "--decay", 0, "--no-momentum", "--one-hot", "a")
    called = toy("m", batch_size=8, decay=0, momentum=False, one_hot="a")
    assert typed["values"] == called["values"] == [8, 0.0, False, ["a"]]
    assert "--batch-size takes whole numbers from 2" in run("toy", "m", "--batch-size", 1).stderr
    with pytest.raises(hesscli.InputError, match="`batch_size` takes whole numbers from 2"):
        toy("m", batch_size=1)
    text = " ".join(run("toy", "--help").stdout.split())
    assert "--batch-size B Rows in a batch. [default: 32] --decay X A penalty. [default: stored]" in text
    assert "Tables: --one-hot COLUMNS Columns of categories." in text


def test_a_new_kind_of_matrix_needs_only_its_entry(model, monkeypatch):
    monkeypatch.setitem(MATRICES, "again", Hessian)
    assert "|again]" in run("spectrum", "--help").stdout
    assert run_json("spectrum", model, "--matrix", "again")["matrix"] == "again"
    assert hesscli.spectrum(model, matrix="again").top.values[0] == hesscli.spectrum(model).top.values[0]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_value_of_the_wrong_type_is_refused_by_its_keyword(name, model, tmp_path):
    function, required = getattr(hesscli, name), {"output": tmp_path / "p.h5"} if name == "pack" else {}
    checked_where_used = {"data", "against", "against_gradient", "predict", "validate", "scheduler"}
    for keyword in declared_options(function).keys() - checked_where_used:
        with pytest.raises(hesscli.InputError, match=f"^`{keyword}` (takes|must be) "):
            function(model, **{**required, keyword: object()})


def test_each_front_end_hears_its_own_spelling(model, tmp_path):
    with pytest.raises(ValueError, match=r"^`top` takes whole numbers from 0, not -1$"):
        hesscli.spectrum(model, top=-1)
    assert (
        run("spectrum", model, "--top", -1).stderr == "hesscli: --top takes whole numbers from 0, not '-1'\n"
    )
    bare = random_model(tmp_path / "bare.h5", rows=0)
    with pytest.raises(hesscli.InputError, match=r"`synthetic=200`.* Pass:\n  data='DATA.npz'$") as caught:
        hesscli.spectrum(bare)
    assert "--" not in str(caught.value).replace(str(bare), "")
    assert run("spectrum", bare).stderr.endswith(f"Run:\n  hesscli spectrum {bare} --data DATA.npz\n")


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("load", "standardise", "standardize"),
        ("check", "max_eigenvalues", "max_eigenvalue"),
        ("spectrum", "tops", "top"),
        ("hessian_operator", "layer", "layers"),
    ],
)
def test_a_mistyped_keyword_is_a_type_error_with_the_nearest_name(name, typed, meant):
    with pytest.raises(TypeError, match=rf"^{name}\(\) got .* '{typed}'; did you mean '{meant}'\?$"):
        getattr(hesscli, name)("absent.h5", **{typed: 1})


def test_every_exception_pickles():
    names = [found.name for found in walk_packages(hesscli.__path__, "hesscli.")]
    modules = [import_module(name) for name in names if ".live." not in name]  # those import a framework
    classes = {each for module in modules for each in vars(module).values() if isinstance(each, type)}
    errors = [kind("why") for kind in classes if issubclass(kind, hesscli.InputError)]
    assert len(errors) >= 3
    for error in errors:
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (type(error), "why", vars(error))
