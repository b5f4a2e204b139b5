"""How many cores this process may use. Only Linux tells of hardware threads and of quotas."""

import functools
import math
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path


def logical() -> int:
    """The CPUs within the affinity mask."""
    return len(_allowed())


def physical(root: Path = Path("/")) -> int:
    """The cores within the affinity mask. Two threads on one core would share its multipliers."""
    return len({_core_of(cpu, root) for cpu in _allowed()})


def _allowed() -> Collection[int]:
    return (
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )


@functools.cache
def _core_of(cpu: int, root: Path) -> str:
    with suppress(OSError):
        return (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    return str(cpu)


@functools.cache
def quota(root: Path = Path("/")) -> float:
    """How many CPUs' worth of time this process's cgroups allow; infinity without a limit."""
    try:
        groups = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return math.inf
    least = math.inf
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
                    least = min(least, allowed / period)
    return least
