"""The GPU, through CuPy. NumPy passes calls on CuPy's arrays to CuPy, so the same op rules run there."""

from importlib import import_module
from types import ModuleType
from typing import Literal

from hesscli.errors import InputError
from hesscli.spelling import option

Device = Literal["cpu", "cuda"]


def cupy() -> ModuleType:
    return import_module("cupy")


def require() -> None:
    """Refuse unless CuPy is new enough to have `mT`, and can compile a kernel and call cuBLAS."""
    try:
        (cupy().ones((2, 2)).mT @ cupy().ones((2, 2))).sum().get()
    except Exception as error:  # its compiler's errors have no narrower base
        cause = " ".join(str(error).split())[:120]
        raise InputError(
            f"{option('device', 'cuda')} needs an NVIDIA GPU and CuPy 14 or later, as from"
            f" `pip install 'cupy-cuda13x[ctk]'`: {cause}"
        ) from None


def available_bytes() -> int:
    """Return the memory that is free or already CuPy's. A framework may hold the rest."""
    return cupy().cuda.Device().mem_info[0] + cupy().get_default_memory_pool().total_bytes()
