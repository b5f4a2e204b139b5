"""The threads that run the kernels. Each Python thread that starts a run has a team of its own.

The helpers are Python threads that never leave the `scheduler`'s machine code, and so never need
the GIL. A run does not wait for them to start or to finish, which on a busy machine can take many
times as long as the run. OpenMP's threads serve instead where other work runs on them anyway.
"""

import ctypes
import os
import threading
import weakref

import numpy as np

from cpu_links import cores, openmp
from cpu_links.jit import scheduler

_MOST_THREADS = 1024
# How long a thread without work stays awake, in nanoseconds.
_AWAKE = {"passive": 0, "active": 10**9}.get(os.getenv("OMP_WAIT_POLICY", "").lower(), 2_000_000)
_WORD = ctypes.c_int64
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


def system_functions(on_openmp: bool = False) -> dict[str, int]:
    """The addresses of what the scheduler calls. Python's locks work without the GIL."""
    found = {"acquire": _acquire, "release": ctypes.pythonapi.PyThread_release_lock}
    if os.name == "nt":
        found["clock"] = ctypes.cdll.ucrtbase._timespec64_get
        found["yield"] = ctypes.cdll.kernel32.SwitchToThread
    else:
        found |= {"clock": ctypes.CDLL(None).timespec_get, "yield": ctypes.CDLL(None).sched_yield}
    if on_openmp and (library := openmp.runtime()) is not None:
        found["parallel"] = library.GOMP_parallel
        found |= {"number": library.omp_get_thread_num, "count": library.omp_get_num_threads}
    return {name: ctypes.cast(each, ctypes.c_void_p).value or 0 for name, each in found.items()}


class Team:
    """`run(address, row, nanoseconds, threads)` is the scheduler's, with the GIL released."""

    def __init__(self, on_openmp: bool) -> None:
        run, work = scheduler.functions()
        self.run = ctypes.CFUNCTYPE(_WORD, *[_WORD] * 4)(run)
        self._work = ctypes.CFUNCTYPE(None, _WORD, _WORD)(work)
        raw = np.zeros(
            (scheduler.FIRST_SLOT + scheduler.APART * (_MOST_THREADS + 1)) // 8, np.int64
        )
        self._words = raw[-raw.ctypes.data % scheduler.APART // 8 :]
        self.address, self.size = self._words.ctypes.data, 0
        fields = system_functions(on_openmp) | {"work": work, "awake": _AWAKE}
        self._words[: len(scheduler.TEAM)] = [fields.get(name, 0) for name in scheduler.TEAM]
        self.on_openmp = on_openmp

    def grow(self, size: int) -> None:
        while self.size < min(size, _MOST_THREADS):
            thread, lock = self.size, _new_lock()
            _acquire(lock, 1)
            slot = (scheduler.FIRST_SLOT + scheduler.APART * thread) // 8
            self._words[slot + scheduler.SLOT.index("lock")] = lock
            self._words[scheduler.TEAM.index("size")] = self.size = thread + 1
            if thread and not self.on_openmp:
                threading.Thread(
                    None, self._help, f"hetu_bn {thread}", [thread], daemon=True
                ).start()

    def _help(self, thread: int) -> None:
        self._work(self.address, thread)


class _Loan:
    """A team, which goes back to the idle ones when the borrowing thread ends."""

    def __init__(self, on_openmp: bool) -> None:
        try:
            self.team = _idle[on_openmp].pop()
        except IndexError:
            self.team = Team(on_openmp or openmp.binds_threads())
        weakref.finalize(self, _idle[on_openmp].append, self.team).atexit = False


_idle: dict[bool, list[Team]] = {False: [], True: []}
_local = threading.local()


def current(size: int) -> Team:
    """This thread's team, with so many members if it may have them."""
    loans, on_openmp = vars(_local), openmp.is_shared()
    name = "openmp" if on_openmp else "own"
    if name not in loans:
        loans[name] = _Loan(on_openmp)
    team: Team = loans[name].team
    if team.size < size:
        # More threads than CPUs would only push each other out. Fewer give the same results.
        team.grow(openmp.usable_threads(size if team.on_openmp else min(size, cores.logical())))
    return team


def _forget_teams() -> None:
    """A forked child has none of their threads."""
    vars(_local).clear()
    for teams in _idle.values():
        teams.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_teams)
