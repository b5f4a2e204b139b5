"""Batch norm kernels for any rank, layout and float type. All arithmetic is in float64."""
