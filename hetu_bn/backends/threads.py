"""The CPU back ends' thread count."""

import functools
import os
from types import ModuleType


@functools.cache
def _openmp() -> ModuleType:
    from cpu_links import openmp

    return openmp


def usable_threads(wanted: int | None) -> int:
    """How many of the `wanted` threads a kernel can count on; None asks for the default."""
    return int(_openmp().usable_threads(wanted))


def set_threads(count: int) -> int:
    """Use exactly `count` threads. Pass the result back to restore the caller's OpenMP settings."""
    return int(_openmp().set_threads(count))


if hasattr(os, "register_at_fork"):
    # Another library may have started the pool before any executor loaded cpu_links.
    os.register_at_fork(after_in_child=lambda: _openmp().note_fork())
