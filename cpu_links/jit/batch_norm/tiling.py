"""How a tensor, seen as (outer, channels, inner), is cut into blocks and shared among threads.

A block is a few rows under one vector of coefficients; few, so that memory is read nearly in order.
- Planes: a block has one channel, and the lanes run along its `inner` positions.
- Columns, where `inner` is short: each lane of a block is a column, with its own channel.
Coefficients and sums have a slot for each channel or column.
"""

import math
from dataclasses import dataclass

from cpu_links.jit.launch import team_size

COEFFICIENTS = 10
SUMS = 5
LINE = 16  # float32 values in a cache line
_PAGE = 4096
# A chunk of channels is small enough to be in cache for its second pass, if its runs stay long.
_CHUNK_BYTES, _RUN_BYTES = 1 << 21, 1 << 16


@dataclass(frozen=True)
class Tiling:
    channels: int
    outer: int
    inner: int
    planes: bool
    rows: int
    width: int  # elements in a row
    slots: int
    copies: int  # how often the channels repeat in a row
    spread: int  # neighbouring slots with the same channel
    reduce_rows: int  # in a block
    apply_rows: int
    chunk: int  # channels that a thread takes through every pass in one go; 0: threads split rows
    parts: int  # ranges of rows with sums of their own
    threads: int

    @property
    def scratch_bytes(self) -> int:
        return 8 * self.slots * (COEFFICIENTS + SUMS * self.parts)

    def streamed_rows(self, itemsize: int) -> int:
        """`apply_rows` past the cache, where rows whole pages apart can take four times as long."""
        return min(self.apply_rows, _PAGE // math.gcd(self.width * itemsize, _PAGE))

    def input_cache(self, itemsize: int) -> int:
        """The cache level with room for the next block of rows, beside those in use."""
        return 1 if self.planes or self.reduce_rows * self.width * itemsize <= 2 * _PAGE else 2


def tile(outer: int, channels: int, inner: int, itemsize: int, threads: int) -> Tiling:
    threads = team_size(outer * channels * inner, threads)
    if outer * inner == 0:  # no rows, rather than rows of no width
        outer, inner = 0, 1
    elif channels == 1:  # any cut into rows will do
        size = outer * inner
        outer = math.gcd(size, 64) if threads > 1 else 1
        inner = size // outer
    planes = inner >= LINE
    if planes:
        rows, width, used, copies, spread = outer, channels * inner, channels, 1, 1
        plane = inner * itemsize
        reduce_rows = apply_rows = max(1, min(4, _PAGE // 2 // plane), _PAGE // (channels * plane))
        chunk = max(math.ceil(_RUN_BYTES / plane), _CHUNK_BYTES // (outer * plane))
        # By channel, unless that leaves some threads with much more to do than others.
        by_channel = math.ceil(channels / threads) * threads <= 1.15 * channels or rows < threads
    else:
        # A short row is joined with the next ones until it fills whole vectors.
        short = channels * inner
        copies = math.gcd(outer, LINE // math.gcd(short, LINE)) if short < 8 * LINE else 1
        rows, width, spread = outer // copies, copies * short, inner
        reduce_rows = max(8, 2 * _PAGE // (width * itemsize))
        # Rows whole pages apart share a cache set, where loads and stores hold each other up.
        apply_rows = reduce_rows // 2 if width * itemsize % _PAGE else 2
        used, chunk, by_channel = width, channels, threads == 1
    # An odd number of cache lines keeps the rows of slots out of each other's cache sets.
    slots = 8 * (math.ceil(used / 8) | 1)
    return Tiling(
        *(channels, outer, inner, planes, rows, width, slots, copies, spread),
        reduce_rows=reduce_rows,
        apply_rows=apply_rows,
        chunk=chunk if by_channel else 0,
        parts=1 if by_channel else threads,
        threads=threads,
    )
