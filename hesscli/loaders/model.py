"""Read a model from any container that we know."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import cast

from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders import other_formats
from hesscli.loaders.archives import container_of, open_zip, read_file, read_member, torch_pickle
from hesscli.loaders.assembly import assembled
from hesscli.loaders.hdf5 import open_hdf5
from hesscli.loaders.keras import containers
from hesscli.loaders.native import is_native, read_native
from hesscli.network.records import Model
from hesscli.spelling import option


class NoArchitectureError(InputError):
    """A sound file of arrays that does not say how they are connected."""

    def __init__(self, message: str, keras_weights: bool = False) -> None:
        super().__init__(message)
        self.keras_weights = keras_weights  # whether Keras's `save_weights` wrote it


def read_model(path: Path, architecture: Path | None = None, with_state: bool = False) -> Model:
    """Return a native, Keras or .pt2 model. `architecture` is JSON or a whole model, for Keras weights.

    `with_state` reads the optimiser's state too.
    """
    with naming_files(path, architecture):
        return _read(path, architecture, with_state)


def read_on_graph(
    path: Path, architecture: Path, state_dict: str | None, with_state: bool = False
) -> tuple[Model, tuple[str, ...]]:
    """Return a PyTorch graph with the values of a checkpoint, and notes on where in it they were found."""
    from hesscli.loaders.checkpoints.files import read_checkpoint
    from hesscli.loaders.checkpoints.matching import with_checkpoint
    from hesscli.loaders.checkpoints.optimizers import checkpoint_optimizer

    if (checkpoint := read_checkpoint(path)) is None:
        raise _takes_no_architecture(path)
    with naming_files(architecture):
        graph = None if architecture.suffix == ".json" else contents_of(architecture)
    if not isinstance(graph, Model) or graph.program is None:
        raise InputError(
            f"{path} is a state dict, and {architecture} is not an exported PyTorch model."
            f" {other_formats.export_advice()}"
        )
    with naming_files(path, architecture):
        model, notes = with_checkpoint(graph, checkpoint, state_dict)
    optimizer = checkpoint_optimizer(checkpoint.contents, model, checkpoint.read, with_state)
    return model.trained_by(optimizer), notes


def _takes_no_architecture(path: Path) -> InputError:
    return InputError(
        f"{path} holds neither Keras's weights nor a state dict, so {option('architecture')} does not"
        " apply to it; name the weights first, and the whole model as their architecture"
    )


@contextmanager
def naming_files(path: Path, architecture: Path | None = None) -> Iterator[None]:
    """Begin each refusal with the file's name, unless it does already."""
    try:
        yield
    except InputError as error:
        if not any(str(error).startswith(str(named)) for named in (path, architecture) if named):
            error.args = (f"{path}{f' with {architecture}' if architecture else ''}: {error}",)
        raise


def model_files(path: Path) -> list[Path]:
    """Return the path of a model, and any other files with parts of it. Its faults are for `read_model`."""
    with suppress(InputError, OSError):
        if path.is_dir():
            return [path, *path.iterdir()]
        if container_of(path) == "json":
            return [path, *containers.shards_of(path)]
    return [path]


def _read(path: Path, architecture: Path | None, with_state: bool) -> Model:
    contents = contents_of(path, with_state)
    if not isinstance(contents, containers.Saved):
        if contents is None:
            raise NoArchitectureError(f"{path} holds arrays but no architecture")
        if architecture is not None:
            raise _takes_no_architecture(path)
        return assembled(contents)
    if architecture is not None:
        contents = containers.with_architecture(contents, _keras_architecture(architecture))
    if contents.config is None:
        raise NoArchitectureError(
            f"{path} holds Keras weights without an architecture; add {option('architecture', 'FILE')} with a"
            " whole saved model or the text of `model.to_json()`, or for a stack of Dense layers name their"
            f" {option('activations')}",
            keras_weights=True,
        )
    from hesscli.loaders.keras.model import keras_model  # a native file starts sooner without it

    model = keras_model(contents, lambda: cast(containers.Saved, contents_of(path, True)).optimizer_state)
    if not with_state:
        return model
    from hesscli.loaders.keras.optimizer_state import with_stored_state

    return with_stored_state(model, contents)


def _keras_architecture(path: Path) -> containers.Saved:
    if not os.path.isdir(path) and container_of(path) in ("json", "other"):  # noqa: PTH112
        return containers.from_json(path)
    whole = contents_of(path)
    if not isinstance(whole, containers.Saved) or whole.config is None:
        raise InputError(
            f"{path} holds no Keras architecture; {option('architecture')} takes what `model.save` or"
            " `model.to_json()` wrote"
        )
    return whole


def contents_of(path: Path, with_state: bool = False) -> Model | containers.Saved | None:
    return (_folder_contents if os.path.isdir(path) else _file_contents)(path, with_state)  # noqa: PTH112


def _file_contents(path: Path, with_state: bool) -> Model | containers.Saved | None:
    """Return what the file holds, or None for arrays that are neither Keras's nor ours."""
    other_formats.refuse_by_leading_bytes(path)
    match container_of(path):
        case "hdf5":
            with open_hdf5(path) as file:
                return (read_native if is_native(file) else containers.from_hdf5)(file, with_state)
        case "zip":
            with open_zip(path) as archive:
                names = archive.namelist()
                other_formats.refuse_by_members(names)
                if torch_pickle(names):
                    return None
                read = partial(read_member, archive)
                saved = containers.from_archive(
                    set(names), read, lambda name: open_hdf5(path, read(name)), with_state
                )
            if any(name.rpartition("/")[2] == "archive_format" for name in names):
                from hesscli.loaders.torch.archive import read_pt2

                return read_pt2(path)
            if saved is None and names and not any(name.endswith(".npy") for name in names):
                other_formats.refuse_by_suffix(path)
                raise InputError(f"{path} is a zip archive, but neither a .keras model nor an .npz file")
            return saved
        case "json":
            if not (shards := containers.shards_of(path)):
                raise InputError(
                    f"{path} is JSON, with no weights; if it is an architecture, name the weights as the"
                    f" model and add {option('architecture', shlex.quote(str(path)))}"
                )
            return containers.from_shards(shards, with_state)
        case "safetensors":
            return None
    other_formats.refuse_by_suffix(path)
    raise UnsupportedError(
        f"{path} is not a model file: hesscli reads HDF5, .keras, .pt2, .pt, .npz and safetensors"
    )


def _folder_contents(path: Path, with_state: bool) -> containers.Saved:
    try:
        names = {entry.name for entry in path.iterdir()}
        names.update(entry.relative_to(path).as_posix() for entry in path.glob("assets/**/*.txt"))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    other_formats.refuse_hugging_face(path, names)
    saved = containers.from_archive(
        names, lambda name: read_file(path / name), lambda name: open_hdf5(path / name), with_state
    )
    if saved is None:
        raise InputError(f"{path} is a folder, and not an unzipped .keras model; name a model file")
    return saved
