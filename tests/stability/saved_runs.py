"""The checkpoints in tests/fixtures/optimizers, which Keras and torch saved in the middle of training."""

import zipfile
from pathlib import Path

import hesscli

ARCHIVES = sorted((Path(__file__).parents[1] / "fixtures/optimizers").glob("*.zip"))


def members():
    """The path of every model within the unpacked archives."""
    for path in ARCHIVES:
        with zipfile.ZipFile(path) as archive:
            yield from (
                f"{path.stem}/{name}"
                for name in archive.namelist()
                if name.endswith((".keras", ".h5", ".pt"))
            )


def loaded(path, **options):
    if path.suffix == ".pt":
        options = {"architecture": path.with_name("graph.pt2"), "loss": "mse", **options}
    elif "weights" in path.name:
        options = {"architecture": path.with_name(path.name.replace("weights.h5", "keras")), **options}
    return hesscli.load(path, data=path.with_name("data.npz"), **options)
