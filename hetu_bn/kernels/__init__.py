"""Kernels, each described once. This package imports only NumPy; the link packages render it."""
