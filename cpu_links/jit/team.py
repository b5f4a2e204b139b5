"""Runs a compiled function on a team of threads.

Going straight to OpenMP gives barriers, a launch that runs no Python code, and one pool whatever
else is installed. The function's argument is a record that starts with OpenMP's entry points.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from cpu_links import openmp
from cpu_links.calls import Array, Call
from cpu_links.jit.emitter import Emitter, integer
from hetu_bn.kernels.ir import Expr, Operand

_ENTRY_POINTS = ("omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier")
HEADER_WORDS = len(_ENTRY_POINTS)
# Below this many elements for each thread, waking another costs more than it saves.
_GRAIN = 16384
_APART = 16  # words between what different threads write: cache lines are fetched in pairs


def team_size(elements: int, threads: int) -> int:
    return max(1, min(threads, elements // _GRAIN))


def is_even(count: int, threads: int) -> bool:
    """Whether so many items keep all threads about equally busy."""
    return -(-count // threads) * threads <= 1.15 * count


def share(count: Expr, part: Expr, parts: Operand) -> tuple[Expr, Expr]:
    """The range of one of several even parts."""
    return count * part // parts, count * (part + 1) // parts


class Team:
    """Inside a function: this thread's number, and how many there are."""

    def __init__(self, code: Emitter) -> None:
        self._code = code
        number, size, self._barrier = (code.load(code.argument + 8 * i) for i in range(3))
        with code.loop(0, self._barrier.ne(0).astype("int64"), 1, [integer(0), integer(1)]) as once:
            once.carried = [code.call(number), code.call(size)]
        self.thread, self.threads = once.carried
        self.words = code.argument + 8 * HEADER_WORDS  # the rest of the record

    def barrier(self) -> None:
        with self._code.when(self._barrier):
            self._code.call(self._barrier)


class Queue:
    """One worker's pieces of work, which go to whichever thread asks first.

    Each thread walks through all of the pieces, in the same order, and skips those of others.
    """

    def __init__(self, code: Emitter, counter: Expr) -> None:
        self._code, self._counter = code, counter
        self._seen, self._ticket = code.local(), code.local()
        code.store(self._seen, integer(0))
        code.store(self._ticket, code.increment(counter))

    @contextlib.contextmanager
    def piece(self) -> Iterator[None]:
        """Runs the block if this thread has drawn the next piece."""
        code, number = self._code, self._code.load(self._seen)
        code.store(self._seen, number + 1)
        with code.when(number.eq(code.load(self._ticket))):
            yield
            code.store(self._ticket, code.increment(self._counter))

    def leave(self) -> None:
        """Two threads each draw one ticket too many. The later one readies the next launch."""
        code = self._code
        with code.when(code.load(self._ticket) > code.load(self._seen)):
            code.store(self._counter, integer(0))


def queues(
    code: Emitter, team: Team, workers: Expr, counters: Expr
) -> Iterator[tuple[Expr, Queue]]:
    """Yields in a loop: this thread's worker and then the next one, each with its queue.

    Cores are seldom equally fast, so a thread that is done helps its neighbour. No result may
    depend on who computes it. `counters` has `counter_words` of zeros.
    """
    with code.loop(team.thread, workers, team.threads) as own, code.loop(0, 2) as turn:
        worker = code.let((own.index + turn.index) % workers)
        queue = Queue(code, code.let(counters + (worker + 1) * (8 * _APART)))
        yield worker, queue
        queue.leave()


def counter_words(workers: int) -> int:
    return (workers + 2) * _APART


def record(words: Sequence[int]) -> Array:
    """The function's argument. Word i of `words` is at HEADER_WORDS + i."""
    return np.array([0] * HEADER_WORDS + list(words), np.int64)


def launch(function: int, argument: Array, threads: int) -> Call:
    pointer = argument.ctypes.data_as(ctypes.c_void_p)  # keeps the record alive
    library = openmp.runtime()
    if threads == 1 or library is None:
        return functools.partial(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function), pointer)
    for index, name in enumerate(_ENTRY_POINTS):
        argument[index] = ctypes.cast(library[name], ctypes.c_void_p).value
    return functools.partial(library.GOMP_parallel, ctypes.c_void_p(function), pointer, threads, 0)
