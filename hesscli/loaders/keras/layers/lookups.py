"""Layers that turn categories into ids or counts. None has a derivative.

The three with a vocabulary read ids that the data's reader has found: see `vocabulary.py`.
"""

from functools import partial

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.keras import vocabulary
from hesscli.loaders.keras.layers.registry import BoundLayer, layer_kind
from hesscli.loaders.keras.options import (
    REQUIRED,
    LayerOption,
    choice,
    flag,
    integer,
    integers,
    is_nest,
    is_number,
    or_null,
    text,
    unsupported,
)
from hesscli.network.builder import Builder
from hesscli.network.ops.selection import TokenIds
from hesscli.network.tensor import Tensor

_MAX_NGRAM = 100  # far past any in use; each width is a pass over the text


def _list_of(kind: type, expected: str) -> LayerOption:
    return LayerOption(None, expected, lambda x: isinstance(x, list) and all(type(i) is kind for i in x))


def _int64(default: int | None) -> LayerOption:
    return LayerOption(default, "a whole number", lambda value: type(value) is int)


_NUMBERS = LayerOption(None, "a list of numbers", lambda x: isinstance(x, list) and is_nest(x, is_number))
_WORDS = _list_of(str, "a list of words (a file's name is not followed: pass the words, and save again)")
_COUNTS = {
    "output_mode": choice("int", "one_hot", "multi_hot", "count", "tf_idf"),
    "max_tokens": integer(least=2),
    "pad_to_max_tokens": flag(False),
    "idf_weights": _NUMBERS,
    "vocabulary_size": integer(least=0),  # only checked
}
_LOOKUP = {
    **_COUNTS,
    "num_oov_indices": integer(1, least=0)._replace(accepts=lambda x: type(x) is int and 0 <= x < 2**20),
    "invert": unsupported("its output would be text"),
}


@layer_kind(
    "TextVectorization",
    ignored=("sparse", "encoding", "has_input_vocabulary"),
    options={
        **_COUNTS,
        "output_mode": choice("int", "multi_hot", "count", "tf_idf"),
        "vocabulary": _WORDS,
        "standardize": or_null(choice("lower_and_strip_punctuation", "lower", "strip_punctuation")),
        "split": or_null(choice("whitespace", "character")),
        "ngrams": integers(least=1)._replace(
            accepts=lambda x: is_nest(x, lambda width: type(width) is int and 1 <= width <= _MAX_NGRAM)
        ),
        "output_sequence_length": integer(least=1),
        "ragged": unsupported("rows of different lengths are not read"),
    },
)
@layer_kind(
    "StringLookup",
    ignored=("sparse", "encoding", "has_input_vocabulary", "oov_method", "salt"),
    options={**_LOOKUP, "vocabulary": _WORDS, "mask_token": text(), "oov_token": or_null(text("[UNK]"))},
)
@layer_kind(
    "IntegerLookup",
    ignored=("sparse", "vocabulary_dtype", "has_input_vocabulary", "salt"),
    options={
        **_LOOKUP,
        "vocabulary": _list_of(int, "a list of whole numbers"),
        "mask_token": _int64(None),
        "oov_token": or_null(_int64(-1)),
        "oov_method": choice("floormod", "farmhash"),
    },
)
def lookup(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    words = vocabulary.Vocabulary.of(builder.layer.name, layer.kind, layer.options)
    mode = layer["output_mode"]
    first = int(words.mask is not None and mode != "int")  # a mask token has an id, but no count
    size = words.size - first
    if layer["vocabulary_size"] not in (None, 0, size):
        raise InputError(
            f"its vocabulary has {size:,} entries, and had {layer['vocabulary_size']:,} in Keras, which"
            " cannot save a word that holds a line break"
        )
    depth = max(layer["max_tokens"] or 0, size) if layer["pad_to_max_tokens"] else size
    counts = _encoded(builder, builder.fixed(TokenIds(words.size), x), mode, depth, first)
    return (
        builder.scale(counts, _idf_weights(layer, len(words.words), size, depth))
        if mode == "tf_idf"
        else counts
    )


@layer_kind(
    "CategoryEncoding",
    ignored=("sparse",),
    options={
        "num_tokens": integer(REQUIRED, least=1),
        "output_mode": choice("multi_hot", "one_hot", "count"),
    },
)
def category_encoding(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    depth = layer["num_tokens"]
    return _encoded(builder, builder.fixed(TokenIds(depth), x), layer["output_mode"], depth)


@layer_kind(
    "Discretization",
    ignored=("sparse", "epsilon"),
    options={
        "bin_boundaries": _NUMBERS,
        "num_bins": integer(least=0),  # from which `assets.py` finds the boundaries that Keras 2 leaves out
        "output_mode": choice("int", "one_hot", "multi_hot", "count"),
    },
)
def discretization(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    if layer["bin_boundaries"] is None:
        raise UnsupportedError(
            "its bin_boundaries are not in the file; adapt it, and save the model as .keras"
        )
    with np.errstate(over="ignore"):
        boundaries = np.array(layer["bin_boundaries"], np.float32)
    bins = builder.fixed(partial(_bins, boundaries), x)
    return _encoded(builder, bins, layer["output_mode"], len(boundaries) + 1)


def _bins(boundaries: Array, x: Array) -> Array:
    """Return how many boundaries each value has reached, compared in float32 as Keras compares them."""
    return np.searchsorted(boundaries, x.astype(np.float32), side="right")


def _encoded(builder: Builder, ids: Tensor, mode: str, depth: int, first: int = 0) -> Tensor:
    """Return the ids, or `depth` entries for those from `first`: for each id, or counted over a row's."""
    if mode == "int":
        return ids
    if mode == "one_hot":
        ids = builder.reshape(ids, ids.shape if ids.shape[-1:] == (1,) else (*ids.shape, 1))
    elif len(ids.shape) != 1:
        raise UnsupportedError(f"{mode} needs one axis of ids in each row, and is given shape {ids.shape}")
    return builder.fixed_channels(partial(_counts, depth, first, mode == "multi_hot"), ids, depth)


def _counts(depth: int, first: int, at_most_one: bool, ids: Array) -> Array:
    """Return (depth, positions..., N): how often each id from `first` occurs along the first axis."""
    others = ids[0].size
    places = ids.reshape(len(ids), others).astype(np.intp) * others + np.arange(others)
    counts = np.bincount(places.ravel(), minlength=(first + depth) * others)[first * others :]
    return (counts > 0 if at_most_one else counts).reshape(depth, *ids.shape[1:])


def _idf_weights(layer: BoundLayer, words: int, size: int, depth: int) -> Array:
    """Return (depth,) weights. If only the words have some, unknown tokens get their mean."""
    given = np.array(layer["idf_weights"] or [], np.float64)
    if len(given) == words > 0:
        given = np.concatenate([np.full(size - words, given.mean()), given])
    if len(given) not in (size, depth):
        raise InputError(f"it has {len(given):,} idf_weights for {size:,} entries; save the model as .keras")
    with np.errstate(over="ignore"):
        return np.pad(given, (0, depth - len(given))).astype(np.float32)
