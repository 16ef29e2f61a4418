import errno
import os
import resource
import signal
import subprocess
import sys

import pytest

from hesscli.spelling import typed_words
from tests.cli.models import random_model
from tests.commands import PROGRAM, run, run_process


def fail_with(monkeypatch, error):
    def fail(*arguments):
        raise error

    monkeypatch.delenv("HESSCLI_TRACEBACK", raising=False)
    monkeypatch.setattr("hesscli.engine.operators.exact_hessian", fail)


def assert_one_line(result, status, *words):
    assert (result.exit_code, result.stdout) == (status, "")
    (line,) = result.stderr.splitlines()
    assert all(word in line for word in words), line


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["exact"], "MODEL"),
        (["exakt"], "exakt"),
        (["--jsno"], "--jsno"),
        (["exact", "m.h5", "--jsno"], "--json"),
        (["exact", "m.h5", "--seed", "x"], "--seed"),
        (["exact", "absent.h5"], "absent.h5"),
        (["exact", "a\x1b[2J\nb.h5"], r"a\x1b[2J\nb.h5"),
        (["exact", "absent.h5", "--html", "no/folder.html"], "no folder"),
    ],
)
def test_wrong_usage_and_unusable_input_are_one_line_and_exit_2(words, cause):
    assert_one_line(run(*words), 2, cause)


@pytest.mark.parametrize(
    ("error", "status", "word"),
    [
        (MemoryError(), 2, "out of memory"),
        (OSError(errno.ENOSPC, "No space left"), 2, "No space left"),
        (ValueError("two\n  lines"), 3, "HESSCLI_TRACEBACK=1"),
        (EOFError(), 3, "EOFError"),
    ],
)
def test_no_other_failure_looks_like_a_verdict(model, monkeypatch, error, status, word):
    fail_with(monkeypatch, error)
    assert_one_line(run("exact", model), status, word)


def test_a_mistyped_command_is_not_remembered():
    run("--jsno")
    assert typed_words.get() == ()


def test_the_traceback_is_there_on_request(model, monkeypatch):
    fail_with(monkeypatch, ValueError("deep"))
    result = run("exact", model, env={"HESSCLI_TRACEBACK": "1"})
    assert result.exit_code == 3
    assert "in dense" in result.stderr


def test_outputs_are_refused_before_the_work(model, monkeypatch):
    fail_with(monkeypatch, AssertionError("the work began"))
    page = model.with_name("page.html")
    assert_one_line(run("check", model, "--html", page, "--junit", page), 2, "both name")
    page.symlink_to(model)
    assert_one_line(run("exact", model, "--html", page), 2, "is an input")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert_one_line(run("exact", model, "--html", model.with_name("H.html")), 2, "hesscli[report]")


@pytest.mark.parametrize("option", ["--html", "--junit"])
def test_a_report_option_taken_for_a_flag_does_not_overwrite_the_first_model(model, option):
    first = random_model(model.with_name("first.h5"))
    before = first.read_bytes()
    assert_one_line(run("check", option, first, model), 2, "--force", "first.h5")
    assert first.read_bytes() == before


def test_a_page_is_written_whatever_backend_a_notebook_passes_on(model):
    notebook = {**os.environ, "MPLBACKEND": "not_installed_here"}
    result = run_process("exact", model, "--html", model.with_name("H.html"), env=notebook)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", ["H.npy", "H.h5"])
def test_a_full_disk_is_exit_2_and_leaves_no_file(model, name):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    result = run_process("exact", model, "--save", model.with_name(name), preexec_fn=limit)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
    assert list(model.parent.iterdir()) == [model]


def run_patched(patch, *words):
    script = f"""
import os, signal, numpy, hesscli.cli
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
{patch}
hesscli.cli.main()"""
    return subprocess.run([sys.executable, "-c", script, *words], capture_output=True, timeout=60)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_the_middle_of_saving_leaves_no_file(model, number):
    patch = f"numpy.save = lambda stream, matrix: (stream.write(b'half'), signal.raise_signal({number}))"
    result = run_patched(patch, "exact", model, "--save", model.with_name("H.npy"))
    assert (result.returncode, result.stderr) == (-number, b"")
    assert list(model.parent.iterdir()) == [model]


def test_ctrl_c_ends_a_long_call_that_holds_the_interpreter(model):
    """As SciPy's LAPACK does, and as `sum` does here."""
    patch = """
import itertools
def endless(matrix):
    os.system(f"(sleep 0.2; kill -INT {os.getpid()}) &")
    sum(itertools.repeat(0))
numpy.linalg.eigvalsh = endless"""
    assert run_patched(patch, "exact", model).returncode == -signal.SIGINT


@pytest.mark.parametrize(
    ("words", "status"),
    [(["exact", "m.h5"], 0), (["check", "m.h5", "--max-eigenvalue", "1e-9"], 1), (["--help"], 0)],
)
def test_a_closed_pipe_is_quiet_and_keeps_the_status(tmp_path, words, status):
    random_model(tmp_path / "m.h5")
    reader, writer = os.pipe()
    os.close(reader)
    buffered = {**os.environ, "PYTHONUNBUFFERED": ""}
    result = subprocess.run(
        [*PROGRAM, *words], stdout=writer, stderr=subprocess.PIPE, cwd=tmp_path, env=buffered
    )
    os.close(writer)
    assert (result.returncode, result.stderr) == (status, b"")
