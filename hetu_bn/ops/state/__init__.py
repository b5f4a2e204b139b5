"""Ops with effects beyond their result: on variables, on random streams, or on other ranks."""
