"""Our own compiled CPU kernels. Importing a module registers its rules."""

from hetu_bn.backends.numba import batch_norm, losses, optimizer
from hetu_bn.backends.numba.common import BACKEND

__all__ = ["BACKEND", "batch_norm", "losses", "optimizer"]
