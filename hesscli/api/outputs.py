"""Saved arrays, and which file an output may replace: an earlier result of its own kind, told by its content.

Every output is decided here. A file that is not recognised could be a model or data, and is kept unless
`force` is given. An input is kept even then.
"""

import json
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from hesscli.api.problem import Setting
from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.files import atomic_output, require_writable
from hesscli.loaders.archives import container_of, read_file
from hesscli.loaders.hdf5 import open_hdf5, read_attribute
from hesscli.spelling import option

PAGE, JUNIT = "an HTML page", "a JUnit report"
_OPENINGS = {PAGE: rb"(?i)\s*<!doctype html", JUNIT: rb"(<\?xml[^>]*>)?\s*<testsuites?[\s>]"}

# A native file takes any attribute that begins with `_` for a remark.
_WRITER, _SOURCE = "_written_by", "_made_from"
# After an array or an HDF5 file, where their readers stop, or as a zip archive's comment.
_TRAILER = re.compile(rb"\nwritten by hesscli ([a-z]{1,20})(?: from ([0-9]{1,10}))?\n\Z")
_HDF5_SUFFIXES = (".h5", ".hdf5")
_MAIN_ARRAYS = {"hessian": "exact", "eigenvectors": "spectrum", "diagonal_approximation": "approx"}


class Provenance(NamedTuple):
    kind: str | None  # `result_of` a command, PAGE or JUNIT; None for anything else
    source: int | None = None  # as in `Destination`


class Destination(NamedTuple):
    """A path that `command` may write, and the marks by which its next run will know the file."""

    path: Path
    command: str
    source: int | None = None  # a checksum of the input's path, if `command` wrote the input too

    @property
    def hdf5_attributes(self) -> dict[str, str | int]:
        return {_WRITER: self.command} | ({} if self.source is None else {_SOURCE: self.source})

    @property
    def trailer(self) -> bytes:
        source = "" if self.source is None else f" from {self.source}"
        return f"\nwritten by hesscli {self.command}{source}\n".encode()


def result_of(command: str) -> str:
    return f"a result of `hesscli {command}`"


def destination(path: Path, command: str, inputs: Sequence[Path], force: bool, size: int = 0) -> Destination:
    """Return where `command` may save `size` bytes. The first of `inputs` is its main argument."""
    kind = result_of(command)
    earlier = require_replaceable(path, kind, inputs, force, size)
    if not inputs or provenance(inputs[0]).kind != kind:
        return Destination(path, command)
    # A glob of packed files as output and input: one is a model like the other, not made from it.
    source = zlib.crc32(os.fsencode(inputs[0].resolve()))
    if earlier.kind == kind and earlier.source != source and not force:
        raise _kept(path, f"it holds a model like {inputs[0]}, and was not made from it")
    return Destination(path, command, source)


def require_replaceable(
    path: Path, kind: str, inputs: Sequence[str | Path], force: bool, size: int = 0
) -> Provenance:
    """Return what is at `path` now, once it is known that an output of this `kind` may replace it."""
    require_writable(path, inputs, size)
    earlier = provenance(path)
    if earlier.kind != kind and not force and path.exists() and path.stat().st_size:
        what = f"is {earlier.kind}" if earlier.kind else "exists and may be a model or data"
        raise _kept(path, f"it {what}, not {kind}")
    return earlier


def _kept(path: Path, reason: str) -> InputError:
    advice = f"name another output, or add {option('force', True)} to replace it"
    return InputError(f"cannot write {path}: {reason}; {advice}")


def provenance(path: Path) -> Provenance:
    """Return what a file's content says that it is. An absent, damaged or unreadable one says nothing."""
    try:
        if (container := container_of(path)) in ("hdf5", "npy", "zip"):
            with path.open("rb") as stream:
                stream.seek(max(path.stat().st_size - 64, 0))
                if mark := _TRAILER.search(stream.read()):
                    return Provenance(result_of(mark[1].decode()), int(mark[2]) if mark[2] else None)
        if container == "hdf5":
            with open_hdf5(path) as file:
                command = read_attribute(file, _WRITER) or _unmarked_writer(file)
                return Provenance(result_of(command) if command else None, read_attribute(file, _SOURCE))
        head = read_file(path, 256)
    except InputError:
        return Provenance(None)
    return Provenance(next((kind for kind, opening in _OPENINGS.items() if re.match(opening, head)), None))


def _unmarked_writer(file: h5py.File) -> str | None:
    """Return the command that wrote a file of release 0.1, by entries that nobody writes by hand."""
    if "hesscli_format" not in file.attrs:
        has_setting = '"loss_source":' in str(read_attribute(file, "settings"))
        return next((command for name, command in _MAIN_ARRAYS.items() if has_setting and name in file), None)
    spelt_out = {"/": {"origin"}, "layers/0": {"name", "kind", "trainable"}, "outputs/0": {"name", "source"}}
    if not all(name in file and names <= set(file[name].attrs) for name, names in spelt_out.items()):
        return None
    if "posterior" in file:
        return "factor" if "posterior/source_variance" in file else "posterior"
    return "pack" if "data" in file else None


def savable(
    save: str | Path | None, command: str, main: str, values: int, inputs: Sequence[Path], force: bool
) -> Destination | None:
    """Return where to save, if a path is given and can take so many values. A .npy file holds `main`."""
    if save is None:
        return None
    path = Path(save)
    if path.suffix.lower() not in (".npy", *_HDF5_SUFFIXES):
        raise InputError(
            f"cannot save to {path}: end the name in .npy for {main} alone, or .h5 for the rest too"
        )
    return destination(path, command, inputs, force, size=8 * values)


def save_arrays(
    output: Destination, arrays: Mapping[str, Array], setting: Setting, **attributes: object
) -> None:
    """Write the first array alone as .npy, or all of them as HDF5."""
    # Through a Python file, a full disk is an OSError; HDF5's own driver reports it in several other ways.
    with atomic_output(output.path) as temporary, temporary.open("r+b") as stream:
        if output.path.suffix.lower() not in _HDF5_SUFFIXES:
            np.save(stream, next(iter(arrays.values())))
            stream.write(output.trailer)
            return
        with h5py.File(stream, "w") as file:
            file.update(arrays)
            file.attrs.update(attributes | output.hdf5_attributes, settings=json.dumps(asdict(setting)))
