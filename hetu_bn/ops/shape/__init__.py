"""Ops that move elements: reshapes, slices, padding, lookups and scatters."""
