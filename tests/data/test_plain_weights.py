"""Bare arrays as a dense stack: torch's own numbers, and no guess where names and shapes leave a choice."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hesscli.api.load import load
from hesscli.errors import UnsupportedError
from tests.commands import run, run_json
from tests.small_models import refusal

TORCH = Path(__file__).parents[1] / "fixtures" / "torch"
ACTIVATIONS = "tanh,leaky_relu:0.01,linear"
STATE = load_file(TORCH / "stack.safetensors")
W1, W2, W3 = (STATE[f"{index}.weight"].T for index in (0, 2, 4))
B1, B2, B3 = (STATE[f"{index}.bias"] for index in (0, 2, 4))
IN_ORDER = [W1, B1, W2, B2, W3, B3]


@pytest.fixture
def saved(tmp_path):
    def save(arrays, suffix=".npz"):
        path = tmp_path / f"weights{suffix}"
        if suffix == ".npz":
            np.savez(path, **arrays)
        else:
            with h5py.File(path, "w") as file:
                file.update(arrays)
        return path

    return save


def named(names, arrays=IN_ORDER):
    return dict(sorted(zip(names.split(), arrays, strict=True), key=lambda item: item[0][::-1]))


def test_every_form_gives_torchs_own_hessian(saved, tmp_path):
    expected = dict(np.load(TORCH / "expected.npz"))
    flags = [
        "--activations",
        ACTIVATIONS,
        "--loss",
        "sparse_categorical_crossentropy",
        "--data",
        TORCH / "data.npz",
    ]
    for path in (TORCH / "stack.safetensors", saved(STATE, ".h5"), saved(named("W1 b1 W2 b2 W3 b3"))):
        result = run_json("exact", path, *flags, "--save", tmp_path / "H.npy")
        assert result["loss"] == pytest.approx(expected["loss"], rel=1e-14)
        np.testing.assert_allclose(np.load(tmp_path / "H.npy"), expected["hessian"], rtol=0, atol=1e-15)


def test_bfloat16_is_widened_exactly():
    problem = load(TORCH / "stack-bfloat16.safetensors", activations=ACTIVATIONS)
    with np.load(TORCH / "expected.npz") as expected:
        np.testing.assert_array_equal(problem.network.weights, expected["bfloat16_weights"])


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        (named("w2 b2 w9 b9 w10 b10"), {}),
        (named("fc1.weight fc1.bias fc2.weight fc2.bias out.weight out.bias"), {}),
        (named("first/kernel:0 first/bias:0 mid/kernel:0 mid/bias:0 end/kernel:0 end/bias:0"), {}),
        (named("coefs_0 intercepts_0 coefs_1 intercepts_1 coefs_2 intercepts_2"), {}),
        (named("arr_0 arr_1 arr_2 arr_3 arr_4 arr_5"), {}),
        (named("W1 b1 W2 b2 W3 b3", [np.atleast_2d(array).T for array in IN_ORDER]), {}),
        (named("p q r s t u", list(map(np.atleast_2d, IN_ORDER))), {"weights": "p,q,r,s,t,u"}),
    ],
)
def test_names_and_shapes_settle_the_stack(saved, arrays, options):
    problem = load(saved(arrays, ".h5"), activations=ACTIVATIONS, **options)
    np.testing.assert_array_equal(problem.network.weights, np.concatenate([a.ravel() for a in IN_ORDER]))


def test_the_layout_of_square_kernels_is_asked_for(saved):
    path = saved({"0.weight": W2, "0.bias": B2})
    assert "layout='LAYOUT'" in refusal(path, activations="tanh")
    for layout, kernel in (("in-out", W2), ("out-in", W2.T)):
        np.testing.assert_array_equal(
            load(path, activations="tanh", layout=layout).network.weights[:16], kernel.ravel()
        )


def test_an_order_that_shapes_leave_open_is_asked_for(saved):
    path = saved({"enc.w": W1, "enc.b": B1, "dec.w": W1.T, "dec.b": B1[:3]})
    assert "both fit" in refusal(path, activations="tanh,linear")
    problem = load(path, activations="tanh,linear", weights="enc.w,enc.b,dec.w,dec.b")
    assert problem.network.inputs[0].shape == (3,)


def test_no_array_is_left_out_in_silence(saved):
    path = saved({"W1": W1, "b1": B1, "norm.weight": B2, "norm.running_mean": B2})
    assert "norm.weight (4,), norm.running_mean (4,)" in refusal(path, activations="tanh")
    notes = load(path, activations="tanh", weights="W1,b1").setting().notes
    assert "Arrays that are not used as weights: norm.weight, norm.running_mean." in notes


def test_rows_may_lie_in_the_files_data_group(saved):
    path = saved({"W1": W1, "b1": B1, "data/x": np.ones((5, 3)), "data/y": np.ones((5, 4))}, ".h5")
    assert run_json("info", path, "--activations", "tanh", "--loss", "mse")["samples"] == 5


def test_without_flags_the_arrays_are_listed_with_the_command():
    result = run("exact", TORCH / "stack.safetensors")
    assert result.exit_code == 2
    assert "0.bias (4,), 0.weight (4, 3)" in result.stderr
    assert result.stderr.endswith(
        "stack.safetensors --activations ACTIVATION1,ACTIVATION2,ACTIVATION3 --loss LOSS\n"
    )


@pytest.mark.parametrize(
    ("arrays", "options", "words"),
    [
        (STATE, {"activations": "tanh,linear"}, "one for each of the 3 layers"),
        (STATE, {"activations": "tanh,leaky_relu,linear"}, "give leaky_relu its slope"),
        (STATE, {"activations": "tanh,wiggle,linear"}, "'wiggle'"),
        (STATE, {"layout": "in-out"}, "do not chain as in-out"),
        (STATE, {"weights": "0.weight,1.bias"}, "'1.bias' is not among the arrays"),
        (STATE, {"weights": "0.bias,0.weight"}, "kernel, a matrix, and then its bias"),
        (named("W3 b3 W2 b2 W1 b1"), {}, "do not chain"),
        (named("p q r s t u"), {}, "weights='KERNEL1,BIAS1,...', loss='LOSS'"),
        ({**STATE, "0.bias": B1 * np.nan}, {}, "is NaN"),
        ({**STATE, "conv.weight": np.ones((2, 2, 3, 3))}, {}, "conv.weight (2, 2, 3, 3)"),
    ],
)
def test_what_does_not_make_a_stack_is_refused(saved, arrays, options, words):
    assert words in refusal(saved(arrays), **{"activations": ACTIVATIONS, **options})


def test_a_truncated_safetensors_file_is_refused(tmp_path):
    (path := tmp_path / "cut.safetensors").write_bytes((TORCH / "stack.safetensors").read_bytes()[:-9])
    assert "damaged or truncated safetensors" in refusal(path, activations=ACTIVATIONS)


def test_our_own_refusal_is_not_taken_for_damage_to_the_file(tmp_path):
    """An `InputError` is a `ValueError`, as the library's complaints are."""
    save_file({"0.weight": np.ones((2, 3), np.int8)}, tmp_path / "q.safetensors")
    with pytest.raises(UnsupportedError, match=r"^the array '0\.weight' is int8"):
        load(tmp_path / "q.safetensors", activations="tanh")
