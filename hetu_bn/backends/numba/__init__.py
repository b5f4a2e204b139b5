"""Generated CPU kernels. Importing a module registers its rules."""

from hetu_bn.backends.numba import convolution, labels, take
from hetu_bn.backends.numba.common import BACKEND

__all__ = ["BACKEND", "convolution", "labels", "take"]
