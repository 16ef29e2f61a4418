"""The exact Hessian (Bishop 5.4.5) of any graph."""

from hesscli.engine.exact.matrix import exact_hessian

__all__ = ["exact_hessian"]
