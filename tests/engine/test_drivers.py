"""Unit seeds, weight seeds and stages against plain Hessian products, on random graphs of every op."""

from dataclasses import replace

import numpy as np
import pytest

from hesscli import threads
from hesscli.engine.diagonal import exact_diagonal
from hesscli.engine.evaluation import evaluate
from hesscli.engine.exact import (
    dead_units,
    exact_hessian,
    matrix,
    sample_sums,
    stage_seeds,
    unit_seeds,
    weight_seeds,
)
from hesscli.engine.objective import Objective
from hesscli.engine.products import hessian_product
from hesscli.errors import InputError
from hesscli.network.activations import RELU, SIGMOID, TANH
from hesscli.network.builder import Builder
from hesscli.network.graph import ActivityPenalty, Network, NetworkInput, NetworkOutput, WeightPenalty
from hesscli.network.layout import Layout
from hesscli.network.loss_choice import CATEGORICAL
from hesscli.network.records import Dataset, LossSpec, Penalty
from tests.networks import dense_objective, relative_error

STEPS = 4


class RandomGraph:
    """Grows a graph over vectors (C,) and sequences (T, C), each new op reading recent values."""

    SIZE = 2000

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.graph = Builder(self.rng.normal(size=2 * self.SIZE) / 2, self.SIZE)
        self.taken = {True: 0, False: self.SIZE}
        self.values = [self.graph.input((3,)), self.graph.input((STEPS, 2))]

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def pick(self, rank=None):
        return self.choose([x for x in self.values if rank in (None, len(x.shape))][-2:])

    def weights(self, rows, units, groups=1):
        trainable, bias = self.rng.random() > 0.1, self.rng.random() > 0.3
        count = (rows + bias) * units * groups
        start = self.taken[trainable]
        self.taken[trainable] += count + self.choose([0, 0, 0, 2])  # some weights are never used
        places = start + self.choose([np.arange(count), np.arange(count), self.rng.permutation(count)])
        places = places.reshape(rows + bias, -1)
        return self.graph.weights(places[:rows], bias=places[rows] if bias else None, groups=groups)

    def activate(self, x):
        function = self.choose([TANH, RELU, SIGMOID, None])
        return x if function is None else self.graph.apply(function, x)

    def dense(self, x=None, units=None):
        x = x or self.pick()
        return self.activate(
            self.graph.affine(self.weights(x.shape[-1], units or self.choose([1, 2, 3, 9])), x)
        )

    def merge(self):
        left = self.pick()
        right = self.dense(self.pick(len(left.shape)), left.shape[-1])
        if left.shape != right.shape:
            return right
        joined = self.graph.concatenate([left, right], -1)
        return self.choose([self.graph.add(left, right), self.graph.multiply(left, right), joined])

    def shared(self):
        x = self.pick()
        weights = self.weights(x.shape[-1], x.shape[-1])
        return self.graph.affine(weights, self.activate(self.graph.affine(weights, x)))

    def scale(self):
        x = self.pick()
        return self.activate(self.graph.affine(self.weights(1, self.choose([1, 2]), x.shape[-1]), x))

    def patches(self):
        padded = self.graph.spread(x := self.pick(2), 0, x.shape[0] + 1, slice(0, x.shape[0]))
        return self.graph.windows(padded, (2,), (1,), (1,))

    def convolve(self):
        return self.dense(self.graph.fold(self.patches(), 1), 3)

    def pool(self):
        windows = self.patches()
        return self.graph.reshape(self.graph.max(windows, 0), windows.shape[1:])

    def flatten(self):
        return self.dense(self.graph.fold(self.pick(2), 1))

    def repeat(self):
        x = self.pick(1)
        return self.graph.broadcast(x, (STEPS, *x.shape))

    def attend(self):
        x = self.pick(2)
        scores = self.graph.softmax(
            self.graph.contract("qc,kc->qk", x, self.dense(x, x.shape[-1])), log=self.choose([0, 1])
        )
        return self.graph.contract("qk,kc->qc", scores, x)

    def recur(self):
        graph, x, units = self.graph, self.pick(2), 3
        weights = self.weights(x.shape[-1] + units, 2 * units)
        state = cell = self.choose([graph.constant(np.zeros(units)), None]) or self.dense(self.pick(1), units)
        states = []
        for t in range(x.shape[0]):
            gates = graph.affine(
                weights, graph.reshape(graph.part(x, 0, slice(t, t + 1)), x.shape[1:]), state
            )
            keep, new = (graph.part(gates, 0, slice(k * units, (k + 1) * units)) for k in range(2))
            cell = graph.add(graph.multiply(graph.apply(SIGMOID, keep), cell), new)
            states.append(graph.reshape(state := graph.apply(TANH, cell), (1, units)))
        return self.choose([state, state, graph.concatenate(states, 0)])

    def objective(self, rows=7):
        growers = [self.dense, self.dense, self.merge, self.shared, self.scale, self.convolve, self.pool]
        growers += [self.flatten, self.repeat, self.attend, self.recur, self.recur]
        for _ in range(self.rng.integers(2, 6)):
            self.values.append(self.choose(growers)())
        ends = [self.dense(self.values[-1], 2), self.pick()][: self.choose([1, 1, 2])]
        size = max(self.taken[True], 1)
        network = Network(
            self.graph.graph(),
            Layout.of([("all", "weights", (size,))]),
            self.graph.values[:size],
            (NetworkInput("vector", (3,)), NetworkInput("sequence", (STEPS, 2))),
            tuple(NetworkOutput(f"y{k}", end.shape, end.node) for k, end in enumerate(ends)),
            WeightPenalty(np.zeros(size), np.full(size, 0.01)),
            (ActivityPenalty(self.pick().node, Penalty(0.1, 0.1), "mean"),) * self.choose([0, 0, 1]),
        )
        inputs = tuple(self.rng.normal(size=(rows, *x.shape)) for x in network.inputs)
        data = Dataset(inputs, tuple(self.rng.random((rows, *end.shape)) for end in ends))
        losses = [*map(LossSpec, ("mse", "mae", "log_cosh")), LossSpec(CATEGORICAL, {"from_logits": True})]
        return Objective(network, data, tuple(self.choose(losses) for _ in ends))


@pytest.fixture(params=["whole", "in pieces"])
def budgets(request, monkeypatch):
    """Tiny budgets send small graphs through the splitting that large ones need."""
    if request.param == "in pieces":
        monkeypatch.setattr(threads, "COUNT", 3)
        monkeypatch.setattr(unit_seeds, "_TANGENT_VALUES", 100)
        monkeypatch.setattr(weight_seeds, "_TANGENT_VALUES", 150)
        monkeypatch.setattr(weight_seeds, "_GRAM_VALUES", 500)
        monkeypatch.setattr(stage_seeds, "_SWEEP_COLUMNS", 1)
        monkeypatch.setattr(sample_sums, "_TILE_ROWS", 5)


def by_products(objective, gauss_newton=False):
    return hessian_product(objective, np.eye(objective.size), gauss_newton)


@pytest.mark.parametrize("seed", range(60))
def test_the_matrix_equals_its_products(seed, budgets):
    objective, gauss_newton = RandomGraph(seed).objective(), seed % 5 == 4
    found, expected = exact_hessian(objective, gauss_newton), by_products(objective, gauss_newton)
    assert relative_error(found, expected) < 1e-12
    assert np.array_equal(found, found.T)
    diagonal, known = exact_diagonal(objective, gauss_newton)
    assert np.abs(diagonal - np.diag(expected))[known].max(initial=0) < 1e-12 * np.abs(expected).max()


def test_the_random_graphs_reach_every_driver(monkeypatch):
    called = set()
    for name in ("add_stage_rows", "add_weight_rows", "add_unit_blocks"):
        monkeypatch.setattr(matrix, name, lambda *_, name=name: called.add(name))
    for seed in range(60):
        exact_hessian(RandomGraph(seed).objective())
    assert len(called) == 3


@pytest.mark.parametrize("seed", range(20))
def test_products_equal_differences_of_the_gradient(seed):
    objective, step = RandomGraph(seed).objective(), 1e-7
    weights, direction = objective.network.weights, np.random.default_rng(seed).normal(size=objective.size)
    above, below = (evaluate(objective.at(weights + sign * step * direction)) for sign in (1, -1))
    assert (
        relative_error((above.gradient - below.gradient) / (2 * step), hessian_product(objective, direction))
        < 1e-6
    )


@pytest.mark.parametrize("chunk_rows", [1, 3])
@pytest.mark.parametrize("seed", range(8))
def test_chunks_do_not_change_the_matrix(seed, chunk_rows):
    objective = RandomGraph(seed).objective()
    assert (
        relative_error(exact_hessian(replace(objective, chunk_rows=chunk_rows)), exact_hessian(objective))
        < 1e-13
    )


@pytest.mark.parametrize("sizes", [(40, 2), (50, 3, 30, 1), (2, 30, 9, 9, 2), (30, 20, 20, 3)])
def test_dense_shapes_on_threads(sizes):
    objective = dense_objective(sizes, rows=600)
    found, probes = exact_hessian(objective), np.random.default_rng(0).normal(size=(3, objective.size))
    assert relative_error(probes @ found, hessian_product(objective, probes)) < 1e-13
    assert relative_error(exact_diagonal(objective)[0], np.diag(found)) < 1e-13
    assert np.array_equal(found, exact_hessian(objective))


def test_dead_units_and_zero_columns_are_left_out_and_change_nothing(monkeypatch):
    objective = dense_objective((6, 8, 7, 3), "relu", rows=30, chunk_rows=10)
    objective.data.inputs[0][:, [1, 4]] = 0
    _, first_bias, _, second_bias, _, _ = objective.network.layout.tensors
    weights = objective.network.weights
    first_bias.of(weights)[:] = [-50, 1, 1, -50, -50, 1, 1, 1]
    second_bias.of(weights)[:] = [5, 5, -50, 5, 5, 5, 5]
    monkeypatch.setattr(dead_units, "_WORTH_LOOKING", 0)
    monkeypatch.setattr(dead_units, "_SAMPLES_TO_RESTORE", 0)
    kept = [m.positions.shape for m in dead_units.without_dead_units(objective.shard).graph.matrices]
    assert kept == [(5, 1, 5), (6, 1, 6), (7, 1, 3)]
    assert relative_error(exact_hessian(objective), by_products(objective)) < 1e-13


def test_a_matrix_that_overflows_is_refused():
    objective = dense_objective((2, 3, 1), "relu")
    objective.data.inputs[0][0] = 1e200
    with pytest.raises(InputError, match="not finite"):
        exact_hessian(objective)
