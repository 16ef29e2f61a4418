"""Whatever lies beside the arrays that are used does not matter, and is never unpickled."""

import zipfile

import h5py
import numpy as np
import pytest

import hesscli
from tests.small_models import CATEGORICAL, cross_entropy_of_stack, labelled_rows, loss_of, refusal, stack

X, Y = labelled_rows()
LOSS = pytest.approx(cross_entropy_of_stack(stack(), X, Y))
DATES = np.arange(30).astype("M8[D]")


class Trap:
    def __reduce__(self):
        return pytest.fail, ("something was unpickled",)


OTHERS = {
    "seed": None,
    "trap": [Trap()],
    "dates": DATES,
    "phase": X * 1j,
    "log": np.zeros(2, "f4,i4"),
    "by": "me",
}


def test_in_an_npz_file_or_in_memory(tmp_path):
    np.savez(path := tmp_path / "d.npz", x=X, y=Y, **OTHERS)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("readme.txt", "Rows")
    assert loss_of(stack(), data=path) == loss_of(stack(), data=X, target=path) == LOSS
    with np.load(path) as opened:
        assert loss_of(stack(), data=opened) == loss_of(stack(), data={"x": X, "y": Y, **OTHERS}) == LOSS
        assert "'trap' in the data is not an array" in refusal(stack(), data=opened, target="trap")
    assert "pickled array" in refusal(stack(), data=path, target="trap")
    assert "datetime64" in refusal(stack(), data=path, features="dates")


def test_in_an_hdf5_file(tmp_path):
    with h5py.File(path := tmp_path / "d.h5", "w") as file:
        file.update(x=X, y=Y, dates=DATES.astype(h5py.opaque_dtype(DATES.dtype)), log=OTHERS["log"])
        file["nothing"] = h5py.Empty("f")
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))
    assert loss_of(stack(), data=path) == LOSS


def test_beside_plain_weights(tmp_path):
    first, second = (layer.weights for layer in stack().layers)
    weights = {"W1": first["kernel"], "b1": first["bias"], "W2": second["kernel"], "b2": second["bias"]}
    options = {"activations": "tanh,softmax", "loss": CATEGORICAL, "data": (X, Y)}
    np.savez(path := tmp_path / "w.npz", **weights, **OTHERS)
    assert loss_of(path, **options) == LOSS
    np.savez(path, **weights | {"b2": second["bias"].astype(object)})
    assert "pickled array" in refusal(path, **options)


def test_beside_a_supplied_hessian(tmp_path):
    problem = hesscli.load(stack((4, 3)), data=(X, Y))
    np.savez(path := tmp_path / "H.npz", hessian=hesscli.exact(problem).hessian, **OTHERS)
    assert hesscli.check(problem, against=path).passed
