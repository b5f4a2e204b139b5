"""Matrix products, through CuPy's binding of cuBLAS.

CuPy's own `matmul` widens batches of half-precision matrices, and never uses TF32 for a batch.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu_links import cuda
from gpu_links.cuda import Call

_TYPES = {
    "float16": "CUDA_R_16F",
    "bfloat16": "CUDA_R_16BF",
    "float32": "CUDA_R_32F",
    "float64": "CUDA_R_64F",
}
# CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION. Without it, cuBLAS may split a long sum and add
# up the parts in the result's type.
_FULL_PRECISION_SUMS = 16


class Matrices(NamedTuple):
    """How a stack of matrices lies in memory. Distances are in elements."""

    by_rows: bool  # whether the elements of a row are neighbours; else those of a column are
    leading: int  # from one such row or column to the next
    step: int  # from one matrix to the next


def matrices(shape: Sequence[int], strides: Sequence[int], batch: Sequence[int]) -> Matrices | None:
    """An array without gaps, broadcast to `batch` matrices. None if cuBLAS cannot walk it."""
    own = [step * (size > 1) for size, step in zip(shape[:-2], strides[:-2], strict=True)]
    steps = [0] * (len(batch) - len(own)) + own
    long = [axis for axis, size in enumerate(batch) if size > 1]
    step = steps[long[-1]] if long else 0
    if any(steps[axis] != step * math.prod(batch[axis + 1 :]) for axis in long):
        return None
    (rows, columns), (down, across) = shape[-2:], strides[-2:]
    if across == 1 or columns == 1:
        return Matrices(True, down if rows > 1 else columns, step)
    return Matrices(False, across, step) if down == 1 or rows == 1 else None


def product(a: Any, b: Any, out: Any, adds: bool, allow_tf32: bool) -> Call:
    """Binds `out = a @ b`, or `out += a @ b` if it `adds`. Half precision is summed in float32.

    The arrays have one float type and no empty axis, and sizes fit 32 bits. `matrices` must accept
    `a` and `b`, and `out` must be C-contiguous.
    """
    package, (*batch, rows, columns) = cuda.cupy().cuda, out.shape
    library, element = package.cublas, getattr(package.runtime, _TYPES[out.dtype.name])
    wide = out.dtype == np.float64
    compute = library.CUBLAS_COMPUTE_64F if wide else library.CUBLAS_COMPUTE_32F
    if allow_tf32 and out.dtype == np.float32:
        compute = library.CUBLAS_COMPUTE_32F_FAST_TF32
    alpha, beta = (np.array(value, np.float64 if wide else np.float32) for value in (1, adds))

    # cuBLAS counts by columns, and so sees each of our matrices transposed: out' = b' a'.
    modes, operands = [], []
    for array in (b, a):
        found = matrices(array.shape, [step // array.itemsize for step in array.strides], batch)
        assert found is not None
        modes.append(library.CUBLAS_OP_N if found.by_rows else library.CUBLAS_OP_T)
        operands += [cuda.address(array), element, found.leading, found.step]
    arguments = [*modes, columns, rows, a.shape[-1], alpha.ctypes.data, *operands]
    arguments += [beta.ctypes.data, cuda.address(out), element, columns, rows * columns]
    arguments += [math.prod(batch), compute, library.CUBLAS_GEMM_DEFAULT]

    def run(keep: object = (a, b, out, alpha, beta)) -> None:
        # Each thread has its own handle. CuPy's binding sets the current stream on it.
        handle = package.get_cublas_handle()
        mode = library.getMathMode(handle)  # the handle is the user's too
        library.setMathMode(handle, _FULL_PRECISION_SUMS)
        try:
            library.gemmStridedBatchedEx(handle, *arguments)
        finally:
            library.setMathMode(handle, mode)

    return run
