"""What every command's result can do in Python."""

import dataclasses
import html
import io
import multiprocessing
import pickle
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pytest

import hesscli
from hesscli.cli import COMMANDS
from hesscli.engine.chunks import Shard
from hesscli.engine.objective import Objective
from hesscli.network.records import Dataset, LossSpec, dense_stack
from tests.cli.every_command import NAME, arguments_by_command
from tests.commands import run, run_json


def calls(arguments):
    """The runs of `arguments_by_command`, from Python."""
    (model,), rows = arguments["exact"], arguments["factor"][0]
    return {
        "info": partial(hesscli.info, model, weight_order=True),
        "exact": partial(hesscli.exact, model),
        "check": partial(hesscli.check, model, sweep=True, max_eigenvalue=1000),
        "spectrum": partial(hesscli.spectrum, [model, model], density=True),
        "stability": partial(hesscli.stability, [model, model], optimizer="sgd", learning_rate=0.01),
        "approx": partial(hesscli.approx, model),
        "prune": partial(hesscli.prune, model, sparsity=0.5, output=arguments["prune"][-1]),
        "posterior": partial(
            hesscli.posterior,
            model,
            sweeps=5,
            validate=arguments["posterior"][-3],
            predict=arguments["posterior"][-1],
        ),
        "factor": partial(hesscli.factor, rows, hidden=2, sweeps=5, restarts=1),
        "pack": partial(hesscli.pack, model, output=arguments["pack"][-1]),
    }


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    return arguments_by_command(tmp_path_factory.mktemp("results"))


@pytest.fixture(scope="module", params=COMMANDS)
def result(request, arguments):
    return calls(arguments)[request.param]()


def untimed(keys):
    """With each value's exact type beside it, so that no tuple or NumPy number passes for a plain one."""
    if type(keys) is dict:
        return [(key, untimed(value)) for key, value in keys.items() if key != "timings"]
    return list(map(untimed, keys)) if type(keys) is list else (type(keys), keys)


def everything_in(result):
    found = []

    class Recorder(pickle.Pickler):
        def persistent_id(self, value):
            found.append(value)

    Recorder(io.BytesIO()).dump(result)
    return found


def test_to_dict_is_the_json(result, arguments):
    assert untimed(result.to_dict()) == untimed(run_json(result.command, *arguments[result.command]))


def test_str_is_the_terminal_report_and_has_no_colour(result, arguments, monkeypatch):
    def without_times(text):
        return re.sub(r"[\d.e-]+ m?s\b|\s", "", text)

    printed = run(result.command, *arguments[result.command]).stdout
    monkeypatch.setenv("FORCE_COLOR", "1")  # as Jupyter's kernel does
    next_command = re.compile(r"^  hesscli[ .](\w+).*", re.MULTILINE)  # which Python spells as a call
    ours, theirs = (without_times(next_command.sub(r"\1", text)) for text in (str(result), printed))
    assert ours == theirs


def test_a_result_prints_where_only_ascii_can_be_written(result, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert str(result).isascii()


def test_reprs_are_short(result):
    assert repr(result).startswith(f"<{type(result).__name__} of ")
    assert len(repr(result)) <= 160 and repr(result).isprintable()
    for value in everything_in(result):
        is_record = dataclasses.is_dataclass(value) or hasattr(value, "_fields")
        if is_record and not isinstance(value, type):
            assert "array([" not in repr(value), type(value)


def test_a_notebook_gets_the_page_in_a_frame(result):
    bundle = result._repr_mimebundle_(include=None, exclude=None)
    assert bundle["text/plain"] == str(result)
    frame = re.fullmatch(r'<iframe sandbox srcdoc="([^"<>]*)" style="[^"]*"></iframe>', bundle["text/html"])
    page = html.unescape(frame[1])
    assert f"hesscli {result.command}" in page
    assert "<i>" not in page and "\x1b" not in page
    if result.command in ("info", "exact", "spectrum", "posterior"):
        assert html.escape(NAME) in page


def test_without_the_report_extra_a_notebook_gets_the_text(result, monkeypatch):
    monkeypatch.delitem(sys.modules, "hesscli.report.page", raising=False)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert result._repr_mimebundle_() == {"text/plain": str(result)}


def test_a_report_of_many_figures_is_not_drawn_on_every_display(arguments):
    result = hesscli.check(arguments["exact"][0])
    many = dataclasses.replace(result, models=result.models * 20)
    assert many._repr_mimebundle_().keys() == {"text/plain"}


def test_a_result_pickles_without_the_objective(result):
    copy = pickle.loads(pickle.dumps(result))
    assert (copy.to_dict(), str(copy)) == (result.to_dict(), str(result))
    assert not [value for value in everything_in(result) if isinstance(value, Objective | Shard | Dataset)]


@pytest.mark.parametrize("command", ["info", "exact", "check", "spectrum", "approx", "posterior", "factor"])
def test_a_result_is_far_smaller_than_the_data(command):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8000, 30))
    if command == "factor":
        result = hesscli.factor(x, sources=1)
    else:
        model = dense_stack([(rng.normal(size=(30, 1)), np.zeros(1), "linear")], LossSpec("mse"))
        result = getattr(hesscli, command)(model, data=(x, x[:, :1] + rng.normal(size=(len(x), 1))))
    assert len(pickle.dumps(result)) < x.nbytes / 5


def test_results_come_back_from_another_process(arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for call in calls(arguments).values():
            assert untimed(pool.submit(call).result().to_dict()) == untimed(call().to_dict())


def test_the_findings_of_a_report_are_fields_of_the_result(result):
    if result.command in ("approx", "posterior", "factor"):
        assert result.verdict.headline in repr(result)
        assert result.verdict.headline in str(result)
    assert getattr(result, "cautions", None) == result.to_dict().get("cautions")
