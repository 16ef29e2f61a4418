"""A .pt2 in the commands, and the graph that it becomes."""

from collections import Counter

import h5py
import numpy as np
import pytest

import hesscli
from hesscli.engine.operators import MATRICES
from hesscli.engine.optimised import replay
from hesscli.engine.optimised.replay import fast_shard
from hesscli.errors import InputError
from hesscli.loaders.torch.program import with_state
from tests.commands import run_json
from tests.networks import relative_error
from tests.pt2.fixtures import arrays_of, inputs_of, members, model, problem


@pytest.mark.parametrize("name", ["embeddings", "normalizations", "half_precision", "dynamic_length"])
def test_a_packed_program_needs_no_other_file(name, tmp_path):
    hesscli.pack(problem(name), output=(path := tmp_path / "packed.h5"))
    packed, arrays = hesscli.load(path), arrays_of(name)
    assert packed.layout == problem(name).layout
    assert relative_error(hesscli.hessian_operator(packed) @ arrays["probe"], arrays["product"]) < 1e-13
    with h5py.File(path) as file:
        assert file.attrs["hesscli_format"] == 2


def test_a_module_selects_the_layers_within_it_and_pack_freezes_the_rest(tmp_path):
    whole = problem("transformer")
    part = hesscli.load(whole, layers="net.decoder")
    assert part.selected and all(name.startswith("net.decoder.") for name in part.selected)
    hesscli.pack(part, output=(path := tmp_path / "packed.h5"))
    start, direction = whole.layout.size - part.layout.size, np.zeros(whole.layout.size)
    direction[start:] = 1
    expected = (hesscli.hessian_operator(whole) @ direction)[start:]
    assert relative_error(hesscli.hessian_operator(path) @ direction[start:], expected) < 1e-13


def test_other_weights_by_position_and_by_name_are_the_same_function():
    loaded = problem("embeddings")
    weights = np.random.default_rng(0).normal(size=loaded.layout.size)
    state = {tensor.name: tensor.of(weights) for tensor in loaded.layout.tensors}
    state["head.weight"] = state.pop("words.weight")  # the tie's other name
    data = dict(
        zip(
            [x.name for x in (*loaded.model.inputs, *loaded.model.outputs)],
            loaded.data.inputs + loaded.data.targets,
            strict=True,
        )
    )
    renewed = hesscli.load(with_state(loaded.model, state), data=data)
    assert np.array_equal(renewed.weights, weights)
    assert hesscli.info(loaded.at(weights)).setting.loss == pytest.approx(
        hesscli.info(renewed).setting.loss, 1e-13
    )
    with pytest.raises(InputError, match="no tensor 'table' of shape"):
        with_state(loaded.model, {"table": np.ones(3)})


def test_info_gives_torchs_names_and_shapes(tmp_path):
    (path := tmp_path / "model.pt2").write_bytes(members()["class_token.pt2"])
    found = run_json("info", path)
    tensors = {tensor["label"]: tensor["shape"] for tensor in found["tensors"]}
    assert list(tensors) == arrays_of("class_token")["names"].tolist()
    assert (tensors["token"], tensors["patches.weight"]) == ([1, 1, 3], [3, 1, 2, 2])
    assert {layer["name"]: layer["kind"] for layer in found["layers"]}["patches"] == "Conv2d"


def test_outputs_go_by_their_keys_and_can_be_chosen(tmp_path):
    arrays = arrays_of("attention_layers")
    assert [y.name for y in model("attention_layers").outputs] == ["masked", "weights", "queried", "extras"]
    data = {name: x[:1] for name, x in inputs_of(arrays).items()} | {"y": arrays["output 2"] + 2}
    with pytest.raises(InputError, match="leaves the other outputs out"):
        hesscli.load(model("attention_layers"), data=data, loss="mse")
    chosen = hesscli.load(model("attention_layers"), data=data, loss="mse", outputs="queried")
    hesscli.pack(chosen, output=tmp_path / "packed.h5")
    assert hesscli.info(tmp_path / "packed.h5").setting.loss == pytest.approx(4)
    with pytest.raises(InputError, match="'query' is not one of: masked"):
        hesscli.load(model("attention_layers"), outputs="query")


def test_made_up_rows_have_the_examples_length_and_masks_of_zeros_and_ones():
    ids, mask, _ = hesscli.load(model("T5ForConditionalGeneration"), synthetic=20, loss="mse").data.inputs
    assert ids.shape == (20, 4) and set(np.unique(ids)) <= set(range(9)) and set(np.unique(mask)) == {0, 1}


def test_a_computed_kernel_is_not_repeated_for_every_sample():
    shard = problem("computed_kernels").objective().shard
    chunk = fast_shard(shard, summed=True).whole_chunk(slice(0, 5))
    graph = chunk.trace.graph
    assert {chunk.trace.value(step).shape[-1] for step in graph.shared_steps} == {1}
    assert graph.values_per_sample < shard.graph.values_per_sample / 2


def test_channels_first_costs_no_copy_between_layers():
    graph = problem("segmentation").objective().shard.graph
    kinds = Counter(type(graph.op(step)).__name__ for step in graph.downstream(graph.use_steps))
    assert kinds == {
        "Affine": 2,
        "Elementwise": 1,
        "Windows": 1,
        "Rearrange": 2,
    }  # the patches, and the output


def test_a_tied_table_is_two_weight_uses_and_no_index_array():
    loaded = problem("T5ForConditionalGeneration")
    hesscli.hessian_operator(loaded) @ np.ones(loaded.layout.size)
    graph = loaded.objective().shard.graph
    assert not graph.sharing_once.shared_steps.intersection(
        step for m in graph.tied for step in graph.uses[m] if graph.use(step).rows > 1
    )
    assert not any(
        "positions" in vars(matrix)
        for matrix in graph.matrices
        if matrix.places is not None and matrix.places.size > 40
    )


@pytest.mark.parametrize("kind", MATRICES)
def test_every_kind_of_matrix_is_the_same_whether_or_not_kernels_are_repeated(kind, monkeypatch):
    found = []
    for least_share in (0, 1):
        monkeypatch.setattr(replay, "_MIN_SHARED", least_share)
        operator = MATRICES[kind](problem("class_token").objective())
        found.append([operator.matmat(arrays_of("class_token")["probe"][None]), *operator.diagonal()])
    for shared, repeated in zip(*found, strict=True):
        np.testing.assert_allclose(shared, repeated, atol=1e-12)


def test_prune_writes_a_program_with_a_class_token_back(tmp_path):
    (path := tmp_path / "model.pt2").write_bytes(members()["class_token.pt2"])
    data = problem("class_token").data
    options = {"data": (*data.inputs, *data.targets), "loss": "mse"}
    found = hesscli.prune(path, sparsity=0.3, output=tmp_path / "pruned.pt2", **options).to_dict()
    assert hesscli.info(tmp_path / "pruned.pt2", **options).setting.loss == pytest.approx(
        found["loss_after"], 1e-5
    )
