"""Whether resuming at the rate that `stability` recommends causes a spike, in the framework itself.

KERAS_BACKEND=jax python -m benchmarks.stability_survey [--seed S] [NAME...]

It needs Keras 3, torch and scikit-learn. Each model is trained, saved, and resumed for 200 steps on new
batches, with its dropout and batch statistics on. The peak is the highest loss on all rows, over the first.
"""

import copy
from functools import partial

import click
import keras
import numpy as np
import torch
from keras import layers, optimizers
from sklearn import datasets
from torch import nn, optim

import hesscli
from benchmarks.harness import scratch

BATCH, TRAINED, RESUMED = 32, 300, 200
LABELS = "sparse_categorical_crossentropy"


def rows(name, shape=(-1,)):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    x = x[:600] / 16 if name == "digits" else (x - x.mean(0)) / x.std(0)
    y = ((y - y.mean()) / y.std())[:, None].astype(np.float32) if name == "diabetes" else y[:600]
    return x.reshape(len(x), *shape).astype(np.float32), y


class KerasRun:
    def __init__(self, stack, optimizer, x, y):
        self.x, self.y, self.model = x, y, keras.Sequential([keras.Input(x.shape[1:]), *stack])
        self.model.compile(optimizer, LABELS if y.ndim == 1 else "mse")

    def step(self, batch):
        self.model.train_on_batch(self.x[batch], self.y[batch])

    def loss(self):
        self.model.reset_metrics()
        return float(self.model.test_on_batch(self.x, self.y))

    def saved(self):
        self.model.save(path := scratch("model.keras"))
        self.state = [(x, x.numpy()) for x in (*self.model.weights, *self.model.optimizer.variables)]
        return hesscli.load(path, data=(self.x, self.y))

    def resume(self, rate):
        for variable, value in self.state:
            variable.assign(value)
        self.model.optimizer.learning_rate = rate


class TorchRun:
    def __init__(self, stack, optimizer, x, y):
        self.x, self.y, self.model = torch.tensor(x), torch.tensor(y), nn.Sequential(*stack)
        self.optimizer, self.criterion = (
            optimizer(self.model),
            nn.CrossEntropyLoss() if y.ndim == 1 else nn.MSELoss(),
        )

    def step(self, batch):
        self.optimizer.zero_grad()
        self.criterion(self.model.train()(self.x[batch]), self.y[batch]).backward()
        self.optimizer.step()

    @torch.no_grad()
    def loss(self):
        return float(self.criterion(self.model.eval()(self.x), self.y))

    def saved(self):
        self.state = copy.deepcopy(
            {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        )
        torch.save(self.state, path := scratch("checkpoint.pt"))
        torch.export.save(
            torch.export.export(self.model.eval(), (self.x[:2].clone(),)), graph := scratch("graph.pt2")
        )
        loss = LABELS if self.y.ndim == 1 else "mse"
        return hesscli.load(path, architecture=graph, data=(self.x.numpy(), self.y.numpy()), loss=loss)

    def resume(self, rate):
        self.model.load_state_dict(self.state["model"])
        self.optimizer.load_state_dict(copy.deepcopy(self.state["optimizer"]))
        highest = max(group["lr"] for group in self.optimizer.param_groups)
        for group in self.optimizer.param_groups:
            group["lr"] *= rate / highest


def keras_dense(*sizes, final="softmax"):
    return [*(layers.Dense(size, "relu") for size in sizes[:-1]), layers.Dense(sizes[-1], final)]


def normalised():
    block = [layers.Dense(48), layers.BatchNormalization(momentum=0.9), layers.ReLU(), layers.Dropout(0.2)]
    return [*block, *keras_dense(24, 10)]


def two_rates(model):
    groups = [{"params": model[0].parameters(), "lr": 0.001}, {"params": model[1:].parameters()}]
    return optim.AdamW(groups, 0.005)


def torch_optimizer(kind, *settings, **keywords):
    return lambda model: kind(model.parameters(), *settings, **keywords)


MODELS = {
    "keras-adam": lambda: KerasRun(keras_dense(16, 3), optimizers.Adam(0.003), *rows("wine")),
    "keras-sgd": lambda: KerasRun(keras_dense(32, 1, final=None), optimizers.SGD(0.02), *rows("diabetes")),
    "keras-nesterov": lambda: KerasRun(
        keras_dense(32, 16, 10), optimizers.SGD(0.03, 0.9, True), *rows("digits")
    ),
    "keras-rmsprop-lstm": lambda: KerasRun(
        [layers.LSTM(16), *keras_dense(10)], optimizers.RMSprop(0.005), *rows("digits", (8, 8))
    ),
    "keras-adamw-batchnorm-dropout": lambda: KerasRun(normalised(), optimizers.AdamW(0.002), *rows("digits")),
    "torch-momentum-cnn": lambda: TorchRun(
        [nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 10)],
        torch_optimizer(optim.SGD, 0.03, 0.9, weight_decay=5e-4),
        *rows("digits", (1, 8, 8)),
    ),
    "torch-amsgrad": lambda: TorchRun(
        [nn.Linear(30, 16), nn.ReLU(), nn.Linear(16, 2)],
        torch_optimizer(optim.Adam, 0.003, amsgrad=True),
        *rows("breast_cancer"),
    ),
    "torch-rmsprop": lambda: TorchRun(
        [nn.Linear(10, 24), nn.Tanh(), nn.Linear(24, 1)],
        torch_optimizer(optim.RMSprop, 0.002, momentum=0.5),
        *rows("diabetes"),
    ),
    "torch-adamw-groups": lambda: TorchRun(
        [nn.Linear(64, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 10)], two_rates, *rows("digits")
    ),
    "torch-momentum-batchnorm-dropout": lambda: TorchRun(
        [nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(0.3), nn.Linear(288, 10)],
        torch_optimizer(optim.SGD, 0.02, 0.9),
        *rows("digits", (1, 8, 8)),
    ),
}


def batches(rng, count, steps):
    epochs = [rng.permutation(count)[: count // BATCH * BATCH] for _ in range(steps // (count // BATCH) + 1)]
    return np.reshape(epochs, (-1, BATCH))[:steps]


def peak(run, order, rate):
    """The highest loss over the first. It stops at a spike."""
    run.resume(rate)
    first, highest = run.loss(), 1.0
    for batch in order:
        run.step(batch)
        if not (highest := np.max([highest, run.loss() / first])) <= 2:
            break
    return highest


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(MODELS))
@click.option("--seed", default=0)
def main(names, seed):
    """Exit 1 if a recommended rate causes a spike."""
    print("| Model | Rate | Verdict | Safe | Ceiling | Peak at the rate | safe | 4 x safe | ceiling |")
    print(f"{'|---' * 9}|")
    spikes = 0
    for name in names or MODELS:
        keras.utils.set_random_seed(seed)
        torch.manual_seed(seed)
        run, rng = MODELS[name](), np.random.default_rng(seed + 1000)
        for batch in batches(rng, len(run.x), TRAINED):
            run.step(batch)
        found = hesscli.stability(run.saved(), batch_size=BATCH)
        rates = found.learning_rate, found.safe_rate, 4 * found.safe_rate, found.rate_limit
        peaks = list(map(partial(peak, run, batches(rng, len(run.x), RESUMED)), rates))
        spikes += not peaks[1] <= 2
        cells = [f"{rates[0]:.3g}", found.verdict, f"{rates[1]:.3g}", f"{rates[3]:.3g}"]
        print(
            f"| {' | '.join([name, *cells, *(f'{x:.2f}' if x <= 2 else 'spike' for x in peaks)])} |",
            flush=True,
        )
    print(f"\n{spikes} of {len(names or MODELS)} spiked at the recommended rate.")
    raise SystemExit(int(spikes > 0))


if __name__ == "__main__":
    main()
