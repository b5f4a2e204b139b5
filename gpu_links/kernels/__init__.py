"""Our own CUDA C kernels. Each module binds the `.cu` files of one op family."""
