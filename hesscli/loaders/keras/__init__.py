"""Keras 2 and 3 files, read without Keras. docs/keras-files.md lists the containers and the refusals.

`containers` yields a `Saved`. `architecture` reads its config as a tree of nested models, `weights` hangs the
arrays on the leaves, `wiring` flattens the tree into layers and calls, and `compiled` adds the losses.
"""

from hesscli.loaders.assembly import assembled
from hesscli.loaders.keras.architecture import read_architecture
from hesscli.loaders.keras.compiled import with_losses
from hesscli.loaders.keras.containers import Saved
from hesscli.loaders.keras.weights import attach_weights
from hesscli.loaders.keras.wiring import flattened
from hesscli.loaders.keras.writer import identify_writer
from hesscli.network.records import Model


def keras_model(saved: Saved) -> Model:
    writer = identify_writer(saved.config, saved.version, saved.backend)
    tree = read_architecture(saved.config, writer)
    attach_weights(tree, saved.weights, writer)
    model = assembled(flattened(tree, writer, f"Keras {writer.label}, {saved.container}"))
    return with_losses(model, list(tree.outputs), saved.compiled, writer)
