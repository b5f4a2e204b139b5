"""The filter's gradient of a direct convolution.

A piece adds one part of the pixels to one block of the filter, in a fixed order. Each part of the
pixels has its own copy of the gradient, and a second launch adds those up.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cpu_links.calls import Array, address
from cpu_links.jit import records, tiles, transpose
from cpu_links.jit.convolution.direct import patches
from cpu_links.jit.convolution.direct.convolve import OverPatches
from cpu_links.jit.convolution.direct.packing import locate
from cpu_links.jit.convolution.direct.patches import POINT_BYTES, Box
from cpu_links.jit.emitter import Emitter, integer
from cpu_links.jit.sharing import Split, share, split
from cpu_links.jit.table import Table
from cpu_links.jit.tiles import Panel
from hetu_bn.kernels.convolution import Convolution
from hetu_bn.kernels.ir import Expr, maximum, minimum, select

_PANEL_BYTES = 24_000  # for a block of the result's gradient, in the first level of cache
_BLOCK = 128  # pixels, at most
_DEPTHWISE_BLOCK = 32
# A packed copy of the source pays if so many panels read it, and the filter has so many rows.
_PACKED_PANELS, _PACKED_ROWS = 5, 48
_BAND = 64  # rows of a panel that are written out together
# The copies may always take so much, and else a quarter of what the images do.
_SPARE_BYTES = 1 << 22


class Variant(NamedTuple):
    """All that the code depends on."""

    panel: Panel
    packs: bool


class FilterGradient(OverPatches):
    def __init__(self, problem: Convolution, threads: int) -> None:
        super().__init__(problem, threads)
        packed, panel = self.filter, self.filter.panel
        copies, panel_parts, channel_parts = parts = min(self._divisions(), key=self._time)
        panels = math.ceil(packed.panels / panel_parts)
        rows = (1 if panel.group else math.ceil(packed.channels / channel_parts)) * packed.taps
        block = min(_BLOCK, _PANEL_BYTES // (4 * panel.width))
        block = _DEPTHWISE_BLOCK if panel.group else block
        strips = math.ceil(rows / _height(panel))  # in a panel
        packs = panels >= _PACKED_PANELS and rows >= _PACKED_ROWS and problem.groups == 1
        self._variant, pieces = Variant(panel, packs), math.prod(parts)
        units = packed.panels * math.ceil(packed.rows / _BAND)
        self._splits = (
            Split(pieces, pieces),
            split(packed.nbytes * (copies + 2) // 4, units, threads),
        )
        self._group_samples(copies)
        self._prefetch(panels * strips, block)
        self._fields |= {
            "parts": copies,
            "panel_parts": panel_parts,
            "channel_parts": channel_parts,
        }
        self._fields |= {"block": block, "fetched": math.ceil(block / strips)}
        self._fields["pitch"] = pitch = 4 * problem.filters
        self._fields["result_step"] = min(64, math.ceil(pitch / (2 * panels * strips)))
        records.reserve(self._fields, pixel_list=POINT_BYTES * block, tap_list=POINT_BYTES * rows)
        records.reserve(self._fields, tile=4 * panel.width * block, cursors=128)
        records.reserve(
            self._fields, packed=4 * block * (strips + 1) * panel.height if packs else 0
        )
        self._fields["sums"] = pieces * self._fields["stride"]
        self.scratch_bytes = self._fields["sums"] + copies * packed.nbytes

    def _divisions(self) -> Iterator[tuple[int, int, int]]:
        """The ways to cut the pixels, the panels and the channels for the workers."""
        packed, workers = self.filter, self._workers
        channels = 1 if packed.panel.group else packed.channels
        affordable = max(2, max(self._images_bytes // 4, _SPARE_BYTES) // packed.nbytes)
        for copies in range(min(workers, affordable), 0, -1):
            for panel_parts in range(1, min(workers // copies, packed.panels) + 1):
                yield copies, panel_parts, min(workers // copies // panel_parts, channels)

    def _time(self, division: tuple[int, int, int]) -> float:
        """A rough count for the slowest worker, in multiply-adds of a vector."""
        (copies, panel_parts, channel_parts), packed = division, self.filter
        vectors = math.ceil(packed.panels / panel_parts) * packed.panel.vectors
        channels = math.ceil(packed.channels / channel_parts)
        rows = records.round_up(channels * packed.taps, _height(packed.panel) // 2)
        # For each pixel, it is listed, and its channels and its gradient come from afar.
        pixel = vectors * (rows + 12) + channels + 12
        added = copies * packed.nbytes / self._workers  # cleared, and read again by another core
        return float(self._pixels / copies * pixel + added / 2)

    def bind(self, arrays: Sequence[Array], scratch: Array) -> Table:
        """Binds the source, the result's gradient, and the filter's, which is plain."""
        names = "source", "result", "weight", "scratch"
        fields = self._fields | dict(zip(names, map(address, [*arrays, scratch]), strict=True))
        summing = records.bind(_sum, self._variant, fields, self._splits[:1], table=self._table)
        writing = records.bind(_write, self._variant.panel, fields, self._splits[1:])
        return Table.joined([summing, writing])


def _height(panel: Panel) -> int:
    """The listed rows of a tile. With narrow groups, each stands for all channels of a tap."""
    return {0: panel.height, 1: 9}.get(panel.group, 3)


def _sum(code: Emitter, job: Any, variant: Variant) -> None:
    panel, rest = variant.panel, job.piece // job.channel_parts
    own, part = code.let(job.scratch + job.thread * job.stride), code.let(rest // job.panel_parts)
    copy = code.let(job.scratch + job.sums + part * job.panels * job.panel_bytes)
    first, last = map(code.let, share(job.panels, rest % job.panel_parts, job.panel_parts))
    channels = [
        *map(code.let, share(job.channels, job.piece % job.channel_parts, job.channel_parts))
    ]
    with code.loop(first, last) as each:
        start = copy + each.index * job.panel_bytes
        ends = (start + channel * job.taps * (4 * panel.width) for channel in channels)
        tiles.clear(code, next(ends), next(ends), panel.lanes)
    if not panel.group:
        tiles.clear(code, own + job.tile, own + job.cursors)
    for pixels, taps, low, high in patches.each(code, job, part, 1):
        rows = _list_rows(code, job, taps, channels[0], channels[1], own + job.tap_list)
        with code.when(rows), code.loop(low, high, job.block) as block:
            count = code.let(minimum(high - block.index, job.block))
            pixels.list_points(block.index, block.index + count, job.source, own)
            _add_block(code, job, variant, own, count, rows, copy, first, last)


def _list_rows(code: Emitter, job: Any, taps: Box, low: Expr, high: Expr, listed: Expr) -> Expr:
    """Lists a range of the channels at each of a patch's taps, and returns how many that are."""
    is_whole = code.let((high - low).eq(job.channels))
    step = code.let(select(is_whole, maximum(taps.count, 1), job.channels))
    length = code.let(select(is_whole, taps.count, high - low))
    with code.loop(low, taps.count, step, [integer(0)]) as run:
        at = listed + run.carried[0] * POINT_BYTES
        taps.list_points(run.index, run.index + length, integer(0), at)
        run.carried = [run.carried[0] + length]
    return run.carried[0]


def _add_block(
    code: Emitter,
    job: Any,
    variant: Variant,
    own: Expr,
    count: Expr,
    rows: Expr,
    copy: Expr,
    *panels: Expr,
) -> None:
    """Adds so many listed pixels to so many listed rows, in a range of the copy's panels."""
    panel, pixel, packed = variant.panel, code.load(own + 8), code.let(own + job.packed)
    code.store(own + job.cursors, job.source + pixel * job.pace + job.lead)
    code.store(own + job.cursors + 8, job.result + (pixel + job.block) * job.pitch)

    def strips() -> Iterator[tuple[Expr, Sequence[Expr]]]:
        for strip in tiles.strips(code, rows, _height(panel)):
            yield strip[0], [code.let(own + job.tap_list + row * POINT_BYTES) for row in strip]

    if variant.packs:
        for row, points in strips():
            _pack_strip(code, own, points, count, code.let(packed + row * count * 4))
    with code.loop(panels[0], panels[1]) as each:
        group, (first, last) = locate(code, job, panel, each.index)
        offset = code.let((first if panel.group else group * job.channels) * 4)
        if not panel.group:
            # One run of the block's dy stays in the first level of cache.
            with code.loop(0, count) as listed:
                dy = job.result + code.load(own + listed.index * POINT_BYTES + 8) * job.pitch
                tile = own + job.tile + listed.index * (4 * panel.width)
                panel.copy_row(code, code.let(dy + first * 4), code.let(tile), last - first)
        totals = code.let(copy + each.index * job.panel_bytes)
        for row, points in strips():
            if variant.packs:
                _fetch_panel(code, job, panel, own, count, row, last)
            strip = packed + row * count * 4 if variant.packs else None
            _add_tile(code, job, panel, own, points, count, offset, strip, totals)


def _pack_strip(
    code: Emitter, own: Expr, points: Sequence[Expr], count: Expr, target: Expr
) -> None:
    """Copies what a strip of rows reads into one run. In the source, each pixel is a cache line."""
    rows, height = list(map(code.load, points)), len(points)
    # The offsets increase, so the two ends tell whether they are neighbours. The exception is a
    # short strip, which repeats its last row.
    is_dense = code.let((rows[-1] - rows[0]).eq(4 * (height - 1)) & rows[-1].ne(rows[-2]))
    for dense in (True, False):
        with code.when(is_dense if dense else ~is_dense), code.loop(0, count) as pixel:
            source = code.load(own + pixel.index * POINT_BYTES)
            if dense:
                values = code.load(source + rows[0], "float32", height)
            else:
                values = code.gather([source + row for row in rows], "float32")
            code.store(target + pixel.index * (4 * height), values)


def _fetch_panel(
    code: Emitter, job: Any, panel: Panel, own: Expr, count: Expr, row: Expr, column: Expr
) -> None:
    """Each strip prefetches a few pixels of the panel that is copied next."""
    first = code.let(row // panel.height * job.fetched)
    with code.loop(first, minimum(first + job.fetched, count)) as pixel:
        start = code.load(own + pixel.index * POINT_BYTES + 8) * job.pitch + column * 4
        for line in range(0, 4 * panel.width, 64):
            code.prefetch(job.result + start + line, 2)


def _add_tile(
    code: Emitter,
    job: Any,
    panel: Panel,
    own: Expr,
    points: Sequence[Expr],
    count: Expr,
    offset: Expr,
    packed: Expr | None,
    totals: Expr,
) -> None:
    """Adds a block of pixels to a tile of the filter's gradient.

    The panel's channels start at `offset` in a pixel. `packed` is the address of any packed strip.
    """
    rows = [code.let(code.load(at) + offset) for at in points]
    starts, picks = [totals + code.load(at + 8) for at in points], list[list[int]]()
    if panel.group:
        channels, step = range(panel.group), job.taps * (4 * panel.width)
        rows, starts = (
            [row for row in rows for _ in channels],
            [at + step * c for at in starts for c in channels],
        )
        picks = [panel.picks(c) for _ in points for c in channels]
    places = itertools.product(starts, range(panel.vectors))
    targets = [row + 4 * panel.lanes * j for row, j in places]
    with code.block():
        for at in targets:
            code.prefetch(at, 2)
    cursors = [own + job.cursors + 8 * i for i in range(2)]
    start = job.result + offset if panel.group else own + job.tile
    zeros = tiles.zeros(code, len(targets), panel.lanes)
    carried = [*map(code.load, cursors), start, packed or integer(0), *zeros]
    with code.loop(own, own + count * POINT_BYTES, POINT_BYTES, carried) as pixel:
        source_ahead, result_ahead, vectors, strip, *sums = pixel.carried
        for _ in range(2):  # with few channels, a step takes less time than a line of dy does
            code.prefetch(result_ahead, 2)
            result_ahead += job.result_step
        if panel.group:
            records.fetch(code, source_ahead, job.source_step)
            following, vectors = vectors, vectors + code.load(pixel.index + 8) * job.pitch
        else:
            code.prefetch(source_ahead, 2)
            following = vectors + 4 * panel.width
        source = code.load(pixel.index)
        factors = [strip + 4 * i if packed else source + row for i, row in enumerate(rows)]
        sums = tiles.multiply_add(code, sums, factors, vectors, picks)
        ahead = source_ahead + job.source_step, result_ahead
        pixel.carried = [*ahead, following, strip + 4 * len(rows), *sums]
    # All are read before any is written, since a row may repeat.
    pairs = zip(targets, pixel.carried[4:], strict=True)
    sums = [code.let(code.load(at, "float32", panel.lanes) + value) for at, value in pairs]
    for at, value in zip([*cursors, *targets], [*pixel.carried[:2], *sums], strict=True):
        code.store(at, value)


def _write(code: Emitter, job: Any, panel: Panel) -> None:
    """Adds up the copies, and turns each panel's columns into rows of the result."""
    pitch, lanes = 4 * panel.width, panel.lanes
    rows, copy_bytes = code.let(job.taps * job.channels), job.panels * job.panel_bytes
    bands = code.let((rows + (_BAND - 1)) // _BAND)
    with code.loop(*records.own_range(code, job, job.panels * bands)) as band:
        index = code.let(band.index // bands)
        top, bottom = map(code.let, share(rows, band.index % bands, bands))
        start = code.let(job.scratch + job.sums + index * job.panel_bytes + top * pitch)
        with (
            code.loop(1, job.parts) as copy,
            code.loop(start, start + (bottom - top) * pitch, 4 * lanes) as at,
        ):
            other = code.load(at.index + copy.index * copy_bytes, "float32", lanes)
            code.store(at.index, code.load(at.index, "float32", lanes) + other)
        group, (first, last) = locate(code, job, panel, index)
        # What overlaps the panel before is that panel's to write.
        fresh = code.let(group * job.filters + (index - group * job.group_panels) * panel.width)
        source = code.let(start + (fresh - first) * 4)
        result = code.let(job.weight + (fresh * rows + top) * 4)
        sizes = code.let(bottom - top), code.let(last - fresh)
        transpose.copy(code, sizes, lambda i: source + i * pitch, lambda i: result + i * rows * 4)
