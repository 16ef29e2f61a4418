"""Plain `check` runs the code that forms the matrix: break any one driver, and it fails."""

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import hesscli
from hesscli.engine.exact import by_unit, dead_units, exact_hessian, matrix
from hesscli.engine.exact.blocks import Gram, HessianBlocks
from hesscli.engine.exact.sample_sums import PackedBlock
from hesscli.gate import plan
from hesscli.network.records import Layer, LossSpec, dense_stack
from tests.small_models import preceded_by, stack


def dense(units, rows=40):
    """A ReLU layer with one dead unit."""
    rng = np.random.default_rng(0)
    bias = np.r_[-100, np.zeros(units - 1)]
    layers = [
        (rng.normal(size=(16, units)) / 4, bias, "relu"),
        (rng.normal(size=(units, 3)) / units**0.5, np.zeros(3), "linear"),
    ]
    data = rng.normal(size=(rows, 16)), rng.normal(size=(rows, 3))
    return hesscli.load(dense_stack(layers, LossSpec("mse")), data=data)


def convolution(units, rows=3):
    rng = np.random.default_rng(0)
    weights = {"kernel": rng.normal(size=(3, 4, units)) / 4, "bias": np.zeros(units)}
    layers = Layer("conv", "Conv1D", {"activation": "tanh"}, weights), Layer("flatten", "Flatten")
    model = preceded_by(stack((3 * units, 2), "linear", "mse"), (5, 4), *layers)
    return hesscli.load(model, data=(rng.normal(size=(rows, 5, 4)), rng.normal(size=(rows, 2))))


def recurrent(units, rows=3, head=(2,)):
    rng = np.random.default_rng(0)
    shapes = {"kernel": (4, 4 * units), "recurrent_kernel": (units, 4 * units), "bias": (4 * units,)}
    layer = Layer("lstm", "LSTM", {}, {name: rng.normal(size=shape) / 4 for name, shape in shapes.items()})
    model = preceded_by(stack((units, *head), "linear", "mse"), (4, 4), layer)
    return hesscli.load(model, data=(rng.normal(size=(rows, 4, 4)), rng.normal(size=(rows, 2))))


UNITS = {  # that give about 500, 2,500 and 6,000 weights
    dense: {500: 25, 2500: 125, 6000: 300},
    convolution: {500: 26, 2500: 131, 6000: 316},
    recurrent: {500: 9, 2500: 22, 6000: 36},
}
DRIVERS = {
    "by unit": (dense, matrix, "add_unit_blocks"),
    "add_triple": (dense, by_unit, "add_triple"),
    "packed block": (dense, PackedBlock, "add"),
    "mirror": (dense, HessianBlocks, "_mirror"),
    "by weight": (convolution, matrix, "add_weight_rows"),
    "gram": (convolution, Gram, "add"),
    "by time step": (recurrent, matrix, "add_recurrent_rows"),
}


def checked(problem, **options):
    return hesscli.check(problem, **options).models[0]


def drop_a_live_unit(monkeypatch):
    pruned = dead_units._pruned
    monkeypatch.setattr(dead_units, "_pruned", lambda *where: pruned(*where[:-1], where[-1][1:]))


@pytest.mark.parametrize("size", [500, 2500, 6000])
@pytest.mark.parametrize("driver", DRIVERS)
def test_a_broken_driver_fails(monkeypatch, driver, size):
    network, owner, name = DRIVERS[driver]
    problem = network(UNITS[network][size])
    assert problem.layout.size == pytest.approx(size, rel=0.05)
    monkeypatch.setattr(owner, name, lambda *_, **__: None)
    assert checked(problem).cause == "fault"


@pytest.mark.parametrize("network", UNITS)
def test_the_same_networks_pass_with_nothing_broken(network):
    found = checked(network(UNITS[network][2500]))
    assert (found.passed, found.findings.forms_exact, found.scope) == (True, True, [])


@pytest.mark.parametrize(("size", "rows"), [(500, 8000), (2500, 2500), (6000, 2000)])
def test_broken_pruning_fails_on_data_large_enough_for_it(monkeypatch, size, rows):
    problem = dense(UNITS[dense][size], rows)
    drop_a_live_unit(monkeypatch)
    assert checked(problem, **({} if size == 500 else {"budget": 2e10})).cause == "fault"


def test_a_sample_is_summed_over_several_chunks(monkeypatch):
    add = PackedBlock.add

    def forgetful(self, *arguments):
        self.values.fill(0)
        add(self, *arguments)

    monkeypatch.setattr(PackedBlock, "add", forgetful)
    with threadpool_limits(1):  # so that one task has the whole block
        assert checked(dense(25, rows=300), budget=1e10).passed  # `exact` takes these rows in one chunk
        assert checked(dense(25, rows=5000), budget=3e8).cause == "fault"


def test_a_matrix_on_very_few_rows_is_probed_beside_the_products(monkeypatch):
    problem = recurrent(22, rows=40)
    found = checked(problem, budget=1e10)
    assert found.passed
    assert found.findings.forms_exact
    assert found.findings.matrix.rows < 32 <= found.findings.plan.rows
    monkeypatch.setattr(matrix, "add_recurrent_rows", lambda *_: None)
    assert checked(problem, budget=1e10).worst_block[0].startswith("lstm")


@pytest.mark.parametrize("driver", [None, "by time step", "add_triple", "mirror"])
def test_a_sample_of_the_layers_keeps_every_driver_and_says_so(monkeypatch, driver):
    monkeypatch.setattr(plan, "MAX_WEIGHTS", 700)
    if driver:
        monkeypatch.setattr(*DRIVERS[driver][1:], lambda *_: None)
    found = checked(recurrent(9, head=(100, 8, 4, 2)), budget=1e10)
    assert found.findings.matrix.layers == ("lstm", "dense_2", "dense_3")
    assert found.cause == (driver and "fault")
    assert driver or "the matrix was formed for only 3 of 5 layers" in found.message


def test_the_matrix_of_some_layers_is_that_part_of_the_whole():
    objective = recurrent(3, head=(4, 5, 2)).objective()
    spans = objective.network.layout.layer_spans()
    kept = np.r_[spans["lstm"], spans["dense_1"]]
    part = exact_hessian(objective.restricted(["lstm", "dense_1"]))
    assert part == pytest.approx(exact_hessian(objective)[np.ix_(kept, kept)], abs=1e-13)
