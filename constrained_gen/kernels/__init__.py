"""Fused kernels: make other libraries' patches safe, or patch in ours."""
