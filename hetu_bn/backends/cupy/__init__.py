"""Our own CUDA kernels, and as a last resort every op's reference on CuPy arrays."""

from gpu_links import cuda
from hetu_bn.backends.cupy import batch_norm, kernels, reference
from hetu_bn.backends.cupy.common import BACKEND, REFERENCE

__all__ = ["BACKEND", "REFERENCE", "batch_norm", "kernels", "reference"]

cuda.cupy()
