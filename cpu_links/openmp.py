"""The one OpenMP pool that oneDNN and the Numba kernels share."""

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager

_NAMES = ("libgomp.so.1", "libomp.dylib", "libomp.so", "libiomp5.so")
_pool_lost = False


@functools.cache
def runtime() -> ctypes.CDLL | None:
    """The OpenMP runtime, or None where the machine has none and kernels run on one thread."""
    for name in _NAMES:
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    return None


def usable_threads(wanted: int | None = None) -> int:
    """How many threads a kernel may use; by default what OpenMP would choose."""
    library = runtime()
    if library is None or _pool_lost:
        return 1
    return wanted or int(library.omp_get_max_threads())


def set_threads(count: int) -> int:
    """Set the calling thread's team size, and return the one it had."""
    library = runtime()
    if library is None:
        return 1
    previous = int(library.omp_get_max_threads())
    if previous != count:
        library.omp_set_num_threads(count)
    return previous


@contextmanager
def one_thread() -> Iterator[None]:
    """For making oneDNN primitives that each thread of a team will run on its own."""
    previous = set_threads(1)
    try:
        yield
    finally:
        set_threads(previous)


def note_fork() -> None:
    """A forked child inherits the pool without its threads, and would wait for them for ever."""
    global _pool_lost
    for name in _NAMES:
        try:
            ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
        except OSError:
            continue
        _pool_lost = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=note_fork)
