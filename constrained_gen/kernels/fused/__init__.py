"""Our own fused kernels, and patching them into a model."""
