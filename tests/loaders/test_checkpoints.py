"""State dicts, alone and beside a graph: torch's own numbers, and a cause for each that does not fit."""

import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

import hesscli
from hesscli.loaders import limits
from hesscli.loaders.checkpoints.files import read_checkpoint
from hesscli.loaders.checkpoints.pickles import Opaque
from tests.commands import run_json
from tests.loaders.torch_save import pickled, save, tensor, zipped
from tests.small_models import refusal

TORCH = Path(__file__).parents[1] / "fixtures" / "torch"
STACK = {"activations": "tanh,leaky_relu:0.01,linear", "loss": "sparse_categorical_crossentropy"}
RUN = dict(np.load(TORCH / "run.npz"))
ON_THE_GRAPH = {"architecture": TORCH / "run.pt2", "data": (RUN["x"], RUN["y"]), "loss": STACK["loss"]}


def state_of(name, *keys):
    file = read_checkpoint(TORCH / name)
    state = file.contents
    for key in keys:
        state = state[key]
    return file.read(state)


def prefixed(prefix, state):
    return {prefix + name: array for name, array in state.items()}


def doubled(state):
    return {name: 2 * array for name, array in state.items()}


DENSE = state_of("stack.pt")
TAGGER = {name.removeprefix("module._orig_mod."): a for name, a in state_of("run.pt", "model").items()}
TAGGER["head.weight"] = TAGGER["table.weight"]
OPTIMIZER = {"state": {0: {"exp_avg": np.ones((4, 3))}}, "param_groups": [{"lr": 0.1}]}
CALLBACKS = {"ModelCheckpoint{'monitor': 'loss'}": {"best_k_models": {"epoch=3.ckpt": np.array(0.5)}}}


@pytest.mark.parametrize("name", ["stack.pt", "stack-views.pt"])
def test_a_dense_stack_has_torchs_own_hessian(name):
    result = hesscli.exact(TORCH / name, data=TORCH / "data.npz", **STACK)
    np.testing.assert_allclose(result.hessian, np.load(TORCH / "expected.npz")["hessian"], rtol=0, atol=1e-15)


@pytest.mark.parametrize(
    ("contents", "key"),
    [
        (
            {
                "state_dict": prefixed("model.", DENSE),
                "callbacks": CALLBACKS,
                "optimizer_states": [OPTIMIZER],
            },
            None,
        ),
        ({"net": prefixed("module._orig_mod.", DENSE), "confusion": np.eye(2), "epoch": 3}, None),
        ((DENSE, OPTIMIZER), None),
        (DENSE | {"epoch": 3}, None),
        ({"last": DENSE, "best": dict(DENSE)}, None),
        ({"model": doubled(DENSE), "ema": DENSE}, "ema"),
        ({"state_dict": prefixed("g.", DENSE) | prefixed("d.", doubled(DENSE))}, "state_dict.g"),
    ],
)
def test_a_dense_stack_is_found_in_its_checkpoint(contents, key, tmp_path):
    found = hesscli.load(save(contents, tmp_path / "c.ckpt"), state_dict=key, **STACK)
    np.testing.assert_array_equal(found.weights, hesscli.load(TORCH / "stack.safetensors", **STACK).weights)


def test_the_kernels_of_linear_layers_are_out_by_in(tmp_path):
    problem = hesscli.load(save({"fc.weight": DENSE["2.weight"]}, tmp_path / "c.pt"), activations="tanh")
    np.testing.assert_array_equal(problem.weights, DENSE["2.weight"].T.ravel())


@pytest.mark.parametrize(
    ("contents", "options", "words"),
    [
        ({"model": DENSE, "ema": doubled(DENSE)}, {}, "several state dicts ('model', 'ema')"),
        ({"model": DENSE}, {"state_dict": "ema"}, "names no state dict in it; it has 'model'"),
        ({"optimizer": OPTIMIZER}, {}, "holds no state dict"),
        (list(DENSE.values()), {}, "holds no state dict"),
        (TAGGER, {}, "more than dense layers, such as mix.weight (3, 3, 2)"),
        ({f"{i}.weight": DENSE["2.weight"] for i in range(3)}, {}, "'0.weight' and '1.weight' are tied"),
        (DENSE | {"0.weight": np.ones((4, 3), np.int8)}, {}, "is int8; quantised"),
        (DENSE | {"0.weight": np.ones((4, 3), np.complex64)}, {}, "complex and sharded tensors are not read"),
    ],
)
def test_what_is_no_dense_stack_is_refused(contents, options, words, tmp_path):
    assert words in refusal(save(contents, tmp_path / "c.pt"), **STACK, **options)


def test_the_whole_checkpoint_is_plain_data_that_says_where_the_bytes_lie():
    file = read_checkpoint(TORCH / "run.pt")
    optimizer = file.contents["optimizer"]
    assert (optimizer["param_groups"][0]["lr"], optimizer["param_groups"][0]["betas"]) == (0.05, (0.9, 0.999))
    assert file.contents["args"].state == {"seed": 2**70}
    np.testing.assert_array_equal(file.read(optimizer["state"][0])["exp_avg_sq"], RUN["exp_avg_sq"])

    place = read_checkpoint(TORCH / "stack-views.pt").contents["4.bias"]
    with zipfile.ZipFile(TORCH / "stack-views.pt") as archive:
        assert archive.read(place.member)[place.start :] == DENSE["4.bias"].tobytes()
    place = read_checkpoint(TORCH / "stack.safetensors").contents["2.bias"]
    assert (TORCH / "stack.safetensors").read_bytes()[place.start :][:16] == DENSE["2.bias"].tobytes()


def test_nothing_that_a_pickle_names_is_called(tmp_path):
    making = Opaque("os.mkdir", (str(tmp_path / "made"),))
    hesscli.load(save({"model": DENSE, "extra": making}, tmp_path / "c.pt"), **STACK)
    assert not (tmp_path / "made").exists()
    pickle.loads(pickled(making))
    assert (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (pickled({"w": tensor("0", (2, 3), (3, 1), offset=1)}), "reaches past its stored bytes"),
        (pickled({"w": tensor("0", (2, 3), (2**58, 1))}), "reaches past its stored bytes"),
        (pickled({"w": tensor("0", (2, 3), (-3, 1))}), "are not counts"),
        (pickled({"w": tensor("0", (10**5, 10**5), (0, 0))}), "declares 38,146 MiB"),
        (pickled({"w": tensor("1", (2, 3), (3, 1))}), "the storage '1' is missing"),
        (pickled({"w": 1})[:-3], "damaged or truncated PyTorch file"),
        (b"\x80\x02" + b"N" * 2000, "more than 1,000 opcodes"),
        (b"\x80\x02}q\x00K\x00h\x00s.", "holds no state dict"),  # a dict that holds itself
        (b"\x80\x02})" + b"q\x00h\x00\x86" * 99 + b"Ns.", "holds no state dict"),  # a key of 2^99 parts
    ],
    ids=range(9),
)
def test_an_unsound_pickle_is_refused(content, words, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PICKLE_OPCODES", 1000)
    assert words in refusal(zipped(tmp_path / "c.pt", content, {"0": bytes(24)}), activations="tanh")


@pytest.mark.parametrize("name", ["run.pt", "run.safetensors"])
def test_a_checkpoint_on_a_graph_has_torchs_own_hessian(name):
    result = hesscli.exact(TORCH / name, **ON_THE_GRAPH)
    assert result.setting.loss == pytest.approx(RUN["loss"], rel=1e-14)
    np.testing.assert_allclose(result.hessian, RUN["hessian"], rtol=0, atol=1e-13)


def test_spectrum_follows_a_run(tmp_path):
    earlier = save(TAGGER | {"mix.weight": TAGGER["mix.weight"] / 2}, tmp_path / "1.pth")
    flags = ["--architecture", TORCH / "run.pt2", "--data", TORCH / "run.npz", "--loss", STACK["loss"]]
    first, last = run_json("spectrum", earlier, TORCH / "run.pt", *flags)["checkpoints"]
    assert last["top"][0] == pytest.approx(np.linalg.eigvalsh(RUN["hessian"])[-1])
    assert first["top"][0] != pytest.approx(last["top"][0])


def without(state, *names):
    return {name: array for name, array in state.items() if name not in names}


@pytest.mark.parametrize(
    ("contents", "key", "note"),
    [
        (without(TAGGER, "table.weight", "norm.num_batches_tracked"), None, ""),
        ({name.replace("mix.", "mix._orig_mod."): a for name, a in TAGGER.items()}, None, ""),
        ({"model": TAGGER, "critic": DENSE, "half": without(TAGGER, "mix.bias")}, None, "under 'model'"),
        (
            {"state_dict": prefixed("model.", TAGGER) | {"criterion.weight": np.ones(5)}},
            None,
            "criterion.weight",
        ),
        ({"model": doubled(TAGGER), "ema": prefixed("module.", TAGGER)}, "ema", "under 'ema.module'"),
        (TAGGER | prefixed("ema.", doubled(TAGGER)), ".", "ema.mix.weight"),
    ],
)
def test_a_graphs_tensors_are_found_in_their_checkpoint(contents, key, note, tmp_path):
    setting = hesscli.info(save(contents, tmp_path / "c.pt"), state_dict=key, **ON_THE_GRAPH).setting
    assert setting.loss == pytest.approx(RUN["loss"], rel=1e-14)
    assert note in " ".join(setting.notes)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (without(TAGGER, "norm.running_var"), "it lacks norm.running_var"),
        (TAGGER | {"extra.weight": np.ones(2)}, "the architecture has no extra.weight"),
        (TAGGER | {"mix.weight": np.ones((3, 2, 3))}, "it has mix.weight (3, 2, 3) instead of (3, 3, 2)"),
        (TAGGER | {"head.weight": np.ones((5, 3))}, "differ, and the architecture ties them"),
        (TAGGER | {"norm.bias": TAGGER["norm.weight"]}, "are tied, but the architecture does not tie them"),
        (TAGGER | {"head.bias": np.ones(5, np.int8)}, "quantised"),
        (TAGGER | {"head.bias": np.full(5, np.nan)}, "is NaN"),
        (DENSE, "none of the architecture's tensors"),
        (prefixed("student.", TAGGER) | prefixed("teacher.", doubled(TAGGER)), "`state_dict='student'`"),
    ],
)
def test_what_does_not_fit_the_graph_is_refused(contents, words, tmp_path):
    assert words in refusal(save(contents, tmp_path / "c.pt"), **ON_THE_GRAPH)
