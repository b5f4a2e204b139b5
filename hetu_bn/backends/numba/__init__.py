"""Generated CPU kernels. Importing a module registers its rules."""

from hetu_bn.backends.numba import argmax, convolution, copies, labels, matmul, pooling, take
from hetu_bn.backends.numba.common import BACKEND

__all__ = ["BACKEND", "argmax", "convolution", "copies", "labels", "matmul", "pooling", "take"]
