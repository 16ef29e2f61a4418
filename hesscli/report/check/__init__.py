"""The report of `check`."""

from hesscli.report.check.keys import json_keys
from hesscli.report.check.sections import document

__all__ = ["document", "json_keys"]
