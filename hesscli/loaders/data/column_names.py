"""When two spellings name one column: `sepal_length`, `Sepal Length`, `Sepal.Length` and `sepalLength`."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from hesscli.errors import InputError
from hesscli.loaders.data.rows import listed, quoted

# A separator between two digits counts, so that x1.1 is not x11. So does a sign: lag_-1 is not lag_1.
_SEPARATORS = re.compile(r"(?<=\d)([\s_.-]+)(?=\d)|[\s_.()\[\]]|-(?=[^\W\d])|(?<=[^\W_])-(?=\d)")


def loose(name: str) -> str:
    """The name without its letter case, separators and brackets."""
    return _SEPARATORS.sub(lambda match: "_" if match[1] else "", name.casefold())


def positions_of(wanted: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Each wanted name's place among `names`: as written, or else reworded if only one pairing can be."""
    exact = {name: place for place, name in enumerate(names)}
    reworded, taken = defaultdict(list), set(wanted)
    for place, name in enumerate(names):
        if name not in taken:
            reworded[loose(name)].append(place)
    claims = Counter(loose(name) for name in wanted if name not in exact)

    def position(name: str) -> int | None:
        if name in exact:
            return exact[name]
        places = reworded[loose(name)]
        return places[0] if len(places) == claims[loose(name)] == 1 else None

    return [position(name) for name in wanted]


def are_names(columns: Sequence[str]) -> bool:
    """Without a header, columns are called by their positions from 1."""
    return not all(name.isdecimal() and name != "0" for name in columns)


def lacking_columns(where: object, wanted: Sequence[str], names: Sequence[str], fix: str) -> InputError:
    absent = [name for name, place in zip(wanted, positions_of(wanted, names), strict=True) if place is None]
    return InputError(
        f"{where} lacks columns that the model was given: {listed(absent)}"
        f" (it has {listed(map(quoted, names))}); {fix}"
    )
