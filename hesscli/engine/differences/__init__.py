"""Finite differences of the loss (Bishop 5.90) and of the gradient (5.91). They use no second-order rule."""
