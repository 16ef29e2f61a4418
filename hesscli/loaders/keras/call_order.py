"""Which stored call a tensor comes from, and the order in which Keras runs a graph's calls."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from hesscli.errors import InputError
from hesscli.loaders.assembly import sorted_by_dependence
from hesscli.loaders.keras.serialized import Port
from hesscli.loaders.keras.tree import Tree, leaves
from hesscli.loaders.keras.writer import Writer
from hesscli.network.records import find_all

CallId = tuple[str, int]  # a member's name, and which of its nodes


def in_keras_order(reads: Mapping[CallId, Sequence[CallId]], ends: Sequence[CallId]) -> list[CallId]:
    """Return the calls as Keras runs them: those furthest from the outputs first.

    The order matters, because some calls change the mask on a tensor that others read too. Distances, and
    the order among equals, come from a depth-first walk from the outputs, as in Keras's `map_graph`.
    """
    every = sorted_by_dependence(reads, lambda key: key[0])  # it refuses a cycle
    finished: list[CallId] = []
    met: set[CallId] = set()
    path = [(("", 0), iter([*ends, *every]))]
    while path:
        if (source := next((key for key in path[-1][1] if key not in met), None)) is None:
            finished.append(path.pop()[0])
        else:
            met.add(source)
            path.append((source, iter(reads.get(source, ()))))
    depths: dict[CallId, int] = {}
    of_layer: defaultdict[str, int] = defaultdict(int)  # a shared layer's calls are as deep as its later ones
    for key in reversed(finished[:-1]):
        depths[key] = of_layer[key[0]] = max(depths.get(key, 0), of_layer[key[0]])
        for source in reads.get(key, ()):
            depths[source] = max(depths[key] + 1, depths.get(source, 0))
    return sorted(depths, key=lambda key: -depths[key])


class CallNumbering:
    """Which of a layer's stored calls a port means.

    The first call of a nested model is number 0 or 1, by version and by how the model was built, and
    Keras 3.0 also counts calls made outside the model. But a config keeps only the calls that something
    reads, in order, so the k-th smallest number in use is the k-th call.
    """

    def __init__(self, tree: Tree, writer: Writer) -> None:
        self._members = {member.name: member for member in tree.members}
        self._keras_3 = writer.keras_3
        self._miswritten = not writer.keras_3 and any(leaf.twin for leaf in leaves(tree))
        used: defaultdict[str, set[int]] = defaultdict(set)
        ends = [self._as_inner(port) for port in tree.outputs.values()]
        for port in [*find_all([member.nodes for member in tree.members], Port), *ends]:
            used[port.layer].add(port.call)
        self._index = {name: {n: i for i, n in enumerate(sorted(numbers))} for name, numbers in used.items()}

    def call(self, port: Port) -> CallId:
        if port.layer not in self._members:
            cause = "; Keras 2 miswrites a layer that two Functional models share" if self._miswritten else ""
            raise InputError(f"the model reads {port.layer!r}, which is not one of its layers{cause}")
        stored, index = len(self._members[port.layer].nodes), self._index[port.layer]
        if stored > 1 and len(index) != stored:
            raise InputError(f"layer {port.layer!r} has {stored} calls, but the model reads {len(index)}")
        return port.layer, index[port.call] if stored > 1 else 0

    def end(self, port: Port) -> CallId:
        port = self._as_inner(port)
        key = self.call(port)
        if self._keras_3 and len(self._members[port.layer].nodes) > 1 and key[1] != port.call:
            raise InputError(f"the calls of layer {port.layer!r} are numbered inconsistently")
        return key

    def _as_inner(self, port: Port) -> Port:
        """Return the port counted from 0. In `output_layers`, Keras 3 counts a nested Functional's from 1."""
        member = self._members.get(port.layer)
        shifted = self._keras_3 and member is not None and member.class_name == "Functional"
        return port._replace(call=port.call - shifted)
