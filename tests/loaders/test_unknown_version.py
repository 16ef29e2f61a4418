"""Keras 3's `to_json` records no version. The keys that it writes must never rule out the true one."""

import json
import zipfile

import pytest

from hesscli.loaders.keras.writer import identify_writer
from tests.layers.keras_fixtures import MEMBERS


def inferred_range(name):
    archive, member = MEMBERS[name]
    with zipfile.ZipFile(archive) as packed, zipfile.ZipFile(packed.open(member)) as model:
        writer = identify_writer(
            json.loads(model.read("config.json")), compiled=None, version=None, backend=None
        )
    return writer.oldest, writer.version


@pytest.mark.parametrize("minor", [3, 8, 15, 16])
def test_the_true_version_is_among_those_inferred(minor):
    names = [name for name in MEMBERS if name.startswith(f"keras-3.{minor}/masks")]
    assert names
    for name in names:
        oldest, newest = inferred_range(name)
        assert oldest <= (3, minor) <= newest, name
