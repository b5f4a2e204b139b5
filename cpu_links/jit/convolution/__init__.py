"""The CPU's convolution kernels. `direct` and `winograd` each begin by drawing their loops."""
