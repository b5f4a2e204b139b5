"""oneDNN's primitives, for float32. Images stay channels-last from the first convolution on."""

from cpu_links.onednn import library
from hetu_bn.backends.onednn import batch_norm, convolution, elementwise, matmul, pooling
from hetu_bn.backends.onednn.common import BACKEND

__all__ = ["BACKEND", "batch_norm", "convolution", "elementwise", "matmul", "pooling"]

library.load()
