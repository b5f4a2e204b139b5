"""Winograd's tiles in two dimensions: 4x4 results of a 3x3 filter, from 36 products."""

from collections.abc import Callable, Sequence
from typing import Any

from cpu_links.jit import records, tiles
from cpu_links.jit.convolution.winograd import grid, guard, transforms
from cpu_links.jit.emitter import Emitter, integer
from hetu_bn.kernels.ir import Expr, select

POSITIONS = 36
HEIGHT, FILTER_ROWS = 4, 3  # the rows of a tile's results, and of a piece of the filter
CENTRAL_ROWS = (2, 3)  # of a tile's pixels: each result's window has one of them

Transform = Callable[..., Sequence[Expr]]


def _both_ways(transform: Transform, values: Sequence[Expr], side: int) -> list[Expr]:
    columns = [transform(*values[j::side]) for j in range(side)]
    return [value for row in zip(*columns, strict=True) for value in transform(*row)]


def from_filter(*taps: Expr) -> Sequence[Expr]:
    """A piece of the filter, at each position."""
    return _both_ways(transforms.from_filter, taps, 3)


def to_filter(*sums: Expr) -> Sequence[Expr]:
    """The gradients of a piece's taps, from its sums at each position."""
    return _both_ways(transforms.to_filter, sums, 6)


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
    for tile, plane, y, x in grid.each(code, job, *block):
        if of_result:
            target = code.let(job.own_outputs + tile * job.columns * 4)
            _transform(code, job, lanes, own, (plane, y, x), target)
            continue
        peak = code.let(job.own_peaks + tile * 64) if peaks else None
        if peak:
            code.store(peak, guard.zero(code, lanes))
        for piece, z, row, column in grid.pieces(code, job):
            source, exists = grid.source_plane(job, plane, z)
            # A plane that does not exist is read above its top, where all is padding.
            top = select(exists, y - job.top + row * job.gap_y, job.gap_y * -6)
            corner = source, code.let(top), code.let(x - job.left + column * job.gap_x)
            target = code.let(job.own_inputs + (tile * job.depth + piece * job.channels) * 4)
            _transform(code, job, lanes, own, corner, target, is_source=True, peak=peak)


def _transform(
    code: Emitter,
    job: Any,
    lanes: int,
    own: Expr,
    corner: Sequence[Expr],
    target: Expr,
    is_source: bool = False,
    peak: Expr | None = None,
) -> None:
    """One tile: down its columns into the worker's scratch, and then along its rows."""
    transform: Transform = transforms.from_input if is_source else transforms.from_output
    if is_source:
        image, height, width, depth = job.source, job.height, job.width, job.channels
        apart, size = job.input_plane, 6
    else:
        image, height, width, depth = job.result, job.out_height, job.out_width, job.filters
        apart, size = job.output_plane, 4
    (plane, top, left), vector, step = corner, 4 * lanes, code.let(depth * 4 * job.gap_x)
    start, rows = image + ((plane * height + top) * width + left) * depth * 4, []
    for down in (job.gap_y * i for i in range(size)):
        exists, row = records.within(top + down, height), start + width * depth * 4 * down
        rows.append(code.let(select(exists, row, own + job.zeros)))
    low, high = map(code.let, grid.inside(left, job.gap_x, width, size))
    for span in (0, low), (high, size):
        with code.loop(*span) as j:
            for i, zero in enumerate(tiles.zeros(code, 6, lanes)):
                code.store(own + (j.index + 6 * i) * vector, zero)
    for channel in records.vectors(code, depth, lanes):
        with code.loop(low, high, 1, [code.load(peak, "int32", lanes)] if peak else []) as j:
            offset = code.let(j.index * step + channel * 4)
            column = [code.load(row + offset, "float32", lanes) for row in rows]
            for i, value in enumerate(transform(*column)):
                code.store(own + j.index * vector + 6 * i * vector, value)
            if peak:
                j.carried = [guard.largest([*map(guard.magnitude, column), *j.carried])]
        if peak:
            code.store(peak, j.carried[0])
        with code.loop(0, 6) as line:
            at = own + line.index * (6 * vector)
            values = [code.load(at + k * vector, "float32", lanes) for k in range(size)]
            first = target + channel * 4 + line.index * apart * 6
            for k, value in enumerate(transform(*values)):
                code.store(first + apart * k, value)


def scatter(code: Emitter, job: Any, lanes: int, own: Expr, first: Expr, count: Expr) -> None:
    """Transforms a block of products back, and finishes each result that is not redone."""
    vector, apart = 4 * lanes, job.output_plane
    for tile, plane, y, x in grid.each(code, job, first, count):
        corner = code.let((plane * job.out_height + y) * job.out_width + x)
        # The mask's bits are set for the columns beyond the image too.
        beyond = (integer(15) << grid.inside(x, job.gap_x, job.out_width, 4)[1] & 15) * 0x1111
        skipped = code.let(code.load(own + job.redone + tile * 8) | beyond)
        lines = code.let(grid.inside(y, job.gap_y, job.out_height, 4)[1])
        for channel in records.vectors(code, job.filters, lanes):
            with code.loop(0, 6) as j:
                start = job.own_outputs + (tile * job.columns + channel) * 4 + j.index * apart
                column = [code.load(start + apart * (6 * i), "float32", lanes) for i in range(6)]
                for i, value in enumerate(transforms.to_output(*column)):
                    code.store(own + j.index * vector + 6 * i * vector, value)
            with code.loop(0, lines) as line:
                at = own + line.index * (6 * vector)
                row = [code.load(at + k * vector, "float32", lanes) for k in range(6)]
                for k, value in enumerate(map(code.let, transforms.to_output(*row))):
                    with code.when((skipped >> line.index * 4 & 1 << k).eq(0)):
                        pixel = corner + line.index * job.gap_y * job.out_width + job.gap_x * k
                        job.epilogue.finish([(value, pixel)], channel)
