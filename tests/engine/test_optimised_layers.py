"""Every rewrite that is valid, however small the layer, against numbers from Keras and from torch."""

import numpy as np
import pytest

from hesscli.engine.optimised import rewrite
from hesscli.engine.products import hessian_product
from hesscli.network.ops.windows import Windows
from tests.layers.keras_fixtures import MEMBERS, fixture
from tests.networks import relative_error
from tests.pt2.fixtures import CASES, arrays_of, problem


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(rewrite, "_MIN_CHANNELS", 1)
    monkeypatch.setattr(rewrite._Rewriter, "_tiles_pay", lambda *_: True)


def keras_cases():
    for case in map(fixture, (name for name in MEMBERS if name.startswith("keras-3.16"))):
        yield case.objective(), *(case.expected[key] for key in ("direction", "product", "tolerance"))


def torch_cases():
    for name in CASES:
        yield problem(name).objective(), arrays_of(name)["probe"], arrays_of(name)["product"], 1e-12


@pytest.mark.parametrize("cases", [keras_cases, torch_cases])
def test_the_products_are_the_frameworks(cases):
    sliding = [case for case in cases() if any(isinstance(n.op, Windows) for n in case[0].shard.graph.nodes)]
    assert len(sliding) > 3
    for objective, direction, expected, tolerance in sliding:
        assert relative_error(hessian_product(objective, direction), expected) < tolerance
        assert relative_error(hessian_product(objective.varied(dtype=np.float32), direction), expected) < 1e-4
