"""From what a container holds to a model's records."""

from hesscli.loaders.assembly import assembled
from hesscli.loaders.keras.architecture import read_architecture
from hesscli.loaders.keras.compiled import with_losses
from hesscli.loaders.keras.containers import ListedWeights, Saved
from hesscli.loaders.keras.layouts import in_tensorflow_layout
from hesscli.loaders.keras.listed_weights import attach_listed
from hesscli.loaders.keras.tree import leaves
from hesscli.loaders.keras.unknown_version import require_known_version
from hesscli.loaders.keras.walked_weights import attach_walked
from hesscli.loaders.keras.wiring import flattened
from hesscli.loaders.keras.writer import identify_writer
from hesscli.network.records import Model


def keras_model(saved: Saved) -> Model:
    """Read the config as a tree of nested models, hang the arrays on its leaves, and flatten it."""
    writer = identify_writer(saved.config, saved.version, saved.backend)
    tree = read_architecture(saved.config, writer)
    if isinstance(saved.weights, ListedWeights):
        attach_listed(tree, saved.weights.groups, writer)
    else:
        attach_walked(tree, saved.weights.arrays, writer)
    for leaf in leaves(tree):
        leaf.layer = in_tensorflow_layout(leaf.layer, writer)
    model = assembled(flattened(tree, writer, f"Keras {writer.label}, {saved.container}"))
    require_known_version(model, writer)
    return with_losses(model, list(tree.outputs), saved.compiled, writer)
