"""Keeps each result of Winograd's convolution to its own window.

Winograd mixes all pixels of a tile, so each result is rounded at the size of the tile's largest
value, and one NaN spoils them all. So a result is computed directly instead:

- if its window holds nothing within 32 times of the tile's largest value,
- if its tile holds an inf or NaN, or could overflow, or
- if the filter does, or one of its taps is 32 times smaller than another, as in a masked filter.

The choice depends on the data alone, so runs stay bit-identical. Sizes are compared as
`magnitude`s. A set of a tile's results is a mask, in which row i and column j have bit 4i + j.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from cpu_links.jit import records
from cpu_links.jit.convolution.winograd import grid
from cpu_links.jit.emitter import Emitter, integer
from cpu_links.jit.tiles import multiply_add, zeros
from hetu_bn.kernels.ir import Expr, constant, maximum, minimum, select

_SPREAD = 32
_GROWTH = 2.0**12  # the three transforms together enlarge no value by more
_INFINITY = 0x7F800000
ROWS = 8  # results that are computed directly side by side
ENTRY_BYTES = 24  # a listed result: its plane, row and column


def magnitude(x: Expr) -> Expr:
    """An integer that orders floats by their absolute value, with NaN above inf."""
    return x.bitcast("int32") & 0x7FFFFFFF


def largest(magnitudes: Iterable[Expr]) -> Expr:
    return functools.reduce(maximum, magnitudes)


def divided(peak: Expr, power_of_two: int) -> Expr:
    """A magnitude that is so many times smaller, but zero only if `peak` is."""
    return maximum(peak - (power_of_two.bit_length() - 1 << 23), minimum(peak, 1))


def zero(code: Emitter, lanes: int = 1) -> Expr:
    return code.let(constant(0, "int32"), lanes)


class Limits(NamedTuple):
    """What the filter allows."""

    tile: Expr  # a tile's largest magnitude must stay under this, which may be 0
    is_finite: Expr

    @classmethod
    def of(cls, code: Emitter, job: Any) -> "Limits":
        with code.loop(0, job.taps, 1, [zero(code), constant(_INFINITY, "int32")]) as tap:
            peak = code.load(job.weight + job.tap_peaks + tap.index * 4, "int32")
            tap.carried = [maximum(tap.carried[0], peak), minimum(tap.carried[1], peak)]
        high, low = tap.carried
        is_finite = code.let(high < _INFINITY)
        gain = maximum(high.bitcast("float32") * job.depth.astype("float32"), 1)
        limit = magnitude(2.0**127 / _GROWTH / gain)
        return cls(
            code.let(select(is_finite & (low >= divided(high, _SPREAD)), limit, 0)), is_finite
        )


def screen(
    code: Emitter,
    job: Any,
    tiles: ModuleType,
    lanes: int,
    own: Expr,
    limits: Limits,
    *block: Expr,
) -> None:
    """For a block whose `peaks` are gathered: lists the results to redo, and notes their masks."""
    for each in range(2):
        code.store(_list(job, own, integer(each)), integer(0))
    for tile, plane, y, x in grid.each(code, job, *block):
        peak = code.across(code.load(job.own_peaks + tile * 64, "int32", lanes), maximum)
        least, fits = code.let(divided(peak, _SPREAD)), code.let(peak < limits.tile)
        corner, mask = (plane, y - job.top, x - job.left), code.let(own + job.redone + tile * 8)
        code.store(mask, integer(0))
        with code.when(~(fits & _centre_reaches(code, job, tiles, lanes, corner, least))):
            reached, nonzero = _windows(code, job, tiles, lanes, corner, least)
            redone = code.let(select(fits, reached ^ 0xFFFF, 0xFFFF))
            code.store(mask, redone)
            with code.loop(0, 4 * tiles.HEIGHT) as bit:
                row, column = y + (bit.index >> 2) * job.gap_y, x + (bit.index & 3) * job.gap_x
                exists = (row < job.out_height) & (column < job.out_width)
                with code.when(exists & (redone >> bit.index & 1).ne(0)):
                    # Zeros times an inf are NaN, so then they have to be multiplied too.
                    kind = select(limits.is_finite, nonzero >> bit.index & 1, 1)
                    _append(code, _list(job, own, kind), (plane, row, column))


def _list(job: Any, own: Expr, kind: Expr) -> Expr:
    """A count and its entries. Results in list 0 are zero, and those in list 1 are to be summed."""
    address: Expr = own + job.lists + kind * job.list_bytes
    return address


def _append(code: Emitter, listed: Expr, words: Sequence[Expr]) -> None:
    count = code.load(listed) + 1
    code.store(listed, count)
    for index, word in enumerate(words):
        code.store(listed + count * ENTRY_BYTES + 8 * index, word)


def _pixel(job: Any, plane: Expr, row: Expr, column: Expr) -> Expr:
    address: Expr = (
        job.source + ((plane * job.height + row) * job.width + column) * job.channels * 4
    )
    return address


def _centre_reaches(
    code: Emitter, job: Any, tiles: ModuleType, lanes: int, corner: Sequence[Expr], least: Expr
) -> Expr:
    """The quick test that most tiles pass: each window holds one of the tile's central pixels."""
    plane, top, left = corner

    def nearest(start: Expr, gap: Expr, size: Expr, wanted: Sequence[int]) -> list[Expr]:
        low, high = grid.inside(start, gap, size, 2**31)
        return [start + minimum(maximum(low, i), high - 1) * gap for i in wanted]

    rows = nearest(top, job.gap_y, job.height, tiles.CENTRAL_ROWS)
    columns = nearest(left, job.gap_x, job.width, (2, 3))
    source, _ = grid.source_plane(job, plane, maximum(job.front - plane % job.out_slices, 0))
    pixels = [code.let(_pixel(job, source, *at)) for at in itertools.product(rows, columns)]
    with code.loop(0, job.channels, lanes, [zero(code, lanes)]) as channel:
        offset = minimum(channel.index, job.channels - lanes) * 4
        for bit, pixel in enumerate(pixels):
            reaches = magnitude(code.load(pixel + offset, "float32", lanes)) >= least
            channel.carried = [channel.carried[0] | select(reaches, constant(1 << bit, "int32"), 0)]
    return code.across(channel.carried[0], operator.or_).eq(2 ** len(pixels) - 1)


def _windows(
    code: Emitter, job: Any, tiles: ModuleType, lanes: int, corner: Sequence[Expr], least: Expr
) -> list[Expr]:
    """Two masks: the results whose window holds a magnitude of `least`, and any but zero."""
    plane, top, left = corner
    low, high = grid.inside(top, job.gap_y, job.height, job.kernel_y + (tiles.HEIGHT - 1))
    along, height = grid.inside(left, job.gap_x, job.width, job.kernel_x + 3), code.let(high - low)
    with code.loop(0, job.kernel_z * height, 1, [zero(code, lanes)] * 2) as i:
        (source, exists), row = (
            grid.source_plane(job, plane, i.index // height),
            low + i.index % height,
        )
        first, last = maximum(row - job.kernel_y + 1, 0), minimum(row, 3)
        rows = code.let((integer(16) << last * 4) - (integer(1) << first * 4) & 0x1111)
        with code.loop(along[0], select(exists, along[1], 0), 1, i.carried) as j:
            first, last = maximum(j.index - job.kernel_x + 1, 0), minimum(j.index, 3)
            columns = (integer(2) << last) - (integer(1) << first)
            readers = code.let((rows * columns).astype("int32"))
            pixel = code.let(_pixel(job, source, top + row * job.gap_y, left + j.index * job.gap_x))
            with code.loop(0, job.channels, lanes, [zero(code, lanes)]) as channel:
                at = pixel + minimum(channel.index, job.channels - lanes) * 4
                size = magnitude(code.load(at, "float32", lanes))
                channel.carried = [maximum(channel.carried[0], size)]
            tests = zip(
                j.carried, (channel.carried[0] >= least, channel.carried[0] > 0), strict=True
            )
            j.carried = [mask | select(passes, readers, 0) for mask, passes in tests]
        i.carried = j.carried
    return [code.let(code.across(mask, operator.or_).astype("int64")) for mask in i.carried]


def redo(code: Emitter, job: Any, lanes: int, filter_lanes: int, own: Expr, limits: Limits) -> None:
    """Computes the listed results directly, and finishes them."""
    # Side by side, a result's padding is read as zeros, which an inf in the filter would make NaN.
    height = code.let(select(limits.is_finite, integer(ROWS), 1))
    with code.loop(0, 2) as kind:
        listed = code.let(_list(job, own, kind.index))
        end = code.let(listed + (code.load(listed) + 1) * ENTRY_BYTES)
        with code.loop(listed + ENTRY_BYTES, end, height * ENTRY_BYTES) as strip:
            last = code.let(minimum(strip.index + height * ENTRY_BYTES, end) - ENTRY_BYTES)
            entries = [code.let(minimum(strip.index + ENTRY_BYTES * i, last)) for i in range(ROWS)]
            with code.loop(0, job.columns, lanes) as column:
                sums = _sum_taps(
                    code, job, lanes, own, entries, column.index, job.taps * kind.index
                )
                for i, value in enumerate(sums):
                    code.store(own + job.direct + (job.columns * i + column.index) * 4, value)
            with code.loop(strip.index, last + 1, ENTRY_BYTES, [own + job.direct]) as entry:
                plane, y, x = (code.load(entry.index + 8 * i) for i in range(3))
                pixel = code.let((plane * job.out_height + y) * job.out_width + x)
                for channel in records.vectors(code, job.filters, filter_lanes):
                    value = code.load(entry.carried[0] + channel * 4, "float32", filter_lanes)
                    job.epilogue.finish([(value, pixel)], channel)
                entry.carried = [entry.carried[0] + job.columns * 4]


def _sum_taps(
    code: Emitter,
    job: Any,
    lanes: int,
    own: Expr,
    entries: Sequence[Expr],
    column: Expr,
    taps: Expr,
) -> list[Expr]:
    """One vector of each listed result, from the filter as it was given."""
    with code.loop(0, taps, 1, zeros(code, len(entries), lanes)) as tap:
        line = tap.index // job.kernel_x
        down = line % job.kernel_y * job.gap_y - job.top
        along = tap.index % job.kernel_x * job.gap_x - job.left
        pixels, insides = [], []
        for entry in entries:
            plane, y, x = (code.load(entry + 8 * i) for i in range(3))
            source, exists = grid.source_plane(job, plane, line // job.kernel_y)
            exists &= records.within(y + down, job.height) & records.within(x + along, job.width)
            insides.append(exists)
            pixel = _pixel(job, source, y + down, x + along)
            pixels.append(code.let(select(insides[-1], pixel, own + job.zeros)))
        depth = select(functools.reduce(operator.or_, insides), job.channels, 0)
        weights = code.let(job.weight + plain_row(job, column, tap.index, integer(0), lanes))
        with code.loop(0, depth * 4, 4, tap.carried) as k:
            factors = [pixel + k.index for pixel in pixels]
            k.carried = multiply_add(code, k.carried, factors, weights + k.index * lanes)
        tap.carried = k.carried
    return tap.carried


def plain_row(job: Any, column: Expr, tap: Expr, channel: Expr, lanes: int) -> Expr:
    """An offset in the untransformed filter, which lies as (vector, tap, channel, lane)."""
    offset: Expr = (
        (column * job.taps + tap * lanes) * job.channels + channel * lanes
    ) * 4 + job.plain
    return offset
