"""Kernels compiled by Numba's LLVM, and launched on the OpenMP pool that oneDNN uses."""

try:
    import numba as numba
except ImportError as error:
    message = f"Numba could not be loaded ({error}); install it with `pip install numba`"
    raise ImportError(message) from error
