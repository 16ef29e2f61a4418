"""Seeded damage to tables and safetensors files ends in a result or an InputError, and loses no row."""

import io
import os
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from hesscli.api.load import load
from hesscli.errors import InputError
from tests.data.test_plain_weights import ACTIVATIONS, TORCH
from tests.data.test_tables import BODY, CLEAN, EUROPEAN, HEADER, ROWS, workbook
from tests.small_models import stack

TRIALS = int(os.environ.get("HESSCLI_MUTATIONS", "60"))
PIECES = [b'"', b",", b";", b"\n", b"\r", b"\0", b" ", b"\xff", b"-", b"e999", b"9" * 12, b"<", b"nan", b""]


def damaged(content, rng):
    content = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        at = rng.integers(min(len(content), rng.choice([80, 10**6])))
        piece = rng.bytes(1) if rng.random() < 0.4 else PIECES[rng.integers(len(PIECES))]
        content[at : at + rng.choice([0, len(piece), 1])] = piece
    return bytes(content)


def damaged_inside(content, rng):
    """A sound zip archive with one damaged member."""
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(result := io.BytesIO(), "w") as copy:
        chosen = rng.choice(
            [name for name in source.namelist() if "theme" not in name and "docProps" not in name]
        )
        for name in source.namelist():
            copy.writestr(name, damaged(source.read(name), rng) if name == chosen else source.read(name))
    return result.getvalue()


def survivors(path, content, damage, read):
    rng = np.random.default_rng(0)
    for _ in range(TRIALS):
        path.write_bytes(damage(content, rng))
        try:
            yield read()
        except InputError as error:
            assert str(error)


@pytest.mark.parametrize(("text", "target"), [(CLEAN, "species"), (EUROPEAN, "species"), (BODY, "last")])
def test_text(tmp_path, text, target):
    path = tmp_path / "table.csv"
    for problem in survivors(path, text.encode(), damaged, lambda: load(stack(), data=path, target=target)):
        assert len(problem.data) == len(ROWS), path.read_bytes()[:200]


def test_workbook_and_parquet(tmp_path):
    path = tmp_path / "table"
    book = workbook(path, iris=(0, [HEADER, *ROWS])).read_bytes()
    pyarrow.parquet.write_table(pa.table(list(zip(*ROWS, strict=True)), HEADER), path)
    for content, damage in ((book, damaged_inside), (path.read_bytes(), damaged)):
        for problem in survivors(path, content, damage, lambda: load(stack(), data=path, target="species")):
            assert np.isfinite(problem.data.inputs[0]).all()


def test_safetensors(tmp_path):
    path, content = tmp_path / "weights", (TORCH / "stack.safetensors").read_bytes()
    for problem in survivors(path, content, damaged, lambda: load(path, activations=ACTIVATIONS)):
        assert problem.layout.size == 46
