"""Each layer's lowering to ops. Importing this package fills the table of kinds."""

from hesscli.network.layers import core
from hesscli.network.layers.registry import KINDS, is_trained, kind_of, options_of, weight_names

__all__ = ["KINDS", "core", "is_trained", "kind_of", "options_of", "weight_names"]
