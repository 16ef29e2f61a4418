"""Tables as people save them give the numbers of the clean file, or a message that names the cause."""

import shlex
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import xlsxwriter

from hesscli.api.load import load, load_rows
from hesscli.errors import InputError
from hesscli.loaders.native import write_native
from tests.commands import run, run_json
from tests.small_models import cross_entropy_of_stack, labelled_rows, refusal, stack, two_heads

X, Y = labelled_rows()
NAMES = ["iris setosa", "iris versicolor", "iris virginica"]
HEADER = ["a", "b", "c", "d", "species"]
ROWS = [[*x, NAMES[y]] for x, y in zip(X.tolist(), Y, strict=True)]


def text_of(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


CLEAN = text_of([HEADER, *ROWS])
BODY = text_of(ROWS)
EUROPEAN = text_of([HEADER, *ROWS], ";").replace(".", ",")


def with_column(name, cells):
    return text_of([cell, *row] for cell, row in zip([name, *cells], [HEADER, *ROWS], strict=False))


def with_cell(row, column, cell):
    rows = [list(cells) for cells in ROWS]
    rows[row][column] = cell
    return text_of([HEADER, *rows])


@pytest.fixture
def saved(tmp_path):
    def save(text, name="table.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return save


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path) as book:
        for name, (corner, rows) in sheets.items():
            sheet = book.add_worksheet(name)
            for offset, row in enumerate(rows):
                sheet.write_row(corner + offset, corner, row)
    return path


def assert_clean(path, **options):
    data = load(stack(), data=path, **{"target": "species", **options}).data
    np.testing.assert_array_equal(data.inputs[0], X)
    np.testing.assert_array_equal(data.targets[0], Y if data.targets[0].ndim == 1 else np.eye(3)[Y])


FORMS = {
    "clean": (CLEAN, {}),
    "byte-order mark": ("\ufeff" + CLEAN, {}),
    "CRLF": (CLEAN.replace("\n", "\r\n"), {}),
    "CR": (CLEAN.replace("\n", "\r"), {}),
    "no final line end": (CLEAN.rstrip(), {}),
    "semicolons": (CLEAN.replace(",", ";"), {}),
    "decimal commas": (EUROPEAN, {}),
    "tabs": (CLEAN.replace(",", "\t"), {}),
    "tabs and decimal commas": (EUROPEAN.replace(";", "\t"), {}),
    "aligned with spaces": ("# " + CLEAN.replace(" ", "-").replace(",", "   "), {}),
    "quoted": (text_of([f'"{cell}"' for cell in row] for row in [HEADER, *ROWS]), {}),
    "quoted decimal commas": (
        text_of([f'"{c}"' for c in line.split(";")] for line in EUROPEAN.splitlines()),
        {},
    ),
    "spaces": (CLEAN.replace(",", " , "), {}),
    "blank rows": ("\n" + CLEAN.replace("\n", "\n\n  \n,,,,\n"), {}),
    "Unicode minus and padding": (CLEAN.replace(",", "e\u22120\u00a0,").replace("e\u22120", "", 4), {}),
    "trailing separators": (CLEAN.replace("\n", ",\n"), {}),
    "title": ("Iris, measured in 1936\n\n" + CLEAN, {}),
    "padded title": ("Iris;;;;\nRows;30;;;\n;;;;\n" + EUROPEAN, {}),
    "title of two lines": ('"Iris\nflowers"\n' + CLEAN, {}),
    "Excel's separator line": ("sep=;\n" + EUROPEAN, {}),
    "groups above the header": ("sepal,sepal,petal,petal,class\n" + CLEAN, {}),
    "letter case": (CLEAN.replace("species", "SPECIES "), {}),
    "no header": (BODY, {"target": 5}),
    "no header, mark": ("\ufeff" + BODY, {"target": "last"}),
    "no header, title": ("Iris\n" + BODY, {"target": -1}),
    "no header, decimal commas": (EUROPEAN.partition("\n")[2], {"target": 5}),
    "header, by position": (CLEAN, {"target": 5, "features": "1-4"}),
    "pandas index": (with_column("", range(30)), {}),
    "pandas index, saved again": (with_column("Unnamed: 0", range(30)), {"drop": "Unnamed: 0"}),
    "pandas numbers as names": ("0,1,2,3,species\n" + BODY, {}),
    "only numbers as names": ("0,1,2,3,4\n" + BODY, {"target": 4}),
    "id": (with_column("Id", range(1, 31)), {"drop": "id"}),
    "remarks on two lines": (with_column("remarks", ['"one\ntwo, three"'] * 30), {"features": "?"}),
    "reversed": (text_of(row[::-1] for row in [HEADER, *ROWS]), {"features": ["a,b", "c", "d"]}),
    "labels from 1": (
        text_of([HEADER, *([*x, y + 1] for x, y in zip(X, Y, strict=True))]),
        {"classes": "1,2,3"},
    ),
    "one-hot": (
        text_of(
            [
                [*"abcd", "is_0", "is_1", "is_2"],
                *([*x, *(np.arange(3) == y)] for x, y in zip(X, Y, strict=True)),
            ]
        ),
        {"target": "is_*"},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_clean_numbers(saved, form):
    text, options = FORMS[form]
    assert_clean(saved(text), **options)


FAULTS = {
    "empty cell": (with_cell(3, 1, ""), {}, "row 5, column 'b' of .* is empty"),
    "word": (with_cell(3, 1, "tall"), {}, "row 5, column 'b' of .* holds 'tall'.*`drop='b'`"),
    "nan": (with_cell(3, 1, "NaN"), {}, "row 5, column 'b' of .* holds nan"),
    "after blank rows": (with_cell(1, 0, "?").replace("\n", "\n\n"), {}, "row 5, column 'a'"),
    "no label": (with_cell(29, 4, ""), {}, "row 31, column 'species' .* missing"),
    "short row": (CLEAN + "1,2\n", {}, "row 32 of .* has 2 cells"),
    "short first row": (text_of([HEADER, [1.5], *ROWS]), {}, "row 2 of .* has 1 cell,"),
    "long row": (with_cell(3, 1, "1,5"), {}, "row 5 of .* has 6 cells"),
    "first row of NA": (
        "NA,NA,NA,NA,iris setosa\n" + BODY,
        {"target": 5},
        "row 1, column 1 of .* holds 'NA'",
    ),
    "first row nearly empty": (
        "1.5,,,,iris setosa\n" + BODY,
        {"target": 5},
        "row 1, column 2 of .* is empty",
    ),
    "first row only a label": (",,,,iris setosa\n" + BODY, {"target": 5}, "row 1, column 1 of .* is empty"),
    "first row with units": ("1cm,2cm,3cm,4cm,iris setosa\n" + BODY, {"target": 5}, "row 1, column 1 of"),
    "header again": (CLEAN + CLEAN, {}, "row 32, .* repeated header"),
    "R's short header": (with_column("", range(30))[1:], {}, "has 5 names, and its rows have 6 cells"),
    "unclosed quote": (
        text_of([[*HEADER, "note"], *([*row, '"' if i == 20 else "ok"] for i, row in enumerate(ROWS))]),
        {"drop": "note"},
        "row 22 of .* stray quote",
    ),
    "totals": (with_column("name", [*range(29), "Total"]), {"drop": "name"}, "row 31, .* 'Total'"),
    "id": (with_column("Id", range(1, 31)), {}, "`drop='Id'`"),
    "id in place of a feature": (with_column("Id", range(1, 31)), {"drop": "d"}, "`drop='Id'`"),
    "extra column": (with_column("e", [0.5] * 30), {}, r"shape \(rows, 5\).*takes \(rows, 4\).*`drop`"),
    "no target": (CLEAN, {"target": None}, "`target='species'`"),
    "unknown target": (CLEAN, {"target": "kind"}, "its columns are 'a', 'b', 'c', 'd', 'species'"),
    "name without a header": (BODY, {}, "no header .* position from 1 to 5"),
    "position 0": (BODY, {"target": 0}, "position from 1 to 5"),
    "two targets of one name": (CLEAN.replace("d,", "species,", 1), {}, "could be any of columns 4, 5"),
    "two features of one name": (CLEAN.replace("b,", "a,", 1), {}, "columns 1 and 2 .* both named 'a'"),
    "target among features": (CLEAN, {"features": "a,b,c,species"}, "given twice"),
    "names or data": (
        "0,1,2,3,4\n" + "0.5,1,1,1,2\n" * 3,
        {"target": "last"},
        "`header=True` or `header=False`",
    ),
    "stated to have no header": (CLEAN, {"header": False, "target": 5}, "row 1, column 1 of .* holds 'a'"),
    "mixed marks": (EUROPEAN.replace(",", ".", 1), {}, "points and commas are mixed"),
    "only a header": (text_of([HEADER]), {}, "no rows of data"),
    "sheet": (CLEAN, {"sheet": "one"}, "`sheet` does not apply"),
    "split": (CLEAN, {"split": "train"}, "`split` does not apply"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(saved, fault):
    text, options, pattern = FAULTS[fault]
    with pytest.raises(InputError, match=pattern):
        load(stack(), data=saved(text), **{"target": "species", **options})


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (with_column("Row Id", range(1, 31)), "--drop 'Row Id'"),
        (text_of([HEADER, *([*x, y - 1] for x, y in zip(X, Y, strict=True))]), "--classes -1,0,1"),
    ],
)
def test_the_command_line_advises_flags_that_can_be_pasted(saved, tmp_path, text, advice):
    write_native(tmp_path / "model.h5", stack())
    command = ["info", tmp_path / "model.h5", "--data", saved(text), "--target", "species"]
    assert f"add {advice}" in run(*command).stderr
    loss = run_json(*command, *shlex.split(advice))["loss"]
    assert loss == pytest.approx(cross_entropy_of_stack(stack(), X, Y))


@pytest.mark.parametrize(
    ("text", "decimal", "expected"),
    [
        ("a;b\n1.234;5\n", None, "`decimal="),
        ("a;b\n1,234;5\n", None, "`decimal="),
        ('a,b\n"1,234",5\n', None, "`decimal="),
        ("a;b\n1.234;5,5\n", None, "add `decimal=','`"),
        ("a,b\n1.234,5\n", None, [1.234, 5]),
        ("a;b\n1.234;0.125\n", None, [1.234, 0.125]),
        ("a;b\n1,234;5,5\n", None, [1.234, 5.5]),
        ("a;b\n1.234;-5\n", ".", [1.234, -5]),
        ("a;b\n1.234;+5\n", ",", [1234, 5]),
        ("a;b\n1.234,5;2.000\n", None, [1234.5, 2000]),
        ('a,b\n"1,234.5",1E-3\n', None, [1234.5, 0.001]),
        ("a;b\n1,5e2;\u22122\n", None, [150, -2]),
    ],
)
def test_decimal_marks_and_thousands(saved, text, decimal, expected):
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            load_rows(saved(text), decimal=decimal)
    else:
        assert load_rows(saved(text), decimal=decimal).inputs[0].tolist() == [expected]


def test_faults_and_marks_far_down_are_seen(saved):
    whole = "a;b\n" + "1000;2000\n" * 40_000
    assert load_rows(saved(whole + "1,5;2\n")).inputs[0][-2:].tolist() == [[1000, 2000], [1.5, 2]]
    for last in ("1.234;2\n", "1;two\n", "1\n"):
        with pytest.raises(InputError, match="row 40002"):
            load_rows(saved(whole + last))


@pytest.mark.parametrize("place", [0, 30_000, 59_999, 60_000])
def test_no_row_is_lost_or_repeated_around_a_line_of_spaces(saved, place):
    lines = [f"{row},{row}.5\n" + (",\n" if row % 1000 == 0 else "") for row in range(60_000)]
    lines.insert(place, "  \n")
    x = load_rows(saved("a,b\n" + "".join(lines))).inputs[0]
    np.testing.assert_array_equal(x, np.arange(60_000)[:, None] + [0, 0.5])


def test_floats_are_read_exactly(saved, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 3)) * 10.0 ** rng.integers(-300, 300, size=(200, 3))
    text = text_of(x.tolist(), ";")
    np.savetxt(tmp_path / "numpy.txt", x, header="a b c")
    for path in (saved(text), saved(text.replace(".", ","), "commas.csv"), tmp_path / "numpy.txt"):
        np.testing.assert_array_equal(load_rows(path).inputs[0], x)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_must_be_named(saved, encoding):
    path = saved(CLEAN.replace("species", "espèce"), encoding=encoding)
    assert "`encoding=" in refusal(stack(), data=path, target="espèce")
    assert_clean(path, target="espèce", encoding=encoding)


def test_parquet(tmp_path):
    columns = dict(zip(HEADER, map(list, zip(*ROWS, strict=True)), strict=True))
    columns |= {"species": pa.array(columns["species"]).dictionary_encode(), "__index_level_0__": range(30)}
    pyarrow.parquet.write_table(pa.table(columns), path := tmp_path / "table.parquet", row_group_size=7)
    assert_clean(path)
    for cells, words in (([*X[:29, 1], None], "row 30, column 'b'"), ([[1.0]] * 30, "type list")):
        pyarrow.parquet.write_table(pa.table(columns | {"b": cells}), path)
        assert words in refusal(stack(), data=path, target="species")
    path.write_bytes(path.read_bytes()[:-20])
    assert "damaged or truncated Parquet" in refusal(stack(), data=path, target="species")


def test_workbooks(tmp_path):
    path, table = tmp_path / "table.xlsx", [HEADER, *ROWS]
    assert_clean(workbook(path, notes=(0, [["Read me"]]), iris=(2, [["Iris"], [], *table]), empty=(0, [])))
    assert_clean(workbook(path, iris=(0, ROWS)), target=5)
    workbook(path, train=(0, table), test=(3, [*table, [1, None, 3, 4, NAMES[0]]]))
    assert "the sheets 'train', 'test'; choose one with `sheet`" in refusal(
        stack(), data=path, target="species"
    )
    assert_clean(path, sheet="Train")
    assert "row 35, column 'b'" in refusal(stack(), data=path, target="species", sheet="test")


def test_quotes_commas_and_line_breaks_in_a_workbook_stay_in_their_cells(tmp_path):
    names = ['a "b" c', "b,c", "c\nd"]
    rows = [[*x, names[y]] for x, y in zip(X.tolist(), Y, strict=True)]
    assert_clean(workbook(tmp_path / "t.xlsx", iris=(0, [HEADER, *rows])), classes=names)


def with_stray(path, cell, value, sheet="iris"):
    """The clean table on the sheet "iris". A value of None only formats the cell."""
    with xlsxwriter.Workbook(path) as book:
        sheets = {name: book.add_worksheet(name) for name in ("notes", "iris")}
        sheets["notes"].write("A1", "Read me")
        for row, cells in enumerate([HEADER, *ROWS]):
            sheets["iris"].write_row(row, 0, cells)
        sheets[sheet].write(cell, value, book.add_format({"bold": True}))
    return path


@pytest.mark.parametrize("value", [1, "x", "=1+1"])
@pytest.mark.parametrize("cell", ["CA1048576", "XFD1048576", "A1048576", "XFD3", "B33", "H500"])
def test_a_stray_cell_is_named(tmp_path, cell, value):
    path = with_stray(tmp_path / "t.xlsx", cell, value)
    assert f"cell {cell} of sheet 'iris'" in refusal(stack(), data=path, target="species")


def test_a_stray_cell_beside_the_table_is_named_if_its_column_is_read(tmp_path):
    path = with_stray(tmp_path / "t.xlsx", "H5", 7)
    assert_clean(path, features="1-4")
    with pytest.raises(InputError, match="stray '7' in row 5"):
        load_rows(path, drop="species")


def test_formatted_cells_and_strays_on_other_sheets_do_not_matter(tmp_path):
    path = tmp_path / "t.xlsx"
    assert_clean(with_stray(path, "XFD1048576", None))
    assert_clean(with_stray(path, "B40", " "))
    assert_clean(with_stray(path, "XFD1048576", "x", "notes"))
    assert_clean(with_stray(path, "XFD1048576", 1, "notes"), sheet="iris")
    assert "choose one with `sheet`" in refusal(stack(), data=path, target="species")


def test_targets_in_a_table_of_their_own(saved):
    features = saved(text_of(X.tolist()), "x.csv")
    for rows in ([[NAMES[y]] for y in Y], [["kind"], *([NAMES[y]] for y in Y)], [["", 0], *enumerate(Y)]):
        assert_clean(features, target=saved(text_of(rows), "y.csv"))
    assert "add `header=True`" in refusal(
        stack(), data=features, target=saved(text_of([[0], *Y[:, None]]), "y.csv")
    )


def test_columns_are_shared_among_several_inputs_and_outputs(saved):
    path = saved(text_of([[*"pqrstuv", "species"], *([*row[:4], *row[:3], row[4]] for row in ROWS)]))
    options = {"data": path, "target": ["species", "u,v"], "classes": {"kind": NAMES[::-1]}}
    assert "list their columns in that order with `features`" in refusal(two_heads(), **options)
    data = load(two_heads(), features="s,t,p,q,r", **options).data
    for found, expected in zip(
        (*data.inputs, *data.targets), (X[:, [3, 0]], X[:, :3], 2 - Y, X[:, 1:3]), strict=True
    ):
        np.testing.assert_array_equal(found, expected)


def test_a_packed_file_remembers_how_its_rows_were_prepared(saved, tmp_path):
    model, packed, table = tmp_path / "model.h5", tmp_path / "packed.h5", saved(with_column("Id", range(30)))
    write_native(model, stack())
    flags = ["--target", "species", "--drop", "Id", "--standardize", "--classes", ",".join(NAMES[::-1])]
    assert run("pack", model, "--data", table, *flags, "-o", packed).exit_code == 0
    standard = (X - X.mean(0)) / X.std(0)
    assert run_json("info", packed)["loss"] == pytest.approx(cross_entropy_of_stack(stack(), standard, 2 - Y))
    problem = load(packed)
    assert problem.setting().classes == {"dense_1": tuple(NAMES[::-1])}
    assert any("standardized" in note for note in problem.setting().notes)
    assert "scaled when they were packed" in refusal(packed, standardize=True)

    shuffled = saved(text_of(row[::-1] for row in [HEADER, *ROWS[:2]]), "new.csv")
    for new in (shuffled, saved(text_of(X[:2].tolist()), "bare.csv"), X[:2]):
        np.testing.assert_allclose(problem.read_inputs(new)[0], standard[:2])
    for options in ({}, {"target": "Species"}):
        again = load(packed, data=shuffled, **options).data
        np.testing.assert_allclose(again.inputs[0], standard[:2])
        assert again.targets[0].tolist() == [2, 1]
    np.testing.assert_array_equal(load(packed, data=shuffled, scale=1).data.inputs[0], X[:2])


def test_new_inputs_are_the_numeric_columns_where_none_are_known(saved):
    problem = load(stack(), data=(X, Y))
    np.testing.assert_array_equal(problem.read_inputs(saved(with_column("Id", range(30))))[0], X)
    with pytest.raises(InputError, match="lacks columns that the model was given: d"):
        load(stack(), data=saved(CLEAN), target="species").read_inputs(saved("a,b,c,e\n1,2,3,5\n"))


def test_arrow_is_imported_only_for_a_table(saved):
    script = (
        "import sys, hesscli; from hesscli.api.load import load_rows\n"
        "load_rows([[1.0]]); assert 'pyarrow' not in sys.modules\n"
        "load_rows(sys.argv[1]); assert 'pyarrow' in sys.modules and 'python_calamine' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script, saved("a\n1\n")]).returncode == 0


@pytest.mark.parametrize("space", ["\u00a0", "\u202f"])
def test_thousands_separated_by_non_breaking_spaces(saved, space):
    text = "a;b;c;d\n1_234,5;2;-12_000;1_000_000,125\n7;3_000;0;4\n".replace("_", space)
    (x,) = load_rows(saved(text)).inputs
    np.testing.assert_array_equal(x, [[1234.5, 2, -12000, 1000000.125], [7, 3000, 0, 4]])
    with pytest.raises(InputError, match="not a number"):
        load_rows(saved(text.replace("234", "23")))
