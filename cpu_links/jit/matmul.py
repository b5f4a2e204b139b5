"""Matrix products in float32, batched or not, with an epilogue.

A unit of work is a block of one result, over a part of the depth:

    for a stretch of the depth:
        unless the right factor was packed beforehand: pack the block's panels into the scratch
        if the left factor lies by columns: turn the block's rows into the scratch
        for a strip of rows, for a panel:
            tile = left[rows, stretch] @ panel, plus the sums of the earlier stretches
            after the last stretch: apply the epilogue, and store the tile; else keep it

Only a small result with a long depth is divided by depth. A second launch then adds up the parts.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cpu_links.calls import Array, Call, address, aligned
from cpu_links.jit import records, target, tiles, transpose
from cpu_links.jit.convolution.direct.packing import PackedFilter, pack_rows
from cpu_links.jit.emitter import Emitter, integer
from cpu_links.jit.epilogue import Epilogue
from cpu_links.jit.sharing import is_even, pieces_each, share, split, team_size
from cpu_links.jit.tiles import Panel
from hetu_bn.kernels.ir import Expr, maximum, minimum, select

_STRETCH = 256  # of the depth, at most
_BAND = 16  # rows of the right factor that are packed side by side, so that they are read in order
_JOIN = 0  # the phase that adds up the parts of the depth


class Product(NamedTuple):
    """(rows, depth) @ (depth, columns). Steps are in bytes, and each factor has one that is 4."""

    rows: int
    depth: int
    columns: int
    per_row: int  # the left factor's steps
    left_step: int
    right_step: int  # the right factor's
    per_column: int
    batch: tuple[tuple[int, int, int], ...]  # for each axis: its size, and both factors' steps

    def packed(self, is_transposed: bool) -> PackedFilter:
        """The right factor as a filter of one tap. `is_transposed`: it is (columns, depth)."""
        return PackedFilter(1, self.depth, self.columns, Panel.of(self.columns), not is_transposed)


class Multiply:
    def __init__(self, product: Product, is_packed: bool, threads: int, epilogue: Epilogue) -> None:
        self.implementation = "packed" if is_packed else "blocked"
        (rows, depth, columns, *_), self._epilogue = product, epilogue
        self._panel = panel = Panel.of(columns)
        self.writes_once, panels = columns % panel.least == 0, math.ceil(columns / panel.width)
        matrices, strips = math.prod(axis[0] for axis in product.batch), -(-rows // panel.height)
        # Fetching the right factor costs as much as a few rows do.
        work = matrices * (rows + 4) * panels * panel.vectors * (depth + 8)
        workers, is_deep = team_size(work, threads), depth >= 4 * max(rows, columns)
        depth_parts = max(1, min(workers // matrices, depth // _STRETCH)) if is_deep else 1
        # With few rows, a short stretch stays in the first level of cache. Packed, it is read once.
        longest = _STRETCH if strips > 2 else depth if is_packed else 2 * _BAND
        stretch = math.ceil(depth / depth_parts / math.ceil(depth / depth_parts / longest))
        turns = product.left_step != 4 and (panels > 1 or product.left_step > 512)
        # The block's panels, its sums and its turned rows each keep to a part of the cache.
        cache = target.current.cache_bytes
        column_parts = math.ceil(panels / max(1, cache // (4 * stretch * panel.width)))
        kept = math.ceil(panels / column_parts) * panel.width * (stretch < depth) + turns * stretch
        row_parts = math.ceil(strips / max(1, cache // (4 * panel.height * kept))) if kept else 1
        least = workers * (2 if pieces_each(work, workers) > 2 else 1)
        products = matrices * depth_parts
        while (units := products * row_parts * column_parts) < least or not is_even(units, workers):
            is_tall = rows / row_parts > 2 * columns / column_parts
            if row_parts < strips and (is_tall or column_parts == panels):
                row_parts += 1
            elif column_parts < panels:
                column_parts += 1
            else:
                break
        self._splits = [split(work, units, threads)]
        self._table = [word for axis in reversed(product.batch) for word in axis] or [1, 0, 0]
        # The last short tile may reach a row past the block.
        height = math.ceil(strips / row_parts) * panel.height + 1
        width = math.ceil(panels / column_parts) * panel.width
        self._fields = fields = dict(zip(Product._fields[:-1], product[:-1], strict=True))
        fields |= {"row_parts": row_parts, "column_parts": column_parts, "depth_parts": depth_parts}
        fields |= {"matrices": matrices, "axes": len(self._table) // 3, "stretch": stretch}
        fields |= {"is_packed": is_packed, "turns": turns, "height": height}
        # So few rows read whole panels where they lie.
        is_few = strips <= 2 and product.per_column == 4 and not is_packed
        fields["in_place"] = columns // panel.width if is_few else 0
        # An odd number of cache lines keeps the turned rows out of each other's cache sets.
        fields["pitch"], fields["panels"] = aligned(4 * stretch) | 64, aligned(32 * panel.width)
        fields["turned"] = fields["panels"] + (0 if is_packed else aligned(4 * stretch * width))
        end = fields["turned"] + turns * height * fields["pitch"]
        fields["stride"] = records.round_up(end, 128)
        owners = self._splits[0].workers
        fields["sums"] = owners * fields["stride"]
        fields["sums_bytes"] = aligned(4 * height * width) if stretch < depth else 0
        if depth_parts > 1:
            work = matrices * rows * columns * depth_parts
            self._splits.append(split(work, units // depth_parts, owners, _JOIN))
            owners = units
        self.scratch_bytes = fields["sums"] + owners * fields["sums_bytes"]

    def bind(self, arrays: Sequence[Array], scratch: Array) -> Call:
        """The two factors come first among the epilogue's arrays."""
        places = {"left": arrays[0], "right": arrays[1], "scratch": scratch}
        fields = self._fields | {name: address(array) for name, array in places.items()}
        fields["streamed"] = self._epilogue.streams(arrays)
        launch = self._panel, fields, self._splits, self._epilogue, arrays
        return records.bind(_multiply, *launch, table=self._table)


def _multiply(code: Emitter, job: Any, panel: Panel) -> None:
    parts = code.let(select(job.phase.eq(_JOIN), 1, job.depth_parts))
    count = job.matrices * job.row_parts * job.column_parts * parts
    with code.loop(*records.own_range(code, job, count)) as number:
        unit = _Unit(code, job, panel, number.index, parts)
        with code.loop(unit.low, unit.high, job.stretch) as k:
            unit.add_stretch(k.index)


class _Unit:
    """Inside the kernel: a block of one result, and one of so many `parts` of the depth."""

    def __init__(self, code: Emitter, job: Any, panel: Panel, number: Expr, parts: Expr) -> None:
        self._code, self._job, self._panel = code, job, panel
        self._own = code.let(job.scratch + job.thread * job.stride)
        self._is_join, block = code.let(job.phase.eq(_JOIN)), code.let(number // parts)
        panels, rest = (job.columns + (panel.width - 1)) // panel.width, block // job.column_parts
        self._panels = [*map(code.let, share(panels, block % job.column_parts, job.column_parts))]
        strips = (job.rows + (panel.height - 1)) // panel.height
        ends = share(strips, rest % job.row_parts, job.row_parts)
        top, bottom = (minimum(end * panel.height, job.rows) for end in ends)
        matrix, self._rows = code.let(rest // job.row_parts), code.let(bottom - top)
        self._first_row = code.let(matrix * job.rows + top)
        low, high = share(job.depth, number % parts, parts)
        self.low, self.high = code.let(low), code.let(select(self._is_join, low + 1, high))
        starts = [matrix, job.left + top * job.per_row, job.right]
        with code.loop(job.table, job.table + job.axes * 24, 24, starts) as axis:
            (flat, left, right), size = axis.carried, code.load(axis.index)
            moves = [flat % size * code.load(axis.index + at) for at in (8, 16)]
            axis.carried = [flat // size, left + moves[0], right + moves[1]]
        _, self._left, self._right = axis.carried
        owner = select(job.depth_parts > 1, block * job.depth_parts + number % parts, job.thread)
        self._sums = code.let(job.scratch + job.sums + owner * job.sums_bytes)

    def add_stretch(self, k: Expr) -> None:
        code, job, panel, (first, last) = self._code, self._job, self._panel, self._panels
        depth = code.let(select(self._is_join, 0, minimum(self.high - k, job.stretch)))
        right, right_bytes = self._packed(k, depth)
        left, per_row, step = self._turned(k, depth)
        earlier = code.let(select(self._is_join, job.depth_parts, (k > self.low).astype("int64")))
        is_last = code.let(self._is_join | (job.depth_parts.eq(1) & (k + depth).eq(job.depth)))
        # Each tile prefetches a slice of the next strip's rows.
        slice_bytes = code.let(select(job.left_step.eq(4), depth * 4 // (last - first), 0))
        for rows in tiles.strips(code, self._rows, panel.height):
            starts = [code.let(left + row * per_row) for row in rows]
            with code.loop(0, last - first) as index:
                ahead = code.let(per_row * panel.height + index.index * slice_bytes)
                with code.loop(ahead, ahead + slice_bytes, 64) as line:
                    for start in starts:
                        code.prefetch(start + line.index, 2)
                sums = tiles.zeros(code, len(rows) * panel.vectors, panel.lanes)
                is_in_place = first + index.index < job.in_place
                lying = self._right + k * job.right_step + (first + index.index) * (4 * panel.width)
                pitch = code.let(select(is_in_place, job.right_step, 4 * panel.width))
                carried = [*sums, select(is_in_place, lying, right + index.index * right_bytes)]
                with code.loop(0, depth * step, step, carried) as along:
                    factors, (*sums, row) = [at + along.index for at in starts], along.carried
                    along.carried = [
                        *tiles.multiply_add(code, sums, factors, row),
                        row + pitch,
                    ]
                self._finish(rows, index.index, along.carried[:-1], earlier, is_last)

    def _packed(self, k: Expr, depth: Expr) -> tuple[Expr, Expr]:
        """Where the stretch of the block's first panel is, and how far apart the panels are."""
        code, job, panel, (first, last) = self._code, self._job, self._panel, self._panels
        pitch, scratch = 4 * panel.width, code.let(self._own + job.panels)
        band = code.let(select(job.per_column.eq(4), _BAND, job.stretch))
        with (
            code.when(job.is_packed.eq(0)),
            code.loop(0, depth, band) as top,
            code.loop(maximum(first, job.in_place), last) as index,
        ):
            low, high = panel.columns(code, index.index, job.columns)
            source = self._right + (k + top.index) * job.right_step + low * job.per_column
            sizes = code.let(high - low), code.let(minimum(depth - top.index, band))
            result = code.let(scratch + ((index.index - first) * depth + top.index) * pitch)
            pack_rows(
                code, panel, code.let(source), (job.per_column, job.right_step), sizes, result
            )
        start = select(job.is_packed, job.right + (first * job.depth + k) * pitch, scratch)
        return code.let(start), code.let(select(job.is_packed, job.depth, depth) * pitch)

    def _turned(self, k: Expr, depth: Expr) -> list[Expr]:
        """Where the stretch of the left factor is, and its steps for a row and along the depth."""
        code, job = self._code, self._job
        left, turned = code.let(self._left + k * job.left_step), code.let(self._own + job.turned)
        with code.when(job.turns):
            rows = (lambda i: left + i * job.left_step), (lambda i: turned + i * job.pitch)
            transpose.copy(code, (depth, self._rows), *rows)
        choices = (turned, left), (job.pitch, job.per_row), (integer(4), job.left_step)
        return [code.let(select(job.turns, *choice)) for choice in choices]

    def _finish(
        self, rows: Sequence[Expr], index: Expr, sums: Sequence[Expr], earlier: Expr, is_last: Expr
    ) -> None:
        """Adds so many `earlier` sums to the tile, and keeps it or stores it."""
        code, job, panel, pitch = self._code, self._job, self._panel, 4 * self._panel.width
        tile = code.let(self._sums + (index * job.height + rows[0]) * pitch)
        offsets = range(0, len(rows) * pitch, 4 * panel.lanes)
        with code.loop(0, earlier, 1, sums) as part:
            start = code.let(tile + part.index * job.sums_bytes)
            others = (code.load(start + offset, "float32", panel.lanes) for offset in offsets)
            part.carried = [code.let(value + next(others)) for value in part.carried]
        with code.when(~is_last):
            for offset, value in zip(offsets, part.carried, strict=True):
                code.store(tile + offset, value)
        with code.when(is_last):
            columns = panel.columns(code, self._panels[0] + index, job.columns)
            pixels = [code.let(self._first_row + row) for row in rows]
            tiles.finish(code, job, panel, self._own, pixels, columns, part.carried)
