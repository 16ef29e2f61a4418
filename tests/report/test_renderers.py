import io
import re
from base64 import b64decode
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from rich.cells import cell_len

from hesscli.report import formats
from hesscli.report.document import BlockGrid, Document, Facts, Listing, Note, Section, Table
from hesscli.report.figures import Axis, Bars, Guide, HeatMap, Plot, Series
from hesscli.report.page import render_page
from hesscli.report.page.drawing import pooled
from hesscli.report.terminal import render_for
from hesscli.text import Verdict, number

MARKUP = "<i>x[bold]y:smile:$^$"
CONTROLS = "a\x1b[2J\r\n\x9b\u202e\udcffz"
SPELLED_OUT = r"a\x1b[2J\r\n\x9b\u202e\udcffz"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def document_of(*parts):
    return Document("test", "model.h5", [Section("Title", parts)])


def as_text(document, encoding="utf-8"):
    return render_for(io.TextIOWrapper(io.BytesIO(), encoding), document)


def every_part(name):
    series = [Series(name, [1, 2, 3], [1, 4, 9], "line-points", error=0.5)]
    parts = [
        Note(name, "warn"),
        Facts([(name, name)]),
        Table([name, "Count"], [[name, "1"]], name),
        BlockGrid([name], [1], np.ones((1, 1)), name),
        Verdict(name, name),
        Plot(name, Axis(name), Axis(name), series, [Guide(name, y=2)], name, in_terminal=True),
        Bars(name, Axis(name), [name], [(name, [1.0])]),
        HeatMap(name, np.eye(2), [(name, 2)], mark=(0, 1)),
    ]
    return Document("test", name, [Section(name, parts)], Verdict(name, name, "bad"))


def grid_of(count):
    scales = 10 ** np.linspace(0, -4, count)
    return BlockGrid([f"block_{i}/kernel" for i in range(count)], [1024] * count, np.outer(scales, scales))


def test_markup_is_printed_as_typed_and_control_characters_are_spelled_out():
    text = as_text(every_part(MARKUP))
    assert text.count(MARKUP) == text.count("<i>") == 19
    text = as_text(every_part(CONTROLS)) + as_text(document_of(Listing([CONTROLS])))
    assert SPELLED_OUT in text
    assert all(line.isprintable() for line in text.split("\n"))


def test_names_stay_text_on_the_page_and_in_its_figures():
    page = render_page(every_part(f"_{MARKUP}\x1b"))
    assert "<i>" not in page
    assert "\x1b" not in page
    assert "&lt;i&gt;x[bold]y" in page
    images = re.findall(r'base64,([^"]+)"', page)
    counts = [list(ElementTree.fromstring(b64decode(image)).itertext()) for image in images]
    assert [sum(rf"_{MARKUP}\x1b" in text for text in texts) for texts in counts] == [4, 3, 2]


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
@pytest.mark.parametrize("name", ["long_name_" * 20, "層" * 50])
def test_long_and_wide_names_fit_80_columns_in_any_encoding(name, encoding):
    text = as_text(every_part(name), encoding)
    assert max(map(cell_len, text.splitlines())) <= 80
    assert text.isascii() == (encoding == "ascii")


def test_a_command_to_paste_is_never_wrapped():
    command = "hesscli exact " + "--flag value " * 10 + "end"
    assert command in as_text(document_of(Listing([command])))


def test_colour_needs_a_terminal_and_respects_no_color(monkeypatch):
    for variable in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    document = document_of(Note("wrong", "bad"))
    assert "\x1b[31m" in render_for(Terminal(), document)
    assert "\x1b" not in as_text(document)
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in render_for(Terminal(), document)


@pytest.mark.parametrize("count", [1, 4, 12, 13, 60, 130])
def test_the_block_grid_fits_and_names_every_tensor(count):
    text = as_text(document_of(grid_of(count)))
    assert max(map(len, text.splitlines())) <= 80
    for index in range(count):
        assert re.search(rf"^ +{index + 1} block_{index}/kernel +1,024 +\S+", text, re.MULTILINE)


def test_shades_follow_their_key():
    values = np.diag([5000.0, 500, 50, 5, 0.5] * 3)
    text = as_text(document_of(grid_of(15)._replace(values=values)), "ascii")
    assert "# > 1000   * > 100   + > 10   : > 1   . > 0" in text
    assert re.findall(r"1,024 +(\S+)", text)[:5] == ["##", "**", "++", "::", ".."]


def test_a_point_lands_on_the_ticks_of_its_values():
    series = Series("", [1e-6, 1e-3, 1], [-1000, 100, 1000], "points")
    plot = Plot("", Axis("x", "log"), Axis("y", "signed-log", 10), [series], in_terminal=True)
    lines = as_text(document_of(plot), "ascii").splitlines()
    (middle,) = (line for line in lines if line.split()[:1] == ["100"])
    (labels,) = (line for line in lines if "0.001" in line)
    assert middle.index("*") == labels.index(" 0.001 ") + 3


@pytest.mark.parametrize("scale", ["linear", "log", "signed-log"])
def test_plots_survive_values_that_an_axis_cannot_show(scale):
    cases = [[], [0.0], [2.0, 2.0], [np.nan, np.inf, -1.0], [1e-300, 1e300]]
    styles = ["points", "area", "line", "line-points", "dashed"]
    plots = [
        Plot("", Axis("x", scale), Axis("y", scale), [Series("s", values, values, style)], in_terminal=True)
        for values in cases
        for style in styles
    ]
    assert as_text(document_of(*plots), "ascii").count("+--") >= len(plots)
    assert render_page(document_of(*plots[5:20:6])).count("<img") == 3


def test_a_pixel_keeps_the_largest_entry_that_it_covers_with_its_sign():
    matrix = np.random.default_rng(0).uniform(-1, 1, (103, 103))
    matrix[102, 0], matrix[50, 50] = -7, 5
    pixels = pooled(matrix, 5)
    assert (pixels.shape, pixels[4, 0], pixels[2, 2]) == ((5, 5), -7, 5)
    assert np.array_equal(pooled(matrix, 600), matrix)


def test_json_is_strict_and_plain():
    record = SimpleNamespace(path=Path("m.h5"), values=np.array([1, np.nan, -np.inf]), internal=0)
    keys = {"record": formats.pick(record, "path values"), "pair": (1, 2), "is": np.True_}
    assert formats.plain(keys) == {
        "record": {"path": "m.h5", "values": [1.0, None, None]},
        "pair": [1, 2],
        "is": True,
    }


@pytest.mark.parametrize("record", [Note("n"), SimpleNamespace(text="n")])
def test_no_record_is_dumped_whole(record):
    with pytest.raises(TypeError, match="must be named"):
        formats.plain({"records": [record]})


def test_numbers_are_short():
    values = [0.12436, 12345, 99999, -3.2e-7, 1.5e12, -0.0, None, np.nan, np.inf]
    assert list(map(number, values)) == ["0.1244", "12340", "1e5", "-3.2e-7", "1.5e12", "0", "-", "-", "inf"]


def test_wide_characters_leave_the_grid_as_much_room_as_narrow_ones():
    narrow, wide = (
        as_text(document_of(grid_of(6)._replace(labels=[letter * 40] * 6))) for letter in ("n", "層")
    )
    assert wide.count("Size") == narrow.count("Size")


def test_whole_numbers_get_whole_ticks():
    plot = Plot("", Axis("rank"), Axis("y"), [Series("", [1, 2], [0.5, 0.25], "points")], in_terminal=True)
    assert as_text(document_of(plot)).splitlines()[-2].split() == ["1", "2"]


def test_a_long_name_does_not_push_the_grid_off_the_page():
    page = render_page(document_of(grid_of(13)._replace(labels=["n" * 200] * 13)))
    assert max(map(len, re.findall(r">(n[n.]+)<", page))) == 32
    assert "The darkest is 1," in page


def test_shortened_labels_keep_the_number_that_tells_their_layers_apart():
    labels = [f"multi_head_attention_{index}/query/kernel" for index in range(40)]
    text = as_text(document_of(grid_of(40)._replace(labels=labels)))
    assert all(f"_{index}/query/kernel" in text for index in range(40))
