"""CuPy, imported on first use, and what every binding takes and gives."""

import importlib
import itertools
import operator
from collections.abc import Callable
from typing import Any

from hetu_bn.kernels.native import repeated

Call = Callable[[], object]
# What packed loads and cuDNN's tensor-core kernels ask of an address.
ALIGNMENT = 16
INSTALL = 'in a clone of hetu_bn, pip install ".[cuda13]", or ".[cuda12]" for a CUDA 12 driver'
_GPU_DLPACK_TYPES = (2, 13)  # kDLCUDA, kDLCUDAManaged


def cupy() -> Any:
    """The CuPy module, or an ImportError that says how to install it."""
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise ImportError(f"CuPy cannot be imported ({error}): {INSTALL}") from error


def current_device() -> int:
    """The number of this thread's current GPU."""
    device_id: int = cupy().cuda.runtime.getDevice()
    return device_id


def libraries_take_bfloat16() -> bool:
    """Whether the current GPU is of the Ampere generation or later, as cuDNN and cuBLAS ask."""
    return int(cupy().cuda.Device(current_device()).compute_capability) >= 80


def address(array: Any) -> int:
    """Where a CuPy array starts in device memory; 0 for None."""
    return 0 if array is None else int(array.data.ptr)


def as_device_array(value: Any) -> Any:
    """A CuPy view of any library's GPU array, and None for anything else."""
    if isinstance(value, cupy().ndarray):
        return value
    if hasattr(value, "__dlpack_device__"):
        on_gpu = value.__dlpack_device__()[0] in _GPU_DLPACK_TYPES
        return cupy().from_dlpack(value) if on_gpu else None
    return cupy().asarray(value) if hasattr(value, "__cuda_array_interface__") else None


def dense(array: Any, dtype: Any) -> Any:
    """The array as contiguous, aligned memory of this type. It is copied only if need be."""
    if array.dtype == dtype and array.flags.c_contiguous and not address(array) % ALIGNMENT:
        return array
    return array.astype(dtype, order="C")


def on_device(device_id: int, call: Call) -> Call:
    """Makes the device current for the call, and like `chain` runs no Python code for that."""
    runtime = cupy().cuda.runtime
    entered = map(runtime.setDevice, itertools.repeat(device_id))
    rounds = zip(repeated(runtime.getDevice), entered, repeated(call), strict=False)
    return map(runtime.setDevice, map(operator.itemgetter(0), rounds)).__next__
