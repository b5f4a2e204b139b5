"""Kernels compiled by Numba's LLVM, and the team of threads that runs them."""

try:
    import numba as numba
except ImportError as error:
    message = f"Numba could not be loaded ({error}); install it with `pip install numba`"
    raise ImportError(message) from error
