"""Bindings for cuDNN, and CUDA C kernels launched through CuPy."""
