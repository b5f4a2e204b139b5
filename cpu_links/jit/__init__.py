"""Kernels compiled by llvmlite, which is Numba's LLVM, and the team of threads that runs them."""

try:
    import llvmlite.binding  # noqa: F401
except (ImportError, OSError) as error:
    message = f"LLVM could not be loaded ({error}); install it with `pip install llvmlite`"
    raise ImportError(message) from error
