"""The six networks in Keras on JAX. Run: `make FOLDER NAME`, or `product FOLDER NAME` to time JAX's product.

`make` trains one briefly on seeded rows, so that its spectrum has outliers as a trained network's has.
"""

import json
import os
import sys
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np
from jax.flatten_util import ravel_pytree
from keras import layers
from scipy.ndimage import gaussian_filter

from benchmarks.harness import best_time

ROWS, TRAINING_ROWS = 256, 1024
SINES = 0.05 * np.sin(np.outer(np.arange(64), np.geomspace(1, 1e-3, 64))).astype(np.float32)  # for positions


def images(rng, *shape):
    """Each class is a pattern of strokes on a blank ground, shifted and with noise."""
    patterns = np.maximum(gaussian_filter(rng.normal(size=(10, *shape)), (0, 2, 2, 0)) * 8 - 0.5, 0)
    y, shifts = rng.integers(10, size=TRAINING_ROWS), rng.integers(-3, 4, (TRAINING_ROWS, 2))
    x = np.array([np.roll(patterns[label], shift, (0, 1)) for label, shift in zip(y, shifts, strict=True)])
    return (x * rng.uniform(0, 2, x.shape)).astype(np.float32), y


def texts(rng, length, words, classes):
    """Words follow Zipf's law, and each class favours its own."""
    odds = rng.lognormal(0, 0.5, (classes, words)) / np.arange(2, words + 2)
    y = rng.integers(classes, size=TRAINING_ROWS)
    return np.array([rng.choice(words, length, p=odds[label] / odds[label].sum()) for label in y]), y


def normalised(layer, x, activation=None):
    x = layers.BatchNormalization(momentum=0.8, epsilon=1e-5)(layer(x))
    return layers.Activation(activation)(x) if activation else x


def convolution(filters, size, stride=1):
    return layers.Conv2D(filters, size, stride, "same", use_bias=False)


def mlp(x):
    x = layers.Dense(512, "relu")(layers.Flatten()(x))
    return layers.Dense(512, "relu")(x)


def convnet(x):
    for filters in (32, 64):
        x = layers.MaxPooling2D()(layers.Conv2D(filters, 3, activation="relu")(x))
    return layers.Flatten()(x)


def resnet20(x):
    x = normalised(convolution(16, 3), x, "relu")
    for filters in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        stride = filters // x.shape[-1]
        y = normalised(convolution(filters, 3, stride), x, "relu")
        y = normalised(convolution(filters, 3), y)
        x = layers.ReLU()(y + (x if stride == 1 else normalised(convolution(filters, 1, stride), x)))
    return layers.GlobalAveragePooling2D()(x)


def mobilenet(x):
    x = normalised(convolution(32, 3, 2), x, "relu6")
    for index, filters in enumerate((64, 128, 128, 256, 256, 512)):
        x = normalised(layers.DepthwiseConv2D(3, 1 + index % 2, "same", use_bias=False), x, "relu6")
        x = normalised(convolution(filters, 1), x, "relu6")
    return layers.GlobalAveragePooling2D()(x)


def lstm(x):
    return layers.LSTM(64)(layers.Embedding(5000, 32)(x))


def transformer(x):
    x = layers.Rescaling(1.0, SINES.tolist())(layers.Embedding(2000, 64)(x))
    for _ in range(2):
        x = layers.LayerNormalization(epsilon=1e-5)(x + layers.MultiHeadAttention(4, 16)(x, x))
        wide = layers.Dense(256, "relu")(x)
        x = layers.LayerNormalization(epsilon=1e-5)(x + layers.Dense(64)(wide))
    return layers.GlobalAveragePooling1D()(x)


CASES = {  # the network, its rows, and its epochs
    "mlp": (mlp, lambda rng: images(rng, 28, 28, 1), 3),
    "convnet": (convnet, lambda rng: images(rng, 28, 28, 1), 2),
    "resnet20": (resnet20, lambda rng: images(rng, 32, 32, 3), 1),
    "mobilenet": (mobilenet, lambda rng: images(rng, 32, 32, 3), 2),
    "lstm": (lstm, lambda rng: texts(rng, 100, 5000, 2), 2),
    "transformer": (transformer, lambda rng: texts(rng, 64, 2000, 4), 1),
}


def make(folder, name):
    network, draw, epochs = CASES[name]
    keras.utils.set_random_seed(0)
    x, y = draw(np.random.default_rng(0))
    inputs = keras.Input(x.shape[1:], dtype="float32" if x.dtype.kind == "f" else "int32")
    features = network(inputs)
    model = keras.Model(inputs, layers.Dense(int(y.max()) + 1)(features))
    model.compile(keras.optimizers.Adam(1e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(x, y, 32, epochs, verbose=0)
    model.save(folder / f"{name}.keras")
    np.savez(folder / f"{name}.npz", x=x[:ROWS], y=y[:ROWS])
    np.savez(
        folder / f"{name}.weights.npz", sines=SINES, **{array.path: array.numpy() for array in model.weights}
    )
    return {}


def product(folder, name):
    """The least time of a compiled product, with the forward pass kept, over two batch sizes."""
    model, rows = keras.saving.load_model(folder / f"{name}.keras"), np.load(folder / f"{name}.npz")
    weights, unravel = ravel_pytree([variable.value for variable in model.trainable_variables])
    fixed = [variable.value for variable in model.non_trainable_variables]
    direction = np.random.default_rng(0).normal(size=len(weights)).astype(np.float32)

    def gradient(x, y):
        def loss(flat):
            logits = jax.nn.log_softmax(model.stateless_call(unravel(flat), fixed, x, training=False)[0])
            return -jax.numpy.take_along_axis(logits, y[:, None], 1).sum() / ROWS

        return jax.grad(loss)

    kept = jax.jit(lambda w, x, y: jax.linearize(gradient(x, y), w)[1])
    apply = jax.jit(lambda linear, v: linear(v))
    runs = []
    for count in (1, 8):
        batches = zip(np.split(rows["x"], count), np.split(rows["y"], count), strict=True)
        linears = [kept(weights, x, y) for x, y in batches]
        runs.append(
            best_time(lambda linears=linears: np.asarray(sum(apply(f, direction) for f in linears)), 4)
        )
    seconds, found = min(runs, key=lambda run: run[0])
    np.save(folder / f"{name}.jax.npy", found)
    return {"seconds": seconds}


if __name__ == "__main__":
    job, folder, name = sys.argv[1:]
    print(json.dumps({"make": make, "product": product}[job](Path(folder), name)))
