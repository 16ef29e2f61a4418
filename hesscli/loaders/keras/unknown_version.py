"""For an architecture that does not record its version: whether the doubt could change the numbers."""

from dataclasses import replace

from hesscli.errors import UnsupportedError
from hesscli.loaders.keras.writer import Writer
from hesscli.network.lowering import lower_at_any_length
from hesscli.network.records import Model


def require_known_version(model: Model, writer: Writer) -> None:
    """Refuse to guess among the versions that could have written a model, if their numbers differ."""
    if writer.oldest is None or writer.oldest == writer.version:
        return
    penalised = any(layer.activity_penalty for layer in model.layers)
    masked = any(layer.kind == "Masking" or layer.options.get("mask_zero") for layer in model.layers)
    oldest = writer._replace(version=writer.oldest)
    if penalised and oldest.sums_activity_penalties != writer.sums_activity_penalties:
        difference = "scale its activity penalty"
    elif masked and _operations(model, oldest) != _operations(model, writer):
        difference = "carry its masks"
    else:
        return
    first, last = (".".join(map(str, version)) for version in (writer.oldest, writer.version))
    raise UnsupportedError(
        f"the architecture may come from Keras {first} to {last}, which {difference} differently; add the"
        f' version that trained it to the JSON\'s outer object, such as "keras_version": "{last}.0"'
    )


def _operations(model: Model, writer: Writer) -> object:
    """What the outputs are computed from, in a form that can be compared."""
    version = {"keras_version": list(writer.version)}
    layers = tuple(replace(layer, options={**layer.options, **version}) for layer in model.layers)
    network = lower_at_any_length(replace(model, layers=layers))
    ends = [node for output in network.outputs for node in (output.node, output.mask) if node is not None]
    graph = network.graph.pruned(ends)
    return len(ends), [(type(graph.nodes[step].op), graph.nodes[step].shape) for step in graph.steps]
