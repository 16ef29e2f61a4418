"""Runs hesscli as a user does: in this process for speed, or as a process of its own."""

import json
import subprocess
import sys

from click.testing import CliRunner

from hesscli.cli import main, progress_bar

PROGRAM = [sys.executable, "-m", "hesscli"]
# So that a busy machine changes no output.
progress_bar.FIRST_ROW_SECONDS = progress_bar.FIRST_LINE_SECONDS = progress_bar.LONG_SECONDS = 3600


def run(*words, charset="utf-8", **settings):
    return CliRunner(charset).invoke(main, list(map(str, words)), prog_name="hesscli", **settings)


def run_json(*words, status=0):
    result = run(*words, "--json")
    assert result.exit_code == status, result.stderr
    return json.loads(result.stdout, parse_constant=_refuse)


def run_process(*words, **settings):
    return subprocess.run([*PROGRAM, *map(str, words)], capture_output=True, text=True, **settings)


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")
