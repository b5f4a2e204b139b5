"""A stand-in for CuPy's binding of cuBLAS, written from cuBLAS's contract."""

import ctypes

import ml_dtypes
import numpy as np

TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}


def as_tf32(array):
    """float32, rounded to the nearest number with 10 bits of fraction."""
    bits = (array.view(np.uint32) + 0x1000) & 0xFFFFE000
    return np.where(np.isfinite(array), bits.view(np.float32), array)


def _matrices(address, kind, leading, step, count, rows, columns, transposed=False):
    """Stored by columns. Transposed, they are stored as `columns` by `rows`."""
    if transposed:
        return _matrices(address, kind, leading, step, count, columns, rows).swapaxes(1, 2)
    dtype = np.dtype(TYPES[kind])
    assert rows <= leading < 2**31 and step >= 0 and address % dtype.itemsize == 0
    size = (count - 1) * step + (columns - 1) * leading + rows
    memory = (ctypes.c_char * (size * dtype.itemsize)).from_address(address)
    strides = [distance * dtype.itemsize for distance in (step, 1, leading)]
    return np.ndarray((count, rows, columns), dtype, memory, 0, strides)


class Library:
    CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_GEMM_DEFAULT = 0, 1, -1
    CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F, CUBLAS_COMPUTE_32F_FAST_TF32 = 68, 70, 77

    def __init__(self, computes=True):
        self.computes, self.rounds_to_tf32 = computes, True
        self.products = []  # the element type and the compute type of each
        self._math_mode = 0

    def getMathMode(self, handle):
        return self._math_mode

    def setMathMode(self, handle, mode):
        self._math_mode = mode

    def gemmStridedBatchedEx(self, handle, transa, transb, m, n, k, alpha, *rest):
        a, b, beta, c, (count, compute, _) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        dtype = TYPES[c[1]]
        self.products.append((np.dtype(dtype).name, compute))
        if not self.computes:
            return
        assert a[1] == b[1] == c[1] and (count == 1 or c[3] >= n * c[2])
        assert compute in {np.float32: (68, 77), np.float64: (70,)}.get(dtype, (68,))
        wide = np.float64 if dtype == np.float64 else np.float32
        alpha, beta = (np.ctypeslib.as_ctypes_type(wide).from_address(p) for p in (alpha, beta))
        out = _matrices(*c, count, m, n)
        operands = [_matrices(*a, count, m, k, transa), _matrices(*b, count, k, n, transb)]
        assert not any(np.may_share_memory(out, x) for x in operands)
        operands = [x.astype(wide) for x in operands]
        if compute == self.CUBLAS_COMPUTE_32F_FAST_TF32 and self.rounds_to_tf32:
            operands = [as_tf32(x) for x in operands]
        product = alpha.value * np.matmul(*operands)
        if (
            not self._math_mode & 16
        ):  # it may split the sum, and keep each part in the result's type
            parts = (operands[0][..., i::2] @ operands[1][:, i::2] for i in range(2))
            product = alpha.value * sum(part.astype(dtype) for part in parts).astype(wide)
        out[...] = product + beta.value * out.astype(wide) if beta.value else product
