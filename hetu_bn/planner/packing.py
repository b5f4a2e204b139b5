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


# Ways to order the blocks of the fullest step. Those that die first should lie at the top, but so
# should those that are born last. No order gives both in every plan, so each is tried.
_ORDERS: tuple[Callable[[Block], tuple[int, ...]], ...] = (
    lambda block: (-block.last, block.first),
    lambda block: (block.first, -block.last),
    lambda block: (block.first - block.last,),
)


def pack(blocks: Sequence[Block]) -> tuple[int, dict[Block, int]]:
    """The bytes that the blocks span, and the offset of each.

    Gaps cost most at the fullest step, so its blocks are stacked first. Every other block is wholly
    after that step or wholly before it, and is fitted in by a sweep from there in its direction.
    """
    changes = np.zeros(max((block.last for block in blocks), default=0) + 2)
    for block in blocks:
        changes[block.first] += block.nbytes
        changes[block.last + 1] -= block.nbytes
    in_use = changes.cumsum()
    peak = int(in_use.argmax())
    fullest = [block for block in blocks if block.first <= peak <= block.last]
    after, before = [b for b in blocks if b.first > peak], [b for b in blocks if b.last < peak]
    layouts = []
    for order in _ORDERS:
        stack, offsets = sorted(fullest, key=order), dict[Block, int]()
        size = max(
            _sweep(stack, after, lambda block: (block.first, block.last), offsets),
            _sweep(stack, before, lambda block: (-block.last, -block.first), offsets),
        )
        layouts.append((size, offsets))
        if size <= 1.01 * in_use[peak]:  # another try would only slow planning down
            break
    return min(layouts, key=lambda layout: layout[0])


def _sweep(
    stack: Sequence[Block],
    others: Sequence[Block],
    span: Callable[[Block], tuple[int, int]],
    offsets: dict[Block, int],
) -> int:
    """Adds to `offsets`. `span` gives a block's start and end, as time runs in this sweep."""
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
