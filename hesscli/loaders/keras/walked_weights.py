"""The arrays of `.keras` and `.weights.h5`, at paths like `layers/lstm_1/cell/vars/0`.

Keras walks the model depth first, and stores each object where it first meets it. A group is named after the
layer's class and numbered among its siblings; the layer's own name plays no part.
"""

from collections import Counter, defaultdict, deque

from hesscli.arrays import Array
from hesscli.errors import UnsupportedError
from hesscli.loaders.keras.tree import Leaf, Member, Tree, leaves, wrong_array_count
from hesscli.loaders.keras.writer import Writer
from hesscli.loaders.naming import Namer, snake_case
from hesscli.network.layers import weight_names


def attach_walked(tree: Tree, arrays: dict[str, Array], writer: Writer) -> None:
    walker = _Walker(arrays, writer)
    walker.visit(tree, "")
    if stray := sorted(path for path in walker.unused if path.startswith(("layers/", "vars/"))):
        raise UnsupportedError(f"the weights hold {stray[0]!r}, which the architecture has no place for")


class _Walker:
    def __init__(self, arrays: dict[str, Array], writer: Writer) -> None:
        self.unused = set(arrays)
        self._writer = writer
        self._met: set[tuple[str, str]] = set()
        self._groups: set[str] = set()  # of layers and nested models that hold any array
        self._below: defaultdict[str, list[tuple[list[str], Array]]] = defaultdict(list)
        for path, array in arrays.items():
            parts = path.split("/")
            ends = [index + 2 for index, part in enumerate(parts[:-2]) if part == "layers"]
            self._groups.update("/".join(parts[:end]) for end in ends)
            if ends:
                self._below["/".join(parts[: ends[-1]])].append((parts[ends[-1] :], array))

    def visit(self, tree: Tree, prefix: str) -> None:
        # Keras 3 spends a number on an object that it has already stored, and Keras 2 does not.
        repeats = set() if self._writer.keras_3 else self._repeats(tree, prefix)
        numbered = Namer()
        for member in tree.members:
            self._met.add((member.class_name, member.name))
            name = "" if member.name in repeats else numbered(snake_case(member.class_name))
            group = f"{prefix}layers/{name}"
            if isinstance(member.body, Tree):
                self.visit(member.body, f"{group}/{'layer/' * member.wrappers}")
            elif isinstance(member.body, Leaf) and member.has_weights:
                self._take(member.body, group)

    def _repeats(self, tree: Tree, prefix: str) -> set[str]:
        """The members that look like earlier objects, where the number of groups shows that they are."""
        met = set(self._met)
        counts = Counter(member.class_name for member in tree.members)
        alike: defaultdict[str, set[str]] = defaultdict(set)
        for member in tree.members:
            same = (member.class_name, member.name) in met and all(x.twin for x in leaves(member.body))
            if same and member.has_weights:
                alike[member.class_name].add(member.name)
            met.update(_mentions(member))
        repeats: set[str] = set()
        for class_name, names in alike.items():
            numbered, stem = Namer(), snake_case(class_name)
            stored = [f"{prefix}layers/{numbered(stem)}" in self._groups for _ in range(counts[class_name])]
            if not any(stored[-len(names) :]):
                repeats |= names
            elif not stored[-1]:
                raise UnsupportedError(
                    f"the file does not tell which of {sorted(names)} are shared with another nested model;"
                    " give different layers different names, or save the model as HDF5"
                )
        return repeats

    def _take(self, leaf: Leaf, group: str) -> None:
        stored, names = self._below[group], weight_names(leaf.layer)
        if not stored and leaf.twin is not None:
            leaf.tied = True
            return
        self.unused -= {"/".join([group, *parts]) for parts, _ in stored}
        queues: defaultdict[str, deque[Array]] = defaultdict(deque)
        for parts, array in sorted(stored, key=lambda item: (len(item[0][-1]), item[0][-1])):  # as numbers
            queues[_sublayer(parts)].append(array)
        wanted = [name.rpartition("/")[0] for name in names]
        if sorted(wanted) != sorted(part for part, queue in queues.items() for _ in queue):
            raise wrong_array_count(f"layer {leaf.layer.name!r}", len(names), len(stored))
        leaf.fill([queues[part].popleft() for part in wanted])


def _sublayer(parts: list[str]) -> str:
    """The prefix of a weight's name, from the attributes on its path: `_query_dense/vars/0` gives `query`."""
    attributes = [part.lstrip("_") for part in parts[:-2] if part not in ("cell", "layer")]
    prefix = "/".join(name.removesuffix("_dense").removesuffix("_layer") for name in attributes)
    return "attention_output" if prefix == "output" else prefix


def _mentions(member: Member) -> list[tuple[str, str]]:
    inner = member.body.members if isinstance(member.body, Tree) else []
    return [(member.class_name, member.name), *(mention for x in inner for mention in _mentions(x))]
