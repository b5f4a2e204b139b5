"""Checks for graphs, ops and back ends. See docs/testing.md."""

from hetu_bn.testing.backends import compare_backends
from hetu_bn.testing.conformance import case_names, check_backend, conformance_tests
from hetu_bn.testing.gradients import check_gradients

__all__ = [
    "case_names",
    "check_backend",
    "check_gradients",
    "compare_backends",
    "conformance_tests",
]
