"""Talks to the job's other ranks through mpi4py, and ends them all when one fails."""

import atexit
import contextlib
import functools
import hashlib
import importlib.util
import itertools
import os
import signal
import socket
import stat
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from hetu_bn.core.dtypes import Array
from hetu_bn.core.errors import DistributedError
from hetu_bn.core.first_use import MadeOnce

_INSTALL = (
    "`pip install mpi4py` brings it; add `pip install mpich` (or conda-forge's mpich) "
    "where the machine has no MPI of its own"
)
_EXIT = ("exit, having reached the end of its script or sys.exit",)
_LARGEST_MESSAGE = 2**30  # counts are C ints before MPI 4
_FLUSH_SECONDS = 10  # a launcher that has stopped reading must not keep the job from ending
_yield_core = getattr(os, "sched_yield", lambda: None)


class World:
    """All ranks of the job. It implements the `Peers` protocol for NumPy arrays."""

    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._comm = mpi.COMM_WORLD.Dup()  # the script may use COMM_WORLD for messages of its own
        self.rank: int = self._comm.Get_rank()
        self.size: int = self._comm.Get_size()
        self._machine = self._comm.Split_type(mpi.COMM_TYPE_SHARED)
        self.local_rank: int = self._machine.Get_rank()
        self.host = socket.gethostname()
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        # This rank, and those that the launcher did not bind to other cores.
        self.sharing_cores = sum(bool(cores & other) for other in self._machine.allgather(cores))
        # Whether the others count on this rank to finish the run that it is in.
        self.in_run = False
        self._pending: list[Any] = []
        self._pid = os.getpid()

    def sum(self, array: Array) -> None:
        """Replaces the array by its sum over all ranks."""
        self._wait(self._start_sum(array))

    def start_sum(self, array: Array) -> None:
        """Starts `sum`. Call `finish` before using the array."""
        self._pending += self._start_sum(array)
        self._mpi.Request.Testall(self._pending)  # most libraries move data only inside a call

    def finish(self) -> None:
        """Waits for every sum that was started."""
        self._wait(self._pending)
        self._pending.clear()

    def gather(self, array: Array) -> Array:
        """Every rank's array, stacked on a new first axis."""
        own, everyone = (
            np.ascontiguousarray(array),
            np.empty((self.size, *array.shape), array.dtype),
        )
        self._wait([self._comm.Iallgather(own, everyone)])
        return everyone

    def broadcast(self, array: Array) -> None:
        """Overwrites a contiguous array with rank 0's."""
        for part in _messages(array.reshape(-1).view(np.uint8)):
            self._wait([self._comm.Ibcast(part)])

    def broadcast_object(self, value: object) -> Any:
        """Returns rank 0's `value` on all ranks."""
        return self._comm.bcast(value)

    def gather_objects(self, value: object) -> list[Any]:
        """Returns every rank's `value`, in the order of the ranks."""
        return list(self._comm.allgather(value))

    def agree(self, agenda: Sequence[str], patient: bool = False) -> None:
        """Waits for all ranks, and raises on all of them unless they pass the same `agenda`.

        `agenda` says in words what this rank is about to do. Everything that needs the other ranks
        starts with this call, and so does exiting. Ranks that have gone different ways thus get an
        error here, and do not hang in collectives that never match. `patient` sleeps while waiting.
        """
        digest = _digest(tuple(agenda))
        extremes = np.array([digest, -digest], np.int64)
        request = self._comm.Iallreduce(self._mpi.IN_PLACE, extremes, self._mpi.MAX)
        self._wait([request], functools.partial(time.sleep, 0.005) if patient else _yield_core)
        if extremes[0] != -extremes[1]:
            raise DistributedError(_first_difference(self.gather_objects(tuple(agenda))))

    def begin_run(self, agenda: Sequence[str]) -> None:
        """Calls `agree` for a run's collectives. From here on, an error in it ends the job."""
        # A run can start over inside the executor, which is sound only if it does on all ranks.
        self.agree(("repeat its run", *agenda) if self.in_run else agenda)
        self.in_run = True

    def abort(self, error: BaseException) -> NoReturn:
        """Prints the error, and ends all ranks."""
        text = "".join(traceback.format_exception(error))
        sys.stderr.write(f"Rank {self.rank} of {self.size}, on {self.host}, ends the job:\n{text}")
        _flush()
        self._mpi.COMM_WORLD.Abort(1)
        raise SystemExit(1)  # some libraries return from Abort before the launcher has acted

    def _start_sum(self, array: Array) -> list[Any]:
        parts = _messages(array.reshape(-1))
        return [self._comm.Iallreduce(self._mpi.IN_PLACE, part) for part in parts]

    def _wait(self, requests: list[Any], pause: Callable[[], object] = _yield_core) -> None:
        # MPI's own wait would spin on a core that a late rank may need, and be deaf to Ctrl-C.
        while not self._mpi.Request.Testall(requests):
            pause()

    def _guard(self) -> None:
        previous = sys.excepthook

        def hook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
            if os.getpid() == self._pid and not self._mpi.Is_finalized():
                self.abort(error)
            previous(kind, error, trace)

        sys.excepthook = hook
        atexit.register(self._leave)

    def _leave(self) -> None:
        """Tells each rank that still needs this one that it has gone."""
        _flush()
        while os.getpid() == self._pid and not self._mpi.Is_finalized():
            try:
                return self.agree(_EXIT, patient=True)
            except DistributedError:
                continue


@MadeOnce
def world() -> World:
    """Returns the job's ranks. The first call initializes MPI."""
    try:
        mpi = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:  # the latter: mpi4py found no MPI library
        raise DistributedError(f"data-parallel runs need MPI: {_INSTALL} ({error})") from error
    joined = World(mpi)
    if joined.size > 1:
        joined._guard()
    elif _mpiexec_ranks() > 1:
        raise DistributedError(
            f"mpiexec started {_mpiexec_ranks()} ranks, but MPI sees this one alone: use the "
            f"mpiexec of the library that mpi4py loaded, {mpi.get_vendor()[0]}"
            + (", or the `srun --mpi=` that suits it" if _count("SLURM_STEP_NUM_TASKS") else "")
        )
    elif not _mpiexec_ranks() and (tasks := _count("SLURM_STEP_NUM_TASKS")) > 1:
        # An mpiexec has the last word: it may use a Slurm step just to reach its hosts.
        raise DistributedError(
            f"srun started {tasks} tasks, but MPI sees this one alone: use `srun --mpi=pmix` or "
            f"`srun --mpi=pmi2`, whichever suits the library that mpi4py loaded, "
            f"{mpi.get_vendor()[0]} (`srun --mpi=list` shows the choices)"
        )
    return joined


def guard_start_up() -> None:
    """Makes an uncaught exception end the job even before MPI is initialized.

    MPICH's launcher overlooks a rank that exits so early, unless a signal kills it.
    """
    if _mpiexec_ranks() < 2 or importlib.util.find_spec("mpi4py") is None:
        return
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        previous(kind, error, trace)
        _flush()
        os.kill(os.getpid(), signal.SIGKILL)

    sys.excepthook = hook


def _count(variable: str) -> int:
    """The number in an environment variable, or 0."""
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _mpiexec_ranks() -> int:
    return _count("PMI_SIZE") or _count("OMPI_COMM_WORLD_SIZE")


def _flush() -> None:
    """Returns once the launcher has read this rank's output: on an abort, it drops the rest."""
    for stream in (sys.stdout, sys.stderr):
        if stream is not None and not stream.closed:
            stream.flush()
    deadline = time.monotonic() + _FLUSH_SECONDS
    while (_has_unread(1) or _has_unread(2)) and time.monotonic() < deadline:
        time.sleep(0.001)


def _has_unread(descriptor: int) -> bool:
    """Whether the descriptor is a pipe that holds bytes."""
    with contextlib.suppress(ImportError, OSError):  # not POSIX; closed
        import fcntl
        import termios

        if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
            return any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
    return False


def _messages(flat: Array) -> list[Array]:
    return [flat[i : i + _LARGEST_MESSAGE] for i in range(0, flat.size, _LARGEST_MESSAGE)]


@functools.lru_cache(maxsize=64)
def _digest(agenda: tuple[str, ...]) -> int:
    return int.from_bytes(hashlib.sha256(repr(agenda).encode()).digest()[:7])


def _first_difference(agendas: Sequence[Sequence[str]]) -> str:
    other = next(rank for rank, agenda in enumerate(agendas) if agenda != agendas[0])
    pairs = itertools.zip_longest(agendas[0], agendas[other], fillvalue="do nothing more")
    first, second = next(pair for pair in pairs if pair[0] != pair[1])
    return (
        "all ranks must build the same graph and make the same runs, but\n"
        f"  rank 0 is about to {first}\n  rank {other} is about to {second}"
    )
