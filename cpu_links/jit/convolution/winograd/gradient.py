"""The filter's gradient of a Winograd convolution. Each owner of tiles sums them in order.

The transformed sums hold products of pixels that no tap brings together. Those cancel when the
sums are transformed back, and leave their rounding behind. So if all of a channel's or a filter's
gradients at some tap are far smaller than their sums, or a sum is not finite, the direct kernel
computes the gradient again.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cpu_links.calls import Array, Call, address
from cpu_links.jit import records, tiles
from cpu_links.jit.convolution.direct import gradient as direct
from cpu_links.jit.convolution.winograd import blocks, grid, guard, matmul
from cpu_links.jit.convolution.winograd.blocks import GATHER, MULTIPLY, SCATTER, STAGES, Block
from cpu_links.jit.convolution.winograd.filters import Variant
from cpu_links.jit.emitter import Emitter, integer
from cpu_links.jit.sharing import Split, team_size
from cpu_links.jit.table import Table
from hetu_bn.kernels.convolution import Convolution
from hetu_bn.kernels.ir import Expr, maximum, minimum, select

_WRITTEN_ROWS = 4  # at least, by one piece: fewer would share their cache lines with other pieces
# By the taps of a row: how many times larger than the gradients their sums may be. For random
# images they are about 6 and 40 times as large, and the rest is room for chance.
_SPREADS = {3: 2**10, 9: 2**13}
_HUGE = 0x7B800000  # the magnitude of 2^120: a larger sum may overflow on the way back


class FilterGradient(blocks.OverTiles):
    def __init__(self, problem: Convolution, threads: int) -> None:
        super().__init__(problem, threads)
        self._fallback, fields = direct.FilterGradient(problem, threads), self._fields
        owners, nbytes = fields["owners"], self.filter.matrices_bytes
        self._summing = [Split(owners, owners)]
        if self.is_shared:
            self._summing = list(self._shared_launches(range(SCATTER)))
        writers = min(
            team_size(nbytes * (owners + 4) // 4, threads), fields["depth"] // _WRITTEN_ROWS
        )
        self._writing, fields["writers"], fields["peaks"] = Split(writers, writers), writers, 0
        fields["sums"] = self._lay_out(
            max(each.workers for each in (*self._summing, self._writing))
        )
        fields["sums_bytes"], fields["maxima"] = nbytes, fields["sums"] + owners * nbytes
        # For each piece of the filter: each column's largest sum, and its largest gradient by tap.
        count = fields["filter_pieces"] * _peak_count(self._variant) * fields["columns"]
        fields["maxima_bytes"] = records.round_up(4 * count, 128)
        end = fields["maxima"] + writers * fields["maxima_bytes"]
        self.scratch_bytes = max(end, self._fallback.scratch_bytes)

    def bind(self, arrays: Sequence[Array], scratch: Array) -> Call:
        """Binds the source, the result's gradient, and the filter's, which is plain."""
        names, failed = ("source", "result", "weight", "scratch", "failed"), np.zeros(1, np.int64)
        places = map(address, [*arrays, scratch, failed])
        fields = self._fields | dict(zip(names, places, strict=True))
        kernels = (_sum, self._summing), (_write, [self._writing]), (_check_columns, [Split(1, 1)])
        launches = [records.bind(body, self._variant, fields, splits) for body, splits in kernels]
        return Table.joined([*launches, self._fallback.bind(arrays, scratch).only_if(failed)])


def _peak_count(variant: Variant) -> int:
    return int(1 + 3 * variant.tiles.FILTER_ROWS)


def _sum(code: Emitter, job: Any, variant: Variant) -> None:
    grid.assume(job, variant.known)
    own, is_shared = code.let(job.scratch + job.thread * job.stride), blocks.is_shared(job)
    with code.when(job.piece.eq(0)):
        code.store(job.failed, integer(0))
    tiles.clear(code, own + job.zeros, own + job.zeros_end)
    owner, first = select(is_shared, 0, job.piece), select(is_shared, job.phase // len(STAGES), 0)
    with code.loop(first, select(is_shared, first + 1, job.blocks)) as index:
        block = Block.of(code, job, owner, index.index)
        with code.when(blocks.runs(job, GATHER)):
            span = blocks.own_tiles(code, job, block)
            with code.when((job.columns > job.filters) & index.index.eq(first)):
                _clear_spare_lanes(code, job, variant, span[1])
            variant.tiles.gather(code, job, variant.channel_lanes, own, *span)
            variant.tiles.gather(code, job, variant.filter_lanes, own, *span, of_result=True)
        with code.when(blocks.runs(job, MULTIPLY) & block.size.ne(0)):
            sums = code.let(job.scratch + job.sums + owner * job.sums_bytes)
            _add_block(code, job, variant, block, sums, index.index > 0)


def _clear_spare_lanes(code: Emitter, job: Any, variant: Variant, count: Expr) -> None:
    with code.loop(0, variant.tiles.POSITIONS) as position:
        start = job.own_outputs + position.index * job.output_plane
        tiles.clear(code, start, start + count * job.columns * 4, variant.lanes)


def _add_block(
    code: Emitter, job: Any, variant: Variant, block: Block, sums: Expr, adds: Expr
) -> None:
    inputs, outputs = block.scratch + job.inputs, block.scratch + job.outputs
    products = matmul.Products(
        job.depth,
        block.size,
        lambda at, row, tile: inputs + at * job.input_plane + tile * job.depth * 4 + row * 4,
        lambda at, tile, column, _: (
            outputs + at * job.output_plane + column * 4 + tile * job.columns * 4
        ),
        lambda at: sums + at * job.matrix_bytes,
        adds,
    )
    images = (job.source, job.channels * 4, False), (job.result, job.filters * 4, True)
    ahead = [blocks.first_touched(job, block.following, *image) for image in images]
    sizes = variant.tiles.POSITIONS, variant.lanes
    matmul.multiply(code, job, sizes, products, blocks.own_part(job), ahead)


def _write(code: Emitter, job: Any, variant: Variant) -> None:
    grid.assume(job, variant.known)
    maxima = code.let(job.scratch + job.maxima + job.piece * job.maxima_bytes)
    tiles.clear(code, maxima, maxima + job.maxima_bytes)
    with code.loop(*records.own_range(code, job, job.depth)) as row:
        _write_row(code, job, variant, job.scratch + job.thread * job.stride, row.index)


def _write_row(code: Emitter, job: Any, variant: Variant, own: Expr, row: Expr) -> None:
    """Adds up the owners' sums of one row, transforms them back, and checks the row."""
    lanes, positions = variant.filter_lanes, variant.tiles.POSITIONS
    zeros = [guard.zero(code, lanes)] * _peak_count(variant)
    places = [[*map(code.let, tap)] for tap in grid.taps(job, row, variant.tiles.FILTER_ROWS)]
    pitch = code.let(job.channels * job.taps * 4)
    with code.loop(0, job.filters, lanes, zeros) as vector:
        column = code.let(minimum(vector.index, job.filters - lanes))
        start = job.scratch + job.sums + (row * job.columns + column) * 4
        with code.loop(0, positions, 1, zeros[:1]) as position:
            with code.loop(0, job.owners, 1, tiles.zeros(code, 1, lanes)) as owner:
                at = start + position.index * job.matrix_bytes + owner.index * job.sums_bytes
                owner.carried = [owner.carried[0] + code.load(at, "float32", lanes)]
            code.store(own + position.index * (4 * lanes), owner.carried[0])
            position.carried = [maximum(position.carried[0], guard.magnitude(owner.carried[0]))]
        sums = [code.load(own + 4 * lanes * i, "float32", lanes) for i in range(positions)]
        taps = list(map(code.let, variant.tiles.to_filter(*sums)))
        for (*tap, is_own), value in zip(places, taps, strict=True):
            with code.when(is_own):
                pair = column * job.channels + row % job.channels
                first = code.let(job.weight + (pair * job.taps + grid.tap_number(job, *tap)) * 4)
                for lane in range(lanes):
                    code.store(first + pitch * lane, code.lanes(value, lane))
        sizes = [*position.carried, *map(guard.magnitude, taps)]
        peaks = _column_peaks(job, variant, job.piece, row // job.channels, column)
        for at, size in zip(peaks, sizes, strict=True):
            code.store(at, maximum(code.load(at, "int32", lanes), size))
        vector.carried = list(map(maximum, vector.carried, sizes))
    _check(code, job, [code.across(peak, maximum) for peak in vector.carried])


def _column_peaks(
    job: Any, variant: Variant, writer: Expr, piece: Expr, column: Expr
) -> list[Expr]:
    start, count = job.scratch + job.maxima + writer * job.maxima_bytes, _peak_count(variant)
    return [start + ((piece * count + i) * job.columns + column) * 4 for i in range(count)]


def _check_columns(code: Emitter, job: Any, variant: Variant) -> None:
    lanes = variant.filter_lanes
    with code.loop(0, job.filter_pieces) as piece:
        for column in records.vectors(code, job.filters, lanes):
            zeros = [guard.zero(code, lanes)] * _peak_count(variant)
            with code.loop(0, job.writers, 1, zeros) as writer:
                places = _column_peaks(job, variant, writer.index, piece.index, column)
                peaks = [code.load(at, "int32", lanes) for at in places]
                writer.carried = list(map(maximum, writer.carried, peaks))
            _check(code, job, writer.carried)


def _check(code: Emitter, job: Any, peaks: Sequence[Expr]) -> None:
    """Asks for the direct kernel if, in any lane, a tap's peak is lost beside that of the sums."""
    sums, *taps = peaks
    is_lost = functools.reduce(minimum, taps) < guard.divided(sums, _SPREADS[len(taps)])
    with code.when(code.across((is_lost | (sums >= _HUGE)).astype("int32"), maximum)):
        code.store(job.failed, integer(1))
