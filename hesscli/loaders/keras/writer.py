"""Which Keras wrote a file. The same config means different numbers in different versions."""

import json
import re
from typing import Any, NamedTuple

from hesscli.errors import UnsupportedError
from hesscli.loaders.json_values import malformed

# Keras 2 converts the arrays, but `load_model` fails on the config; in 2.2.4 too, if it holds a regulariser.
KERAS_1_ADVICE = (
    "rebuild the model in Keras 2.15 (recurrent layers with recurrent_activation='hard_sigmoid'),"
    " call its `load_weights` on this file, and save that"
)
JAX_OR_TORCH = "jax or torch"


class Writer(NamedTuple):
    label: str
    version: tuple[int, int]
    backend: str = "tensorflow"  # Keras's default, for a file that does not tell
    oldest: tuple[int, int] | None = None  # where no version is recorded: any from this one to `version`
    in_float64: bool = False  # whether its arrays are, as under set_floatx("float64")
    early_tensorflow: bool = False  # the tf.keras of TensorFlow 1, where it may be older than 1.15

    @property
    def keras_3(self) -> bool:
        return self.version >= (3, 0)

    @property
    def sums_activity_penalties(self) -> bool:
        """Over the samples of a batch, where the others take the mean."""
        return self.standalone or (3, 0) <= self.version < (3, 14)

    @property
    def adds_by_size(self) -> bool:
        """Whether it finds the axis of a bias by its size alone: see `require_added_in_place`."""
        return self.backend == "tensorflow" and (3, 7) <= self.version < (3, 16)

    @property
    def wrappers_freeze(self) -> bool:
        """Whether the flag of a wrapper or nested model holds for all within it.

        In Keras 3 only a layer's own flag counts: setting `trainable` sets those within, and passing it to
        the constructor does not.
        """
        return not self.keras_3

    @property
    def standalone(self) -> bool:
        """Keras 2 before it became a part of TensorFlow."""
        return self.version < (2, 4) and not self.label.endswith("-tf")


def identify_writer(config: Any, compiled: Any, version: Any, backend: Any) -> Writer:
    writer = _inferred_writer(config) if version is None else _stated_writer(version)
    if writer.label == "2.2.4-tf":  # TensorFlow 1.13 to 2.1. Only 1.x gives initialisers a dtype.
        text = json.dumps(config)
        is_early = re.search(r'_initializer": {[^}]*"dtype":', text) and '"ragged":' not in text
        writer = writer._replace(early_tensorflow=bool(is_early))
    if backend in (None, JAX_OR_TORCH) and "keras.src.backend.torch.optimizers" in str(compiled):
        backend = "torch"  # which has optimisers of its own
    return writer._replace(backend=backend) if isinstance(backend, str) else writer


def _stated_writer(version: Any) -> Writer:
    if not (numbers := re.fullmatch(r"([0-9]{1,3})\.([0-9]{1,3})[\w.+-]{0,40}", str(version), re.ASCII)):
        raise malformed(version, "a version such as 3.5.0", "keras_version")
    major, minor = map(int, numbers.groups())
    if major < 2:
        raise UnsupportedError(f"it was written by Keras 1 ({version}), which is not read; {KERAS_1_ADVICE}")
    if major > 3:
        raise UnsupportedError(f"it was written by Keras {version}; this hesscli reads Keras 2 and 3")
    return Writer(str(version), (major, minor))


def _inferred_writer(config: Any) -> Writer:
    """Return the writer by the config's keys, since Keras 3's `to_json` records no version."""
    text = json.dumps(config)
    if re.search(r'"(W_regularizer|nb_filter|inner_activation)":', text):
        raise UnsupportedError(f"it was written by Keras 1, which is not read; {KERAS_1_ADVICE}")
    if not re.search(r'"(batch_shape|keras_history)":|DTypePolicy"', text):
        return Writer("2", (2, 15))
    if '"optional":' not in text:
        oldest, newest = 0, 12
    elif '"input_axes":' not in text:
        oldest, newest = 13, 14 if '"GlorotUniform"' in text else 16
    else:
        is_sequential = isinstance(config, dict) and config.get("class_name") == "Sequential"
        oldest, newest = 16 if is_sequential and '"build_input_shape":' not in text else 15, 16
    return Writer("3", (3, newest), oldest=(3, oldest))
