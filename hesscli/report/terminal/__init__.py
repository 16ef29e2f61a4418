"""A document as text for a terminal, a pipe or a log."""

from hesscli.report.terminal.layout import render_for

__all__ = ["render_for"]
