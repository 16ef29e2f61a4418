"""Seeded graphs of every op, with shared, tied, frozen, reordered and unused weights."""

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

    def __init__(self, seed, tied=False):
        self.tied = tied
        self.rng = np.random.default_rng(seed)
        self.builder = Builder(self.rng.normal(size=2 * self.SIZE) / 2, self.SIZE)
        self.taken = {True: 0, False: self.SIZE}
        self.values = [self.builder.input((3,)), self.builder.input((STEPS, 2))]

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
        if self.tied and self.rng.random() < 0.6:  # some earlier weights again, and perhaps frozen ones
            earlier = self.rng.integers(0, max(self.taken[True], 1), count) + self.SIZE * (
                self.rng.random(count) < self.choose([0, 0.2])
            )
            places = np.where(self.rng.random(count) < self.choose([0.3, 1]), earlier, places)
        places = places.reshape(rows + bias, -1)
        return self.builder.weights(places[:rows], bias=places[rows] if bias else None, groups=groups)

    def activate(self, x):
        function = self.choose([TANH, RELU, SIGMOID, None])
        return x if function is None else self.builder.apply(function, x)

    def dense(self, x=None, units=None):
        x = x or self.pick()
        return self.activate(
            self.builder.affine(self.weights(x.shape[-1], units or self.choose([1, 2, 3, 9])), x)
        )

    def merge(self):
        left = self.pick()
        right = self.dense(self.pick(len(left.shape)), left.shape[-1])
        if left.shape != right.shape:
            return right
        joined = self.builder.concatenate([left, right], -1)
        return self.choose([self.builder.add(left, right), self.builder.multiply(left, right), joined])

    def shared(self):
        x = self.pick()
        weights = self.weights(x.shape[-1], x.shape[-1])
        return self.builder.affine(weights, self.activate(self.builder.affine(weights, x)))

    def scale(self):
        x = self.pick()
        return self.activate(self.builder.affine(self.weights(1, self.choose([1, 2]), x.shape[-1]), x))

    def patches(self):
        padded = self.builder.spread(x := self.pick(2), 0, x.shape[0] + 1, slice(0, x.shape[0]))
        return self.builder.windows(padded, (2,), (1,), (1,))

    def convolve(self):
        return self.dense(self.builder.fold(self.patches()), 3)

    def pool(self):
        windows = self.patches()
        return self.builder.reshape(self.builder.max(windows, 0), windows.shape[1:])

    def flatten(self):
        return self.dense(self.builder.fold(self.pick(2)))

    def repeat(self):
        x = self.pick(1)
        return self.builder.broadcast(x, (STEPS, *x.shape))

    def attend(self):
        x = self.pick(2)
        scores = self.builder.softmax(
            self.builder.contract("qc,kc->qk", x, self.dense(x, x.shape[-1])), log=self.choose([0, 1])
        )
        return self.builder.contract("qk,kc->qc", scores, x)

    def recur(self):
        builder, x, units = self.builder, self.pick(2), 3
        weights = self.weights(x.shape[-1] + units, 2 * units)
        state = cell = self.choose([builder.constant(np.zeros(units)), None]) or self.dense(
            self.pick(1), units
        )
        states = []
        for t in range(x.shape[0]):
            gates = builder.affine(
                weights, builder.reshape(builder.part(x, 0, slice(t, t + 1)), x.shape[1:]), state
            )
            keep, new = (builder.part(gates, 0, slice(k * units, (k + 1) * units)) for k in range(2))
            cell = builder.add(builder.multiply(builder.apply(SIGMOID, keep), cell), new)
            states.append(builder.reshape(state := builder.apply(TANH, cell), (1, units)))
        return self.choose([state, state, builder.concatenate(states, 0)])

    def transposed(self):
        """Ops on a value whose transposition is pending."""
        builder, x = self.builder, self.pick(2)
        flipped = self.activate(builder.transpose(x, [1, 0]))
        flipped = builder.concatenate([flipped, builder.max(flipped, 0)], 0)
        return builder.transpose(builder.multiply(flipped, builder.sum(flipped, [1])), [1, 0])

    def objective(self, rows=7):
        growers = [self.dense, self.dense, self.merge, self.shared, self.scale, self.convolve, self.pool]
        growers += [self.flatten, self.repeat, self.attend, self.recur, self.recur]
        growers += [self.transposed] if self.tied else []
        for _ in range(self.rng.integers(2, 6)):
            self.values.append(self.choose(growers)())
        ends = [self.dense(self.values[-1], 2), self.pick()][: self.choose([1, 1, 2])]
        ends = [self.builder.arranged(end) for end in ends]
        size = max(self.taken[True], 1)
        network = Network(
            self.builder.graph(),
            Layout.of([("all", "weights", (size,))]),
            self.builder.values[:size],
            (NetworkInput("vector", (3,)), NetworkInput("sequence", (STEPS, 2))),
            tuple(NetworkOutput(f"y{k}", end.shape, end.node) for k, end in enumerate(ends)),
            WeightPenalty(np.zeros(size), np.full(size, 0.01)),
            (ActivityPenalty(self.pick().node, Penalty(0.1, 0.1), "mean"),) * self.choose([0, 0, 1]),
        )
        inputs = tuple(self.rng.normal(size=(rows, *x.shape)) for x in network.inputs)
        data = Dataset(inputs, tuple(self.rng.random((rows, *end.shape)) for end in ends))
        losses = [*map(LossSpec, ("mse", "mae", "log_cosh")), LossSpec(CATEGORICAL, {"from_logits": True})]
        return Objective(network, data, tuple(self.choose(losses) for _ in ends))
