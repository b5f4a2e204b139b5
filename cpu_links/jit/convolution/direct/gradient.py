"""The filter's gradient of a direct convolution. Each worker sums its pixels in a fixed order."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cpu_links.calls import Array, Call, address, aligned
from cpu_links.jit.convolution import matmul, records
from cpu_links.jit.convolution.direct.convolve import OverPatches, each_patch, part
from cpu_links.jit.convolution.direct.panels import PackedFilter, Panel, strips
from cpu_links.jit.convolution.direct.patches import POINT_BYTES, Box
from cpu_links.jit.emitter import Emitter, integer
from cpu_links.jit.team import Team, share
from hetu_bn.kernels.convolution import Convolution
from hetu_bn.kernels.ir import Expr, maximum, minimum

_PANEL_BYTES = 24_000  # for a block of the result's gradient, in the first level of cache
_BLOCK = 128  # pixels, at most
_DEPTHWISE_BLOCK, _DEPTHWISE_TAPS = 32, 9  # the sides of a depthwise gradient's tile
# A packed copy of the source pays if so many panels read it, and the filter has so many rows.
_PACKED_PANELS, _PACKED_ROWS = 5, 48
_ALWAYS = np.ones(1, np.int64)


class Variant(NamedTuple):
    """All that the code depends on."""

    panel: Panel
    packs: bool


class FilterGradient(OverPatches):
    def __init__(self, problem: Convolution, threads: int) -> None:
        panel = PackedFilter.of(problem).panel
        block = min(_BLOCK, _PANEL_BYTES // (4 * panel.width))
        block = _DEPTHWISE_BLOCK if problem.is_depthwise else block
        super().__init__(problem, threads, block)
        tiles = math.ceil(self.filter.rows / _gradient_height(panel))  # in a panel
        steps = self._panels * tiles
        self._prefetch(steps, block)
        is_wide = self._panels >= _PACKED_PANELS and self.filter.rows >= _PACKED_ROWS
        packs = is_wide and not problem.is_depthwise
        self._variant = Variant(panel, packs)
        packed_bytes = aligned(4 * block * tiles * panel.height) if packs else 0
        self._fields |= {"packed": self.scratch_bytes, "packed_bytes": packed_bytes}
        self._fields["fetched"] = math.ceil(block / tiles)
        self.scratch_bytes += self._threads * packed_bytes
        copies = self._threads // self._fields["panel_parts"]
        self._fields |= {"sums": self.scratch_bytes, "copies": copies}
        self._fields["result_step"] = min(64, math.ceil(4 * problem.filters / steps))
        self.scratch_bytes += copies * self.filter.nbytes

    def bind(self, arrays: Sequence[Array], scratch: Array, wanted: Array = _ALWAYS) -> Call:
        """Binds the source, the result's gradient, and the filter's, which is plain.

        A launch does nothing while the integer in `wanted` is 0.
        """
        names, places = (
            ("source", "result", "weight", "scratch", "wanted"),
            [*arrays, scratch, wanted],
        )
        fields = self._fields | dict(zip(names, map(address, places), strict=True))
        launch = self._variant, fields, self._threads
        return records.bind(_filter_gradient, *launch, table=self._table)


def _gradient_height(panel: Panel) -> int:
    return _DEPTHWISE_TAPS if panel.depthwise else panel.height


def _blocks(code: Emitter, job: Any, worker: Expr, own: Expr) -> Iterator[tuple[Expr, Box]]:
    """Yields in a loop over a worker's pixels: how many are listed in its scratch, and the taps."""
    for pixels, taps, low, high in each_patch(code, job, worker):
        taps.list_points(integer(0), taps.count, integer(0), own + job.taps)
        with code.loop(low, high, job.block) as block:
            end = code.let(minimum(block.index + job.block, high))
            pixels.list_points(block.index, end, job.source, own)
            yield code.let(end - block.index), taps


def _filter_gradient(code: Emitter, team: Team, job: Any, variant: Variant) -> None:
    with code.when(code.load(job.wanted)):
        _sum_copies(code, team, job, variant)
        team.barrier()
        _write_gradient(code, team, job, variant.panel)


def _sum_copies(code: Emitter, team: Team, job: Any, variant: Variant) -> None:
    """Each worker adds its pixels to its copy of the gradient."""
    panel = variant.panel
    with code.loop(team.thread, job.workers, team.threads) as worker:
        own = code.let(job.scratch + worker.index * job.stride)
        packed = code.let(job.scratch + job.packed + worker.index * job.packed_bytes)
        copy = job.scratch + job.sums + worker.index % job.copies * job.panels * job.panel_bytes
        first, last = part(code, job.panels, worker.index, job.panel_parts)
        start, stop = (copy + index * job.panel_bytes for index in (first, last))
        matmul.clear(code, start, stop, panel.lanes)
        if not panel.depthwise:
            matmul.clear(code, own + job.tile, own + job.cursors)
        for count, taps in _blocks(code, job, worker.index, own):
            pixel = code.load(own + 8)
            code.store(own + job.cursors, job.source + pixel * job.pace + job.lead)
            code.store(own + job.cursors + 8, job.result + (pixel + job.block) * job.filters * 4)
            if variant.packs:
                for row, points in _strips(code, job, panel, own, taps):
                    _pack_strip(code, own, points, count, code.let(packed + row * count * 4))
            with code.loop(first, last) as each:
                columns = panel.columns(code, each.index, job.filters)
                if not panel.depthwise:
                    _copy_panel(code, job, panel, own, count, *columns)
                totals = code.let(copy + each.index * job.panel_bytes)
                for row, points in _strips(code, job, panel, own, taps):
                    if variant.packs:
                        _fetch_panel(code, job, panel, own, count, row, columns[1])
                    strip = packed + row * count * 4 if variant.packs else None
                    _add_tile(code, job, panel, own, points, count, columns[0] * 4, strip, totals)


def _strips(
    code: Emitter, job: Any, panel: Panel, own: Expr, taps: Box
) -> Iterator[tuple[Expr, Sequence[Expr]]]:
    """Yields in a loop over strips of the filter's rows: the first, and where they are listed."""
    for points in strips(code, own + job.taps, taps.count, _gradient_height(panel)):
        yield (points[0] - own - job.taps) // POINT_BYTES, points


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
        start = code.load(own + pixel.index * POINT_BYTES + 8) * job.filters + column
        for line in range(0, 4 * panel.width, 64):
            code.prefetch(job.result + start * 4 + line, 2)


def _copy_panel(
    code: Emitter, job: Any, panel: Panel, own: Expr, count: Expr, first: Expr, last: Expr
) -> None:
    """Copies one panel of the block's dy into one run, which stays in the first level of cache."""
    with code.loop(0, count) as pixel:
        source = job.result + code.load(own + pixel.index * POINT_BYTES + 8) * job.filters * 4
        target = own + job.tile + (pixel.index * panel.width - first) * 4
        for column in panel.starts:
            at = minimum(first + column, last - panel.written) * 4
            code.store(target + at, code.load(source + at, "float32", panel.written))


def _add_tile(
    code: Emitter,
    job: Any,
    panel: Panel,
    own: Expr,
    points: Sequence[Expr],
    count: Expr,
    column: Expr,
    packed: Expr | None,
    totals: Expr,
) -> None:
    """Adds a block of pixels to a tile of the filter's gradient.

    `column` is the offset of the panel in a pixel, and `packed` the address of any packed strip.
    """
    rows = [code.let(code.load(at) + (column if panel.depthwise else 0)) for at in points]
    places = itertools.product([totals + code.load(at + 8) for at in points], range(panel.vectors))
    targets = [row + 4 * panel.lanes * j for row, j in places]
    with code.block():
        for at in targets:
            code.prefetch(at, 2)
    cursors, pitch = [own + job.cursors + 8 * i for i in range(2)], code.let(job.filters * 4)
    start = job.result + column if panel.depthwise else own + job.tile
    zeros = matmul.zeros(code, len(targets), panel.lanes)
    carried = [*map(code.load, cursors), start, packed or integer(0), *zeros]
    with code.loop(own, own + count * POINT_BYTES, POINT_BYTES, carried) as pixel:
        source_ahead, result_ahead, vectors, strip, *sums = pixel.carried
        code.prefetch(result_ahead, 2)
        if panel.depthwise:
            records.fetch(code, source_ahead, job.source_step)
            following, vectors = vectors, vectors + code.load(pixel.index + 8) * pitch
        else:
            code.prefetch(source_ahead, 2)
            following = vectors + 4 * panel.width
        source = code.load(pixel.index)
        factors = [strip + 4 * i if packed else source + row for i, row in enumerate(rows)]
        sums = matmul.multiply_add(code, sums, factors, vectors, panel.depthwise)
        ahead = source_ahead + job.source_step, result_ahead + job.result_step
        pixel.carried = [*ahead, following, strip + 4 * len(rows), *sums]
    # All are read before any is written, since a row may repeat.
    pairs = zip(targets, pixel.carried[4:], strict=True)
    sums = [code.let(code.load(at, "float32", panel.lanes) + value) for at, value in pairs]
    for at, value in zip([*cursors, *targets], [*pixel.carried[:2], *sums], strict=True):
        code.store(at, value)


def _write_gradient(code: Emitter, team: Team, job: Any, panel: Panel) -> None:
    """Adds up the workers' copies, and turns each panel's columns into rows of the result."""
    pitch, lanes = integer(4 * panel.width), panel.lanes
    rows, copy_bytes = code.let(job.panel_bytes // pitch), job.panels * job.panel_bytes
    bands = code.let((rows + 15) // 16)
    with code.loop(*share(job.panels * bands, team.thread, team.threads)) as band:
        index, top = band.index // bands, code.let(band.index % bands * 16)
        start = code.let(job.scratch + job.sums + index * job.panel_bytes + top * pitch)
        height = code.let(minimum(rows - top, 16))
        with (
            code.loop(1, job.copies) as copy,
            code.loop(start, start + height * pitch, 4 * lanes) as at,
        ):
            other = code.load(at.index + copy.index * copy_bytes, "float32", lanes)
            code.store(at.index, code.load(at.index, "float32", lanes) + other)
        first, last = panel.columns(code, index, job.filters)
        with code.loop(maximum(first, index * panel.width), last) as k:
            source = code.let(start + (k.index - first) * 4)
            target = code.let(job.weight + (k.index * rows + top) * 4)
            with code.when(height.eq(16)):
                code.prefetch(target + 128, 2)
                code.store(target, code.read(source, "float32", 16, "strided", pitch))
            with code.loop(0, height % 16) as row:
                code.store(target + row.index * 4, code.load(source + row.index * pitch, "float32"))
