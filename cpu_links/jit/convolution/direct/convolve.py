"""The forward pass and the data's gradient of a direct convolution.

While a tile is summed, what later tiles will read is prefetched: without that, a layer with few
channels spends half of its time waiting for memory.
"""

import math
from collections.abc import Sequence
from typing import Any

from cpu_links.calls import Array, Call, address
from cpu_links.jit import records, target, tiles
from cpu_links.jit.convolution.direct import patches
from cpu_links.jit.convolution.direct.packing import PackedFilter, locate
from cpu_links.jit.convolution.direct.patches import POINT_BYTES, Box, Run
from cpu_links.jit.emitter import Emitter, integer
from cpu_links.jit.epilogue import Epilogue
from cpu_links.jit.sharing import Split, divisors, pieces_each, share, team_size
from cpu_links.jit.tiles import Panel
from hetu_bn.kernels.convolution import Convolution
from hetu_bn.kernels.ir import Expr, minimum, select

_BLOCK = 240  # pixels that are listed at a time


class OverPatches:
    """What the passes share: the patches, the fields, and the layout of a worker's scratch."""

    def __init__(self, problem: Convolution, threads: int) -> None:
        self._problem, self.filter = problem, PackedFilter.of(problem)
        packed, is_gradient = self.filter, problem.direction == "filter"
        group = packed.panel.group
        self.implementation = {0: "direct", 1: "depthwise"}.get(group, "grouped")
        # A filter's gradient has its rows in the order in which it is written out.
        per_channel, per_tap = (packed.taps, 1) if is_gradient else (1, packed.channels)
        row = 4 * packed.panel.width
        rows = Run(1 if group else packed.channels, 4, row * per_channel), row * per_tap
        self._table = patches.table(problem, *rows, dense=not (is_gradient or group))
        self._pixels = math.prod(problem.result_shape) // problem.result_shape[1]
        self._source_bytes = 4 * math.prod(problem.source_shape)
        self._images_bytes = self._source_bytes + 4 * math.prod(problem.result_shape)
        vectors = packed.panels * packed.panel.vectors
        self._work = self._pixels * vectors * (8 + packed.rows) * (2 if group else 1)
        self._workers = team_size(self._work, threads)
        self._fields = packed.fields | patches.fields(self._table)
        self._fields |= {"batch": problem.batch, "stride": 0}

    def _group_samples(self, parts: int) -> None:
        """A few samples at a time go through all patches, so that their source stays in cache.

        Too few would leave many tiles short, and stream a large filter too often. With so many
        `parts` of the pixels, each part keeps to its own samples if it can.
        """
        batch = self._problem.batch
        cached = target.current.cache_bytes * batch // self._source_bytes
        each = math.ceil(batch / parts)
        groups = math.ceil(each / max(cached, self.filter.nbytes // 50_000, 1))
        self._fields["samples"] = math.ceil(each / groups) if self._fields["patches"] > 1 else batch

    def _prefetch(self, steps: float, pixels: int) -> None:
        """Has the source prefetched so many pixels ahead, with so many instructions for each."""
        shape, reach = self._problem.source_shape, 0
        line, pace = 4 * shape[1], math.ceil(self._source_bytes / self._pixels)
        is_skipped = self.filter.taps == 1 and pace > line  # a stride leaves most pixels unread
        for size, kernel in zip(shape[:1:-1], self._problem.kernel[::-1], strict=True):
            reach, line = reach + kernel // 2 * line, line * size
        self._fields |= {"pace": pace, "lead": reach + max(pixels * pace, 2048)}
        self._fields["source_step"] = 0 if is_skipped else math.ceil(pace / steps)


class Convolve(OverPatches):
    """The pieces go by region of the pixels, then by chunk of panels, then by slice of a region.

    So with one region each worker reads a part of the filter, and with a region for each worker a
    part of the source.
    """

    def __init__(self, problem: Convolution, threads: int, epilogue: Epilogue) -> None:
        super().__init__(problem, threads)
        packed, panel, cache = self.filter, self.filter.panel, target.current.cache_bytes
        self._epilogue, self.writes_once = epilogue, packed.filters % panel.least == 0
        workers = min(self._workers, packed.panels * math.ceil(self._pixels / panel.height))
        regions = self._regions(workers)
        sharing, pixels = workers // regions, self._pixels / regions  # of each region
        # A small source stays in cache. Then panels go one by one, each while the next is fetched.
        is_small = self._source_bytes / regions < min(cache, packed.nbytes)
        fetches_filter = is_small and problem.groups == 1
        most = 1 if fetches_filter else max(1, cache // packed.panel_bytes)
        chunks = math.ceil(packed.panels / most)
        if sharing > 1:
            least = max(chunks, min(sharing, packed.panels))
            chunks = next(n for n in divisors(packed.panels) if n >= least)
        step = sharing // math.gcd(sharing, chunks)  # so that each worker gets as many pieces
        wanted = 2 * pieces_each(self._work, workers) * sharing / chunks if workers > 1 else 1
        slices = step * max(1, int(min(wanted, pixels / (4 * panel.height)) / step))
        self._split = Split(workers, regions * chunks * slices)
        self._fields |= {"chunks": chunks, "slices": slices, "parts": regions * slices}
        self._group_samples(regions)
        steps = packed.panels / chunks * (1 if panel.group else packed.rows)
        self._prefetch(steps / panel.height, 2 * panel.height)
        self._fields["fetches_filter"] = fetches_filter
        if fetches_filter:
            count = math.ceil(pixels / panel.height)
            self._fields["source_step"] = min(64, math.ceil(4 * panel.width / count))
        lists = {"pixel_list": POINT_BYTES * _BLOCK, "tap_list": POINT_BYTES * packed.rows}
        records.reserve(self._fields, **lists, tile=32 * panel.width, cursor=128)
        self.scratch_bytes = workers * self._fields["stride"]

    def _regions(self, workers: int) -> int:
        """As many as keep the least of the images and of the filter in each worker's cache."""
        best = math.sqrt(2 * workers * self._images_bytes / self.filter.nbytes)
        most = max(min(best, self._pixels / 16), workers / self.filter.panels, 1)
        return max(n for n in divisors(workers) if n <= most)

    def bind(self, arrays: Sequence[Array], scratch: Array) -> Call:
        """The source and the packed filter come first among the epilogue's arrays."""
        places = {"source": arrays[0], "weight": arrays[1], "scratch": scratch}
        fields = self._fields | {name: address(array) for name, array in places.items()}
        fields["streamed"] = self._epilogue.streams(arrays)
        launch = self.filter.panel, fields, [self._split], self._epilogue, arrays
        return records.bind(_convolve, *launch, table=self._table)


def _convolve(code: Emitter, job: Any, panel: Panel) -> None:
    own, rest = code.let(job.scratch + job.thread * job.stride), job.piece // job.slices
    first, last = map(code.let, share(job.panels, rest % job.chunks, job.chunks))
    ahead = job.panel_bytes * (job.piece % job.slices) // job.slices
    code.store(own + job.cursor, job.weight + last * job.panel_bytes + ahead)
    part = rest // job.chunks * job.slices + job.piece % job.slices
    for pixels, taps, low, high in patches.each(code, job, part, panel.height):
        taps.list_points(integer(0), taps.count, integer(0), own + job.tap_list)
        with code.loop(low, high, _BLOCK) as block:
            count = code.let(minimum(high - block.index, _BLOCK))
            pixels.list_points(block.index, block.index + count, job.source, own)
            _convolve_block(code, job, panel, own, count, taps, first, last)


def _convolve_block(
    code: Emitter, job: Any, panel: Panel, own: Expr, count: Expr, taps: Box, *panels: Expr
) -> None:
    """The listed pixels, for a range of panels."""
    for rows in tiles.strips(code, count, panel.height):
        points = [code.let(own + row * POINT_BYTES) for row in rows]
        ahead = job.source + code.load(points[0] + 8) * job.pace + job.lead
        ahead = select(job.fetches_filter, code.load(own + job.cursor), ahead)
        with code.loop(panels[0], panels[1], 1, [ahead]) as each:
            group, columns = locate(code, job, panel, each.index)
            channel = code.let(columns[0] if panel.group else group * job.channels)
            place = own, points, each.index, channel
            *sums, ahead = _sum_tile(code, job, panel, *place, taps, *each.carried)
            pixels = [code.load(at + 8) for at in points]
            tiles.finish(code, job, panel, code.let(own + job.tile), pixels, columns, sums)
            each.carried = [ahead]
        code.store(own + job.cursor, each.carried[0])


def _sum_tile(
    code: Emitter,
    job: Any,
    panel: Panel,
    own: Expr,
    points: Sequence[Expr],
    index: Expr,
    channel: Expr,
    taps: Box,
    ahead: Expr,
) -> list[Expr]:
    """The tile's sums, pixel after pixel, and then the address up to which it has prefetched.

    `channel` is the first one that panel number `index` reads.
    """
    if panel.group:
        records.fetch(code, ahead, job.source_step)
        ahead += job.source_step
    rows, weights = list(map(code.load, points)), code.let(job.weight + index * job.panel_bytes)
    carried = [*tiles.zeros(code, len(rows) * panel.vectors, panel.lanes), ahead]
    listed = own + job.tap_list
    with code.loop(listed, listed + taps.count * POINT_BYTES, POINT_BYTES, carried) as tap:
        offset = code.let(code.load(tap.index) + channel * 4)
        vectors = weights + code.load(tap.index + 8)
        if panel.group:
            (*sums, ahead), factors = tap.carried, [row + offset for row in rows]
            for c in range(panel.group):
                at, picks = vectors + 4 * panel.width * c, [panel.picks(c)] * len(rows)
                sums = tiles.multiply_add(code, sums, factors, at, picks)
            tap.carried = [*sums, ahead]
        else:
            with code.loop(offset, offset + taps.depth * 4, 4, [*tap.carried, vectors]) as step:
                *sums, ahead, vectors = step.carried
                sums = tiles.multiply_add(code, sums, [row + step.index for row in rows], vectors)
                code.prefetch(ahead, 2)
                step.carried = [*sums, ahead + job.source_step, vectors + 4 * panel.width]
            tap.carried = step.carried[:-1]
    return tap.carried
