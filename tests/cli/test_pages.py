"""Every kind of report, in the terminal and in a real browser."""

import shutil
from pathlib import Path

import pytest

from hesscli.cli import COMMANDS
from tests.cli.every_command import NAME, arguments_by_command
from tests.commands import run

FEWEST_FIGURES = {"info": 0, "exact": 2, "check": 2, "spectrum": 4, "approx": 3, "posterior": 2, "factor": 2}


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("there is no Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_terminal_report_fits_and_is_plain_ascii_where_it_must_be(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run(command, *arguments_by_command(Path())[command], charset="ascii")
    assert (result.exit_code, result.stderr) == (0, "")
    assert all(len(line) <= 80 and line.isprintable() for line in result.stdout.split("\n"))
    assert "\\u" not in result.stdout


@pytest.mark.parametrize("command", FEWEST_FIGURES)
def test_the_page_loads_with_no_error_and_no_outside_request(command, browser, tmp_path):
    path = tmp_path / "report.html"
    result = run(command, *arguments_by_command(tmp_path)[command], "--html", path)
    assert (result.exit_code, result.stderr) == (0, "")
    page, problems, requests = browser.new_page(offline=True), [], []
    page.on("console", lambda message: problems.append(message.text))  # the security policy's refusals too
    page.on("pageerror", lambda error: problems.append(error.message))
    page.on("request", lambda request: requests.append(request.url))

    page.goto(path.as_uri())

    assert problems == []
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    widths = page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")
    assert len(widths) >= FEWEST_FIGURES[command]
    assert all(widths)
    assert page.locator("i, script").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    if command in ("info", "exact", "spectrum", "posterior"):
        assert NAME in page.inner_text("main")
    page.set_viewport_size({"width": 375, "height": 700})  # a phone
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.locator(".facts td").first.bounding_box()["width"] > 375 / 2
    page.close()
