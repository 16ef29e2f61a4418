"""Makes the sample models and helix.csv, from fixed seeds: python sample_models/make.py

Each network is trained by Newton's method in a trust region, on hesscli's own derivatives.
iris.csv is R. A. Fisher's data (The use of multiple measurements in taxonomic problems, 1936).
"""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from scipy.optimize import minimize

import hesscli
from hesscli.engine.evaluation import evaluate
from hesscli.engine.exact import exact_hessian
from hesscli.network.records import Call, Layer, LossSpec, Output, Penalty, Ref, dense_stack

FOLDER = Path(__file__).parent


def stack(rng, sizes, hidden, final, loss, l2):
    activations = [hidden] * (len(sizes) - 2) + [final]
    layers = [
        (rng.normal(size=(fan_in, units)) / np.sqrt(fan_in), rng.normal(size=units) / 2, activation)
        for (fan_in, units), activation in zip(pairwise(sizes), activations, strict=True)
    ]
    model = dense_stack(layers, LossSpec(loss))
    penalties = {"kernel": Penalty(l2=l2)} if l2 else {}
    return replace(model, layers=tuple(replace(layer, penalties=penalties) for layer in model.layers))


def trained(model, **data):
    problem = hesscli.load(model, **data)
    objective = problem.objective()

    def loss_and_gradient(weights):
        evaluation = evaluate(objective.at(weights))
        return evaluation.loss, evaluation.gradient

    start = minimize(loss_and_gradient, objective.network.weights, jac=True, method="L-BFGS-B").x
    weights = minimize(
        loss_and_gradient,
        start,
        jac=True,
        hess=lambda weights: exact_hessian(objective.at(weights)),
        method="trust-exact",
        options={"gtol": 1e-10, "maxiter": 500},
    ).x
    arrays = {(tensor.layer, tensor.name): tensor.of(weights) for tensor in problem.layout.tensors}
    layers = (
        replace(layer, weights={name: arrays[layer.name, name] for name in layer.weights})
        for layer in model.layers
    )
    return replace(model, layers=tuple(layers))


def save(name, model, **data):
    hesscli.pack(model, output=FOLDER / name, **data)


def iris_classifier(rng):
    data = {"data": FOLDER / "iris.csv", "target": "species", "standardize": True}
    save(
        "model.h5",
        trained(stack(rng, (4, 8, 3), "tanh", "softmax", "categorical_crossentropy", 1e-3), **data),
        **data,
    )


def sine_regression(rng):
    x = rng.uniform(-2, 2, size=(200, 1))
    data = (x, np.sin(2 * x) + 0.1 * rng.normal(size=x.shape))
    save("regression.h5", trained(stack(rng, (1, 6, 1), "tanh", "linear", "mse", 5e-5), data=data), data=data)


def relu_moons(rng):
    angle, label = rng.uniform(0, np.pi, 300), np.arange(300) % 2
    x = np.stack([np.cos(angle) - 0.5, np.sin(angle) - 0.25], axis=1) * (1 - 2 * label[:, None])
    data = (x + 0.15 * rng.normal(size=x.shape), label)
    model = stack(rng, (2, 12, 8, 1), "relu", "sigmoid", "binary_crossentropy", 1e-3)
    save("relu.h5", trained(model, data=data), data=data)


def residual_regression(rng):
    x = rng.normal(size=(250, 3))
    data = (
        x,
        np.stack([x[:, 0] * np.tanh(x[:, 1]), np.cos(x[:, 2])], axis=1) + 0.05 * rng.normal(size=(250, 2)),
    )
    model = stack(rng, (3, 6, 6, 2), "tanh", "linear", "mse", 1e-4)
    first, second, last = (layer.name for layer in model.layers)
    calls = (
        *model.calls[:2],
        Call("add", "add", ([Ref(first), Ref(second)],)),
        Call(last, last, (Ref("add"),)),
    )
    model = replace(
        model,
        layers=(*model.layers, Layer("add", "Add")),
        calls=calls,
        outputs=(Output(last, Ref(last), LossSpec("mse")),),
    )
    save("residual.h5", trained(model, data=data), data=data)


def saddle(rng):
    """The best fit with one hidden unit, split into two copies: still stationary, and no longer a minimum."""
    x = rng.uniform(-2, 2, size=(100, 1))
    data = (x, np.sin(1.5 * x) + 0.05 * rng.normal(size=x.shape))
    hidden, last = (
        layer.weights
        for layer in trained(stack(rng, (1, 1, 1), "tanh", "linear", "mse", 0), data=data).layers
    )
    layers = [
        (np.tile(hidden["kernel"], 2), np.tile(hidden["bias"], 2), "tanh"),
        (last["kernel"] * np.array([[2.0], [-1.0]]), last["bias"], "linear"),
    ]
    save("saddle.h5", dense_stack(layers, LossSpec("mse")), data=data)


def helix(rng):
    source = rng.uniform(-1, 1, 300)
    rows = np.stack([np.sin(np.pi * source), np.cos(np.pi * source), 2 * source], axis=1)
    rows += 0.05 * rng.normal(size=rows.shape)
    np.savetxt(FOLDER / "helix.csv", rows, fmt="%.5f", delimiter=",", header="x,y,z", comments="")


if __name__ == "__main__":
    for make in (iris_classifier, sine_regression, relu_moons, residual_regression, saddle, helix):
        make(np.random.default_rng(0))
