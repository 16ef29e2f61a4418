"""Small networks, trained here, with rows that they have not seen."""

from functools import cache
from itertools import pairwise

import numpy as np
from scipy.optimize import minimize

from hesscli.engine.evaluation import evaluate
from tests.spectrum.problems import problem_of

SPARSE = "sparse_categorical_crossentropy"


def trained(sizes, final, loss, x, y, steps):
    rng, activations = np.random.default_rng(1), ["relu"] * (len(sizes) - 2) + [final]
    layers = [
        (rng.normal(size=shape) / np.sqrt(shape[0]), np.zeros(shape[1]), activation)
        for shape, activation in zip(pairwise(sizes), activations, strict=True)
    ]
    problem = problem_of(layers, x, y, loss)

    def loss_and_gradient(weights):
        found = evaluate(problem.objective().at(weights))
        return found.loss, found.gradient

    options = {"maxiter": steps}
    return problem.at(
        minimize(loss_and_gradient, problem.weights, jac=True, method="L-BFGS-B", options=options).x
    )


def blobs(count, features):
    rng, labels = np.random.default_rng(0), np.arange(count) % 3
    return 2 * np.eye(3, features)[labels] + rng.normal(size=(count, features)), labels


@cache
def softmax_regression():
    return trained((2, 3), "softmax", SPARSE, *blobs(30, 2), steps=8)


@cache
def overfitted_classifier(final="softmax"):
    x, y = blobs(860, 6)
    sizes, loss, y = (
        ((6, 12, 3), SPARSE, y) if final == "softmax" else ((6, 12, 1), "binary_crossentropy", y % 2)
    )
    return trained(sizes, final, loss, x[:60], y[:60], steps=30), x[60:], y[60:]


@cache
def overfitted_regression():
    """Its targets have a deviation of 1, of which 0.6 is noise."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2060, 6))
    y = np.tanh(x[:, :1] + x[:, 1:2]) + 0.3 * x[:, 2:3] + 0.6 * rng.normal(size=(2060, 1))
    return trained((6, 24, 1), "linear", "mse", x[:60], y[:60], steps=60), x[60:], y[60:]
