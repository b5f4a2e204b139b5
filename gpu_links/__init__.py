"""GPU kernels that need no graph: the cuDNN binding, and CUDA C launched through CuPy."""

from gpu_links.standalone import (
    CuDNN_Batch_Normalization,
    CuDNN_Batch_Normalization_gradient,
    CuDNN_Batch_Normalization_inference,
)

__all__ = [
    "CuDNN_Batch_Normalization",
    "CuDNN_Batch_Normalization_gradient",
    "CuDNN_Batch_Normalization_inference",
]
