"""The exported programs among the fixtures, and how far hesscli is from what torch computed for one."""

import io
import json
import zipfile
from functools import cache
from pathlib import Path

import numpy as np

import hesscli
from hesscli.engine.evaluation import evaluate, predict
from hesscli.engine.products import hessian_product
from hesscli.loaders.torch.archive import read_pt2

ARCHIVE = Path(__file__).parents[1] / "fixtures/torch_programs.zip"
TARGET = 0.3  # of every entry of every output


@cache
def members():
    with zipfile.ZipFile(ARCHIVE) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


CASES = [name.removesuffix(".npz") for name in members() if name.endswith(".npz")] if ARCHIVE.exists() else []


@cache
def model(name):
    return model_of(members()[f"{name}.pt2"])


def arrays_of(name):
    return dict(np.load(io.BytesIO(members()[f"{name}.npz"])))


def problem(name):
    return problem_of(model(name), arrays_of(name))


def edited(name, suffix, change):
    """The bytes of a program, after a function has changed one of its JSON members."""
    stream = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(members()[f"{name}.pt2"])) as old, zipfile.ZipFile(stream, "w") as new:
        for member in old.namelist():
            content = old.read(member)
            if member.endswith(suffix):
                change(document := json.loads(content))
                content = json.dumps(document)
            new.writestr(member, content)
    return stream.getvalue()


def model_of(content):
    return read_pt2(Path("model.pt2"), content)


def inputs_of(arrays):
    return {key.removeprefix("input "): x for key, x in arrays.items() if key.startswith("input ")}


def problem_of(model, arrays):
    """The model with the loss that the generator differentiated."""
    inputs = inputs_of(arrays)
    rows = len(next(iter(inputs.values())))
    shapes = [arrays[f"output {index}"].shape[1:] for index in range(len(model.outputs))]
    targets = {
        y.name: np.full((rows, *shape), TARGET) for y, shape in zip(model.outputs, shapes, strict=True)
    }
    return hesscli.load(model, data=inputs | targets, loss="mse")


def errors(program, expected):
    """Each output's, the loss's, the gradient's and a product's error, relative to its largest entry."""
    arrays = dict(np.load(io.BytesIO(expected)))
    problem = problem_of(model_of(program), arrays)
    assert [tensor.label for tensor in problem.layout.tensors] == arrays["names"].tolist()
    objective = problem.objective()
    evaluation, outputs = evaluate(objective), predict(problem.network, problem.data.inputs)
    found = {f"output {index}": y[:1] for index, y in enumerate(outputs)}
    found |= {"loss": evaluation.loss, "gradient": evaluation.gradient}
    found["product"] = hessian_product(objective, arrays["probe"])
    assert all(np.isfinite(arrays[key]).all() for key in found), "torch's own numbers are not finite"
    return {
        key: np.abs(value - arrays[key]).max() / max(np.abs(arrays[key]).max(), 1e-3)
        for key, value in found.items()
    }
