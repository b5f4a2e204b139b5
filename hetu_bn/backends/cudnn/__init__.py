"""cuDNN's convolution, pooling and batch norm."""

from gpu_links import cuda
from gpu_links.cudnn import library
from hetu_bn.backends.cudnn import batch_norm, convolution, pooling
from hetu_bn.backends.cudnn.common import BACKEND

__all__ = ["BACKEND", "batch_norm", "convolution", "pooling"]

cuda.cupy()
library.load()
