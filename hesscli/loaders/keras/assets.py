"""What adapted layers have learnt, and Keras saves apart from their configs: words, weights and bins."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders import limits
from hesscli.loaders.keras.options import is_integer
from hesscli.loaders.keras.tree import Leaf
from hesscli.loaders.keras.vocabulary import LOOKUPS, input_vocabularies
from hesscli.network.records import Model

ADAPTED = (*LOOKUPS, "Discretization")
_VOCABULARY = "/vocabulary.txt"


def read_assets(names: Collection[str], folder: str, read: Callable[[str], bytes]) -> dict[str, bytes]:
    """Return each vocabulary file of a `.keras` archive, by the path of its layer's group of weights."""
    assets = {}
    for name in names:
        path = (
            name.removeprefix(folder).replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")
        )
        if path.startswith("assets/") and path.endswith(_VOCABULARY) and "/_lookup_layer/" not in path:
            assets[path.removeprefix("assets/").removesuffix(_VOCABULARY)] = text = read(name)
            limits.check_count(len(text), limits.MAX_JSON_BYTES, f"bytes in {name}")
    return assets


def attach_state(leaf: Leaf, asset: bytes | None, arrays: Mapping[str, Array]) -> None:
    """Put the layer's vocabulary file and its group's arrays, by their last names, among its options."""
    layer, options = leaf.layer, dict(leaf.layer.options)
    if (
        asset is None and not arrays and leaf.twin is not None
    ):  # a shared layer is stored where it is first met
        options = dict(leaf.twin.layer.options)
    if asset is not None and options.get("vocabulary") is None:
        try:
            words = asset.decode().replace("\r\n", "\n").split("\n")
            options["vocabulary"] = list(map(int, words)) if layer.kind == "IntegerLookup" else words
        except ValueError:
            expected = "whole numbers" if layer.kind == "IntegerLookup" else "UTF-8 text"
            raise InputError(f"the vocabulary of layer {layer.name!r} is not {expected}") from None
    if "idf_weights" in arrays:
        options["idf_weights"] = arrays["idf_weights"].tolist()
    if layer.kind == "Discretization" and options.get("bin_boundaries") is None and "0" in arrays:
        options["bin_boundaries"] = _boundaries(arrays["0"], options.get("num_bins"))
    leaf.layer = replace(layer, options=options)


def _boundaries(summary: Array, bins: object) -> list[float] | None:
    """Return the quantiles that Keras 2 takes from a (2, n) summary of values and their counts."""
    if not (isinstance(bins, int) and is_integer(bins, least=1) and summary.dtype.kind == "f"):
        return None
    if summary.ndim != 2 or len(summary) != 2 or not summary.size or not (summary[1] > 0).all():
        return None
    if summary.shape[1] * (1 / bins) < 1:
        return summary[0, :-1].tolist()
    counts, shares = summary[1].cumsum(), 1 / bins + np.arange(0, 1, 1 / bins)
    return np.interp(shares, counts / counts[-1], summary[0]).astype(np.float32)[:-1].tolist()


def with_token_inputs(model: Model) -> Model:
    """Return the model with each input of texts in the shape of its ids: (length,), which may be open."""
    inputs = list(model.inputs)
    for index, vocabulary in input_vocabularies(model).items():
        if (tokenizer := vocabulary.tokenizer) is None:
            continue
        shape = inputs[index].shape
        is_whole = tokenizer.split is None and (shape != (1,) or tokenizer.ngrams != (1,))
        if shape not in ((), (1,), (None,)) or is_whole:
            raise UnsupportedError(
                f"layer {vocabulary.layer!r} is read with one text per row; without a split, that needs an"
                " input of shape (1,) and no ngrams"
            )
        inputs[index] = replace(inputs[index], shape=(tokenizer.length or (None if tokenizer.split else 1),))
    return replace(model, inputs=tuple(inputs))
