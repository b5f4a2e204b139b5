"""How a loop nest is cut into blocks and shared among threads.

A block is a few rows under one vector of coefficients; few, so that memory is read nearly in order.
- Planes: a block has one channel, and the lanes run along its `inner` positions.
- Columns, where `inner` is short: each lane of a block is a column, with its own channel.
Saved values and running reductions have a slot in the scratch for each channel or column.
"""

import math
from typing import NamedTuple

from cpu_links.jit.sharing import divisors, is_even, team_size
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
_CHUNK_COLUMNS = 4 * LINE  # at least, where a row is cut for the threads' sake
# A thread's share has several parts, so that others can take some. But each part has a cost:
# a fixed one, and the joining of its reductions.
_MOST_PIECES, _PART_ELEMENTS, _PART_ROWS = 8, 1 << 16, 512


class Tiling(NamedTuple):
    chunks: int  # ranges of channels in each batch
    grain: int  # a chunk starts at a multiple of so many channels
    # If both are 1, a chunk goes through every stage in one go. If not, each stage is a launch.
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


def work(program: Program, elements: int) -> int:
    costly = sum(node.op in ir.TRANSCENDENTAL for node in program.nodes if node.level)
    return elements * (len(program.stages) + 3 * costly)


def _plane_parts(rows: int, inner: int, threads: int) -> tuple[int, int]:
    """Into how many parts the rows and each plane are cut."""
    if is_even(rows, threads) or inner < 8 * LINE:
        return min(rows, threads), 1
    row_parts = math.gcd(rows, threads)
    return row_parts, min(threads // row_parts, inner // (4 * LINE))


def _row_parts(rows: int, columns: int, threads: int) -> int:
    """Whole rows are read in order, but few rows are not worth joining: those go by columns."""
    for parts in reversed(divisors(threads)):
        can_narrow = columns * parts >= 2 * threads * _CHUNK_COLUMNS
        if rows >= parts * (_PART_ROWS // 8 if can_narrow else 8):
            return parts
    return 1


def tile(program: Program, nest: Nest, columns: Loop | None, threads: int) -> Tiling:
    threads, operands = team_size(work(program, nest.size), threads), program.element_operands
    itemsize = max((ir.size_of(program.types[i]) for i in operands), default=4)
    batch, rows, channels = nest.batch_size, nest.row_count, nest.channels.size
    copies, spread, row_parts, inner_parts, level, grain = 1, 1, 1, 1, 1, 1
    chunk = channels
    if columns is None:
        plane = nest.inner.size * itemsize
        reduce_rows = apply_rows = max(1, min(4, _PAGE // 2 // plane), _PAGE // (channels * plane))
        if not is_even(batch * channels, threads):
            row_parts, inner_parts = _plane_parts(max(rows, 1), nest.inner.size, threads)
        if row_parts * inner_parts == 1:
            cached = _CHUNK_BYTES // (rows * plane) if rows > 1 else 1
            chunk = max(math.ceil(_RUN_BYTES / plane), cached)
    else:
        # A short row is joined with the next ones until it fills whole vectors.
        if columns.size < 8 * LINE and nest.rows.joined(columns, operands):
            copies = math.gcd(nest.rows.size, LINE // math.gcd(columns.size, LINE))
        row_bytes, spread = copies * columns.size * itemsize, nest.inner.size
        reduce_rows = max(8, 2 * _PAGE // row_bytes)
        level = 1 if reduce_rows * row_bytes <= 2 * _PAGE else 2
        # Rows whole pages apart share a cache set, where loads and stores hold each other up.
        apply_rows = reduce_rows // 2 if row_bytes % _PAGE else 2
        grain = LINE // math.gcd(spread, LINE)
        if not is_even(batch, threads):
            row_parts = _row_parts(
                rows // copies, columns.size, threads // math.gcd(batch, threads)
            )
    grains, parts = math.ceil(channels / grain), row_parts * inner_parts
    chunks = math.ceil(channels / min(chunk, _MOST_SLOTS // spread))
    if not is_even(batch * chunks * parts, threads):
        chunks = -(-chunks // (step := threads // math.gcd(batch * parts, threads))) * step
    chunks = min(chunks, grains)
    copies = copies if chunks == 1 else 1
    each = rows * nest.inner.size // parts  # of a channel's elements
    pieces = min(_MOST_PIECES, each * channels // chunks // _PART_ELEMENTS)
    if program.reductions:
        pieces = min(pieces, each // (_PART_ROWS * copies * spread))
    if inner_parts > 1:
        inner_parts *= max(1, pieces)
    elif row_parts > 1:
        row_parts *= max(1, min(pieces, rows // copies // row_parts))
    parts, widest = row_parts * inner_parts, min(math.ceil(grains / chunks) * grain, channels)
    # An odd number of cache lines keeps the rows of slots out of each other's cache sets.
    slots = 8 * (math.ceil(widest * copies * spread / 8) | 1)
    scratch_bytes = 8 * slots * (len(program.saved) + len(program.reductions) * parts)
    if program.reductions:
        scratch_bytes += GAP * parts
    shares = chunks, grain, row_parts, inner_parts
    blocks = reduce_rows, apply_rows, copies, spread
    return Tiling(*shares, *blocks, slots, scratch_bytes, level)


def streamed_rows(tiling: Tiling, row_bytes: int) -> int:
    """`apply_rows` past the cache, where rows whole pages apart can take four times as long."""
    return min(tiling.apply_rows, _PAGE // math.gcd(row_bytes, _PAGE))
