"""Batch norm, and the norms that share its formulas."""
