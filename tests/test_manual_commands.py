"""Runs the commands that the manual shows, and follows its links.

`python -m tests.transcripts` refreshes the output that the README and the tutorial quote.
"""

import ast
import glob
import re
import runpy
import shlex
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import hesscli
from hesscli.cli import COMMANDS, main
from tests import transcripts
from tests.commands import run, run_json
from tests.engine.mock_cupy import mock_unless_there_is_a_gpu

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
OTHER_PROGRAMS = ("make", "pip", "dask", "source", "cd")
README, TUTORIAL = transcripts.PAGES
PYTORCH = ROOT / "docs/pytorch.md"
DIGITS = ROOT / "sample_models/digits"
IRIS = ROOT / "tests/fixtures/reference"


def each_page(test):
    return pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)(test)


def commands(page):
    """Every command of hesscli's in a block of any language, but for those that need a cluster."""
    found = []
    for language, text in FENCED.findall(page.read_text("utf-8")):
        for line in text.replace("\\\n", " ").splitlines():
            if typed := re.fullmatch(r"[\s$-]*(?:run: )?hesscli (.*)", line):
                found.append(shlex.split(typed[1], comments=True))
            elif language == "sh" and (words := shlex.split(line, comments=True)):
                assert words[0] in OTHER_PROGRAMS, f"this test cannot run: {line}"
    return [words for words in found if "--scheduler" not in words]


def expanded(word):
    return sorted(glob.glob(word)) or [word]  # noqa: PTH207


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """The samples, and the files that the manual supposes a user to have: iris classifiers and their rows."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "sample_models", "sample_models")
    shutil.copytree(ROOT / "sample_models", "models")
    shutil.copy(IRIS / "dense-iris-k2/model.h5", "model.h5")
    shutil.copy(IRIS / "dense-iris-k2/hessian.npy", "my_hessian.npy")
    for name in ("data.npz", "train.npz"):
        shutil.copy(IRIS / "dense-iris-k2/data.npz", name)
    for name in ("model.keras", "epoch-1.keras", "epoch-2.keras"):
        shutil.copy(IRIS / "dense-iris-k3/model.keras", name)
    shutil.copy("sample_models/iris.pt2", "model.pt2")
    with zipfile.ZipFile("model.keras") as archive:
        for name in ("m.weights.h5", "epoch-3.weights.h5"):
            Path(name).write_bytes(archive.read("model.weights.h5"))
        Path("m.json").write_bytes(archive.read("config.json"))
    Path("run").mkdir()
    for name, copy in (
        ("run.pt2", "graph.pt2"),
        ("run.pt", "1.pt"),
        ("run.pt", "2.pt"),
        ("run.npz", "rows.npz"),
    ):
        shutil.copy(ROOT / "tests/fixtures/torch" / name, f"run/{copy}")
    lines = Path("sample_models/iris.csv").read_text().splitlines()
    header, *rows = (f"{row or 'Id'},{line}\n" for row, line in enumerate(lines))
    for name, some in (("iris.csv", rows), ("train.csv", rows[::2]), ("test.csv", rows[1::2])):
        Path(name).write_text("".join([header, *some]))
    normal = np.random.default_rng(0).normal
    for name in ("rows.npz", "val.npz", "new.npz"):
        np.savez(name, x=normal(size=(12, 4)), y=np.tile(np.eye(3), (4, 1)))
    np.savez(
        "weights.npz", W1=normal(size=(4, 5)), b1=normal(size=5), W2=normal(size=(5, 3)), b2=normal(size=3)
    )
    shapes = {"0.weight": (5, 4), "2.weight": (6, 5), "4.weight": (3, 6)}
    save_file({name: normal(size=shape) for name, shape in shapes.items()}, "net.safetensors")


def run_commands(page):
    assert commands(page)
    for words in commands(page):
        result = run(*(name for word in words for name in expanded(word)))
        assert (result.exit_code, result.stderr) == (0, ""), shlex.join(words)


# The tutorial is run with its quoted output, below.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != TUTORIAL and commands(page)], ids=lambda page: page.name
)
def test_the_commands_succeed_in_the_order_shown(page, users_folder, monkeypatch):
    mock_unless_there_is_a_gpu(monkeypatch)
    run_commands(page)


@pytest.mark.parametrize("block", ["sh\nhesscli", "text\n$ hesscli", "yaml\n  - run: hesscli"])
def test_a_wrong_command_is_noticed(block, users_folder):
    page = Path("page.md")
    page.write_text(f"```{block} exact model.h5 --data absent.npz\n```\n")
    with pytest.raises(AssertionError, match=r"absent\.npz"):
        run_commands(page)


def test_the_readme_shows_every_command():
    assert {words[0] for words in commands(README)} == set(COMMANDS)


def test_the_demo_succeeds(users_folder):
    recipe = re.findall(r"\$\(BIN\)/(hesscli .*\n)", (ROOT / "Makefile").read_text())
    Path("demo.md").write_text(f"```sh\n{''.join(recipe)}```\n")
    run_commands(Path("demo.md"))


@pytest.mark.parametrize("page", transcripts.PAGES, ids=lambda page: page.name)
def test_the_quoted_output_is_real(page, tmp_path):
    replayed = transcripts.replay(page.read_text("utf-8"), tmp_path)
    assert replayed
    for each in replayed:
        assert not each.untrue_excerpts(), f"{each.command}\n{each.output}"
    if page == TUTORIAL:
        assert len(replayed) == page.read_text("utf-8").count("\n$ hesscli ")
        assert "```sh\nhesscli" not in page.read_text("utf-8")


@pytest.mark.parametrize(
    ("command", "quoted", "is_true"),
    [
        ("info", "Loss 0.1547 95.0%", True),
        ("info", "Loss 0.1548 95.0%", True),
        ("info", "Loss 0.17 95.0%", False),
        ("info", "Cost 0.1547 95.0%", False),
        ("prune", "Loss 0.17 94.0%", True),
        ("prune", "Loss 0.3 95.0%", False),
        ("prune", "Loss 0.1547 90.0%", False),
    ],
)
def test_a_wrong_quotation_is_noticed(command, quoted, is_true):
    transcript = transcripts.Transcript(f"hesscli {command}", quoted, "Head\n  Loss   0.1547  95.0%\n")
    assert transcript.untrue_excerpts() == ([] if is_true else [quoted])


def snippet(page, word):
    [code] = [
        text
        for language, text in FENCED.findall(page.read_text("utf-8"))
        if language == "python" and word in text
    ]
    return code


def test_the_tutorial_quotes_its_training_script():
    assert snippet(TUTORIAL, "model.fit") in (DIGITS / "train.py").read_text()


def test_the_training_script_makes_the_tutorials_files(tmp_path, monkeypatch):
    for name in ("keras", "pandas", "sklearn"):
        pytest.importorskip(name)
    monkeypatch.chdir(tmp_path)
    made = runpy.run_path(str(DIGITS / "train.py"))
    for name in ("train.csv", "held-out.csv", "new.csv"):
        assert Path(name).read_text() == (DIGITS / name).read_text()
    loss, _ = made["model"].evaluate(made["x"], made["y"], verbose=0)
    read = run_json("info", "digits.keras", "--data", "train.csv", "--target", "digit", "--scale", "1/16")
    assert read["loss"] == pytest.approx(loss, rel=1e-4)


def test_the_readme_saves_a_keras_model(users_folder):
    keras = pytest.importorskip("keras")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, activation="softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    exec(snippet(README, "model.keras"), {"model": model})
    with np.load("train.npz") as rows:
        loss = model.evaluate(rows["x"], rows["y"], verbose=0)
    read = run_json("info", "model.keras", "--data", "train.npz")
    assert read["loss"] == pytest.approx(loss, rel=1e-5)


def test_the_readme_exports_a_torch_model(users_folder):
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Dropout(), torch.nn.Linear(5, 3))
    with np.load("train.npz") as rows:
        x, y = torch.tensor(rows["x"]).float(), torch.tensor(rows["y"]).long()
    exec(snippet(README, "model.pt2"), {"torch": torch, "model": model, "x": x})
    read = run_json("info", "model.pt2", "--data", "train.npz", "--loss", "CrossEntropyLoss")
    loss = torch.nn.functional.cross_entropy(model(x), y).item()
    assert read["loss"] == pytest.approx(loss, rel=1e-5)


def test_the_pytorch_page_exports_as_the_readme_does():
    on_page, in_readme = (ast.parse(snippet(page, "model.pt2")) for page in (PYTORCH, README))
    assert ast.dump(on_page) == ast.dump(in_readme)


@pytest.mark.parametrize("count", [len, lambda x: x.shape[0]], ids=["len", "shape"])
def test_that_export_never_fixes_a_batch_size_that_is_used_as_a_number(count, users_folder):
    torch = pytest.importorskip("torch")

    class Divided(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) / count(x)

    with pytest.raises(Exception, match=r"specialized it to be a constant|mixes the samples"):
        exec(snippet(PYTORCH, "model.pt2"), {"torch": torch, "model": Divided(4, 3), "x": torch.ones(5, 4)})
        hesscli.load("model.pt2", data="train.npz", loss="CrossEntropyLoss").objective()


def test_every_flag_in_the_prose_exists():
    options = [option for name in COMMANDS for option in main.get_command(None, name).params]
    flags = {"--help", "--version", *(flag for each in options for flag in each.opts + each.secondary_opts)}
    texts = map(prose, [*PAGES, ROOT / "CHANGELOG.md"])
    spans = [span for text in texts for span in re.findall(r"`((?:hesscli |--)[^`]*)`", text)]
    named = set(re.findall(r"--[a-z][a-z-]*", " ".join(spans)))
    assert named and named <= flags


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
