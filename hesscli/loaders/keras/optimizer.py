"""The settings of the optimiser that a model was compiled with."""

from typing import Any

from hesscli.loaders.json_values import number
from hesscli.loaders.keras.options import is_number
from hesscli.loaders.keras.serialized import decoded, is_built_in, is_object
from hesscli.loaders.naming import is_storable
from hesscli.network.records import Optimizer


def read_optimizer(compiled: Any) -> Optimizer | None:
    """Return the optimiser, from within any wrapper such as LossScaleOptimizer; None if there is none.

    The `decay` of older versions lowers the learning rate, and is no weight decay.
    """
    compiled = compiled if isinstance(compiled, dict) else {}
    entry = compiled.get("optimizer_config", compiled.get("optimizer"))
    if not (is_object(entry) and isinstance(config := entry.get("config"), dict)):
        return None
    if is_object(inner := config.get("inner_optimizer", config.get("optimizer"))):
        return read_optimizer({"optimizer": inner})
    name = str(entry["class_name"]).removeprefix("Custom>")  # as Keras 2 registers its own
    name = name if is_built_in(entry) else f"custom {name}"
    momentum, decay = (decoded(config.get(key)) or 0 for key in ("momentum", "weight_decay"))
    if name == "SGD" and decay:  # then both are part of the loss
        return Optimizer(name, number(momentum, "SGD's momentum"), number(decay, "SGD's weight_decay"))
    momentum, decay = (float(x) if is_number(x) else 0.0 for x in (momentum, decay))  # they may be schedules
    return Optimizer(name, momentum, decay) if is_storable(name) else None
