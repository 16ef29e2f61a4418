import pytest

from tests.cli.models import random_model


@pytest.fixture
def model(tmp_path):
    return random_model(tmp_path / "model.h5")
