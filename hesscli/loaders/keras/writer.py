"""Which Keras wrote a file. The same config means different numbers in different versions."""

import json
import re
from dataclasses import dataclass
from typing import Any

from hesscli.errors import UnsupportedError
from hesscli.loaders.json_values import malformed

KERAS_1_ADVICE = "load it in Keras 2, which converts Keras 1 files, and save it again"


@dataclass(frozen=True)
class Writer:
    label: str
    version: tuple[int, int]
    backend: str = "tensorflow"  # Keras's default: a .keras archive does not record it
    recorded: bool = True  # False: the minor version is inferred from the config's keys

    @property
    def keras_3(self) -> bool:
        return self.version >= (3, 0)

    @property
    def standalone(self) -> bool:
        """Keras 2 before it became a part of TensorFlow."""
        return self.version < (2, 4) and not self.label.endswith("-tf")


def identify_writer(config: Any, version: Any, backend: Any) -> Writer:
    if version is None:
        return _inferred_writer(json.dumps(config))
    if not (numbers := re.fullmatch(r"([0-9]{1,3})\.([0-9]{1,3})[\w.+-]{0,40}", str(version), re.ASCII)):
        raise malformed(version, "a version such as 3.5.0", "keras_version")
    major, minor = map(int, numbers.groups())
    if major < 2:
        raise UnsupportedError(f"it was written by Keras 1 ({version}), which is not read; {KERAS_1_ADVICE}")
    if major > 3:
        raise UnsupportedError(f"it was written by Keras {version}; this hesscli reads Keras 2 and 3")
    return Writer(str(version), (major, minor), backend if isinstance(backend, str) else "tensorflow")


def _inferred_writer(config: str) -> Writer:
    """Keras 3's `to_json` records no version, so take the newest that writes these keys."""
    if re.search(r'"(W_regularizer|nb_filter|inner_activation)":', config):
        raise UnsupportedError(f"it was written by Keras 1, which is not read; {KERAS_1_ADVICE}")
    if not re.search(r'"(batch_shape|keras_history)":|DTypePolicy"', config):
        return Writer("2", (2, 15), recorded=False)
    return Writer("3", (3, 16) if '"optional":' in config else (3, 11), recorded=False)
