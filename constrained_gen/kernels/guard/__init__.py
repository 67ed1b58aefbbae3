"""Making other libraries' fused kernels safe in any placement."""
