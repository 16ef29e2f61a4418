"""Names made as Keras makes them: `dense`, `dense_1`, `conv2d_transpose`."""

import re
from collections import Counter
from collections.abc import Iterable

_ACTIVATIONS = {"identity": "linear", "none": "linear", "logistic": "sigmoid"}


def activation_name(word: str) -> str:
    """Return Keras's name for an activation as people write it by hand: `ReLU`, `identity`."""
    return _ACTIVATIONS.get(word.lower(), word.lower())


def snake_case(class_name: str) -> str:
    word_starts = r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])"
    return re.sub(word_starts, "_", re.sub(r"\W", "", class_name)).lower()


def is_storable(name: str) -> bool:
    """Return whether HDF5 and the file system can take it: not empty, and with no NUL or lone surrogate."""
    return re.fullmatch(r"[^\0\ud800-\udfff]+", name) is not None


class Namer:
    """Hands out each name once, numbering the repeats."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._tried: Counter[str] = Counter()

    def __call__(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._tried[stem] += 1
            name = f"{stem}_{self._tried[stem]}"
        self._taken.add(name)
        return name
