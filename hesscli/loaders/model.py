"""Read a model from any container that we know."""

from pathlib import Path

from hesscli.errors import InputError
from hesscli.loaders.assembly import assembled
from hesscli.loaders.hdf5 import open_hdf5
from hesscli.loaders.native import is_native, read_native
from hesscli.loaders.signatures import container_of
from hesscli.network.records import Model


class NoArchitectureError(InputError):
    """A sound file of arrays that does not say how they are connected."""

    def __init__(self, message: str, keras_weights: bool = False) -> None:
        super().__init__(message)
        self.keras_weights = keras_weights  # whether Keras's `save_weights` wrote it


def read_model(path: Path, architecture: Path | None = None) -> Model:
    if container_of(path) == "hdf5":
        with open_hdf5(path) as file:
            if is_native(file):
                return assembled(read_native(file))
    raise NoArchitectureError(f"{path} holds arrays but no architecture")
