"""Lays blocks of memory out so that those in use at the same time do not overlap."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(eq=False)
class Block:
    """So many bytes, in use from the `first` step to the `last`, both included."""

    nbytes: int
    first: int
    last: int


# A block's start and end, as time runs one way or the other.
_Span = Callable[[Block], tuple[int, int]]
_DIRECTIONS: tuple[_Span, ...] = (lambda b: (b.first, b.last), lambda b: (-b.last, -b.first))


def pack(blocks: Sequence[Block]) -> tuple[int, dict[Block, int]]:
    """The bytes that the blocks span, and the offset of each.

    Gaps cost most at the fullest step, so its blocks are stacked first. Every other block is wholly
    after that step or wholly before it, and is fitted in by a sweep from there in its direction.
    """
    changes = np.zeros(max((block.last for block in blocks), default=0) + 2)
    for block in blocks:
        changes[block.first] += block.nbytes
        changes[block.last + 1] -= block.nbytes
    peak = int(changes.cumsum().argmax())
    fullest = [block for block in blocks if block.first <= peak <= block.last]
    after, before = [b for b in blocks if b.first > peak], [b for b in blocks if b.last < peak]

    def lay_out(favoured: _Span) -> tuple[int, dict[Block, int]]:
        # A stack can come free from its top in only one of the directions.
        stack = sorted(fullest, key=lambda block: (-favoured(block)[1], favoured(block)[0]))
        offsets: dict[Block, int] = {}
        sweeps = zip((after, before), _DIRECTIONS, strict=True)
        return max(_sweep(stack, others, span, offsets) for others, span in sweeps), offsets

    return min(map(lay_out, _DIRECTIONS), key=lambda layout: layout[0])


def _sweep(
    stack: Sequence[Block], others: Sequence[Block], span: _Span, offsets: dict[Block, int]
) -> int:
    arena = _Arena()
    offsets.update((block, arena.take(block.nbytes)) for block in stack)
    starts = [(span(block)[0], False, block) for block in others]
    ends = [(span(block)[1], True, block) for block in (*stack, *others)]
    # Within a step, nothing is freed until all is placed, the largest first.
    for _, is_end, block in sorted(starts + ends, key=lambda e: (e[0], e[1], -e[2].nbytes)):
        if is_end:
            arena.give(offsets[block], block.nbytes)
        else:
            offsets[block] = arena.take(block.nbytes)
    return arena.size


class _Arena:
    """Best fit over the free gaps, which merge with their neighbours."""

    def __init__(self) -> None:
        self.size = 0
        self._by_size: list[tuple[int, int]] = []
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, nbytes: int) -> int:
        if not nbytes:
            return 0
        index = bisect.bisect_left(self._by_size, (nbytes, 0))
        if index < len(self._by_size):
            start = self._by_size[index][1]
            end = self._claim(start)
            self.give(start + nbytes, end - start - nbytes)
            return start
        start = self._start_of.get(self.size, self.size)
        if start != self.size:
            self._claim(start)
        self.size = start + nbytes
        return start

    def give(self, start: int, nbytes: int) -> None:
        if not nbytes:
            return
        end = start + nbytes
        if end in self._end_of:
            end = self._claim(end)
        if start in self._start_of:
            start = self._start_of[start]
            self._claim(start)
        self._end_of[start], self._start_of[end] = end, start
        bisect.insort(self._by_size, (end - start, start))

    def _claim(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end]
        del self._by_size[bisect.bisect_left(self._by_size, (end - start, start))]
        return end
