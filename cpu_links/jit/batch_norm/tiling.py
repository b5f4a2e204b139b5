"""How a tensor, seen as (outer, channels, inner), is cut into blocks and shared among threads.

A block is some rows of one group, all under the same vector of coefficients.
- Planes: a group is one channel, and the lanes run along its `inner` positions.
- Columns, where `inner` is short: a group is LANES neighbouring columns, each with its channel.
Coefficients and sums have a slot for each channel or column.
"""

import math
from dataclasses import dataclass

from cpu_links.jit.launch import team_size
from cpu_links.jit.simd import LANES

COEFFICIENTS = 10
SUMS = 5
_CACHE_BYTES = 1 << 17  # for each tensor, what a chunk of channels may hold between its passes
_TILE_ROWS, _TILE_BYTES = 128, 1 << 13  # large, since each block loads its coefficients anew


@dataclass(frozen=True)
class Tiling:
    channels: int
    outer: int
    inner: int
    planes: bool
    rows: int
    width: int  # elements in a row
    groups: int
    length: int  # elements of a group in a row
    slots: int
    copies: int  # how often the channels repeat in a row
    spread: int  # neighbouring slots with the same channel
    tile: int  # rows in a block
    ahead: int  # how far beyond a vector to prefetch, in bytes
    chunk: int  # groups that a thread takes through every pass in one go; 0: threads split rows
    parts: int  # ranges of rows with sums of their own
    threads: int

    @property
    def scratch_bytes(self) -> int:
        return 8 * self.slots * (COEFFICIENTS + SUMS * self.parts)


def tile(outer: int, channels: int, inner: int, itemsize: int, threads: int) -> Tiling:
    threads = team_size(outer * channels * inner, threads)
    if outer * inner == 0:  # no rows, rather than rows of no width
        outer, inner = 0, 1
    elif channels == 1:  # any cut into rows will do
        size = outer * inner
        outer = math.gcd(size, 64) if threads > 1 else 1
        inner = size // outer
    planes = inner >= 2 * LANES or inner == LANES
    if planes:
        rows, width, groups, length = outer, channels * inner, channels, inner
        slots, copies, spread = channels, 1, 1
        rows_per_tile = _TILE_ROWS
        # Within a long plane, or else in the next channels of the same row.
        ahead = 4096 if inner * itemsize >= 4096 else max(inner * itemsize, 512)
        per_channel = max(1, outer * inner * itemsize)
        chunk = max(1, _CACHE_BYTES // per_channel)
        # By channel, unless that leaves some threads with much more to do than others.
        by_channel = math.ceil(channels / threads) * threads <= 1.15 * channels or rows < threads
    else:
        # A short row is joined with the next ones until it fills whole vectors.
        short = channels * inner
        copies = math.gcd(outer, LANES // math.gcd(short, LANES)) if short < 8 * LANES else 1
        rows, width, spread = outer // copies, copies * short, inner
        groups, length = math.ceil(width / LANES), LANES
        slots = groups * LANES
        long_rows = width * itemsize >= 1024
        rows_per_tile = _TILE_ROWS if long_rows else max(16, _TILE_BYTES // (width * itemsize))
        # The next groups of a long row, or else the same place in the next tile.
        ahead = 128 if long_rows else rows_per_tile * width * itemsize
        chunk, by_channel = groups, threads == 1
    return Tiling(
        *(channels, outer, inner, planes, rows, width, groups, length, slots, copies, spread),
        tile=rows_per_tile,
        ahead=ahead,
        chunk=chunk if by_channel else 0,
        parts=1 if by_channel else threads,
        threads=threads,
    )
