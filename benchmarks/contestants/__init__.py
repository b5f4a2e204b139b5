"""One module per library. Its `make(work, variant, threads)` gives a step, or None if it sits out.

A step takes NumPy arrays in and returns NumPy arrays, as a user's script would.
"""
