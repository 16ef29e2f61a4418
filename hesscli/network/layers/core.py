"""Dense layers and activations."""

from hesscli.errors import UnsupportedError
from hesscli.network.activations import ACTIVATIONS
from hesscli.network.builder import Builder, Tensor
from hesscli.network.layers.registry import BoundLayer, layer_kind


def activate(graph: Builder, name: str, x: Tensor) -> Tensor:
    if name == "linear":
        return x
    if name in ("softmax", "log_softmax"):
        return graph.softmax(x, log=name == "log_softmax")
    if name not in ACTIVATIONS:
        raise UnsupportedError(f"the activation {name!r} is not one that hesscli knows")
    return graph.apply(ACTIVATIONS[name], x)


@layer_kind(
    "Dense",
    weights=lambda options: ["kernel", "bias"] if options["use_bias"] else ["kernel"],
    activation="linear",
    use_bias=True,
)
def dense(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    weights = graph.weights(layer.positions["kernel"], bias=layer.positions.get("bias"))
    return activate(graph, layer.options["activation"], graph.affine(weights, x)).masked_by(x.mask)
