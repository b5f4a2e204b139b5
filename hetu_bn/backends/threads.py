"""The CPU back ends' thread count."""

import functools
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from types import ModuleType

from hetu_bn.backends.steps import Step


@functools.cache
def _openmp() -> ModuleType:
    from cpu_links import openmp

    return openmp


def usable_threads(wanted: int | None) -> int:
    """How many of the `wanted` threads a kernel can count on; None asks for the default."""
    return int(_openmp().usable_threads(wanted))


def sharing_openmp(count: int) -> AbstractContextManager[None]:
    """Inside this, oneDNN and our own kernels take turns on exactly `count` of OpenMP's threads."""
    context: AbstractContextManager[None] = _openmp().sharing(count)
    return context


def uses_openmp(steps: Iterable[Step]) -> bool:
    return any(step.backend == "onednn" for step in steps)


if hasattr(os, "register_at_fork"):
    # Another library may have started the pool before any executor loaded cpu_links.
    os.register_at_fork(after_in_child=lambda: _openmp().note_fork())
