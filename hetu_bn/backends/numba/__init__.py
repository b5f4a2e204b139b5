"""Generated CPU kernels. Importing a module registers its rules."""

from hetu_bn.backends.numba import argmax, convolution, labels, take
from hetu_bn.backends.numba.common import BACKEND

__all__ = ["BACKEND", "argmax", "convolution", "labels", "take"]
