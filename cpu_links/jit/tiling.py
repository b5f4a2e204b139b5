"""How a loop nest is cut into blocks and shared among threads.

A block is a few rows under one vector of coefficients; few, so that memory is read nearly in order.
- Planes: a block has one channel, and the lanes run along its `inner` positions.
- Columns, where `inner` is short: each lane of a block is a column, with its own channel.
Saved values and running reductions have a slot in the scratch for each channel or column.
"""

import math
from typing import NamedTuple

from cpu_links.jit.team import is_even, team_size
from hetu_bn.kernels import ir
from hetu_bn.kernels.loops import Loop, Nest
from hetu_bn.kernels.program import Program

LINE = 16  # float32 values in a cache line
_PAGE = 4096
# Free bytes before each part's running reductions. A core prefetches past what it reads, and
# would keep taking those lines from the core that adds to them.
GAP = 2048
# A chunk of channels is small enough to be in cache for its second pass, if its runs stay long.
_CHUNK_BYTES, _RUN_BYTES = 1 << 21, 1 << 16
_MOST_SLOTS = 4096
# A thread's share has several parts, so that its neighbour can take some. But each part has a cost:
# a fixed one, and the joining of its reductions.
_MOST_PIECES, _PART_ELEMENTS, _PART_ROWS = 8, 1 << 16, 512


class Tiling(NamedTuple):
    chunks: int  # ranges of channels in each batch, which go through every stage in one go
    # If both are 1, each thread has chunks of its own. If not, the threads share every chunk.
    row_parts: int
    inner_parts: int
    reduce_rows: int  # in a block
    apply_rows: int  # in a block of the last pass
    copies: int  # how often the channels repeat in a row of columns
    spread: int  # neighbouring columns with the same channel
    slots: int
    scratch_bytes: int  # for one chunk
    cache_level: int  # the first with room for the next block of columns, beside those in use

    @property
    def parts(self) -> int:
        return self.row_parts * self.inner_parts


def as_columns(program: Program, nest: Nest) -> Loop | None:
    """The channels and `inner` as one loop, if every operand allows it."""
    if not nest.planes:
        return nest.channels
    if nest.channels.size == 1 or nest.row_count == 1:
        return None
    return nest.channels.joined(nest.inner, program.element_operands)


def threads_for(program: Program, elements: int, threads: int) -> int:
    costly = sum(node.op in ir.TRANSCENDENTAL for node in program.nodes if node.level)
    return team_size(elements * (1 + 3 * costly), threads)


def tile(program: Program, nest: Nest, columns: Loop | None, threads: int) -> Tiling:
    threads, operands = threads_for(program, nest.size, threads), program.element_operands
    itemsize = max((ir.size_of(program.types[i]) for i in operands), default=4)
    batch, rows, channels = nest.batch_size, nest.row_count, nest.channels.size
    copies, spread, row_parts, inner_parts, level = 1, 1, 1, 1, 1
    if columns is None:
        plane = nest.inner.size * itemsize
        reduce_rows = apply_rows = max(1, min(4, _PAGE // 2 // plane), _PAGE // (channels * plane))
        chunk = max(
            math.ceil(_RUN_BYTES / plane), _CHUNK_BYTES // (rows * plane) if rows > 1 else 1
        )
        if not is_even(batch * channels, threads):
            by_row = is_even(rows, threads) or nest.inner.size < 64 * threads
            row_parts, inner_parts = (threads, 1) if by_row else (1, threads)
    else:
        # A short row is joined with the next ones until it fills whole vectors.
        if columns.size < 8 * LINE and nest.rows.joined(columns, operands):
            copies = math.gcd(nest.rows.size, LINE // math.gcd(columns.size, LINE))
        row_bytes, spread = copies * columns.size * itemsize, nest.inner.size
        reduce_rows = max(8, 2 * _PAGE // row_bytes)
        level = 1 if reduce_rows * row_bytes <= 2 * _PAGE else 2
        # Rows whole pages apart share a cache set, where loads and stores hold each other up.
        apply_rows, chunk = reduce_rows // 2 if row_bytes % _PAGE else 2, channels
        if not is_even(batch, threads) and rows >= 8 * threads * copies:
            row_parts = threads
    chunks = math.ceil(channels / min(chunk, _MOST_SLOTS // spread))
    each = rows * nest.inner.size // threads  # of a channel's elements
    pieces = min(_MOST_PIECES, each * channels // chunks // _PART_ELEMENTS)
    if program.reductions:
        pieces = min(pieces, each // (_PART_ROWS * copies * spread))
    if row_parts > 1:
        row_parts *= max(1, min(pieces, rows // copies // threads))
    elif inner_parts > 1:
        inner_parts *= max(1, pieces)
    parts = row_parts * inner_parts
    if parts == 1 and not is_even(batch * chunks, threads):
        chunks = min(math.ceil(chunks / threads) * threads, channels)
    copies = copies if chunks == 1 else 1
    # An odd number of cache lines keeps the rows of slots out of each other's cache sets.
    slots = 8 * (math.ceil(math.ceil(channels / chunks) * copies * spread / 8) | 1)
    scratch_bytes = 8 * slots * (len(program.saved) + len(program.reductions) * parts)
    if parts > 1 and program.reductions:
        scratch_bytes += GAP * parts
    shares = chunks, row_parts, inner_parts
    return Tiling(*shares, reduce_rows, apply_rows, copies, spread, slots, scratch_bytes, level)


def streamed_rows(tiling: Tiling, row_bytes: int) -> int:
    """`apply_rows` past the cache, where rows whole pages apart can take four times as long."""
    return min(tiling.apply_rows, _PAGE // math.gcd(row_bytes, _PAGE))
