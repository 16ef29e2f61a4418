"""Small models whose curvature is known."""

from itertools import pairwise

import numpy as np

import hesscli
from hesscli.loaders.native import write_native
from hesscli.network.records import Dataset, LossSpec, dense_stack
from tests.loaders.saved_by_keras import saved_files


def problem_of(layers, x, y, loss="mse", **options):
    layers = [(np.array(kernel, float), bias, activation) for kernel, bias, activation in layers]
    return hesscli.load(dense_stack(layers, LossSpec(loss)), data=(np.array(x), np.array(y)), **options)


def random_problem(
    sizes=(4, 6, 3), hidden="tanh", final="softmax", loss="categorical_crossentropy", rows=30, seed=0
):
    rng = np.random.default_rng(seed)
    activations = [hidden] * (len(sizes) - 2) + [final]
    layers = [
        (rng.normal(size=shape) / np.sqrt(shape[0]), rng.normal(size=shape[1]) / 3, activation)
        for shape, activation in zip(pairwise(sizes), activations, strict=True)
    ]
    labels = np.eye(sizes[-1])[rng.integers(sizes[-1], size=rows)]
    return problem_of(layers, rng.normal(size=(rows, sizes[0])), labels, loss)


def least_squares(x, y, rounded_to=np.float64, **options):
    """A linear model at its minimum."""
    design = np.c_[x, np.ones(len(x))]
    solution = np.linalg.lstsq(design, y)[0].astype(rounded_to).astype(float)
    return problem_of([(solution[:-1], solution[-1], "linear")], x, y, **options)


def even_saddle():
    """(w1 w2 - 1)^2 at the origin, whose eigenvalues are 2 and -2."""
    return problem_of([([[0]], None, "linear"), ([[0]], None, "linear")], [[1.0]], [[1.0]])


def saved(problem, path):
    write_native(path, problem.model, Dataset(problem.data.inputs, problem.data.targets))
    return path


def reference(folder):
    """A model that Keras saved, and Keras's own derivatives."""
    model, architecture = saved_files(folder)[0]
    return hesscli.load(model, architecture=architecture, data=folder / "data.npz"), np.load(
        folder / "expected.npz"
    )
