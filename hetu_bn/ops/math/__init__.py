"""Arithmetic, elementary functions, reductions and matrix products."""
