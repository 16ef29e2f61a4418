"""The models that Keras saved for these tests, with its own numbers (see fixtures/make_keras_cases.py)."""

import io
import tempfile
import zipfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from hesscli.loaders.model import read_model
from hesscli.network.records import Model
from tests.networks import objective_of

ARCHIVES = sorted((Path(__file__).parents[1] / "fixtures").glob("keras-*.zip"))


@dataclass(frozen=True)
class Fixture:
    model: Model
    expected: dict

    def arrays(self, group):
        count = sum(name.startswith(f"{group}_") for name in self.expected)
        return [self.expected[f"{group}_{index}"] for index in range(count)]

    def objective(self, model=None, **settings):
        objective = objective_of(model or self.model, self.arrays("input"), self.arrays("target"), **settings)
        weights = dict(enumerate(self.arrays("sample_weight")))
        return replace(objective, data=replace(objective.data, sample_weights=weights))


def _members():
    for archive in ARCHIVES:
        with zipfile.ZipFile(archive) as packed:
            for member in packed.namelist():
                if not member.endswith(".npz"):
                    yield f"{archive.stem}/{Path(member).stem}", (archive, member)


MEMBERS = dict(_members())


@cache
def fixture(name):
    """By a name such as keras-3.16/pooling."""
    archive, member = MEMBERS[name]
    with zipfile.ZipFile(archive) as packed, tempfile.TemporaryDirectory() as folder:
        expected = dict(np.load(io.BytesIO(packed.read(f"{Path(member).stem}.npz"))))
        return Fixture(read_model(Path(packed.extract(member, folder))), expected)
