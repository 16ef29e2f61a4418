"""Kronecker-factored curvature against Gauss-Newton's blocks, its plain definition, and curvlinops."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import block_diag

import hesscli
from hesscli.engine import kronecker
from hesscli.engine.jacobian import curvature_roots
from hesscli.engine.operators import GaussNewton, Kronecker
from hesscli.engine.passes import pull_back
from hesscli.network.ops.weights import Lookup
from hesscli.network.records import Layer
from tests.commands import run, run_json
from tests.engine.test_optimised import Convnet
from tests.ensemble.problems import chain, dense
from tests.loaders.saved_by_keras import FIXTURES, REFERENCE
from tests.network.test_ties import MODELS, Case
from tests.networks import dense_objective, objective_of, relative_error
from tests.random_graphs import RandomGraph
from tests.spectrum.problems import random_problem, reference, saved

SPARSE = "sparse_categorical_crossentropy"


def blocks_by_layer(objective):
    whole = GaussNewton(objective).dense()
    return block_diag(*(whole[span, span] for span in objective.network.layout.layer_spans().values()))


@pytest.mark.parametrize(
    "settings",
    [
        {"rows": 1, "final": "softmax", "loss": SPARSE},
        {"rows": 1, "final": "sigmoid", "loss": "binary_crossentropy"},
        {"hidden": "linear", "chunk_rows": 7},
    ],
)
def test_the_blocks_are_gauss_newtons_on_one_row_and_in_a_linear_network(settings):
    objective = dense_objective([3, 5, 4, 3], **settings)
    assert relative_error(Kronecker(objective).dense(), blocks_by_layer(objective)) < 1e-14


def test_a_convolution_is_curvlinopss():
    case = np.load(FIXTURES / "curvlinops_kfac.npz")
    first, bias, second, last, offset = (case[f"weights_{index}"] for index in range(5))
    model = chain(
        (17, 17, 2),
        Layer("a", "Conv2D", {"strides": [2, 2], "activation": "tanh"}, {"kernel": first, "bias": bias}),
        Layer(
            "b", "Conv2D", {"padding": "same", "use_bias": False, "activation": "relu"}, {"kernel": second}
        ),
        Layer("pool", "MaxPooling2D"),
        Layer("mean", "GlobalAveragePooling2D"),
        Layer("c", "Dense", {"activation": "softmax"}, {"kernel": last, "bias": offset}),
        loss=SPARSE,
    )
    found = Kronecker(objective_of(model, [case["x"]], [case["y"]])).matmat(case["directions"])
    assert relative_error(found, case["products"]) < 1e-13


def by_definition(objective):
    """The matrix from the graph as it was read, without its embeddings, for a network without ties."""
    chunk, size = objective.shard.chunk(slice(0, len(objective.data))), objective.size
    graph, rows, found = chunk.trace.graph, len(chunk), np.zeros((size, size))
    (state,) = (state for state in chunk.terms if state.term.output is not None)
    cotangents = dict(pull_back(chunk.trace, [(state.term.node, curvature_roots(state)[0])], graph.use_steps))
    for matrix, steps in graph.uses.items():
        if isinstance(use := graph.use(steps[0]), Lookup):
            continue
        designs = (graph.use(step).design(chunk.trace.states[step].inputs, slice(None)) for step in steps)
        z = np.concatenate([one.reshape(use.rows, use.groups, -1, rows) for one in designs], 2)
        count = len(cotangents[steps[0]])
        d = np.concatenate([cotangents[s].reshape(count, use.groups, use.units, -1, rows) for s in steps], 3)
        if z.shape[2] > 1 and "Conv" not in graph.nodes[steps[0]].layer.kind and len(use.positions) < 2:
            counted = d.any(axis=(0, 1, 2))
        else:
            counted = np.ones(z.shape[2:], bool)
        for group in range(use.groups):
            if use.groups > 1 and use.units == 1:
                gradients = np.einsum("itn,stn->isn", z[:, group], d[:, group, 0]).reshape(use.rows, -1)
                block = gradients @ gradients.T
            else:
                inputs, outputs = z[:, group, counted], d[:, group].swapaxes(0, 1).reshape(use.units, -1)
                block = np.kron(inputs @ inputs.T / counted.sum(), outputs @ outputs.T)
            places = graph.positions[matrix][:, group].ravel()
            found[np.ix_(places[places >= 0], places[places >= 0])] = block[places >= 0][:, places >= 0]
    return found


def test_folded_normalisation_and_winograds_form_change_nothing():
    objectives = (Convnet(seed).objective() for seed in range(30))
    plain = [x for x in objectives if not x.network.activity_penalties]
    images = [x for x in plain if x.data.inputs[0].ndim > 3]
    assert len(images) > 10
    for objective in images:
        direction = np.random.default_rng(0).normal(size=objective.size)
        assert (
            relative_error(Kronecker(objective).matmat(direction), by_definition(objective) @ direction)
            < 1e-12
        )


@pytest.mark.parametrize("folder", REFERENCE, ids=lambda folder: folder.name)
def test_every_kind_of_layer_follows_the_definition(folder):
    objective = reference(folder)[0].objective().without_penalties()
    first_output = replace(objective, losses=(objective.losses[0], *[None] * (len(objective.losses) - 1)))
    operator, expected = Kronecker(first_output), by_definition(first_output)
    found, compared = operator.dense(), expected.diagonal() > 0
    assert relative_error(found[compared], expected[compared]) < 1e-12
    assert relative_error(operator.diagonal()[0], found.diagonal()) < 1e-13


@pytest.mark.parametrize("seed", range(25))
def test_any_graph_gives_a_symmetric_matrix_that_no_split_of_the_rows_changes(seed):
    objective = RandomGraph(seed, tied=seed % 2).objective()
    found = Kronecker(objective).dense()
    split = Kronecker(
        replace(objective, compute=replace(objective.compute, chunk_rows=2, workspace_values=1))
    )
    assert relative_error(found, found.T) < 1e-13 and relative_error(split.dense(), found) < 1e-12


def on_one_row(name):
    objective = Case(name).objective.without_penalties()
    return replace(objective, data=objective.data.take(slice(1)))


@pytest.mark.parametrize("name", ["frozen kernel", "fused kernel", *list(MODELS)[:3]])
def test_ties_fall_back_to_a_diagonal_and_say_so(name):
    operator = Kronecker(Case(name).objective)
    assert np.linalg.eigvalsh(operator.dense())[0] > 0
    assert any("only diagonal" in note for note in operator.notes) == (name != "frozen kernel")


def test_frozen_rows_leave_the_others_exact():
    objective = on_one_row("frozen kernel")
    assert relative_error(Kronecker(objective).dense(), blocks_by_layer(objective)) < 1e-14


def test_a_tied_weights_diagonal_is_the_sum_over_its_uses():
    case, objective = Case("square autoencoder"), on_one_row("square autoencoder")
    x, k = case.x[0], case.arrays["k"]
    hidden = np.tanh(x @ k)
    encoder = np.outer(x**2, (1 - hidden**2) ** 2 * (k**2).sum(0))
    assert Kronecker(objective).dense() == pytest.approx(np.diag((encoder + hidden**2).ravel()))


def masked_sequences(padding):
    rng = np.random.default_rng(0)
    cell = {"kernel": rng.normal(size=(3, 4)), "recurrent_kernel": rng.normal(size=(4, 4)) / 3}
    model = chain(
        (None,),
        Layer("table", "Embedding", {"mask_zero": True}, {"embeddings": rng.normal(size=(6, 3))}),
        Layer("rnn", "SimpleRNN", {}, {**cell, "bias": rng.normal(size=4)}),
        dense("head", rng, 4, 2),
    )
    x = np.pad(rng.integers(1, 6, size=(9, 4)), [(0, 0), (0, padding)])
    return objective_of(model, [x], [rng.normal(size=(9, 2))])


def test_padding_changes_no_factor():
    assert (
        relative_error(Kronecker(masked_sequences(5)).dense(), Kronecker(masked_sequences(0)).dense()) < 1e-13
    )


def test_an_embedding_before_a_linear_layer_is_exact():
    rng = np.random.default_rng(0)
    table = Layer("table", "Embedding", {}, {"embeddings": rng.normal(size=(6, 3))})
    model = chain((1,), table, Layer("flat", "Flatten"), dense("head", rng, 3, 2))
    objective = objective_of(model, [rng.integers(5, size=(20, 1))], [rng.normal(size=(20, 2))])
    assert relative_error(Kronecker(objective).dense(), blocks_by_layer(objective)) < 1e-14


def test_a_sample_weight_counts_as_so_many_rows():
    objective, counts = dense_objective([3, 4, 3], final="softmax", loss=SPARSE, rows=6), np.arange(6)
    summed = replace(objective, losses=(replace(objective.losses[0], reduction="sum"),))
    weighted = replace(summed, data=replace(summed.data, sample_weights={0: counts}))
    repeated = replace(summed, data=summed.data.take(np.repeat(np.arange(6), counts)))
    assert relative_error(Kronecker(weighted).dense(), Kronecker(repeated).dense()) < 1e-13


def test_many_classes_are_sampled_and_called_an_estimate(monkeypatch, tmp_path):
    problem = random_problem((4, 6, 12), rows=300)
    exact = Kronecker(problem.objective())
    assert exact.notes == ()
    monkeypatch.setattr(kronecker, "_MAX_PASSES", 0)
    monkeypatch.setattr(kronecker, "_MAX_PASS_FLOPS", 0)
    assert 1e-4 < relative_error(Kronecker(problem.objective()).dense(), exact.dense()) < 0.05
    assert "estimates" in run("spectrum", saved(problem, tmp_path / "m.h5"), "--matrix", "kronecker").stdout


def test_a_wide_factor_keeps_blocks_on_its_diagonal(monkeypatch):
    objective = dense_objective([9, 7])
    whole = Kronecker(objective).dense()
    monkeypatch.setattr(kronecker, "MAX_SIDE", 7)
    cut = Kronecker(objective)
    assert cut.dense() == pytest.approx(whole * block_diag(*np.ones((2, 35, 35))))
    assert "block-diagonal" in cut.notes[0]


@pytest.mark.parametrize("route", ["matrix", "products"])
def test_spectrum_offers_it(route, tmp_path):
    problem = random_problem(hidden="linear", final="linear", loss="mse")
    found = run_json("spectrum", saved(problem, tmp_path / "m.h5"), "--matrix", "kronecker", "--route", route)
    truth = blocks_by_layer(problem.objective())
    assert found["top"] == pytest.approx(np.linalg.eigvalsh(truth)[::-1][:5])
    assert found["trace"] == pytest.approx(np.trace(truth))
    assert hesscli.spectrum(problem, matrix="kronecker").curvature.verdict is None
