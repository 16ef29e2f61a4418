"""The errors that are the input's fault. Any other exception is a fault of ours."""


class InputError(ValueError):
    """Wrong usage or unusable input (exit status 2). The message is one line that names the cause."""


class UnsupportedError(InputError):
    """The input is sound, but holds something whose numbers we cannot reproduce."""


class LimitError(InputError):
    """The input is past a stated limit, or the result would not fit in memory."""
