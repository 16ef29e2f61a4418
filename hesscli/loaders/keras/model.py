"""From what a container holds to a model's records."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from hesscli.arrays import Array
from hesscli.errors import UnsupportedError
from hesscli.loaders.assembly import assembled
from hesscli.loaders.keras.architecture import read_architecture
from hesscli.loaders.keras.assets import with_token_inputs
from hesscli.loaders.keras.compiled import with_losses
from hesscli.loaders.keras.containers import Saved
from hesscli.loaders.keras.layers.masks import makes_mask
from hesscli.loaders.keras.lowering import lower_at_any_length
from hesscli.loaders.keras.optimizer import read_optimizer, thaw_trained_attention
from hesscli.loaders.keras.tree import Path, Tree, leaves
from hesscli.loaders.keras.weights import attach_listed, attach_walked, in_tensorflow_layout
from hesscli.loaders.keras.wiring import flattened
from hesscli.loaders.keras.writer import Writer, identify_writer
from hesscli.network.records import Model


def keras_model(saved: Saved, read_state: Callable[[], Sequence[Array]]) -> Model:
    """Return the records: read the config as a tree, hang the arrays on its leaves, and flatten it.

    `read_state` gives the optimiser's variables, or the trained weights themselves. Few models need them.
    """
    writer = identify_writer(saved.config, saved.compiled, saved.version, saved.backend)
    tree = read_architecture(saved.config, writer)
    if saved.listed is not None:
        attach_listed(tree, saved.listed, writer)
    else:
        attach_walked(tree, saved.walked, saved.assets, writer)
    if writer.keras_3:
        thaw_trained_attention(tree, read_state)
    has_channels_first = any(x.layer.options.get("data_format") == "channels_first" for x in leaves(tree))
    for leaf in leaves(tree):
        leaf.layer = in_tensorflow_layout(leaf.layer, writer)
        if has_channels_first and writer.keras_3 and leaf.layer.kind == "Rescaling":
            leaf.layer = replace(leaf.layer, options={**leaf.layer.options, "among_channels_first": True})
    model = assembled(flattened(tree, writer, f"Keras {writer.label}, {saved.container}"))
    model = with_token_inputs(model)
    require_known_version(model, writer)
    return as_compiled(
        model, list(tree.outputs), _by_output_names(saved.compiled, tree, model, writer), writer
    )


def as_compiled(model: Model, paths: list[Path], compiled: Any, writer: Writer) -> Model:
    """Return the model with the optimiser and the losses of a compile config. `paths` place its outputs."""
    model = model.trained_by(read_optimizer(compiled))
    arrays = (array for layer in model.layers for array in layer.weights.values())
    writer = writer._replace(in_float64=any(array.dtype == "float64" for array in arrays))
    return with_losses(model, paths, compiled, writer)


def _by_output_names(compiled: Any, tree: Tree, model: Model, writer: Writer) -> Any:
    """Return the compile config with our names in its maps. Keras 3 gives a layer's outputs all one name."""
    names = [port.layer for port in tree.outputs.values()]
    is_list = all(isinstance(at, int) for path in tree.outputs for at in path)
    if not (writer.keras_3 and is_list and isinstance(compiled, dict) and len(names) == len(model.outputs)):
        return compiled
    return compiled | {
        key: {y.name: setting[name] for y, name in zip(model.outputs, names, strict=True)}
        for key in ("loss", "loss_weights")
        if isinstance(setting := compiled.get(key), dict) and setting.keys() == set(names)
    }


def require_known_version(model: Model, writer: Writer) -> None:
    """Refuse to guess among the versions that could have written a model, if their numbers differ."""
    if writer.oldest is None or writer.oldest == writer.version:
        return
    penalised = any(layer.activity_penalty for layer in model.layers)
    masked = any(map(makes_mask, model.layers)) or any("mask" in call.keywords for call in model.calls)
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
    """Return what the outputs are computed from, in a form that can be compared."""
    version = {"keras_version": list(writer.version)}
    layers = tuple(replace(layer, options={**layer.options, **version}) for layer in model.layers)
    network = lower_at_any_length(replace(model, layers=layers))
    ends = [node for output in network.outputs for node in (output.node, output.mask) if node is not None]
    graph = network.graph.pruned(ends)
    return len(ends), [(type(graph.nodes[step].op), graph.nodes[step].shape) for step in graph.steps]
