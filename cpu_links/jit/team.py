"""Runs a compiled function on a team of threads.

Going straight to OpenMP gives barriers, a launch that runs no Python code, and one pool whatever
else is installed. The function's argument is a record that starts with OpenMP's entry points.
"""

import ctypes
import functools
from collections.abc import Sequence

import numpy as np

from cpu_links import openmp
from cpu_links.calls import Array, Call
from cpu_links.jit.emitter import Emitter, integer
from hetu_bn.kernels.ir import Expr, Operand

_ENTRY_POINTS = ("omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier")
HEADER_WORDS = len(_ENTRY_POINTS)
# Below this many elements for each thread, waking another costs more than it saves.
_GRAIN = 16384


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
