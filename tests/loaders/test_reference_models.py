"""Keras's own float64 numbers, for twenty models that it saved."""

import json

import numpy as np
import pytest

import hesscli
from hesscli.engine.evaluation import evaluate
from hesscli.engine.exact import exact_hessian
from tests.loaders.saved_by_keras import REFERENCE
from tests.networks import relative_error

TOLERANCE = 1e-8  # a few of Keras's constants are rounded to float32


def test_all_twenty_are_here():
    assert len(REFERENCE) == 20


@pytest.mark.parametrize("case", REFERENCE, ids=lambda case: case.name)
def test_derivatives_are_those_of_keras(case):
    expected = np.load(case / "expected.npz")
    problem = hesscli.load(next(case.glob("model.*")), data=case / "data.npz")
    objective = problem.objective()
    order = json.loads((case / "about.json").read_text())["order"]
    assert [list(tensor.shape) for tensor in problem.layout.tensors] == [shape for _, shape in order]
    assert np.array_equal(objective.network.weights, expected["weights"])

    evaluation, hessian = evaluate(objective), exact_hessian(objective)
    found = {
        "loss": evaluation.loss,
        "gradient": evaluation.gradient,
        "diagonal": np.diag(hessian),
        "products": expected["probes"] @ hessian,
        "eigenvalues": np.linalg.eigvalsh(hessian),
    }
    for name, values in found.items():
        assert relative_error(values, expected[name]) < TOLERANCE, name
    assert (
        relative_error(hesscli.hessian_operator(problem) @ expected["probes"].T, expected["products"].T)
        < TOLERANCE
    )
    if (case / "hessian.npy").exists():
        assert relative_error(hessian, np.load(case / "hessian.npy")) < TOLERANCE
