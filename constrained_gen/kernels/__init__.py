"""Fused kernels: make other libraries' patches safe, or patch in ours."""

from constrained_gen.kernels.guarding import guard
from constrained_gen.kernels.patching import patch, unpatch

__all__ = ["guard", "patch", "unpatch"]
