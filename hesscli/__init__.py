"""Hessian diagnostics of saved neural networks.

`__init__.pyi` lists the public names. Each is imported on first use, which keeps start-up short.
"""

import lazy_loader

__version__ = "0.3.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
