"""Runs the commands that the manual shows, and follows its links."""

import glob
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.commands import run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
NEEDS_MORE_THAN_THE_SAMPLES = re.compile(r"^(make|pip|pipx|uv|git clone|cd|source|export|dask) |--scheduler")


def each_page(test):
    return pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)(test)


def shell_lines(page):
    blocks = [text for language, text in FENCED.findall(page.read_text("utf-8")) if language == "sh"]
    return [line.strip() for line in "".join(blocks).replace("\\\n", " ").splitlines()]


def expanded(word):
    return sorted(glob.glob(word)) or [word]  # noqa: PTH207


@each_page
def test_the_commands_succeed_in_the_order_shown(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "sample_models", tmp_path / "sample_models")
    monkeypatch.chdir(tmp_path)
    for line in shell_lines(page):
        words = shlex.split(line, comments=True)
        if words and not NEEDS_MORE_THAN_THE_SAMPLES.search(line):
            assert Path(words[0]).name == "hesscli", f"this test cannot run: {line}"
            result = run(*(name for word in words[1:] for name in expanded(word)))
            assert (result.exit_code, result.stderr) == (0, ""), line


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


@each_page
def test_the_links_lead_to_files_and_headings(page):
    for link in relative_links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_leads_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in relative_links(ROOT / "README.md")}
    assert set(PAGES[1:]) <= linked
