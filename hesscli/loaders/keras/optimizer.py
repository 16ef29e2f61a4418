"""The settings of the optimiser that a model was compiled with."""

from typing import Any

from hesscli.loaders.json_values import number
from hesscli.loaders.keras.options import is_number
from hesscli.loaders.keras.serialized import Config, decoded, is_built_in, is_object
from hesscli.loaders.naming import is_storable
from hesscli.network.optimizer import FAMILIES, Optimizer, UpdateRule


def read_optimizer(compiled: Any) -> Optimizer | None:
    """Return the optimiser without its state; None if there is none.

    The `decay` of older versions lowers the learning rate, and is no weight decay.
    """
    name, config = name_and_config(compiled)
    momentum, decay = (decoded(config.get(key)) or 0 for key in ("momentum", "weight_decay"))
    if name == "SGD" and decay:  # then both are part of the loss
        return Optimizer(name, number(momentum, "SGD's momentum"), number(decay, "SGD's weight_decay"))
    momentum, decay = (float(x) if is_number(x) else 0.0 for x in (momentum, decay))  # they may be schedules
    return Optimizer(name, momentum, decay) if is_storable(name) else None


def name_and_config(compiled: Any) -> tuple[str, Config]:
    """Return them from within any wrapper such as LossScaleOptimizer. The name is empty if there is none."""
    compiled = compiled if isinstance(compiled, dict) else {}
    entry = compiled.get("optimizer_config", compiled.get("optimizer"))
    if isinstance(entry, str):  # as in `compile("adam")`, which has Keras's default settings
        name = next((known for known in FAMILIES if known.lower() == entry.lower()), entry)
        decay = UpdateRule.default(name, "keras").decoupled_decay if name in FAMILIES else 0
        return name, {
            "learning_rate": 0.01 if name == "SGD" else 0.001,
            "weight_decay": decay,
            "by_name": True,
        }
    if not (is_object(entry) and isinstance(config := entry.get("config"), dict)):
        return "", {}
    if is_object(inner := config.get("inner_optimizer", config.get("optimizer"))):
        return name_and_config({"optimizer": inner})
    name = str(entry["class_name"]).removeprefix("Custom>")  # as Keras 2 registers its own
    return name if is_built_in(entry) else f"custom {name}", config
