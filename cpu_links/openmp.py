"""The one OpenMP pool that oneDNN and the Numba kernels share."""

import ctypes
import functools
import math
import os
from contextlib import suppress
from pathlib import Path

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


@functools.cache
def cpu_quota(root: Path = Path("/")) -> float:
    """How many CPUs' worth of time this process's cgroups allow; infinity without a limit."""
    try:
        groups = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return math.inf
    quota = math.inf
    for line in groups:
        _, controllers, name = line.split(":", 2)
        # Version 2 lists no controllers. Version 1 has a tree for each.
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        tree, group = root / "sys/fs/cgroup" / controllers, Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                text = " ".join((tree / folder / file).read_text() for file in files)
                allowed, period = map(int, text.split())
                if allowed > 0:
                    quota = min(quota, allowed / period)
    return quota


def usable_threads(wanted: int | None = None) -> int:
    """How many of the `wanted` threads OpenMP is sure to grant, once `set_threads` has run.

    oneDNN divides the work beforehand, so a smaller team would leave some undone, or hang.
    The default is OpenMP's own, held to the CPU quota unless OMP_NUM_THREADS is set.
    """
    library = runtime()
    if library is None or _pool_lost:
        return 1
    if library.omp_in_parallel() or not library.omp_get_max_active_levels():
        return 1
    if not wanted:
        wanted = int(library.omp_get_max_threads())
        if "OMP_NUM_THREADS" not in os.environ:
            wanted = math.ceil(min(wanted, cpu_quota()))
    return min(wanted, int(library.omp_get_thread_limit()))


def set_threads(count: int) -> int:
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
