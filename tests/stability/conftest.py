import zipfile

import pytest

from tests.stability.saved_runs import ARCHIVES


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """A folder with a folder for each framework."""
    folder = tmp_path_factory.mktemp("optimizers")
    for path in ARCHIVES:
        with zipfile.ZipFile(path) as archive:
            archive.extractall(folder / path.stem)
    return folder
