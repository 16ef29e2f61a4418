"""Seeded networks with data, each stated twice: as a hesscli model, and as a function for JAX or torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import prod

import numpy as np

from benchmarks.harness import scratch
from hesscli.engine.objective import Objective
from hesscli.loaders.keras.lowering import lower, weight_layout
from hesscli.network.records import Call, Dataset, Input, Layer, LossSpec, Model, Output, Ref


@dataclass(frozen=True)
class Framework:
    """The few functions that JAX and torch spell differently."""

    xp: object  # tanh, einsum, concatenate, stack, amax
    relu: Callable
    sigmoid: Callable
    softmax: Callable  # over the last axis, as is the next
    log_softmax: Callable
    split: Callable  # (flat, sizes) -> parts
    fold: Callable  # (step, state, sequence) -> the last state

    def activation(self, name):
        return {"tanh": self.xp.tanh, "relu": self.relu}[name]


@dataclass(frozen=True)
class Case:
    name: str
    model: Model
    x: np.ndarray
    y: np.ndarray  # one-hot for several outputs, which are classes; a single output is regressed
    logits: Callable  # (framework, arrays in weight order, x)

    @cached_property
    def weights(self):
        return np.concatenate(
            [array.ravel() for layer in self.model.layers for array in layer.weights.values()]
        )

    @property
    def title(self):
        return f"{self.name}, W = {len(self.weights):,}, N = {len(self.x):,}"

    @cached_property
    def path(self):
        """The case as a native file, with its data."""
        from hesscli.loaders.native import write_native

        path = scratch(f"case-{id(self)}.h5")
        write_native(path, self.model, Dataset((self.x,), (self.y,)))
        return path

    def objective(self):
        network = lower(self.model, [self.x.shape[1:]])
        return Objective(network, Dataset((self.x,), (self.y,)), (self.model.outputs[0].loss,))

    def loss(self, framework):
        """(flat weights, x, y) -> those rows' share of the mean loss."""
        shapes = [tensor.shape for tensor in weight_layout(self.model).tensors]

        def loss(flat, x, y):
            parts = framework.split(flat, [prod(shape) for shape in shapes])
            out = self.logits(framework, [p.reshape(s) for p, s in zip(parts, shapes, strict=True)], x)
            terms = (out - y) ** 2 if y.shape[1] == 1 else -y * framework.log_softmax(out)
            return terms.sum() / len(self.x)

        return loss


class _Draft:
    """Collects a model's layers, each reading the one before unless told otherwise."""

    def __init__(self, shape, seed):
        self.rng, self.shape = np.random.default_rng(seed), shape
        self.layers, self.calls, self.last = [], [], Ref("x")

    def kernel(self, *shape, fan_in=None):
        return self.rng.normal(size=shape) / np.sqrt(fan_in or prod(shape[:-1]))

    def bias(self, *shape):
        return self.rng.normal(size=shape) / 10

    def add(self, kind, weights=None, arguments=None, **options):
        name = f"{kind.lower()}_{len(self.layers)}"
        self.layers.append(Layer(name, kind, options, weights or {}))
        self.calls.append(Call(name, name, arguments or (self.last,)))
        self.last = Ref(name)
        return self.last

    def dense(self, fan_in, units, activation="linear"):
        return self.add(
            "Dense", {"kernel": self.kernel(fan_in, units), "bias": self.bias(units)}, activation=activation
        )

    def case(self, name, rows, outputs, logits):
        x = self.rng.normal(size=(rows, *self.shape))
        if outputs == 1:
            y, loss = self.rng.normal(size=(rows, 1)), "mse"
        else:
            y, loss = np.eye(outputs)[self.rng.integers(outputs, size=rows)], "categorical_crossentropy"
        output = Output("y", self.last, LossSpec(loss))
        return Case(
            name,
            Model((Input("x", self.shape),), tuple(self.layers), tuple(self.calls), (output,)),
            x,
            y,
            logits,
        )


def dense(sizes, rows, activation="tanh", seed=0):
    draft = _Draft((sizes[0],), seed)
    for index, (fan_in, units) in enumerate(pairwise(sizes), start=2):
        draft.dense(fan_in, units, "linear" if index == len(sizes) else activation)

    def logits(f, arrays, x):
        for kernel, bias in zip(arrays[:-2:2], arrays[1:-2:2], strict=True):
            x = f.activation(activation)(x @ kernel + bias)
        return x @ arrays[-2] + arrays[-1]

    return draft.case(f"{'-'.join(map(str, sizes))} {activation}", rows, sizes[-1], logits)


def cnn(side=14, filters=(6, 12), rows=200, activation="relu", classes=10, seed=0):
    """3x3 convolutions, each followed by 2x2 max pooling, then a dense layer."""
    draft = _Draft((side, side, 1), seed)
    for channels, count in pairwise((1, *filters)):
        draft.add(
            "Conv2D",
            {"kernel": draft.kernel(3, 3, channels, count), "bias": draft.bias(count)},
            activation=activation,
        )
        draft.add("MaxPooling2D", pool_size=2)
        side = (side - 2) // 2
    draft.add("Flatten")
    draft.dense(side * side * filters[-1], classes)

    def logits(f, arrays, x):
        # In float64, both frameworks differentiate patches and a product faster than their own convolution.
        for kernel, bias in zip(arrays[:-2:2], arrays[1:-2:2], strict=True):
            size = (x.shape[1] - 2) // 2 * 2
            patches = f.xp.concatenate([x[:, i : i + size, j : j + size] for i, j in np.ndindex(3, 3)], -1)
            x = f.activation(activation)(patches @ kernel.reshape(-1, len(bias)) + bias)
            x = f.xp.amax(x.reshape(-1, size // 2, 2, size // 2, 2, len(bias)), (2, 4))
        return x.reshape(len(x), -1) @ arrays[-2] + arrays[-1]

    return draft.case(f"CNN {'-'.join(map(str, filters))} {activation}", rows, classes, logits)


def attention(tokens=10, width=12, heads=1, rows=200, classes=10, seed=0):
    """Self-attention and a feed-forward part, each with a residual link; then a mean and a dense layer."""
    draft, size = _Draft((tokens, width), seed), width // heads
    weights = {}
    for part in ("query", "key", "value"):
        weights |= {
            f"{part}/kernel": draft.kernel(width, heads, size, fan_in=width),
            f"{part}/bias": draft.bias(heads, size),
        }
    weights |= {
        "attention_output/kernel": draft.kernel(heads, size, width),
        "attention_output/bias": draft.bias(width),
    }
    attended = draft.add("MultiHeadAttention", weights, (Ref("x"), Ref("x")), num_heads=heads, key_dim=size)
    middle = draft.add("Add", arguments=([Ref("x"), attended],))
    draft.dense(width, 2 * width, "relu")
    draft.add("Add", arguments=([middle, draft.dense(2 * width, width)],))
    draft.add("GlobalAveragePooling1D")
    draft.dense(width, classes)

    def logits(f, arrays, x):
        query, key, value = (f.xp.einsum("ntc,chd->nthd", x, arrays[k]) + arrays[k + 1] for k in (0, 2, 4))
        scores = f.softmax(f.xp.einsum("nqhd,nkhd->nhqk", query, key) / size**0.5)
        mixed = f.xp.einsum("nhqk,nkhd->nqhd", scores, value)
        x = x + f.xp.einsum("nqhd,hdc->nqc", mixed, arrays[6]) + arrays[7]
        x = x + f.relu(x @ arrays[8] + arrays[9]) @ arrays[10] + arrays[11]
        return x.mean(1) @ arrays[12] + arrays[13]

    return draft.case(f"attention, {tokens} tokens, {heads} x {size}", rows, classes, logits)


def lstm(steps=20, features=3, units=14, rows=200, outputs=1, seed=0):
    draft = _Draft((steps, features), seed)
    gates = 4 * units
    weights = {
        "kernel": draft.kernel(features, gates),
        "recurrent_kernel": draft.kernel(units, gates),
        "bias": draft.bias(gates),
    }
    draft.add("LSTM", weights)
    draft.dense(units, outputs)

    def logits(f, arrays, x):
        kernel, recurrent, bias, last_kernel, last_bias = arrays

        def step(state, x_t):
            a = x_t @ kernel + state[0] @ recurrent + bias
            enter, keep, candidate, leave = (a[:, k * units : (k + 1) * units] for k in range(4))
            cell = f.sigmoid(keep) * state[1] + f.sigmoid(enter) * f.xp.tanh(candidate)
            return f.sigmoid(leave) * f.xp.tanh(cell), cell

        zeros = f.xp.zeros((len(x), units), dtype=x.dtype)
        return f.fold(step, (zeros, zeros), x.swapaxes(0, 1))[0] @ last_kernel + last_bias

    return draft.case(f"LSTM, {steps} steps, {units} units", rows, outputs, logits)
