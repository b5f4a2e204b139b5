"""The forward pass and the data's gradient of a direct convolution.

While a tile is summed, what later tiles will read is prefetched: without that, a layer with few
channels spends half of its time waiting for memory.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from cpu_links.calls import Array, Call, address, aligned
from cpu_links.jit.convolution import matmul, records
from cpu_links.jit.convolution.direct import patches
from cpu_links.jit.convolution.direct.panels import PackedFilter, Panel, strips
from cpu_links.jit.convolution.direct.patches import PATCH_BYTES, POINT_BYTES, Box, Run
from cpu_links.jit.convolution.epilogue import Epilogue
from cpu_links.jit.emitter import Emitter, integer
from cpu_links.jit.team import Team, is_even, share, team_size
from hetu_bn.kernels.convolution import Convolution
from hetu_bn.kernels.ir import Expr, minimum, select

_BLOCK = 240  # pixels that are listed at a time
_PIECES = 16  # in a worker's share, so that an idle thread can take some over
_CACHE_BYTES = 300_000  # for what is used over and over: part of a filter, or a few samples


class OverPatches:
    """How a pass is shared among workers, and what each has in its scratch."""

    def __init__(self, problem: Convolution, threads: int, block: int) -> None:
        self.implementation = "depthwise" if problem.is_depthwise else "direct"
        self._problem, self.filter = problem, PackedFilter.of(problem)
        packed, row, gradient = (
            self.filter,
            4 * self.filter.panel.width,
            problem.direction == "filter",
        )
        # A filter's gradient has its rows in the order in which it is written out.
        per_channel, per_tap = (packed.taps, 1) if gradient else (1, packed.channels)
        rows = Run(packed.channels, 4, row * per_channel), row * per_tap
        self._table = patches.table(problem, *rows, dense=not (gradient or problem.is_depthwise))
        count = 8 * len(self._table) // PATCH_BYTES

        self._pixels = pixels = math.prod(problem.result_shape) // packed.filters
        self._source_bytes = 4 * math.prod(problem.source_shape)
        self._threads = threads = team_size(
            pixels * packed.filters * (8 + packed.rows) // 16, threads
        )
        # Threads share the panels, the samples, or each patch's pixels.
        images_bytes = self._source_bytes + 4 * pixels * packed.filters
        is_small = images_bytes < packed.nbytes * (4 if gradient else 1)
        parts = {"panel_parts": 1, "sample_parts": 1, "pixel_parts": 1}
        if (is_small or pixels < 32 * threads) and is_even(packed.panels, threads):
            parts["panel_parts"] = threads
        elif count > 1 and is_even(problem.batch, threads):
            parts["sample_parts"] = threads
        else:
            parts["pixel_parts"] = threads
        self._panels = math.ceil(packed.panels / parts["panel_parts"])
        # A few samples at a time go through all patches, so that their source stays in cache. Too
        # few would leave many tiles short, and stream a large filter too often.
        group = max(_CACHE_BYTES * problem.batch // self._source_bytes, packed.nbytes // 50_000, 1)

        # Each worker's scratch: the lists of pixels and of taps, a tile, and prefetch cursors.
        sizes = [
            POINT_BYTES * block,
            POINT_BYTES * packed.rows,
            row * (block if gradient else 8),
            16,
        ]
        offsets = list(itertools.accumulate(map(aligned, sizes)))
        self.scratch_bytes = threads * offsets[-1]
        self._fields = {
            **parts,
            **dict(zip(("taps", "tile", "cursors", "stride"), offsets, strict=True)),
            **{"batch": problem.batch, "group": group if count > 1 else problem.batch},
            **{"filters": packed.filters, "panels": packed.panels, "block": block},
            **{"panel_bytes": packed.panel_bytes, "patches": count, "workers": threads},
        }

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
    def __init__(self, problem: Convolution, threads: int, epilogue: Epilogue) -> None:
        super().__init__(problem, threads, _BLOCK)
        packed, self._epilogue = self.filter, epilogue
        self.writes_once = packed.filters % packed.panel.least == 0
        self._fields["chunk"] = chunk = min(self._panels, _CACHE_BYTES // packed.panel_bytes or 1)
        steps = chunk * (1 if problem.is_depthwise else packed.rows) / packed.panel.height
        self._prefetch(steps, 2 * packed.panel.height)
        # A small source stays in cache. Then panels go one by one, each while the next is fetched.
        parts = self._threads // self._fields["panel_parts"]
        source_bytes = self._source_bytes / parts
        is_small = not problem.is_depthwise and source_bytes < min(_CACHE_BYTES, packed.nbytes)
        self._fields["fetches_filter"] = is_small
        if is_small:
            count = math.ceil(self._pixels / parts / packed.panel.height)
            step = min(64, math.ceil(4 * packed.panel.width / count))
            self._fields |= {"chunk": 1, "source_step": step}
        pieces = math.ceil(_PIECES * self._fields["chunk"] / self._panels)  # in each chunk
        block = records.round_up(math.ceil(self._pixels / parts / pieces), packed.panel.height)
        self._fields["block"] = min(block, _BLOCK)

    def bind(self, arrays: Sequence[Array], scratch: Array) -> Call:
        """The source and the packed filter come first among the epilogue's arrays."""
        places = {"source": arrays[0], "weight": arrays[1], "scratch": scratch}
        fields = self._fields | {name: address(array) for name, array in places.items()}
        fields["streamed"] = self._epilogue.streams(arrays)
        launch = self.filter.panel, fields, self._threads, self._epilogue, arrays
        return records.bind(_convolve, *launch, table=self._table)


def part(code: Emitter, count: Expr, worker: Expr, parts: Expr) -> Sequence[Expr]:
    """The worker's range of something that is cut into so many parts."""
    return list(map(code.let, share(count, worker % parts, parts)))


def each_patch(code: Emitter, job: Any, worker: Expr) -> Iterator[tuple[Box, Box, Expr, Expr]]:
    """Yields in a loop over patches: the pixels, the taps, and the worker's range of the pixels."""
    first, last = part(code, job.batch, worker, job.sample_parts)
    with (
        code.loop(first, last, job.group) as group,
        code.loop(job.table, job.table + job.patches * PATCH_BYTES, PATCH_BYTES) as patch,
    ):
        pixels, taps = Box(code, patch.index, 0), Box(code, patch.index, 1)
        each = code.let(pixels.count // job.batch)
        ends = part(code, minimum(last - group.index, job.group) * each, worker, job.pixel_parts)
        low, high = (code.let(group.index * each + end) for end in ends)
        with code.when(low < high):
            yield pixels, taps, low, high


def _convolve(code: Emitter, team: Team, job: Any, panel: Panel) -> None:
    own = code.let(job.scratch + team.thread * job.stride)
    for worker in records.workers(code, team, job):
        first, last = part(code, job.panels, worker, job.panel_parts)
        with code.loop(first, last, job.chunk) as chunk:
            end = code.let(minimum(chunk.index + job.chunk, last))
            code.store(own + job.cursors, job.weight + end * job.panel_bytes)
            for pixels, taps, low, high in each_patch(code, job, worker):
                with code.loop(low, high, job.block) as block, team.piece():
                    count = code.let(minimum(job.block, high - block.index))
                    taps.list_points(integer(0), taps.count, integer(0), own + job.taps)
                    pixels.list_points(block.index, block.index + count, job.source, own)
                    _convolve_block(code, job, panel, own, count, taps, chunk.index, end)
    if panel.written == 16:
        code.fence()


def _convolve_block(
    code: Emitter, job: Any, panel: Panel, own: Expr, count: Expr, taps: Box, *panels: Expr
) -> None:
    """The listed pixels, for a range of panels."""
    for points in strips(code, own, count, panel.height):
        ahead = job.source + code.load(points[0] + 8) * job.pace + job.lead
        ahead = select(job.fetches_filter, code.load(own + job.cursors), ahead)
        with code.loop(panels[0], panels[1], 1, [ahead]) as each:
            place = own, points, each.index
            *sums, ahead = _sum_tile(code, job, panel, *place, taps, *each.carried)
            _finish_tile(code, job, panel, *place, sums)
            each.carried = [ahead]
        code.store(own + job.cursors, each.carried[0])


def _sum_tile(
    code: Emitter,
    job: Any,
    panel: Panel,
    own: Expr,
    points: Sequence[Expr],
    index: Expr,
    taps: Box,
    ahead: Expr,
) -> list[Expr]:
    """The tile's sums, pixel after pixel, and then the address up to which it has prefetched."""
    if panel.depthwise:
        records.fetch(code, ahead, job.source_step)
        ahead += job.source_step
    rows, weights = list(map(code.load, points)), code.let(job.weight + index * job.panel_bytes)
    carried = [*matmul.zeros(code, len(rows) * panel.vectors, panel.lanes), ahead]
    listed, (column, _) = own + job.taps, panel.columns(code, index, job.filters)
    with code.loop(listed, listed + taps.count * POINT_BYTES, POINT_BYTES, carried) as tap:
        offset, vectors = code.load(tap.index), weights + code.load(tap.index + 8)
        if panel.depthwise:
            offset, (*sums, ahead) = code.let(offset + column * 4), tap.carried
            sums = matmul.multiply_add(code, sums, [r + offset for r in rows], vectors, True)
            tap.carried = [*sums, ahead]
        else:
            with code.loop(offset, offset + taps.depth * 4, 4, [*tap.carried, vectors]) as step:
                *sums, ahead, vectors = step.carried
                sums = matmul.multiply_add(code, sums, [row + step.index for row in rows], vectors)
                code.prefetch(ahead, 2)
                step.carried = [*sums, ahead + job.source_step, vectors + 4 * panel.width]
            tap.carried = step.carried[:-1]
    return tap.carried


def _finish_tile(
    code: Emitter,
    job: Any,
    panel: Panel,
    own: Expr,
    points: Sequence[Expr],
    index: Expr,
    sums: Sequence[Expr],
) -> None:
    """Applies the epilogue and stores the tile.

    A short epilogue is applied in registers. For a long one, and for a vector that overlaps, the
    sums go to memory first, so that one loop can hold the epilogue's code.
    """
    tile, (first, last) = code.let(own + job.tile), panel.columns(code, index, job.filters)
    pixels, streamed, rest = [code.load(at + 8) for at in points], job.streamed.ne(0), first
    if panel.written == panel.lanes and job.epilogue.is_short:
        for j in range(panel.vectors):
            channel = code.let(first + j * panel.lanes)
            with code.when(channel + panel.lanes <= last):
                rows = list(zip(sums[j :: panel.vectors], pixels, strict=True))
                job.epilogue.finish(rows, channel, streamed)
        if panel.depthwise:
            return
        rest = code.let(last - (last - first) % panel.lanes)
    with code.when(rest < last):
        for place, value in enumerate(sums):
            code.store(tile + 4 * panel.lanes * place, value)
        with code.loop(rest, last, panel.written) as column:
            channel = code.let(minimum(column.index, last - panel.written))
            starts = (
                tile + (row * panel.width + channel - first) * 4 for row in range(len(pixels))
            )
            vectors = [code.load(at, "float32", panel.written) for at in starts]
            job.epilogue.finish(list(zip(vectors, pixels, strict=True)), channel, streamed)
