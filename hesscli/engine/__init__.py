"""Derivatives of a loss over data: the passes, Hessian products, the exact matrix and differences."""
