"""Replays the `console` blocks of the README and the tutorial.

A block is one command, and excerpts of its output between lines of `...`. A command must exit 0, unless
it ends in `# exits 1`. `python -m tests.transcripts` pastes today's output into each excerpt, from the
line most like its first to the line most like its last.
"""

import contextlib
import difflib
import math
import re
import shlex
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.commands import run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs/tutorial.md"]
BLOCK = re.compile(r"^```console\n\$ (.*)\n((?s:.*?))^```$", re.MULTILINE)
GAP = re.compile(r"^\.\.\.\n", re.MULTILINE)
TOKEN = re.compile(r"-?\d[\d,]*(?<!,)(?:\.\d+)?(?:e-?\d+)?%?|[A-Za-z]+")


@dataclass(frozen=True)
class Transcript:
    command: str
    quoted: str
    output: str

    def untrue_excerpts(self):
        """Return the excerpts that the output lacks, whatever its spacing, rules and round-off."""
        return [excerpt for excerpt in GAP.split(self.quoted) if not self._holds(TOKEN.findall(excerpt))]

    def _holds(self, quoted):
        printed = TOKEN.findall(self.output)
        starts = range(len(printed) - len(quoted) + 1)
        return any(all(map(self._agree, quoted, printed[start:])) for start in starts)

    def _agree(self, *tokens):
        if any(token.isalpha() for token in tokens):
            return tokens[0] == tokens[1]
        numbers = [float(token.replace(",", "").rstrip("%")) for token in tokens]
        # Round-off sends pruning down another path, which moves an accuracy by a point or two.
        if self.command.startswith("hesscli prune"):
            in_percent = tokens[0].endswith("%")
            return math.isclose(*numbers, abs_tol=2.5) if in_percent else math.isclose(*numbers, rel_tol=0.3)
        # A last digit of three may differ, and a figure below 1e-10 is round-off itself.
        return math.isclose(*numbers, rel_tol=0.01, abs_tol=1e-10)

    def refreshed(self):
        """Return the block, with each excerpt cut anew from the output."""
        lines, excerpts = self.output.splitlines(keepends=True), []
        for excerpt in GAP.split(self.quoted):
            if old := excerpt.splitlines(keepends=True):
                lines = lines[_most_like(old[0], lines) :]
                excerpt = "".join(lines[: _most_like(old[-1], lines) + 1])
            excerpts.append(excerpt)
        return f"```console\n$ {self.command}\n" + "...\n".join(excerpts) + "```"


def _most_like(line, lines):
    return lines.index(difflib.get_close_matches(line, lines, n=1, cutoff=0)[0])


def replay(text, scratch):
    """Return a page's transcripts, run in order on a copy of the samples, from where its `cd` leads."""
    shutil.copytree(ROOT / "sample_models", scratch / "sample_models")
    transcripts = []
    with contextlib.chdir(scratch.joinpath(*re.findall(r"^cd (\S+)$", text, re.MULTILINE))):
        for command, quoted in BLOCK.findall(text):
            result = run(*shlex.split(command, comments=True)[1:])
            assert (result.exit_code, result.stderr) == (int(command.endswith("# exits 1")), ""), command
            transcripts.append(Transcript(command, quoted, result.stdout))
    return transcripts


def refresh(page):
    text = page.read_text("utf-8")
    with tempfile.TemporaryDirectory() as scratch:
        transcripts = iter(replay(text, Path(scratch)))
    page.write_text(BLOCK.sub(lambda _: next(transcripts).refreshed(), text), "utf-8")


if __name__ == "__main__":
    for page in PAGES:
        refresh(page)
