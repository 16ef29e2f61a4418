"""Seeded graphs of every op, with shared, frozen, reordered and unused weights."""

import numpy as np

from hesscli.engine.objective import Objective
from hesscli.network.activations import RELU, SIGMOID, TANH
from hesscli.network.builder import Builder
from hesscli.network.graph import ActivityPenalty, Network, NetworkInput, NetworkOutput, WeightPenalty
from hesscli.network.layout import Layout
from hesscli.network.loss_choice import CATEGORICAL
from hesscli.network.records import Dataset, LossSpec, Penalty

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
