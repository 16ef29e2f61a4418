"""Every layer, option, mask route, activation, loss and penalty, against numbers from Keras itself."""

from dataclasses import replace

import numpy as np
import pytest

from hesscli.engine.evaluation import evaluate, predict
from hesscli.engine.exact import exact_hessian
from hesscli.engine.products import hessian_product
from hesscli.loaders.keras.layers import KINDS, lookups
from hesscli.loaders.keras.layers.activation import ALONG_LAST_AXIS
from hesscli.loaders.model import read_model
from hesscli.loaders.native import write_native
from hesscli.network import torch_losses
from hesscli.network.activations import ACTIVATIONS
from hesscli.network.loss_choice import GAUSSIANS, NAMES, canonical_name
from tests.layers.keras_fixtures import MEMBERS, fixture

NEWEST = [name for name in MEMBERS if name.startswith("keras-3.16")]
# The others take words, and have their cases in tests/data/test_lookups.py.
NUMERIC_KINDS = {name: kind for name, kind in KINDS.items() if kind.lower.__module__ != lookups.__name__}


def assert_close(found, expected, tolerance, what):
    scale = max(np.abs(expected).max(), 1e-3)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale, err_msg=what, strict=True)


@pytest.mark.parametrize("name", MEMBERS)
def test_outputs_loss_gradient_and_product_are_those_of_keras(name):
    case = fixture(name)
    expected, objective, tolerance = case.expected, case.objective(), case.expected["tolerance"]
    np.testing.assert_array_equal(objective.network.weights, expected["weights"])
    outputs = predict(objective.network, case.arrays("input"))
    for output, found, wanted in zip(case.model.outputs, outputs, case.arrays("output"), strict=True):
        assert_close(found, wanted, tolerance, output.name)
    evaluation = evaluate(objective)
    assert_close(np.float64(evaluation.loss), expected["loss"], tolerance, "loss")
    assert_close(evaluation.gradient, expected["gradient"], tolerance, "gradient")
    assert_close(hessian_product(objective, expected["direction"]), expected["product"], tolerance, "product")


@pytest.mark.parametrize("name", NEWEST)
def test_the_whole_matrix_gives_the_product_of_keras(name):
    case = fixture(name)
    matrix = exact_hessian(case.objective())
    assert_close(
        matrix @ case.expected["direction"], case.expected["product"], case.expected["tolerance"], "H v"
    )


@pytest.mark.parametrize(
    "name",
    [
        *NEWEST,
        "keras-2.15/tensorflow_functions",
        "keras-2.15/masks_through_merging",
        "keras-2.15/masks_given_to_models",
    ],
)
def test_the_native_format_carries_the_model(name, tmp_path):
    case = fixture(name)
    write_native(tmp_path / "model.h5", case.model)
    loss = evaluate(case.objective(read_model(tmp_path / "model.h5"))).loss
    assert loss == pytest.approx(case.expected["loss"], rel=float(case.expected["tolerance"]))


def _kinds_and_options():
    return [(layer.kind, layer.options) for name in MEMBERS for layer in fixture(name).model.layers]


def test_every_kind_has_a_case():
    assert NUMERIC_KINDS.keys() - {kind for kind, _ in _kinds_and_options()} == set()


def test_every_option_has_a_case_away_from_its_default():
    """Kinds that share a lowering share their cases."""

    def plain(value):
        return set(np.ravel(value)) if isinstance(value, list) and np.ndim(value) == 1 else {str(value)}

    tried = {
        (KINDS[kind].lower, option)
        for kind, options in _kinds_and_options()
        for option, value in options.items()
        if value != (default := KINDS[kind].options[option].default) and plain(value) != {default}
    }
    untried = {
        option
        for kind in NUMERIC_KINDS.values()
        for option, rule in kind.options.items()
        if (kind.lower, option) not in tried and not rule.expected.startswith("off")
    }
    # Two have one value only, and the next test has the third. The reader sets the rest, for other tests.
    assert untried == {"mode", "order", "causal", "backend", "among_channels_first", "adds_by_size"}


def test_the_causal_option_of_older_files_is_the_causal_mask_of_newer_ones():
    case = fixture("keras-2.15/plain_attention")
    causal = {call.layer for call in case.model.calls if call.keywords.get("use_causal_mask")}
    older = replace(
        case.model,
        layers=tuple(
            replace(x, options={**x.options, "causal": True}) if x.name in causal else x
            for x in case.model.layers
        ),
        calls=tuple(replace(c, keywords={**c.keywords, "use_causal_mask": None}) for c in case.model.calls),
    )
    assert causal and evaluate(case.objective(older)).loss == pytest.approx(case.expected["loss"], rel=1e-12)


def test_every_activation_and_loss_has_a_case():
    activations = {str(options.get("activation")) for _, options in _kinds_and_options()}
    aliases = {"swish", "hard_swish"}  # Keras 3 saves these as silu and hard_silu
    assert {*ACTIVATIONS, *ALONG_LAST_AXIS} - activations <= aliases
    losses = {canonical_name(y.loss.name) for name in MEMBERS for y in fixture(name).model.outputs}
    assert set(NAMES) - losses == {"sse", *GAUSSIANS, *torch_losses.OPTIONS}  # which Keras does not have
