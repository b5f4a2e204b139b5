"""Our own CUDA C kernels: programs rendered over `sweep.cuh`, and hand-written ones."""
