"""CPU kernels that need no graph: the oneDNN binding, and generated kernels."""

from cpu_links.standalone import batch_norm, batch_norm_gradient, batch_norm_inference

__all__ = ["batch_norm", "batch_norm_gradient", "batch_norm_inference"]
