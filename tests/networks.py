"""Small seeded networks for tests."""

from itertools import pairwise

import numpy as np

from hesscli.engine.compute import Compute
from hesscli.engine.jacobian import NodeValues
from hesscli.engine.objective import Objective
from hesscli.engine.sample_gradients import SampleGradients
from hesscli.loaders.keras.lowering import lower
from hesscli.network.records import Dataset, LossSpec, dense_stack


def objective_of(model, inputs, targets, linearised=False, **compute):
    network = lower(model, [x.shape[1:] for x in inputs])
    losses = tuple(output.loss for output in model.outputs)
    return Objective(
        network,
        Dataset(tuple(inputs), tuple(targets)),
        losses,
        compute=Compute(**compute),
        linearised=linearised,
    )


def dense_objective(sizes, hidden="tanh", final="linear", loss="mse", rows=20, seed=0, **settings):
    rng = np.random.default_rng(seed)
    activations = [hidden] * (len(sizes) - 2) + [final]
    layers = [
        (rng.normal(size=(fan_in, fan_out)) / np.sqrt(fan_in), rng.normal(size=fan_out) / 3, activation)
        for (fan_in, fan_out), activation in zip(pairwise(sizes), activations, strict=True)
    ]
    x = rng.normal(size=(rows, sizes[0]))
    if "categorical" in loss:
        y = rng.integers(sizes[-1], size=rows)
    elif loss == "binary_crossentropy":
        y = rng.integers(2, size=(rows, sizes[-1]))
    else:
        y = rng.uniform(0.1, 0.9, size=(rows, sizes[-1]))
    return objective_of(dense_stack(layers, LossSpec(loss)), [x], [y], **settings)


def output_jacobians(network, inputs):
    """The first output's values (N, V), and their Jacobians (N, V, W)."""
    chunks = NodeValues(network, inputs, [network.outputs[0].node]).backward(SampleGradients.jacobians, 0)
    return [np.concatenate(parts) for parts in zip(*chunks, strict=True)]


def relative_error(found, expected):
    return np.abs(np.asarray(found) - expected).max() / np.abs(expected).max()
