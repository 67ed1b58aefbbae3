"""Fused kernels: make other libraries' patches safe, or patch in ours."""

from constrained_gen.kernels.fused.patching import patch, unpatch
from constrained_gen.kernels.guard.sites import guard

__all__ = ["guard", "patch", "unpatch"]
