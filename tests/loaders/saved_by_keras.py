"""The models in tests/fixtures that Keras itself saved."""

import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from hesscli.engine.evaluation import evaluate
from hesscli.loaders.model import read_model
from tests.networks import objective_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
REFERENCE = sorted(path.parent for path in FIXTURES.glob("reference/*/expected.npz"))
WIRING_ARCHIVES = sorted(FIXTURES.glob("keras_wiring/*.zip"))


def unpack(archive, folder):
    """One folder for each case."""
    with zipfile.ZipFile(archive) as opened:
        opened.extractall(folder)
    return sorted(Path(folder).iterdir())


def saved_files(case):
    """(model, architecture or None) for each container that the case was saved in."""
    files = [path for path in sorted(case.iterdir()) if path.suffix in (".h5", ".keras")]
    return [(path, case / "architecture.json" if "weights" in path.name else None) for path in files]


def expected_rows(case):
    expected = np.load(case / "expected.npz")
    return ([expected[key] for key in sorted(expected) if key[0] == side] for side in "xy")


def read_case(path, architecture):
    """Keras 2's architectures hold no loss, so those borrow the one in the whole model's file."""
    model = read_model(path, architecture)
    if architecture is not None and not any(output.loss for output in model.outputs):
        outputs = zip(model.outputs, read_model(path.with_name("model.h5")).outputs, strict=True)
        model = replace(model, outputs=tuple(replace(ours, loss=whole.loss) for ours, whole in outputs))
    return model


def weights_and_loss(model, case):
    objective = objective_of(model, *expected_rows(case))
    return objective.network.weights, evaluate(objective).loss
