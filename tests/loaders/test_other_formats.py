"""Each model that is recognised and not read gets its cause, and lines that export a `.pt2`."""

import json
from pathlib import Path
from textwrap import dedent

import pytest

import hesscli
from tests.commands import run
from tests.loaders.handmade import zip_file
from tests.small_models import refusal

TORCH = Path(__file__).parents[1] / "fixtures" / "torch"


def assert_advised(path, *phrases):
    result = run("info", path)
    assert (result.exit_code, result.stderr.count("hesscli:")) == (2, 1)
    assert result.stderr.endswith('\n  torch.export.save(program, "model.pt2")\n')
    for phrase in phrases:
        assert phrase in result.stderr


def test_files_that_torch_saved():
    assert_advised(TORCH / "module.pt", "whole pickled module")
    assert_advised(TORCH / "before-1.6.pt", "before torch 1.6")


def test_onnx(tmp_path):
    (tmp_path / "model").write_bytes(b"\x08\x0a\x12\x07pytorch")
    assert_advised(tmp_path / "model", "ONNX")


@pytest.mark.parametrize(
    ("members", "phrase"),
    [
        (["m/data.pkl", "m/code/__torch__.py", "m/constants.pkl"], "TorchScript"),
        (["serialized_exported_program.json", "serialized_state_dict.pt"], "2.8 or earlier"),
        (["m/archive_format", "m/models/model.json", "m/data/weights/model.pt"], "2.8 or earlier"),
    ],
)
def test_archives(members, phrase, tmp_path):
    assert_advised(zip_file(tmp_path / "model.pt", dict.fromkeys(members, b"")), phrase)


@pytest.mark.parametrize(
    ("config", "phrase"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.from_pretrained("),
        ({"model_type": "gpt2", "architectures": ["print(1);x"]}, "transformers.AutoModel.from_pretrained("),
        ({"architecture": "resnet18"}, "timm.create_model('local-dir:"),
    ],
)
def test_hugging_face_folders(config, phrase, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_advised(tmp_path, "Hugging Face", phrase)


def test_the_lines_write_a_file_that_is_read(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    lines = dedent(refusal(TORCH / "module.pt").partition("\n")[2])
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout())
    exec(lines, {"torch": torch, "model": model, "x": torch.ones(9, 3)})
    assert hesscli.info("model.pt2").setting.weights == 8
