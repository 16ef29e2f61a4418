"""The verdict of `check`: whether a Hessian agrees with differences, and why not."""

from hesscli.analysis.gate.spot_check import SpotCheck, spot_check

__all__ = ["SpotCheck", "spot_check"]
