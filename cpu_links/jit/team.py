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
_COUNTERS = len(_ENTRY_POINTS)  # the word that says where in the record they are
HEADER_WORDS = _COUNTERS + 1
# Below this many elements for each thread, waking another costs more than it saves.
_GRAIN = 16384
_APART = 128  # bytes from one thread's counter to the next: cache lines are fetched in pairs


def team_size(elements: int, threads: int) -> int:
    return max(1, min(threads, elements // _GRAIN))


def is_even(count: int, threads: int) -> bool:
    """Whether so many items keep all threads about equally busy."""
    return -(-count // threads) * threads <= 1.15 * count


def share(count: Expr, part: Expr, parts: Operand) -> tuple[Expr, Expr]:
    """The range of one of several even parts."""
    return count * part // parts, count * (part + 1) // parts


class Team:
    """Inside a function: this thread's number, and how many there are.

    Cores are seldom equally fast, so there is work stealing: a thread that is done takes pieces of
    the next thread's share. Both go through that share in the same order, and an atomic counter in
    the record says how many of its pieces have been taken.
    """

    def __init__(self, code: Emitter) -> None:
        self._code = code
        self._walked = code.local(2)  # pieces of this thread's share, and of its neighbour's
        code.store(self._walked, integer(0), 2)
        number, size, self._barrier = (code.load(code.argument + 8 * i) for i in range(3))
        with code.loop(0, self._barrier.ne(0).astype("int64"), 1, [integer(0), integer(1)]) as once:
            once.carried = [code.call(number), code.call(size)]
        self.thread, self.threads = once.carried
        self.words = code.argument + 8 * HEADER_WORDS  # the rest of the record

    def barrier(self) -> None:
        with self._code.when(self._barrier):
            self._code.call(self._barrier)

    def owners(self, helps: Operand = 1) -> Iterator[Expr]:
        """Yields in a loop: this thread's number and then, if it `helps`, its neighbour's."""
        code, arguments = self._code, self._code.argument
        self._helps = code.let(integer(helps).astype("int64"))
        with code.loop(0, self._helps + 1) as turn:
            owner = code.let((self.thread + turn.index) % self.threads)
            self._counter = arguments + code.load(arguments + 8 * _COUNTERS) + owner * _APART
            self._passed = self._walked + turn.index * 8
            yield owner

    @contextlib.contextmanager
    def piece(self) -> Iterator[None]:
        """Inside the loop of `owners`: runs the block, unless the other thread has taken it.

        No result may depend on which of them does. The function must end with `finish`.
        """
        code = self._code
        with code.loop(0, self._helps, 1, [integer(1)]) as contest:
            number = code.load(self._passed)
            code.store(self._passed, number + 1)
            taken = code.atomic("max", self._counter, number + 1)
            contest.carried = [(taken <= number).astype("int64")]
        with code.when(contest.carried[0]):
            yield

    def finish(self) -> None:
        """Resets each counter for the next launch, in the later of the two threads that use it."""
        code = self._code
        for _ in self.owners():
            with (
                code.when(code.load(self._passed)),
                code.when(code.atomic("add", self._counter + 8, integer(1)) & 1),
            ):
                code.store(self._counter, integer(0))


def record(words: Sequence[int], threads: int) -> Array:
    """The function's argument. Word i of `words` is at HEADER_WORDS + i."""
    header = [0] * _COUNTERS + [8 * (HEADER_WORDS + len(words)) + _APART]
    return np.array([*header, *words, *[0] * ((threads + 1) * _APART // 8)], np.int64)


def launch(function: int, argument: Array, threads: int) -> Call:
    pointer = argument.ctypes.data_as(ctypes.c_void_p)  # keeps the record alive
    library = openmp.runtime()
    if threads == 1 or library is None:
        return functools.partial(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function), pointer)
    for index, name in enumerate(_ENTRY_POINTS):
        argument[index] = ctypes.cast(library[name], ctypes.c_void_p).value
    return functools.partial(library.GOMP_parallel, ctypes.c_void_p(function), pointer, threads, 0)
