"""Batch norm: its nodes, running statistics, NumPy reference and decomposition."""
