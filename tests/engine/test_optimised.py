"""The rewritten graph against the graph as it was read, and what is kept of its passes."""

import gc
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from hesscli import memory
from hesscli.engine.differences.directions import gradients_at, losses_at
from hesscli.engine.evaluation import evaluate
from hesscli.engine.exact import exact_hessian
from hesscli.engine.objective import Objective
from hesscli.engine.operators import GaussNewton
from hesscli.engine.optimised import replay
from hesscli.engine.optimised.replay import direct_shard, fast_shard
from hesscli.engine.products import hessian_product
from hesscli.engine.quadratic_forms import quadratic_forms
from hesscli.errors import LimitError
from hesscli.network.activations import ACTIVATIONS, RELU, Line, piecewise_linear
from hesscli.network.builder import Builder
from hesscli.network.compositions import convolve, pool, scale_and_shift
from hesscli.network.graph import ActivityPenalty, Network, NetworkInput, NetworkOutput, WeightPenalty
from hesscli.network.layout import Layout
from hesscli.network.ops.convolution import Winograd
from hesscli.network.ops.weights import WeightUse
from hesscli.network.records import Dataset, LossSpec, Penalty
from tests.networks import dense_objective, relative_error

SEEDS, STORED = range(60), 6000


class Convnet:
    """A seeded stack of convolutions of every kind, with normalisation, pooling and frozen parts."""

    def __init__(self, seed, shape=None):
        self.rng = np.random.default_rng(seed)
        self.builder = Builder(self.rng.normal(size=2 * STORED) / 4, STORED)
        self.taken, self.penalised = {True: 0, False: STORED}, []
        self.input = self.builder.input(shape or self.choose((17, 6), (8, 7, 6), (8, 8, 2), (4, 3, 4, 6)))

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def positions(self, *shape, trainable=None):
        trainable = self.rng.random() > 0.2 if trainable is None else trainable
        start = self.taken[trainable]
        self.taken[trainable] += np.prod(shape)
        return np.arange(start, self.taken[trainable]).reshape(shape)

    def block(self, x):
        builder, (*lengths, channels), rank = self.builder, x.shape, len(x.shape) - 1
        size = self.choose((3,) * rank, (3,) * rank, tuple(self.rng.integers(1, 7 - rank, rank).tolist()))
        strides, dilation = (self.choose(1, 1, 1, 1, 2),) * rank, (self.choose(*[1] * 7, 2),) * rank
        reach = [gap * (width - 1) for gap, width in zip(dilation, size, strict=True)]
        margins = [(r // 2, r - r // 2 + self.choose(0, 0, 2)) for r in reach]
        if all(n > r + 3 for n, r in zip(lengths, reach, strict=True)) and self.choose(0, 1):
            margins = [(0, 0)] * rank
        groups = self.choose(1, 1, 1, 2, channels)
        units = channels if groups == channels else 6
        kernel = self.positions(*size, channels // groups, units)
        y = convolve(
            builder, x, kernel, self.choose(None, self.positions(units)), strides, dilation, margins, groups
        )
        if self.rng.random() < 0.1:
            self.penalised.append(y.node)
        if self.rng.random() < 0.7:
            y = builder.scale(y, self.rng.normal(size=units), self.choose(None, self.rng.normal(size=units)))
            y = scale_and_shift(
                builder, y, [rank], self.positions(units), self.choose(None, self.positions(units))
            )
        y = builder.add(x, y) if x.shape == y.shape and self.choose(0, 1) else y
        y = builder.apply(ACTIVATIONS[self.choose("relu", "relu", "relu6", "tanh")], y)
        if self.rng.random() < 0.2:  # squeeze and excitation
            gate = builder.affine(builder.weights(self.positions(units, units)), builder.mean(y, range(rank)))
            y = builder.multiply(y, builder.apply(ACTIVATIONS["sigmoid"], gate))
        if min(y.shape[:-1]) > 2 and self.rng.random() < 0.4:
            window, margin = self.choose((2, 0), (3, 1))
            y = pool(
                builder, y, (window,) * rank, (2,) * rank, [(margin, margin)] * rank, self.choose(1, 1, 0)
            )
        return y

    def objective(self, y=None, rows=None):
        builder, y = self.builder, y or self.block(self.block(self.input))
        pooled = builder.reshape(builder.mean(y, range(len(y.shape) - 1)), y.shape[-1:])
        y = builder.affine(builder.weights(self.positions(y.shape[-1], 2, trainable=True)), pooled)
        size = int(self.taken[True])
        network = Network(
            builder.graph(),
            Layout.of([("all", "weights", (size,))]),
            builder.values[:size],
            (NetworkInput("x", self.input.shape),),
            (NetworkOutput("y", y.shape, y.node),),
            WeightPenalty(np.zeros(size), np.zeros(size)),
            tuple(ActivityPenalty(node, Penalty(0, 0.01), "mean") for node in self.penalised),
        )
        rows = self.rng.normal(size=(16, *self.input.shape)) if rows is None else rows
        return Objective(
            network, Dataset((rows,), (self.rng.normal(size=(len(rows), 2)),)), (LossSpec("mse"),)
        )

    def same(self, x, trainable=True):
        kernel, ones = self.positions(3, 3, 6, 6, trainable=trainable), (1, 1)
        return self.builder.apply(RELU, convolve(self.builder, x, kernel, None, ones, ones, [ones, ones]))


def ops_of(graph):
    return Counter(type(graph.op(step)).__name__ for step in graph.steps)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_gradient_and_the_products_are_those_of_the_graph_as_read(seed):
    objective = Convnet(seed).objective()
    directions = np.random.default_rng(0).normal(size=(2, objective.size))
    unmoved, evaluation = np.zeros((1, objective.size)), evaluate(objective)
    assert evaluation.loss == pytest.approx(losses_at(objective, unmoved)[0], 1e-13)
    assert relative_error(evaluation.gradient, gradients_at(objective, unmoved)[0]) < 1e-13
    ahead, behind = (gradients_at(objective, step * directions) for step in (1e-6, -1e-6))
    products = hessian_product(objective, directions)
    assert relative_error(products, (ahead - behind) / 2e-6) < 1e-7
    assert relative_error(hessian_product(objective, directions), products) < 1e-14  # from kept residuals
    assert relative_error(hessian_product(objective.varied(dtype=np.float32), directions), products) < 1e-5


def test_the_seeds_reach_every_rewrite():
    shards = [fast_shard(Convnet(seed).objective().shard) for seed in SEEDS]
    found = sum((ops_of(shard.graph) for shard in shards), Counter())
    assert min(found[name] for name in ("Winograd", "Depthwise", "MaxPool", "ChannelsLast", "Windows")) >= 8
    tiled = [op for s in shards for op in map(s.graph.op, s.graph.steps) if isinstance(op, Winograd)]
    assert {op.rank - 1 for op in tiled} == {1, 2, 3} and {op.groups for op in tiled} == {1, 2}
    assert found["Grouped"]


def test_the_quadratic_form_of_a_kernel_that_is_used_twice_in_winograds_form():
    convnet, ones = Convnet(0, (8, 8, 6)), (1, 1)
    kernel, bias = convnet.positions(3, 3, 6, 6, trainable=True), convnet.positions(6, trainable=True)
    y = convnet.input
    for _ in range(2):
        y = convnet.builder.apply(RELU, convolve(convnet.builder, y, kernel, bias, ones, ones, [ones, ones]))
    objective, layer = convnet.objective(y), slice(0, kernel.size + bias.size)
    assert ops_of(fast_shard(objective.shard).graph)["Winograd"] == 2
    vector = np.random.default_rng(0).normal(size=objective.size)
    expected = vector[layer] @ exact_hessian(objective)[layer, layer] @ vector[layer]
    assert quadratic_forms(objective, [layer], vector) == pytest.approx([expected], 1e-12)


def test_pooling_does_not_pass_an_activation_that_falls():
    convnet = Convnet(0, (8, 8, 6))
    y = convnet.builder.affine(
        convnet.builder.weights(convnet.positions(6, 6, trainable=True)), convnet.input
    )
    y = convnet.builder.apply(piecewise_linear("relu", -1, 0, Line(0, 1)), y)
    objective = convnet.objective(pool(convnet.builder, y, (2, 2), (2, 2), [(0, 0)] * 2, largest=True))
    assert evaluate(objective).loss == pytest.approx(losses_at(objective, np.zeros((1, objective.size)))[0])


@pytest.mark.parametrize("seed", range(4))
def test_products_equal_the_exact_matrices(seed):
    objective = Convnet(seed, (8, 7, 6)).objective()
    directions = np.random.default_rng(0).normal(size=(3, objective.size))
    assert (
        relative_error(hessian_product(objective, directions), directions @ exact_hessian(objective)) < 1e-13
    )
    linearised = GaussNewton(objective)
    assert relative_error(linearised.matmat(directions), directions @ linearised.dense()) < 1e-13


def test_a_blank_background_stays_on_the_kink():
    """Winograd's round-off there would turn ReLUs on at random."""
    convnet = Convnet(0, (8, 8, 6))
    rows = np.pad(convnet.rng.normal(size=(16, 2, 2, 6)), [(0, 0), (0, 6), (0, 6), (0, 0)])
    x, ones = convnet.same(convnet.input), (1, 1)
    kernel, bias = convnet.positions(3, 3, 6, 6, trainable=True), convnet.positions(6, trainable=True)
    convnet.builder.values[bias] = 0
    y = convnet.builder.apply(RELU, convolve(convnet.builder, x, kernel, bias, ones, ones, [ones, ones]))
    objective = convnet.objective(y, rows)
    assert ops_of(fast_shard(objective.shard).graph)["Winograd"] == 2
    direction = np.ones(objective.size)
    assert relative_error(hessian_product(objective, direction), exact_hessian(objective) @ direction) < 1e-13


@pytest.fixture
def passes(monkeypatch):
    """The weight uses that each forward pass for products has run, in order."""
    seen, forward = [], replay.forward

    def counted(graph, *arguments):
        seen.append(sum(isinstance(graph.op(step), WeightUse) for step in graph.steps))
        return forward(graph, *arguments)

    monkeypatch.setattr(replay, "forward", counted)
    monkeypatch.setattr("hesscli.engine.chunks.forward", counted)
    return seen


def frozen_stem(**compute):
    convnet = Convnet(0, (8, 8, 6))
    objective = convnet.objective(convnet.same(convnet.same(convnet.input, trainable=False)))
    return replace(objective, compute=replace(objective.compute, chunk_rows=4, threads=1, **compute))


def test_a_frozen_prefix_runs_once_and_kept_passes_never_again(passes):
    objective = frozen_stem()
    evaluate(objective)
    single = objective.varied(dtype=np.float32)
    for each in (single, single, single, objective):
        hessian_product(each, np.ones(objective.size))
    assert passes == [3] * 4 + [2] * 4 + [2] * 4


def test_some_passes_are_kept_when_not_all_fit_and_the_bits_are_the_same(passes):
    whole = frozen_stem(dtype=np.float32)
    expected = hessian_product(whole, np.ones(whole.size))
    needed = fast_shard(whole.shard).residuals.bytes
    gc.collect()  # so that what earlier tests kept does not go away meanwhile
    others = sum(store.bytes for store in replay._Store.every)
    budget = (others + direct_shard(whole.shard).records.bytes + 0.6 * needed) / replay._RESIDUAL_SHARE
    part = frozen_stem(dtype=np.float32, kept_share=budget / memory.total_bytes())
    evaluate(part)
    hessian_product(part, np.ones(part.size))
    passes.clear()
    np.testing.assert_array_equal(hessian_product(part, np.ones(part.size)), expected)
    assert passes == [2, 2]
    nothing = frozen_stem(dtype=np.float32, kept_share=0)
    np.testing.assert_array_equal(hessian_product(nothing, np.ones(whole.size)), expected)


def test_views_of_the_data_do_not_count_as_kept():
    objective = dense_objective((400, 2, 1), "tanh", "linear", "mse")
    for _ in range(2):
        hessian_product(objective, np.ones(objective.size))
    assert 0 < fast_shard(objective.shard).residuals.bytes < objective.data.inputs[0].nbytes / 4


def test_a_row_that_cannot_fit_in_memory_is_refused_before_any_pass(monkeypatch, passes):
    monkeypatch.setattr(memory, "total_bytes", lambda: 600 << 20)
    convnet = Convnet(0, (800, 800, 6))
    objective = convnet.objective(convnet.same(convnet.input), np.broadcast_to(0.0, (1, 800, 800, 6)))
    with pytest.raises(LimitError, match="one row takes at least"):
        evaluate(objective)
    assert not passes


@pytest.mark.parametrize(("total", "rows"), [(2e9, 2000), (16e9, 4000)])
def test_small_ops_get_a_larger_chunk_only_where_the_memory_has_room(total, rows, monkeypatch):
    monkeypatch.setattr(memory, "total_bytes", lambda: total)
    monkeypatch.setattr(replay, "_LEAST_OP", 1 << 40)
    objective = dense_objective((1, *[32] * 200, 1), rows=4000, threads=2)
    assert direct_shard(objective.shard).split[0][0] == slice(0, rows)
