"""Seeded problems with known answers for ensemble learning, shared by the tests and the survey."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hesscli.network.records import Call, Input, Layer, LossSpec, Model, Output, Ref, dense_stack

ALPHA, BETA = 1.0, 100.0
SOURCE_NOISE = 0.05


class Regression(NamedTuple):
    model: object
    x: np.ndarray
    y: np.ndarray
    noise: np.ndarray


class ClosedForm(NamedTuple):
    mean: np.ndarray
    variance: np.ndarray
    covariance: np.ndarray
    log_evidence: float
    cost: float


def chain(shape, *layers, loss="mse"):
    names = ["input", *(layer.name for layer in layers)]
    calls = tuple(Call(name, name, (Ref(source),)) for source, name in pairwise(names))
    source = Input("input", shape if isinstance(shape, tuple) else (shape,))
    return Model((source,), layers, calls, (Output(names[-1], Ref(names[-1]), LossSpec(loss)),))


def dense(name, rng, inputs, units, activation="linear"):
    weights = {
        "kernel": rng.normal(size=(inputs, units)) / np.sqrt(inputs),
        "bias": rng.normal(size=units) / 3,
    }
    return Layer(name, "Dense", {"activation": activation}, weights)


def batch_normalisation(name, rng, units):
    names = ("gamma", "beta", "moving_mean", "moving_variance")
    return Layer(name, "BatchNormalization", {}, {key: rng.uniform(0.5, 1.5, units) for key in names})


def linear(seed, correlation=0.0, outputs=1):
    """Five inputs, and a model whose weights are all zero."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(100, 5)) * np.sqrt(1 - correlation) + rng.normal(size=(100, 1)) * np.sqrt(
        correlation
    )
    noise = 0.1 * rng.normal(size=(100, outputs))
    model = dense_stack([(np.zeros((5, outputs)), np.zeros(outputs), "linear")], LossSpec("mse"))
    return Regression(model, x, x @ rng.normal(size=(5, outputs)) + 0.5 + noise, noise)


def closed_form(x, y, alpha=ALPHA, beta=BETA):
    """The evidence comes from the targets' own Gaussian density, not from Laplace's formula."""
    design, outputs = np.column_stack([x, np.ones(len(x))]), y.shape[1]
    precision = np.kron(alpha * np.eye(design.shape[1]) + beta * design.T @ design, np.eye(outputs))
    covariance = np.linalg.inv(precision)
    of_targets = design @ design.T / alpha + np.eye(len(x)) / beta
    distance = np.sum(y * np.linalg.solve(of_targets, y))
    log_evidence = -(distance + outputs * np.linalg.slogdet(2 * np.pi * of_targets)[1]) / 2
    divergence = (np.log(np.diag(precision)).sum() - np.linalg.slogdet(precision)[1]) / 2
    mean = beta * covariance @ (design.T @ y).ravel()
    return ClosedForm(mean, 1 / np.diag(precision), covariance, log_evidence, divergence - log_evidence)


def sine(seed):
    """A 1-6-1 tanh network after 60 Levenberg-Marquardt steps on S + 0.01 |w|^2."""
    rng = np.random.default_rng(seed)
    x, noise = rng.uniform(-2, 2, size=(200, 1)), 0.1 * rng.normal(size=(200, 1))
    y = np.sin(2 * x) + noise

    def residuals(w):
        z = np.tanh(x * w[:6] + w[6:12])
        slope = (1 - z**2) * w[12:18]
        jacobian = np.vstack([np.hstack([slope * x, slope, z, np.ones_like(x)]), 0.1 * np.eye(19)])
        return np.concatenate([z @ w[12:18] + w[18] - y[:, 0], 0.1 * w]), jacobian

    w, damping = np.concatenate([rng.normal(size=12), rng.normal(size=6) / np.sqrt(6), [0]]), 1.0
    for _ in range(60):
        errors, jacobian = residuals(w)
        trial = w - np.linalg.solve(jacobian.T @ jacobian + damping * np.eye(19), jacobian.T @ errors)
        better = np.sum(residuals(trial)[0] ** 2) < np.sum(errors**2)
        w, damping = (trial, damping / 3) if better else (w, damping * 4)
    layers = [(w[None, :6], w[6:12], "tanh"), (w[12:18, None], w[18:], "linear")]
    return Regression(dense_stack(layers, LossSpec("mse")), x, y, noise)


def _curve(s, height):
    return np.column_stack([np.sin(np.pi * s), np.cos(np.pi * s), height * s])


def _generated(rng):
    hidden = np.tanh(rng.normal(size=(300, 2)) @ rng.normal(size=(2, 8)) + rng.normal(size=8))
    return hidden @ rng.normal(size=(8, 10)) / np.sqrt(8)


class SourceProblem(NamedTuple):
    signal: object
    sources: int
    hidden: int
    highest_ratio: float  # of the reconstruction error to PCA's
    noise_range: tuple[float, float]

    def rows(self, seed):
        rng = np.random.default_rng(seed)
        signal = self.signal(rng)
        return signal + SOURCE_NOISE * rng.normal(size=signal.shape)


SOURCE_PROBLEMS = {
    "coil": SourceProblem(lambda rng: _curve(rng.uniform(-1, 1, 300), 2), 1, 8, 0.03, (0.04, 0.065)),
    "helix": SourceProblem(lambda rng: _curve(rng.normal(size=500), 1), 1, 10, 0.15, (0.04, 0.21)),
    "generator": SourceProblem(_generated, 2, 12, 0.3, (0.04, 0.08)),
}
