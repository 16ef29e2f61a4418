"""`detach` and `no_grad`, which are refused wherever they make torch's gradient other than the loss's."""

from collections import defaultdict
from collections.abc import Mapping

from hesscli.errors import UnsupportedError
from hesscli.loaders.torch.exported import AtenNode, ExportedGraph
from hesscli.network.graph import Network
from hesscli.network.records import Ref, find_all


def without_harmless_detaches(graph: ExportedGraph) -> list[AtenNode]:
    """Return the nodes, with no `detach` in softmax(x - c.detach()) if c is constant along the softmax."""
    if not any(node.op == "detach" for node in graph.nodes):
        return graph.nodes
    readers: dict[str | None, list[AtenNode]] = defaultdict(list)
    for node in graph.nodes:
        for ref in find_all(node.arguments, Ref):
            readers[ref.source].append(node)

    def only_reader(node: AtenNode, *ops: str) -> AtenNode | None:
        found = readers[node.outputs[0]] if len(node.outputs) == 1 else []
        is_only = len(found) == 1 and found[0].op in ops and node.outputs[0] not in graph.outputs.values()
        return found[0] if is_only else None

    def cancels(detach: AtenNode) -> bool:
        shifted = only_reader(detach, "sub")
        softmax = shifted and only_reader(shifted, "softmax", "log_softmax")
        if not (shifted and softmax and isinstance(dim := softmax.arguments.get("dim"), int)):
            return False
        shift, scores = (graph.types.get(x.outputs[0] or "") for x in (detach, shifted))
        if not (shift and scores and len(shift.shape) == len(scores.shape)):
            return False
        return shift.shape[dim:][:1] == (1,)

    return [x._replace(op="clone") if x.op == "detach" and cancels(x) else x for x in graph.nodes]


def require_nothing_detached(network: Network, detached: Mapping[int, str]) -> None:
    graph = network.graph.pruned(y.node for y in network.outputs)
    for node in sorted(graph.downstream(graph.use_steps).intersection(detached) if detached else ()):
        raise UnsupportedError(
            f"{detached[node]} hides weights from autograd with `detach` or `no_grad`, so torch's gradient is"
            " not that of the loss; remove it, or freeze the weights before it with `requires_grad_(False)`"
        )
