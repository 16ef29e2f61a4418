"""docs/layers.md lists exactly what is read, and what it says is refused is refused."""

import re
from pathlib import Path

import pytest

from hesscli.errors import UnsupportedError
from hesscli.loaders.keras.layers import KINDS, images
from hesscli.loaders.keras.layers.activation import ALONG_LAST_AXIS
from hesscli.loaders.keras.lowering import check_model
from hesscli.network.activations import ACTIVATIONS
from hesscli.network.builder import MAX_OPS, MAX_VALUES
from hesscli.network.tensor import MAX_AXES
from tests.layers.small_models import chain, layer

PAGE = (Path(__file__).parents[2] / "docs" / "layers.md").read_text(encoding="utf-8")
SECTIONS = dict(section.split("\n", 1) for section in PAGE.split("\n## "))


def names_under(heading):
    return set(re.findall(r"`([\w.]+)`", SECTIONS[heading]))


def test_the_kinds_listed_are_the_kinds_read():
    operations = {f"ops.{name}" for name in names_under("Operations of Keras 3 that are read")}
    functions = names_under("Functions of TensorFlow that are read")
    assert names_under("Layers that are read") | operations | functions == KINDS.keys()


def test_the_activations_listed_are_the_activations_read():
    assert names_under("Activations that are read") == {"linear", *ACTIVATIONS, *ALONG_LAST_AXIS}


@pytest.mark.parametrize("kind", sorted(names_under("Layers that are refused")))
def test_a_layer_listed_as_refused_is_refused_by_name(kind):
    with pytest.raises(UnsupportedError, match=kind):
        check_model(chain(layer(kind)))


def test_the_options_listed_as_refused_are_those_that_must_be_off():
    options = [item for kind in KINDS.values() for item in kind.options.items()]
    assert names_under("Options that are refused") == {
        n for n, rule in options if rule.expected.startswith("off")
    }


def test_the_limits_listed_are_the_limits():
    stated = [int(value.replace(",", "")) for value in re.findall(r"\| ([\d,]+) \|", SECTIONS["Limits"])]
    assert stated == [MAX_OPS, MAX_VALUES, MAX_AXES, images.LONGEST_RESIZED_SIDE]
