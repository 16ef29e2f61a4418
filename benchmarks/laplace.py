"""A Laplace approximation's fit, prior and predictions, beside laplace-torch's, in one warm process.

Both take the prior that maximises the evidence, and are compared by the held-out likelihood of the probit.
"""

import warnings
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import log_softmax

import hesscli
from benchmarks import cases
from benchmarks.harness import Row, agreement, best_time
from benchmarks.spectrum import arrays_of, trained
from hesscli.analysis.readout import probit

FITTED, HELD_OUT = 5000, 1000
# Over all the weights, the peer forms each row's Jacobian, so it is timed on fewer rows and scaled up.
PEER_ROWS = {"all": 100, "last_layer": HELD_OUT}
# The peer's 100 steps of Adam stop 2% short of the best prior. At one prior the likelihoods agree to 1e-6.
TOLERANCE = 0.01


def nll(log_probabilities, labels):
    return -log_probabilities[np.arange(len(labels)), labels].mean()


def ours(problem, structure, x):
    """Seconds, and the probit's log probabilities."""
    seconds, result = best_time(
        lambda: hesscli.posterior(problem.at(problem.weights), structure=structure, predict=x), 5
    )
    (bars,) = result.new_rows.error_bars
    return seconds, log_softmax(probit(bars.output_mean, bars.output_std**2), axis=1)


def peer(case, subset, x):
    """Seconds at the best batch sizes, and the log probabilities of the rows that it was timed on."""
    import torch
    from laplace import Laplace

    warnings.filterwarnings("ignore", "By default `link_approx`")

    # The peer gives a bias a block of its own. As the weight of a constant input, it shares its kernel's.
    first, bias, last, offset = arrays_of(case)
    kernels = [
        torch.tensor(np.vstack(pair).T, dtype=torch.float32) for pair in ((first, bias), (last, offset))
    ]
    hidden, output = (torch.nn.Linear(*kernel.T.shape, bias=False) for kernel in kernels)
    network = torch.nn.Sequential(hidden, torch.nn.ReLU(), torch.nn.ConstantPad1d((0, 1), 1.0), output)
    network.load_state_dict({"0.weight": kernels[0], "3.weight": kernels[1]})
    inputs, new = (
        torch.tensor(np.c_[rows, np.ones(len(rows))], dtype=torch.float32)
        for rows in (case.x, x[: PEER_ROWS[subset]])
    )
    labels = torch.tensor(case.y.argmax(1))

    def fitted(batch):
        # Whole batches are indexed at once, which is far quicker than collating single rows.
        batches = [slice(start, start + batch) for start in range(0, len(inputs), batch)]
        rows = torch.utils.data.TensorDataset(inputs, labels)
        posterior = Laplace(network, "classification", subset_of_weights=subset, hessian_structure="kron")
        posterior.fit(torch.utils.data.DataLoader(rows, batch_size=None, sampler=batches))
        posterior.optimize_prior_precision("glm", prior_structure="scalar")
        return posterior

    def predicted(posterior, batch):
        return torch.cat([posterior(part, diagonal_output=True) for part in new.split(batch)])

    fits = [best_time(partial(fitted, batch), 2) for batch in (1000, FITTED)]
    fit, posterior = min(fits, key=lambda run: run[0])
    batches, repeats = ((2, 20), 1) if subset == "all" else ((100, HELD_OUT), 3)
    runs = [best_time(partial(predicted, posterior, batch), repeats) for batch in batches]
    prediction, probabilities = min(runs, key=lambda run: run[0])
    return fit + prediction * len(x) / len(new), probabilities.log().numpy()


def rows():
    whole = trained(cases.dense((784, 128, 10), FITTED + HELD_OUT, "relu"))
    case = replace(whole, x=whole.x[:FITTED], y=whole.y[:FITTED])
    x, labels = whole.x[FITTED:], whole.y[FITTED:].argmax(1)
    problem = hesscli.load(case.model, data=(case.x, case.y))
    for work, structure, subset, name, target in (
        ("Laplace, all weights", "kronecker", "all", "laplace-torch (estimate)", 20),
        ("Laplace, last layer", "last-layer", "last_layer", "laplace-torch", 2),
    ):
        (seconds, found), (theirs, expected) = ours(problem, structure, x), peer(case, subset, x)
        scores = [nll(logs[: len(expected)], labels[: len(expected)]) for logs in (found, expected)]
        note = f"{HELD_OUT:,} predictions; NLL {scores[0]:.4f} against {scores[1]:.4f}"
        yield Row(work, case.title, seconds, {name: theirs}, target, agreement(*scores, TOLERANCE), note)
