"""Pieces of help text."""


def examples(*commands: str) -> str:
    """A command's epilog. The backspace stops click from rewrapping the lines."""
    return "\n  ".join(["\b\nExamples:", *commands])
