"""Our own CUDA kernels, cuBLAS, and as a last resort every op's reference on CuPy arrays."""

from gpu_links import cuda
from hetu_bn.backends.cupy import kernels, labels, matmul, pooling, take
from hetu_bn.backends.cupy.common import BACKEND, REFERENCE

__all__ = ["BACKEND", "REFERENCE", "kernels", "labels", "matmul", "pooling", "take"]

cuda.cupy()
