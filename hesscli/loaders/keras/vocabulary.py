"""What TextVectorization, StringLookup and IntegerLookup make of a text, a word or an integer.

A graph holds only numbers, so an input that these layers read is given to it as ids: 0 for the mask token if
there is one, then the places for unknown tokens, then the vocabulary's words. The data's reader finds the
ids, and the layer's lowering does the rest.
"""

import re
import string
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.keras.layers.registry import KINDS, naming
from hesscli.loaders.keras.options import listed
from hesscli.network.records import Layer, Model, Ref, find_all

LOOKUPS = ("TextVectorization", "StringLookup", "IntegerLookup")

# TensorFlow changes the case of, and splits at, only ASCII characters.
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_WORD = re.compile(r"\S+", re.ASCII)


class Tokenizer(NamedTuple):
    standardize: str | None
    split: str | None
    ngrams: tuple[int, ...]  # the widths
    length: int | None  # that the ids are cut or padded to

    def tokens(self, text: str) -> list[str]:
        """Return the text's tokens: all its n-grams of the first width, then those of the next."""
        if self.standardize in ("lower", "lower_and_strip_punctuation"):
            text = text.translate(_LOWER)
        if self.standardize in ("strip_punctuation", "lower_and_strip_punctuation"):
            text = text.translate(_NO_PUNCTUATION)
        words = _WORD.findall(text) if self.split == "whitespace" else list(text) if self.split else [text]
        if self.ngrams == (1,):
            return words
        return [" ".join(words[i : i + n]) for n in self.ngrams for i in range(len(words) - n + 1)]


@dataclass(frozen=True)
class Vocabulary:
    """Two that are equal give the same ids."""

    words: tuple[str | int, ...]  # without the special tokens
    mask: str | int | None
    unknown_ids: int  # Keras's `num_oov_indices`
    holds_text: bool
    hashes: bool  # whether a hash, and not the remainder, chooses among those ids
    tokenizer: Tokenizer | None
    layer: str = field(compare=False)
    pads_to_the_batch: bool = field(compare=False)

    @classmethod
    def of(cls, layer: str, kind: str, options: Mapping[str, Any]) -> "Vocabulary":
        """Return it from the layer's checked options, whose words may begin with the special tokens."""
        if options["vocabulary"] is None:
            raise UnsupportedError(
                "its vocabulary is not in the file; save the whole model as .keras once the layer is adapted"
            )
        tokenizer, gives_ids = None, options["output_mode"] == "int"
        if kind == "TextVectorization":
            ngrams = options["ngrams"] or 1
            widths = tuple(range(1, ngrams + 1) if isinstance(ngrams, int) else listed(ngrams))
            tokenizer = Tokenizer(
                options["standardize"], options["split"], widths, options["output_sequence_length"]
            )
            options = {**options, "mask_token": "", "oov_token": "[UNK]", "num_oov_indices": 1}
        mask, unknown_ids, words = options["mask_token"], options["num_oov_indices"], options["vocabulary"]
        special = [mask] * (mask is not None and gives_ids) + [options["oov_token"]] * unknown_ids
        words = tuple(words[len(special) :] if list(words[: len(special)]) == special else words)
        if len(set(words)) < len(words):
            raise InputError("its vocabulary holds a word twice")
        holds_text = kind != "IntegerLookup"
        hashes = holds_text or options["oov_method"] != "floormod"
        pads = bool(tokenizer and gives_ids and tokenizer.split and not tokenizer.length)
        return cls(words, mask, unknown_ids, holds_text, hashes, tokenizer, layer, pads)

    @property
    def size(self) -> int:
        """The number of ids."""
        return (self.mask is not None) + self.unknown_ids + len(self.words)

    @cached_property
    def ids(self) -> dict[str | int, int]:
        known = {word: index for index, word in enumerate(self.words, self.size - len(self.words))}
        return known if self.mask is None else known | {self.mask: 0}

    @property
    def digest(self) -> str:
        return f"{zlib.crc32(ascii((self.words, self.mask, self.unknown_ids, self.tokenizer)).encode()):08x}"

    def id_of(self, token: str | int) -> int:
        """Return the token's id; -1 if it is unknown and has none, or none that is found without a hash."""
        if (known := self.ids.get(token)) is not None:
            return known
        first = int(self.mask is not None)
        if self.unknown_ids == 1:
            return first
        return first + int(token) % self.unknown_ids if self.unknown_ids and not self.hashes else -1


def input_vocabularies(model: Model) -> dict[int, Vocabulary]:
    """Return the vocabulary of each input that has one. Only layers with that vocabulary may read it."""
    lookups = {layer.name: layer for layer in model.layers if layer.kind in LOOKUPS and not model.program}
    if not lookups:
        return {}
    places = {Ref(x.name): index for index, x in enumerate(model.inputs)}
    found: dict[int, Vocabulary] = {}
    for call in (call for call in model.calls if call.layer in lookups):
        with naming(call.layer):
            sources = find_all(call.arguments, Ref)
            if len(sources) != 1 or sources[0] not in places:
                raise UnsupportedError("hesscli reads a lookup only where it takes one of the model's inputs")
            vocabulary = _vocabulary_of(lookups[call.layer])
            if (other := found.setdefault(places[sources[0]], vocabulary)) != vocabulary:
                raise UnsupportedError(
                    f"layer {other.layer!r} looks up the same input differently; give each an input of its"
                    " own"
                )
    others = [
        (call.layer, [call.arguments, call.keywords]) for call in model.calls if call.layer not in lookups
    ]
    for reader, tensors in (*others, *((y.name, y.tensor) for y in model.outputs)):
        for ref in find_all(tensors, Ref):
            if places.get(ref) in found:
                raise UnsupportedError(
                    f"{reader!r} reads input {ref.source!r}, which layer {found[places[ref]].layer!r} looks"
                    " up; give each an input of its own"
                )
    return dict(sorted(found.items()))


def _vocabulary_of(layer: Layer) -> Vocabulary:
    return Vocabulary.of(layer.name, layer.kind, KINDS[layer.kind].checked(layer.options))
