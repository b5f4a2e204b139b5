"""Batch norm kernels for any rank, layout and float type. Sums and gradients are in float64."""
