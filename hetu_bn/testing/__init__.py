"""Checks for graphs, ops and back ends."""

from hetu_bn.testing.gradients import check_gradients

__all__ = ["check_gradients"]
