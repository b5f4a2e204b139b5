"""Bound kernels as data: a table of launches, which a `team` walks through in one native call."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from cpu_links.calls import Address, Array, Call, address
from cpu_links.jit import scheduler, team
from cpu_links.jit.sharing import Split
from hetu_bn.kernels.native import NativeCall, Place

# Python handles signals only in between, so a longer call pauses there at the end of a launch.
_PAUSE_NANOSECONDS = 250_000_000
_NEVER = 2**61


class Record:
    """A kernel's arguments. It keeps alive the arrays whose addresses it holds."""

    def __init__(self, words: Sequence[int]) -> None:
        self.words = np.array(words, np.int64)
        self.owners = {i: word.owner for i, word in enumerate(words) if type(word) is Address}


class Row(NamedTuple):
    """`function(record, phase, piece, pieces, thread)` for each piece; or a call into Python."""

    function: int | Call
    record: Record
    split: Split
    condition: int = 0  # if given, the row runs only while the 8 bytes at this address are not 0

    @property
    def words(self) -> tuple[int, ...]:
        workers, pieces, phase = self.split
        function = self.function if isinstance(self.function, int) else 0
        return function, self.record.words.ctypes.data, phase, pieces, workers, self.condition


class Table(NativeCall):
    def __init__(self, rows: Iterable[Row]) -> None:
        self.rows = list(rows)
        self._workers = max((row.split.workers for row in self.rows), default=1)

    @classmethod
    def launching(cls, function: int, words: Sequence[int], splits: Iterable[Split]) -> Self:
        record = Record(words)
        return cls(Row(function, record, split) for split in splits)

    @classmethod
    def calling(cls, call: Call, flag: Array) -> Self:
        """Goes back to Python for the call, unless the first 8 bytes of `flag` are 0."""
        return cls([Row(call, Record([]), Split(1, 1), address(flag))])

    @classmethod
    def joined(cls, calls: Sequence[Self]) -> Self:
        return cls(row for call in calls for row in call.rows)

    def only_if(self, flag: Array) -> Self:
        return type(self)(row._replace(condition=address(flag)) for row in self.rows)

    def detach(self, owner: object) -> list[Place]:
        places = []
        for record in {row.record for row in self.rows}:
            for position in [i for i, each in record.owners.items() if each is owner]:
                del record.owners[position]
                places.append(Place(record.words.data, position))
        return places

    @functools.cached_property
    def _span(self) -> tuple[int, int]:
        """The addresses of the first row and of the empty one that follows the last."""
        words = np.array([*(row.words for row in self.rows), [0] * len(scheduler.ROW)], np.int64)
        return address(words), address(words[-1])

    def __call__(self) -> None:
        (first, end), own = self._span, team.current(self._workers)
        at = first
        while (at := own.run(own.address, at, _PAUSE_NANOSECONDS, self._workers)) != end:
            if callable(call := self.rows[(at - first) // scheduler.ROW_BYTES].function):
                call()
                at += scheduler.ROW_BYTES

    def uninterruptible(self) -> Call:
        own = team.current(self._workers)
        return functools.partial(own.run, own.address, self._span[0], _NEVER, self._workers)
