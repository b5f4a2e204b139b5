"""Winograd's tiles in two dimensions: 4x4 results of a 3x3 filter, from 36 products."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cpu_links.jit import records, tiles
from cpu_links.jit.convolution.winograd import guard, transforms
from cpu_links.jit.emitter import Emitter, integer
from hetu_bn.kernels.ir import Expr, maximum, minimum, select

POSITIONS = 36
HEIGHT, FILTER_ROWS = 4, 3  # the rows of a tile's results, and of the filter
CENTRAL_ROWS = (2, 3)  # of a tile's pixels: each result's window has one of them

Transform = Callable[..., Sequence[Expr]]


def _both_ways(transform: Transform, rows: Sequence[Sequence[Expr]]) -> list[Expr]:
    columns = [transform(*column) for column in zip(*rows, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in transform(*row)]


def each(code: Emitter, job: Any, first: Expr, count: Expr) -> Iterator[Sequence[Expr]]:
    """Yields in a loop: the tile's place in the block, its sample, and its corner in the result."""
    across, down = (job.out_width + 3) // 4, (job.out_height + 3) // 4
    corner = [first // across // down, first // across % down * 4, first % across * 4]
    with code.loop(0, count, 1, corner) as tile:
        sample, y, x = tile.carried
        yield tile.index, sample, y, x
        in_row = x + 4 < job.out_width
        in_image = in_row | (y + 4 < job.out_height)
        next_y = select(in_row, y, select(in_image, y + 4, 0))
        tile.carried = [select(in_image, sample, sample + 1), next_y, select(in_row, x + 4, 0)]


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
    transform: Transform = transforms.from_output if of_result else transforms.from_input
    if of_result:
        image, height, width, depth = job.result, job.out_height, job.out_width, job.filters
        target, plane, pitch, size = job.own_outputs, job.output_plane, job.columns * 4, 4
    else:
        image, height, width, depth = job.source, job.height, job.width, job.channels
        target, plane, pitch, size = job.own_inputs, job.input_plane, job.channels * 4, 6
    step, vector = code.let(depth * 4), 4 * lanes
    for tile, sample, y, x in each(code, job, *block):
        if peaks:
            code.store(peak := code.let(job.own_peaks + tile * 64), guard.zero(code, lanes))
        top, left = (y, x) if of_result else (y - job.top, x - job.left)
        corner, rows = image + ((sample * height + top) * width + left) * step, []
        for i in range(size):
            inside = records.within(top + i, height)
            rows.append(code.let(select(inside, corner + width * step * i, own + job.zeros)))
        low = code.let(minimum(maximum(-left, 0), size))
        high = code.let(maximum(minimum(width - left, size), low))
        for span in (0, low), (high, size):
            with code.loop(*span) as j:
                for i, zero in enumerate(tiles.zeros(code, 6, lanes)):
                    code.store(own + (j.index + 6 * i) * vector, zero)
        for channel in records.vectors(code, depth, lanes):
            so_far = [code.load(peak, "int32", lanes)] if peaks else []
            with code.loop(low, high, 1, so_far) as j:
                offset = code.let(j.index * step + channel * 4)
                column = [code.load(row + offset, "float32", lanes) for row in rows]
                for i, value in enumerate(transform(*column)):
                    code.store(own + j.index * vector + 6 * i * vector, value)
                if peaks:
                    j.carried = [guard.largest([*map(guard.magnitude, column), *j.carried])]
            if peaks:
                code.store(peak, j.carried[0])
            with code.loop(0, 6) as line:
                at = own + line.index * (6 * vector)
                row = [code.load(at + k * vector, "float32", lanes) for k in range(size)]
                start = target + tile * pitch + channel * 4 + line.index * plane * 6
                for k, value in enumerate(transform(*row)):
                    code.store(start + plane * k, value)


def scatter(code: Emitter, job: Any, lanes: int, own: Expr, first: Expr, count: Expr) -> None:
    """Transforms a block of products back, and finishes each result that is not redone."""
    vector, plane = 4 * lanes, job.output_plane
    for tile, sample, y, x in each(code, job, first, count):
        corner = code.let((sample * job.out_height + y) * job.out_width + x)
        # The mask's bits are set for the columns beyond the image too.
        beyond = (integer(15) << minimum(job.out_width - x, 4) & 15) * 0x1111
        skipped = code.let(code.load(own + job.redone + tile * 8) | beyond)
        for channel in records.vectors(code, job.filters, lanes):
            with code.loop(0, 6) as j:
                start = job.own_outputs + (tile * job.columns + channel) * 4 + j.index * plane
                column = [code.load(start + plane * (6 * i), "float32", lanes) for i in range(6)]
                for i, value in enumerate(transforms.to_output(*column)):
                    code.store(own + j.index * vector + 6 * i * vector, value)
            with code.loop(0, minimum(job.out_height - y, 4)) as line:
                at = own + line.index * (6 * vector)
                row = [code.load(at + k * vector, "float32", lanes) for k in range(6)]
                for k, value in enumerate(map(code.let, transforms.to_output(*row))):
                    with code.when((skipped >> line.index * 4 & 1 << k).eq(0)):
                        pixel = corner + line.index * job.out_width + k
                        job.epilogue.finish([(value, pixel)], channel)


def from_filter(job: Any, row: Expr, tap: Callable[[int, Expr], Expr]) -> Sequence[Expr]:
    """A row of the transformed filter, at each position."""
    return _both_ways(
        transforms.from_filter, [[tap(i, integer(j)) for j in range(3)] for i in range(3)]
    )


def to_filter(sums: Sequence[Expr]) -> Sequence[Expr]:
    """The taps' gradients, from a row's sums at each position."""
    return _both_ways(transforms.to_filter, [sums[i : i + 6] for i in range(0, 36, 6)])


def write_gradient(code: Emitter, job: Any, row: Expr, first: Expr, taps: Sequence[Expr]) -> None:
    """Stores a row's taps, for one vector of filters."""
    for lane, (tap, value) in itertools.product(range(code.width_of(taps[0])), enumerate(taps)):
        at = job.weight + ((first + lane) * job.channels + row) * 36 + 4 * tap
        code.store(at, code.lanes(value, lane))
