"""OpenMP, on whose threads oneDNN and PyTorch run, and the number of threads to use."""

import contextlib
import ctypes
import functools
import math
import os
import threading
from collections.abc import Iterator

from cpu_links import cores

_NAMES = ("libgomp.so.1", "libomp.dylib", "libomp.so", "libiomp5.so")
_pool_lost = False
_local = threading.local()


@functools.cache
def runtime() -> ctypes.CDLL | None:
    """The OpenMP runtime, or None where the machine has none."""
    for name in _NAMES:
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    return None


def usable_threads(wanted: int | None = None) -> int:
    """How many of the `wanted` threads OpenMP is sure to grant, inside `sharing`.

    oneDNN divides the work beforehand, so a smaller team would leave some undone, or hang.
    """
    library = runtime()
    if library is None:
        return wanted or _default(None)
    if _pool_lost or library.omp_in_parallel() or not library.omp_get_max_active_levels():
        return 1
    return min(wanted or _default(library), int(library.omp_get_thread_limit()))


def _default(library: ctypes.CDLL | None) -> int:
    """What OMP_NUM_THREADS asks for, or else the cores that this process may use."""
    asked = os.getenv("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked):
        return int(asked) if library is None else int(library.omp_get_max_threads())
    limit = math.inf if library is None else library.omp_get_max_threads()
    return math.ceil(min(limit, limit if binds_threads() else cores.physical(), cores.quota()))


def _set_threads(count: int) -> int:
    """Give the calling thread teams of exactly `count`. Pass the result back to undo that.

    A negative count stands for OpenMP's dynamic mode, with teams of at most `-count`.
    """
    library = runtime()
    if library is None:
        return 1
    previous = int(library.omp_get_max_threads()) * (-1 if library.omp_get_dynamic() else 1)
    if previous != count:
        library.omp_set_dynamic(count < 0)
        library.omp_set_num_threads(abs(count))
    return previous


@contextlib.contextmanager
def sharing(count: int) -> Iterator[None]:
    """For work that takes turns with oneDNN's or PyTorch's: all of it runs on `count` threads.

    OpenMP's threads spin for a while after each task, so threads of our own would fight them.
    """
    previous, was_shared = _set_threads(count), is_shared()
    try:
        _local.is_shared = runtime() is not None
        yield
    finally:
        _local.is_shared = was_shared
        if previous != count:
            _set_threads(previous)


def is_shared() -> bool:
    """Whether this thread is inside `sharing`."""
    return getattr(_local, "is_shared", False)


def binds_threads() -> bool:
    """Whether OpenMP ties this thread to one core, and with it any thread that it starts."""
    library = runtime()
    return library is not None and bool(library.omp_get_proc_bind())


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
