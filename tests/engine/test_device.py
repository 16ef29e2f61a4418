"""A GPU against the CPU. Without CuPy and a GPU, a mock checks that every array stays on its device."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest

import hesscli
from hesscli.engine import gpu
from hesscli.engine.compute import Compute
from hesscli.engine.diagonal import exact_diagonal
from hesscli.engine.evaluation import evaluate, loss_floor
from hesscli.engine.operators import MATRICES
from hesscli.engine.products import hessian_product
from hesscli.errors import InputError
from tests.engine.mock_cupy import mock_unless_there_is_a_gpu
from tests.engine.test_optimised import SEEDS, Convnet
from tests.layers.keras_fixtures import MEMBERS, fixture
from tests.network.test_losses import EVERY
from tests.networks import relative_error
from tests.pt2 import fixtures as programs
from tests.random_graphs import RandomGraph

SAMPLE = Path(__file__).parents[2] / "sample_models" / "model.h5"
CASES = {name: lambda name=name: fixture(name).objective() for name in MEMBERS if "keras-3.16" in name}
CASES |= {name: lambda name=name: programs.problem(name).objective() for name in programs.CASES}
CASES |= {f"convnet {seed}": lambda seed=seed: Convnet(seed).objective() for seed in SEEDS}
CASES |= {
    f"graph {seed}": lambda seed=seed: RandomGraph(seed, tied=seed % 2).objective() for seed in range(40)
}


@pytest.fixture(autouse=True)
def real_or_mock_gpu(monkeypatch):
    mock_unless_there_is_a_gpu(monkeypatch)


def test_without_cupy_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(InputError, match=r"needs an NVIDIA GPU and CuPy.*pip install"):
        hesscli.spectrum(SAMPLE, device="cuda")


def test_a_cupy_that_is_old_or_cannot_compile_gets_the_same_message(monkeypatch):
    def not_compiled(shape):
        raise Exception("cannot open source file")  # as CuPy's own CompileException is no RuntimeError

    old = MagicMock()
    del old.ones.return_value.mT
    for cupy in (old, MagicMock(ones=not_compiled)):
        monkeypatch.setitem(sys.modules, "cupy", cupy)
        with pytest.raises(InputError, match="CuPy 14 or later"):
            gpu.require()


def test_a_gpu_and_a_cluster_are_refused_together():
    with pytest.raises(InputError, match="cannot be combined with `scheduler`"):
        hesscli.spectrum(SAMPLE, device="cuda", scheduler="unused")


def test_the_vectors_of_a_search_take_none_of_a_gpus_memory():
    assert Compute(device="cuda").can_keep(1e8, weights=10**12)
    assert not Compute().can_keep(1e8, weights=10**12)


@pytest.mark.parametrize("operator", [hesscli.hessian_operator, hesscli.gauss_newton_operator])
def test_an_operator_on_a_gpu_takes_and_returns_numpy_arrays(operator):
    on_gpu, on_cpu = (operator(SAMPLE, device=device) for device in ("cuda", "cpu"))
    assert relative_error(on_gpu @ np.eye(on_cpu.shape[0]), on_cpu @ np.eye(on_cpu.shape[0])) < 1e-13


@pytest.mark.parametrize("name", CASES)
def test_a_gpu_gives_the_numbers_of_the_cpu(name):
    on_cpu = CASES[name]()
    on_gpu = replace(on_cpu, compute=Compute(device="cuda", chunk_rows=5))
    product = partial(hessian_product, directions=np.random.default_rng(0).normal(size=(2, on_cpu.size)))
    for measure in (
        lambda objective: np.array([evaluate(objective).loss, loss_floor(objective)]),
        lambda objective: evaluate(objective).gradient,
        lambda objective: np.r_[1, exact_diagonal(objective)[0]],
        lambda objective: product(objective.varied(linearised=True)),
        product,
        product,  # which keeps its passes
    ):
        assert relative_error(measure(on_gpu), measure(on_cpu)) < 1e-11
    single = [
        relative_error(product(each.varied(dtype=np.float32)), product(on_cpu)) for each in (on_gpu, on_cpu)
    ]
    assert single[0] < 1e-5 + 10 * single[1]


@pytest.mark.parametrize("route", ["products", "matrix"])
@pytest.mark.parametrize("matrix", MATRICES)
def test_a_spectrum_on_a_gpu_is_that_on_the_cpu(matrix, route):
    settings = {"top": 2, "matrix": matrix, "route": route, "precision": "float32", "figures": True}
    on_gpu, on_cpu = (hesscli.spectrum(SAMPLE, device=device, **settings) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(on_gpu.top.values, on_cpu.top.values, rtol=1e-7)
    assert on_gpu.curvature.trace == pytest.approx(on_cpu.curvature.trace, 1e-4)


@pytest.mark.parametrize("loss", EVERY)
def test_every_loss_runs_on_a_gpu(loss):
    def results(convert):
        a, y, t = convert(np.random.default_rng(0).uniform(0.05, 0.95, size=(3, 4, 2, 5)))
        y, weight = y[:: loss.values_per_target], convert(0.5)
        branch = loss.branch(a, y)
        found = [loss.value(a, y, branch), loss.gradient(a, y, branch), loss.best_prediction(a, y)]
        if times_curvature := loss.curvature(a, y, branch, weight):
            roots, signs = loss.curvature_root(a, y, branch, weight)
            found += [times_curvature(t[None]), (roots**2 * signs[:, None]).sum(0)]
        return found

    for on_gpu, on_cpu in zip(results(gpu.cupy().asarray), results(np.asarray), strict=True):
        np.testing.assert_allclose(on_gpu.get(), on_cpu, rtol=1e-6, atol=1e-12)
