"""torch's operators. Importing a module here registers its rules."""

from hesscli.loaders.torch.aten import (  # noqa: F401
    attention,
    convolution,
    creation,
    indexing,
    normalization,
    pointwise,
    recurrent,
    reductions,
    resizing,
    shapes,
)
from hesscli.loaders.torch.aten.registry import RULES, BatchCount, require_readable, rule_for

__all__ = ["RULES", "BatchCount", "require_readable", "rule_for"]
