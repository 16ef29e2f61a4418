"""Keras models with layer classes of their own. Importing this needs Keras 3."""

import keras
import numpy as np
from keras import layers, ops, regularizers

WORDS, LENGTH, WIDTH = 11, 6, 8


class WordsAndPlaces(layers.Layer):
    def __init__(self, masked):
        super().__init__()
        self.words = layers.Embedding(WORDS, WIDTH)
        self.places = layers.Embedding(LENGTH, WIDTH)
        self.masked = masked

    def call(self, tokens):
        return self.words(tokens) + self.places(ops.arange(0, ops.shape(tokens)[-1], 1))

    def compute_mask(self, tokens, mask=None):
        return ops.not_equal(tokens, 0) if self.masked else None


def earlier_words(rows):
    places = ops.arange(LENGTH)
    repeats = ops.concatenate([ops.expand_dims(rows, -1), ops.convert_to_tensor([1, 1])])
    return ops.tile(ops.expand_dims(places[:, None] >= places, 0), repeats)


class Block(layers.Layer):
    def __init__(self, causal):
        super().__init__()
        self.attention = layers.MultiHeadAttention(2, WIDTH // 2)
        hidden = layers.Dense(12, "gelu", kernel_regularizer=regularizers.L2(0.01))
        self.feed_forward = keras.Sequential([hidden, layers.Dense(WIDTH)])
        self.norms = [layers.LayerNormalization(epsilon=1e-6) for _ in range(2)]
        self.dropout = layers.Dropout(0.1)
        self.causal, self.supports_masking = causal, True

    def call(self, x, training=None):
        attended = self.attention(
            x, x, attention_mask=earlier_words(ops.shape(x)[0]) if self.causal else None
        )
        x = self.norms[0](x + self.dropout(attended, training=training))
        return self.norms[1](x + self.dropout(self.feed_forward(x), training=training))


def transformer(masked=False, by_step=False):
    """A classifier of sequences, or with `by_step` of each of their words; and its rows."""
    tokens = keras.Input((LENGTH,), dtype="int32")
    x = Block(causal=by_step)(WordsAndPlaces(masked)(tokens))
    if not by_step:
        x = layers.Dropout(0.1)(layers.GlobalAveragePooling1D()(x))
    model = keras.Model(tokens, layers.Dense(3, "softmax")(layers.Dense(5, "relu")(x)))
    model.compile("adam", "sparse_categorical_crossentropy")
    rng = np.random.default_rng(0)
    rows = rng.integers(1, WORDS, (10, LENGTH)) * (np.arange(LENGTH) < rng.integers(2, LENGTH + 1, (10, 1)))
    return model, rows, rng.integers(3, size=(10, LENGTH) if by_step else 10)


class Gated(layers.Layer):
    def build(self, shape):
        self.gate = self.add_weight(
            shape=shape[-1:], initializer="random_normal", regularizer="l1", name="gate"
        )

    def call(self, x):
        return x * ops.sigmoid(x * self.gate)


class Twins(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.kind, self.size = layers.Dense(4, "tanh"), layers.Dense(3), layers.Dense(1)

    def call(self, inputs):
        hidden = self.hidden(ops.concatenate([inputs["left"], inputs["right"] ** 2], -1))
        return {"size": self.size(hidden), "kind": self.kind(hidden)}
