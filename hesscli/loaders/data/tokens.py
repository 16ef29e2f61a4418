"""Replaces words and integers by their ids, for the inputs that a model looks up in a vocabulary."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.loaders import limits
from hesscli.loaders.data.records import FoundData
from hesscli.loaders.data.rows import Rows, shape_text
from hesscli.loaders.keras.vocabulary import Vocabulary, input_vocabularies
from hesscli.network.records import Model
from hesscli.text import percent

_LARGEST_EXACT = 2**53  # past it, a float holds only some of the integers


def looked_up(found: FoundData, model: Model) -> FoundData:
    """Return the rows with ids in each input that has a vocabulary. Packed rows hold them already."""
    vocabularies, own = input_vocabularies(model), found.preparation.vocabularies
    if own and own != vocabulary_digests(model):
        origin = found.inputs[0].origin
        raise InputError(
            f"{origin} was packed with other vocabularies than the model's; give the original rows"
        )
    if own or not vocabularies:
        return found
    inputs, notes = list(found.inputs), list(found.notes)
    for index, vocabulary in vocabularies.items():
        rows = inputs[index]
        if vocabulary.holds_text and rows.names is None:
            raise InputError(
                f"{rows.origin} holds numbers, and layer {vocabulary.layer!r} looks up text; save it as str"
            )
        ids = (
            _text_ids(rows, vocabulary) if vocabulary.tokenizer else _ids(rows, vocabulary, found.from_table)
        )
        inputs[index] = Rows(ids, rows.origin)
        notes += _notes(ids, vocabulary, model.inputs[index].name)
    done = replace(found.preparation, vocabularies=vocabulary_digests(model))
    return replace(found, inputs=tuple(inputs), notes=tuple(notes), preparation=done)


def vocabulary_digests(model: Model) -> tuple[str, ...]:
    return tuple(vocabulary.digest for vocabulary in input_vocabularies(model).values())


def _ids(rows: Rows, vocabulary: Vocabulary, from_table: bool) -> Array:
    """Return the id of each word or integer, in the rows' own shape."""
    tokens: list[str] | list[int]
    if vocabulary.holds_text:
        assert rows.names is not None
        tokens, codes = list(rows.names), rows.values
        if from_table:  # the spaces around a cell are a habit of the file, or of the training file
            trimmed = {word.strip(): word for word in map(str, vocabulary.words)}
            tokens = [word if word in vocabulary.ids else trimmed.get(word.strip(), word) for word in tokens]
    else:
        rows.require_numbers()
        if rows.values.dtype.kind == "f":
            complaint = f"but layer {vocabulary.layer!r} looks up whole numbers, which floats hold up to 2^53"
            rows.require(
                lambda x: (x == np.floor(x)) & (np.abs(x.astype(float)) <= _LARGEST_EXACT), complaint
            )
        values, codes = np.unique(rows.values, return_inverse=True)
        tokens, codes = list(map(int, values)), codes.reshape(rows.values.shape)
    ids = np.array([vocabulary.id_of(token) for token in tokens], np.int32)[codes]
    if (unknown := np.flatnonzero(ids < 0)).size:
        row, position = divmod(int(unknown[0]), ids[0].size)
        why = (
            "hesscli does not reproduce Keras's hashing of out-of-vocabulary tokens"
            if vocabulary.unknown_ids
            else "takes no others"
        )
        raise rows.fault(row, position, f"which layer {vocabulary.layer!r} does not know, and {why}")
    return ids


def _text_ids(rows: Rows, vocabulary: Vocabulary) -> Array:
    """Return the ids as (N, length), cut or padded with 0 to the layer's length or else to the longest."""
    tokenizer = vocabulary.tokenizer
    assert tokenizer is not None and rows.names is not None
    if rows.values.size != len(rows.values):
        shape = shape_text(rows.shape, len(rows.values))
        raise InputError(
            f"{rows.origin} has shape {shape}, and layer {vocabulary.layer!r} takes one text per row"
        )
    texts = [np.fromiter(map(vocabulary.id_of, tokenizer.tokens(text)), np.int32) for text in rows.names]
    length = tokenizer.length or max(1, *map(len, texts))
    limits.check_fits_in_memory(f"{rows.origin}, as token ids,", 4 * length * (len(texts) + len(rows.values)))
    padded = np.zeros((len(texts), length), np.int32)
    for row, ids in zip(padded, texts, strict=True):
        row[: len(ids)] = ids[:length]
    return padded[rows.values.ravel()]


def _notes(ids: Array, vocabulary: Vocabulary, name: str) -> Iterator[str]:
    first = int(vocabulary.mask is not None)
    if unknown := np.count_nonzero((ids >= first) & (ids < first + vocabulary.unknown_ids)):
        share = percent(unknown / np.count_nonzero(ids >= first))
        yield f"{share} of the tokens of {name} are not in the vocabulary of {vocabulary.layer}."
    if vocabulary.pads_to_the_batch:
        yield (
            f"The texts of {name} are padded to the longest, {ids.shape[1]:,} tokens, as Keras pads one"
            " batch. Unless the padding is masked, smaller batches give another loss."
        )
