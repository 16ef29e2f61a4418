"""Which Keras wrote a file. The same config means different numbers in different versions."""

import json
import re
from typing import Any, NamedTuple

from hesscli.errors import UnsupportedError
from hesscli.loaders.json_values import malformed

KERAS_1_ADVICE = "load it in Keras 2, which converts Keras 1 files, and save it again"


class Writer(NamedTuple):
    label: str
    version: tuple[int, int]
    backend: str = "tensorflow"  # Keras's default: a .keras archive does not record it
    oldest: tuple[int, int] | None = None  # where no version is recorded: any from this one to `version`

    @property
    def keras_3(self) -> bool:
        return self.version >= (3, 0)

    @property
    def sums_activity_penalties(self) -> bool:
        """Over the samples of a batch, where the others take the mean."""
        return self.standalone or (3, 0) <= self.version < (3, 14)

    @property
    def standalone(self) -> bool:
        """Keras 2 before it became a part of TensorFlow."""
        return self.version < (2, 4) and not self.label.endswith("-tf")


def identify_writer(config: Any, version: Any, backend: Any) -> Writer:
    if version is None:
        return _inferred_writer(config)
    if not (numbers := re.fullmatch(r"([0-9]{1,3})\.([0-9]{1,3})[\w.+-]{0,40}", str(version), re.ASCII)):
        raise malformed(version, "a version such as 3.5.0", "keras_version")
    major, minor = map(int, numbers.groups())
    if major < 2:
        raise UnsupportedError(f"it was written by Keras 1 ({version}), which is not read; {KERAS_1_ADVICE}")
    if major > 3:
        raise UnsupportedError(f"it was written by Keras {version}; this hesscli reads Keras 2 and 3")
    return Writer(str(version), (major, minor), backend if isinstance(backend, str) else "tensorflow")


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
