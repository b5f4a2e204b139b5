"""Winograd's tiles in one dimension: 4 results of 3 taps, from 6 products."""

from collections.abc import Callable, Sequence
from typing import Any

from cpu_links.jit import records
from cpu_links.jit.convolution.winograd import grid, guard, transforms
from cpu_links.jit.emitter import Emitter, integer
from hetu_bn.kernels.ir import Expr, minimum, select

POSITIONS = 6
HEIGHT, FILTER_ROWS = 1, 1  # the rows of a tile's results, and of a piece of the filter
CENTRAL_ROWS = (0,)  # of a tile's pixels: each result's window has one of them

from_filter, to_filter = transforms.from_filter, transforms.to_filter


def gather(
    code: Emitter,
    job: Any,
    lanes: int,
    own: Expr,
    *block: Expr,
    of_result: bool = False,
    peaks: bool = False,
) -> None:
    """Transforms a block of tiles of the source or, for the filter's gradient, of the result.

    With `peaks`, it notes a vector of each tile's largest magnitudes.
    """
    transform: Callable[..., Sequence[Expr]]
    if of_result:
        image, width, channels, size = job.result, job.out_width, job.filters, 4
        target, plane, pitch = job.own_outputs, job.output_plane, job.columns
        transform = transforms.from_output
    else:
        image, width, channels, size = job.source, job.width, job.channels, 6
        target, plane, pitch = job.own_inputs, job.input_plane, job.depth
        transform = transforms.from_input
    for tile, sample, _, x in grid.each(code, job, *block):
        carried = [target + tile * pitch * 4, guard.zero(code, lanes)]
        with code.loop(0, 1 if of_result else job.kernel_x, 3, carried) as piece:
            left = (
                x
                if of_result
                else x - job.left + minimum(piece.index, job.kernel_x - 3) * job.gap_x
            )
            pixels, (start, peak) = [], piece.carried
            for column in (left + job.gap_x * i for i in range(size)):
                pixel = image + (sample * width + column) * channels * 4
                pixels.append(
                    code.let(select(records.within(column, width), pixel, own + job.zeros))
                )
            with code.loop(0, channels, lanes, [peak]) as channel:
                offset = code.let(minimum(channel.index, channels - lanes) * 4)
                values = [code.load(pixel + offset, "float32", lanes) for pixel in pixels]
                for position, value in enumerate(transform(*values)):
                    code.store(start + offset + plane * position, value)
                if peaks:
                    sizes = [*map(guard.magnitude, values), *channel.carried]
                    channel.carried = [guard.largest(sizes)]
            piece.carried = [start + channels * 4, *channel.carried]
        if peaks:
            code.store(job.own_peaks + tile * 64, piece.carried[1])


def scatter(code: Emitter, job: Any, lanes: int, own: Expr, first: Expr, count: Expr) -> None:
    """Transforms a block of products back, and finishes each result that is not redone."""
    for tile, sample, _, x in grid.each(code, job, first, count):
        beyond = integer(15) << grid.inside(x, job.gap_x, job.out_width, 4)[1]
        skipped = code.let(code.load(own + job.redone + tile * 8) | beyond)
        for channel in records.vectors(code, job.filters, lanes):
            start = job.own_outputs + (tile * job.columns + channel) * 4
            values = [code.load(start + job.output_plane * i, "float32", lanes) for i in range(6)]
            for k, value in enumerate(map(code.let, transforms.to_output(*values))):
                with code.when((skipped & 1 << k).eq(0)):
                    pixel = sample * job.out_width + x + job.gap_x * k
                    job.epilogue.finish([(value, pixel)], channel)
