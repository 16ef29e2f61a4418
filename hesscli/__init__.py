"""Hessian diagnostics of saved neural networks."""
