"""The filter's gradient of a Winograd convolution. Each worker sums its tiles in a fixed order.

The transformed sums hold products of pixels that no tap brings together. Those cancel when the
sums are transformed back, and leave their rounding behind. So if all of a channel's or a filter's
gradients at some tap are far smaller than their sums, or a sum is not finite, the direct kernel
computes the gradient again.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cpu_links.calls import Array, Call, address, chain
from cpu_links.jit.convolution import matmul, records
from cpu_links.jit.convolution.direct import gradient as direct
from cpu_links.jit.convolution.winograd import guard
from cpu_links.jit.convolution.winograd.convolve import (
    Block,
    OverTiles,
    Variant,
    blocks,
    first_touched,
    products,
)
from cpu_links.jit.emitter import Emitter, integer
from cpu_links.jit.team import Team, share
from hetu_bn.kernels.convolution import Convolution
from hetu_bn.kernels.ir import Expr, maximum, minimum, select

# By the taps of a row: how many times larger than the gradients their sums may be. For random
# images they are about 6 and 40 times as large, and the rest is room for chance.
_SPREADS = {3: 2**10, 9: 2**13}
_HUGE = 0x7B800000  # the magnitude of 2^120: a larger sum may overflow on the way back


class FilterGradient(OverTiles):
    def __init__(self, problem: Convolution, threads: int, fallback: direct.FilterGradient) -> None:
        super().__init__(problem, threads)
        self._fallback, fields = fallback, self._fields
        # For each piece of the filter: each column's largest sum, and its largest gradient by tap.
        peaks = fields["depth"] // problem.channels * _peak_count(self._variant) * fields["columns"]
        self._reserve(sums=self.filter.matrices_bytes, peaks=4 * peaks)
        self.scratch_bytes = max(self.scratch_bytes, fallback.scratch_bytes)

    def bind(self, arrays: Sequence[Array], scratch: Array) -> Call:
        """Binds the source, the result's gradient, and the filter's, which is plain."""
        failed = np.zeros(1, np.int64)
        names, places = (
            ("source", "result", "weight", "scratch", "failed"),
            [*arrays, scratch, failed],
        )
        fields = self._fields | dict(zip(names, map(address, places), strict=True))
        first = records.bind(_filter_gradient, self._variant, fields, self._threads)
        first.__dict__["keep"] = failed
        return chain([first, self._fallback.bind(arrays, scratch, wanted=failed)])


def _peak_count(variant: Variant) -> int:
    return int(1 + 3 * variant.tiles.FILTER_ROWS)


def _filter_gradient(code: Emitter, team: Team, job: Any, variant: Variant) -> None:
    with code.when(team.thread.eq(0)):
        code.store(job.failed, integer(0))
    with code.loop(team.thread, job.workers, team.threads) as worker:
        own = code.let(job.scratch + worker.index * job.stride)
        matmul.clear(code, own + job.zeros, own + job.inputs)
        has_spare_lanes = job.columns > job.filters
        matmul.clear(code, own + select(has_spare_lanes, job.outputs, job.sums), own + job.stride)
        with blocks(code, job, worker.index) as block:
            _add_block(code, job, variant, own, block)
    team.barrier()
    with code.loop(*share(job.depth, team.thread, team.threads)) as row:
        _write_row(code, job, variant, job.scratch + team.thread * job.stride, row.index)
    team.barrier()
    with code.loop(*share(job.depth // job.channels, team.thread, team.threads)) as piece:
        _check_columns(code, job, variant, piece.index)


def _add_block(code: Emitter, job: Any, variant: Variant, own: Expr, block: Block) -> None:
    """Adds a block of tiles to a worker's transformed gradient."""
    first, count, _ = block
    lanes, plane = variant.filter_lanes, job.depth * job.columns * 4
    variant.tiles.gather(code, job, variant.channel_lanes, own, first, count)
    variant.tiles.gather(code, job, lanes, own, first, count, of_result=True)
    images = (job.source, job.channels * 4, False), (job.result, job.filters * 4, True)
    products(
        code,
        job,
        variant,
        (job.depth, count),
        lambda at, row, tile: (
            own + job.inputs + at * job.input_plane + tile * job.depth * 4 + row * 4
        ),
        lambda at, tile, column, _: (
            own + job.outputs + at * job.output_plane + column * 4 + tile * job.columns * 4
        ),
        lambda at: own + job.sums + at * plane,
        [first_touched(job, block.following, *image) for image in images],
        adds=True,
    )


def _write_row(code: Emitter, job: Any, variant: Variant, own: Expr, row: Expr) -> None:
    """Adds up the workers' sums of one row, transforms them back, and checks the row."""
    lanes, positions = variant.filter_lanes, variant.tiles.POSITIONS
    plane, zeros = job.depth * job.columns * 4, [guard.zero(code, lanes)] * _peak_count(variant)
    with code.loop(0, job.filters, lanes, zeros) as vector:
        column = code.let(minimum(vector.index, job.filters - lanes))
        start = job.scratch + job.sums + (row * job.columns + column) * 4
        with code.loop(0, positions, 1, zeros[:1]) as position:
            with code.loop(0, job.workers, 1, matmul.zeros(code, 1, lanes)) as worker:
                at = start + position.index * plane + worker.index * job.stride
                worker.carried = [worker.carried[0] + code.load(at, "float32", lanes)]
            code.store(own + position.index * (4 * lanes), worker.carried[0])
            position.carried = [maximum(position.carried[0], guard.magnitude(worker.carried[0]))]
        sums = [code.load(own + 4 * lanes * i, "float32", lanes) for i in range(positions)]
        taps = list(map(code.let, variant.tiles.to_filter(sums)))
        variant.tiles.write_gradient(code, job, row, column, taps)
        sizes = [*position.carried, *map(guard.magnitude, taps)]
        places = _column_peaks(job, variant, own, row // job.channels, column)
        for at, size in zip(places, sizes, strict=True):
            code.store(at, maximum(code.load(at, "int32", lanes), size))
        vector.carried = list(map(maximum, vector.carried, sizes))
    _check(code, job, [guard.across(code, peak) for peak in vector.carried])


def _column_peaks(job: Any, variant: Variant, own: Expr, piece: Expr, column: Expr) -> list[Expr]:
    count = _peak_count(variant)
    return [
        own + job.peaks + ((piece * count + i) * job.columns + column) * 4 for i in range(count)
    ]


def _check_columns(code: Emitter, job: Any, variant: Variant, piece: Expr) -> None:
    lanes = variant.filter_lanes
    for column in records.vectors(code, job.filters, lanes):
        zeros = [guard.zero(code, lanes)] * _peak_count(variant)
        with code.loop(0, job.workers, 1, zeros) as worker:
            places = _column_peaks(
                job, variant, job.scratch + worker.index * job.stride, piece, column
            )
            peaks = [code.load(at, "int32", lanes) for at in places]
            worker.carried = list(map(maximum, worker.carried, peaks))
        _check(code, job, worker.carried)


def _check(code: Emitter, job: Any, peaks: Sequence[Expr]) -> None:
    """Asks for the direct kernel if, in any lane, a tap's peak is lost beside that of the sums."""
    sums, *taps = peaks
    is_lost = functools.reduce(minimum, taps) < guard.divided(sums, _SPREADS[len(taps)])
    with code.when(guard.across(code, (is_lost | (sums >= _HUGE)).astype("int32"))):
        code.store(job.failed, integer(1))
