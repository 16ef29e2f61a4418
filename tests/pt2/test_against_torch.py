"""Every exported program among the fixtures, against what torch computed for it."""

import pickle
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import hesscli
from hesscli.engine.compute import Compute
from hesscli.engine.diagonal import exact_diagonal
from hesscli.engine.exact.matrix import exact_hessian
from hesscli.engine.jacobian import outer_product_factors
from hesscli.engine.products import hessian_product
from hesscli.loaders.torch.aten import RULES, rule_for
from tests.networks import relative_error
from tests.pt2.fixtures import CASES, arrays_of, errors, members, model, problem


@pytest.mark.parametrize("name", CASES)
def test_the_outputs_loss_gradient_and_product_are_torchs(name):
    found = errors(members()[f"{name}.pt2"], members()[f"{name}.npz"])
    assert max(found.values()) < 1e-13, found


@pytest.mark.parametrize("name", CASES)
def test_a_product_is_the_same_in_float32_in_small_chunks_and_after_pickling(name):
    objective, arrays = pickle.loads(pickle.dumps(problem(name).objective())), arrays_of(name)
    found = hessian_product(
        replace(objective, compute=Compute(dtype=np.float32, chunk_rows=2)), arrays["probe"]
    )
    assert found.dtype == np.float32
    assert relative_error(found, arrays["product"]) < 2e-5


@pytest.mark.parametrize(
    "name", ["computed_kernels", "class_token", "embeddings", "cells", "indices", "products"]
)
def test_the_drivers_that_go_by_sample_agree_with_the_products(name):
    objective, arrays = problem(name).objective(), arrays_of(name)
    hessian = exact_hessian(objective)
    assert relative_error(hessian @ arrays["probe"], arrays["product"]) < 1e-12
    diagonal, known = exact_diagonal(objective)
    np.testing.assert_allclose(diagonal[known], np.diag(hessian)[known], atol=1e-10)
    linearised = replace(objective, linearised=True)
    factors = np.concatenate([vectors for vectors, _ in outer_product_factors(linearised.shard)])
    assert (
        relative_error(factors.T @ (factors @ arrays["probe"]), hessian_product(linearised, arrays["probe"]))
        < 1e-12
    )


@pytest.mark.parametrize("name", ["attention", "embeddings"])
def test_the_check_passes(name):
    assert hesscli.check(problem(name)).passed


def test_the_blocks_of_all_the_layers_share_one_copy_of_the_frozen_weights():
    network = problem("class_token").objective().network
    first, second = (network.restricted([layer]).graph for layer in list(network.layout.layer_spans())[:2])
    pairs = zip(first.matrices, second.matrices, strict=True)
    frozen = [a.frozen is b.frozen for a, b in pairs if a.places is None and b.places is None]
    assert frozen and all(frozen)


def test_every_rule_is_in_a_fixture():
    def body(rule):  # those that one factory makes count as one
        return rule.function.__code__

    used = {body(rule_for(node)[0]) for name in CASES for node in model(name).program.graph.nodes}
    assert sorted(name for name, rule in RULES.items() if body(rule) not in used) == []


def test_the_manual_lists_every_op():
    page = (Path(__file__).parents[2] / "docs/pytorch.md").read_text()
    public = {
        name.partition(".")[0] for name in RULES if not re.match(r"_|math\.|torch\.|sym_|unsafe_", name)
    }
    assert sorted({re.sub(r"[123]d", "Nd", name) for name in public} - set(re.findall(r"\w+", page))) == []


def test_no_fixture_holds_a_path():
    assert not any(
        re.search(rb'\.py\b|site-packages|"/\w', content)
        for name, content in members().items()
        if name.endswith("pt2")
    )
