"""hesscli's own HDF5 file, which anyone can write with h5py alone. See docs/native-format.md."""

from hesscli.loaders.native.reading import is_native, read_native
from hesscli.loaders.native.writing import write_native

__all__ = ["is_native", "read_native", "write_native"]
