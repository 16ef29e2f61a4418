"""Models with lookups, and images, with Keras's numbers (see fixtures/make_keras_prepared.py)."""

import zipfile
from pathlib import Path

ARCHIVES = sorted((Path(__file__).parents[1] / "fixtures/keras_prepared").glob("keras-*.zip"))


def unpacked(folder):
    """The folder, with a subfolder such as keras-3.16 for each archive."""
    for archive in ARCHIVES:
        with zipfile.ZipFile(archive) as packed:
            packed.extractall(folder / archive.stem)
    return folder


def model_names():
    for archive in ARCHIVES:
        with zipfile.ZipFile(archive) as packed:
            yield from (
                f"{archive.stem}/{name[:-6]}" for name in packed.namelist() if name.endswith(".keras")
            )
