"""A folder of images, read as Keras's `image_dataset_from_directory` reads one. Pillow decodes them."""

import os
import struct
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from hesscli import progress
from hesscli.arrays import Array, Shape
from hesscli.errors import InputError, LimitError
from hesscli.loaders import limits
from hesscli.loaders.data.inputs import OpenShape, squeezed
from hesscli.loaders.data.options import BALANCED, TRAINING_SPLIT, DataOptions
from hesscli.loaders.data.records import FoundData, Preparation, WantedInput, WantedRows
from hesscli.loaders.data.rows import Rows, listed, shape_text, subsample
from hesscli.spelling import option
from hesscli.text import counted

MAX_PIXELS = 80_000_000  # in one image; about where Pillow itself suspects a decompression bomb
MAX_FILES = 2_000_000  # below the folder; ImageNet has 1.3 million

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png")  # Keras's
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "WEBP")  # TensorFlow's, which go by the contents
_ERRORS = (OSError, SyntaxError, ValueError, EOFError, struct.error)  # what Pillow raises on bad bytes
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the count of channels
_LUMA = (9797, 19234, 3737)  # libpng's weights as TensorFlow sets them, in units of 2^-15


class _ImageShape(NamedTuple):
    height: int
    width: int
    channels: int
    channels_first: bool

    @property
    def stored(self) -> Shape:
        return (self.channels, *self[:2]) if self.channels_first else self[:3]


def find_in_folder(
    folder: Path, wanted: WantedRows, options: DataOptions, usual: Preparation, seed: int | None
) -> FoundData:
    """Return the images with their subfolders' names as labels. With a `seed`, only the subsample is read."""
    options.refuse("target", "features", "window", to=f"{folder}, whose subfolders are the classes")
    if len(wanted.inputs) > 1 or len(wanted.targets) > 1 or wanted.inputs[0].is_text:
        raise InputError(
            f"{folder} is a folder, which suits only a model with one image input and one output"
        )
    training = folder / TRAINING_SPLIT
    if options.split and not os.path.isdir(folder := folder / options.split):  # noqa: PTH112
        raise InputError(f"{folder.parent} has no subfolder {options.split!r}")
    files, every, notes = _listing(folder)
    shape, resizes = _image_shape(wanted.inputs[0], options.reshape or usual.image_shape, files[0])
    chosen, sample_notes = subsample(len(files), None if seed is None else options.rows, seed or 0)
    paths = np.array(files, object)[chosen]
    pixels, resized = _read_all(folder, paths, shape, resizes)
    if resized:
        notes.append(f"{counted(resized, 'image')} resized to {shape.height} x {shape.width}, bilinearly.")
    if wanted.targets and not every.names:
        notes.append("They have no labels, since the folder has no subfolders for the classes.")
    notes.insert(0, f"Images of shape {shape.stored}, with values from 0 to 255.")
    targets = replace(every, values=every.values[chosen], locate=lambda row, _: str(paths[row]))
    training_inputs = []
    needs_training = options.needs_statistics or options.class_weight == BALANCED
    if needs_training and options.split not in (None, TRAINING_SPLIT) and training.is_dir():
        files, every, _ = _listing(training)
        if options.needs_statistics:
            all_pixels, _ = _read_all(training, np.array(files, object), shape, resizes)
            training_inputs.append(Rows(all_pixels, f"the images in {training}"))
    return FoundData(
        (Rows(pixels, f"the images in {folder}", locate=targets.locate),),
        (targets if targets.names else None,) * len(wanted.targets),
        notes=(*notes, *sample_notes),
        preparation=Preparation(image_shape=shape.stored),
        training_inputs=tuple(training_inputs),
        training_targets={0: every} if every.names and wanted.targets else {},
        is_sampled=seed is not None,
    )


def _listing(folder: Path) -> tuple[list[Path], Rows, list[str]]:
    """Return the images in Keras's order, their (N,) labels with any classes' names, and a note on others."""
    by_class: dict[str, list[Path]] = {}
    loose: list[Path] = []
    others = 0
    for top, directory, names in sorted(_walk(folder)):
        images = [Path(directory, name) for name in names if name.lower().endswith(_SUFFIXES)]
        (by_class.setdefault(top, []) if top else loose).extend(images)
        others += len(names) - len(images)
    if by_class and {name.lower() for name in by_class} <= _SPLITS:
        choices = " or ".join(option("split", name) for name in by_class)
        raise InputError(f"{folder} holds splits, not classes: choose one with {choices}")
    for name, images in (by_class or {"": loose}).items():
        if not images:
            advice = "; add some, or remove the folder" if name else ""
            raise InputError(f"{folder / name} holds no images ({listed(_SUFFIXES)}){advice}")
    others += len(loose) if by_class else 0
    notes = (
        [f"{counted(others, 'file')} skipped: not an image, or not in a class's subfolder."] if others else []
    )
    files = [path for images in by_class.values() for path in images] or loose
    sizes = [len(images) for images in by_class.values()] or [len(loose)]
    labels = Rows(
        np.repeat(np.arange(len(sizes)), sizes), str(folder), tuple(by_class), names_are_classes=True
    )
    return files, replace(labels, locate=lambda row, _: str(files[row])), notes


def _walk(folder: Path) -> Iterator[tuple[str, str, list[str]]]:
    """Yield each directory's class ("" for the folder itself), path and files, leaving out hidden ones.

    As in Keras, a class's folder may be a link, and links to folders within it are not followed.
    """

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}")

    def shown(names: Sequence[str]) -> list[str]:
        return sorted(name for name in names if not name.startswith(".") and name != "__MACOSX")

    _, classes, names = next(os.walk(folder, onerror=refuse))
    yield "", str(folder), shown(names)
    count = len(names)
    for top in shown(classes):
        for directory, below, names in os.walk(folder / top, onerror=refuse):
            below[:] = shown(below)
            limits.check_count(count := count + 1 + len(names), MAX_FILES, f"files in {folder}")
            yield top, directory, shown(names)


def _image_shape(x: WantedInput, given: Shape, first: Path) -> tuple[_ImageShape, bool]:
    """Return the images' shape, and whether the model or the user fixed it, so that they are resized."""
    shape: OpenShape = given or x.shape
    if len(shape) == 2 and 1 not in shape:
        shape = (*shape, 1)
    own = _ImageShape._make((*_opened(first, 0).shape, x.channels_first))
    if len(shape) == 3:
        for channels_first in (x.channels_first, not x.channels_first):
            channels, height, width = shape if channels_first else (shape[2], *shape[:2])
            if channels in _MODES:
                found = _ImageShape(height or own.height, width or own.width, channels, channels_first)
                return found, bool(height and width)
    if len(squeezed(shape)) == 1 and not given:  # a flat input takes the images at their own size
        size = 0 if None in shape else prod(filter(None, shape))
        for channels in (own.channels, *_MODES):
            if size in (0, own.height * own.width * channels):
                return own._replace(channels=channels), False
        raise InputError(
            f"input {x.name!r} takes {size:,} values, and {first} has {own.height} x {own.width} pixels;"
            f" give the shape to resize them to, as in {option('reshape', '28,28,1')}"
        )
    what = option("reshape") if given else f"input {x.name!r}, which takes {shape_text(shape)},"
    raise InputError(f"{what} is not an image's height, width and 1, 3 or 4 channels")


def _read_all(folder: Path, paths: Array, shape: _ImageShape, resizes: bool) -> tuple[Array, int]:
    """Return the (N, *shape.stored) pixels, as bytes unless some were resized, and the count of those."""
    values, resized = len(paths) * prod(shape.stored), 0
    limits.check_fits_in_memory(str(folder), values)
    pixels: Array = np.empty((len(paths), *shape.stored), np.uint8)
    with progress.task("Images", len(paths)) as advance:
        for row, path in enumerate(paths):
            image = _opened(path, shape.channels)
            if image.shape[:2] != shape[:2]:
                if not resizes:
                    raise InputError(
                        f"{path} has {image.shape[0]} x {image.shape[1]} pixels, the first image"
                        f" {shape.height} x {shape.width}, and the model fixes no size; give one, as in"
                        f" {option('reshape', ','.join(map(str, shape.stored)))}"
                    )
                if not resized:
                    limits.check_fits_in_memory(f"{folder}, once resized,", 4 * values)
                    pixels = pixels.astype(np.float32)
                image, resized = _bilinear(image, shape.height, shape.width), resized + 1
            pixels[row] = np.moveaxis(image, -1, 0) if shape.channels_first else image
            advance(1)
    return pixels, resized


def _opened(path: Path, channels: int) -> Array:
    """Return an image's first frame as (height, width, channels) bytes; for 0 channels, as grey or RGB."""
    too_large = LimitError(f"{path} has more than {MAX_PIXELS:,} pixels, which is the limit")
    try:
        if not path.is_file():
            raise InputError(f"{path} is not a file that can be read; replace or remove it")
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            if prod(image.size) > MAX_PIXELS:
                raise too_large
            if (image.format, image.mode) == ("BMP", "P"):
                raise InputError(
                    f"{path} is a BMP with a palette, of which TensorFlow reads the indices and Pillow the"
                    " colours; save what the model was trained on as PNG"
                )
            return _pixels(image, channels or (1 if Image.getmodebase(image.mode) == "L" else 3))
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except _ERRORS as error:
        unknown = isinstance(error, UnidentifiedImageError)
        cause = f"it is none of {listed(_FORMATS)}" if unknown else " ".join(str(error).split())
        raise InputError(f"{path} cannot be read as an image ({cause}); replace or remove it") from None


def _pixels(image: Image.Image, channels: int) -> Array:
    if channels == 1:
        image.draft("L", None)  # a JPEG then gives its own luminance
    if image.mode.startswith("I"):  # 16 bits, which Pillow's conversions would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if channels == 1 and image.mode != "L":
        rgb = np.asarray(image.convert("RGB"))
        luma = sum(rgb[..., [channel]] * np.uint32(weight) for channel, weight in enumerate(_LUMA))
        return np.right_shift(luma, 15).astype(np.uint8)
    return np.atleast_3d(np.asarray(image.convert(_MODES[channels])))


def _bilinear(image: Array, height: int, width: int) -> Array:
    """Return `tf.image.resize`'s float32 pixels. Pillow's own would smooth the image as it shrinks it."""
    for axis, length in ((0, height), (1, width)):
        old = image.shape[axis]
        points = np.clip((np.arange(length) + 0.5) * old / length - 0.5, 0, old - 1)  # centres lie at halves
        below = points.astype(np.intp)
        low, high = (image.take(x, axis).astype(np.float32) for x in (below, np.minimum(below + 1, old - 1)))
        image = low + (high - low) * (points - below).astype(np.float32).reshape(-1, *(1,) * (2 - axis))
    return image
