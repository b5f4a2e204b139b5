"""oneDNN's primitives, for float32. Images stay channels-last from the first convolution on."""

import warnings

from cpu_links.onednn import library
from hetu_bn.backends.onednn import batch_norm, convolution, elementwise, matmul, pooling
from hetu_bn.backends.onednn.common import BACKEND
from hetu_bn.core.errors import BackendWarning

__all__ = ["BACKEND", "batch_norm", "convolution", "elementwise", "matmul", "pooling"]

if not library.uses_openmp():  # or raises the ImportError that says how to install oneDNN
    warnings.warn(
        f"The oneDNN at {library.location()} is not built on OpenMP, so it ignores num_threads "
        f"and runs slowly beside the other kernels. For one that is, {library.INSTALL}",
        BackendWarning,
        stacklevel=1,
    )
