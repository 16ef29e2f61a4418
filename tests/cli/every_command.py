"""One quick run of each command, with the flags that fill in all of its report."""

import numpy as np

from tests.cli.models import write_model

NAME = "<i>x[bold]y$^$"  # markup for HTML, rich and Matplotlib


def arguments_by_command(folder):
    rng = np.random.default_rng(0)
    x = np.linspace(-2, 2, 40)[:, None]
    hidden = np.array([[1.0, 2.0]]), np.array([0.5, -1.0])
    output = np.array([[1.0], [-0.7]]), np.array([0.1])
    y = np.tanh(x @ hidden[0] + hidden[1]) @ output[0] + output[1] + rng.normal(size=x.shape) / 20
    model = write_model(
        folder / "m\x1b[2J.h5", [(*hidden, "tanh"), (*output, "linear")], x, y, names=[NAME, "out"]
    )
    np.save(folder / "x.npy", x[:3])
    np.savez(folder / "held_out.npz", x=x[::2] + 0.01, y=y[::2])
    np.save(folder / "rows.npy", np.c_[x, y, x * y])
    return {
        "info": [model, "--weight-order"],
        "exact": [model],
        "check": [model, "--sweep", "--max-eigenvalue", 1000],
        "spectrum": [model, model, "--density"],
        "stability": [model, model, "--optimizer", "sgd", "--learning-rate", 0.01],
        "approx": [model],
        "prune": [model, "--sparsity", 0.5, "-o", folder / "pruned.h5"],
        "posterior": [
            model,
            "--sweeps",
            5,
            "--validate",
            folder / "held_out.npz",
            "--predict",
            folder / "x.npy",
        ],
        "factor": [folder / "rows.npy", "--hidden", 2, "--sweeps", 5, "--restarts", 1],
        "pack": [model, "-o", folder / "packed.h5"],
    }
