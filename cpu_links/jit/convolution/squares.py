"""Winograd's tiles in two dimensions: 4x4 results of a 3x3 filter, from 36 products."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cpu_links.jit.convolution import matmul, records, transforms
from cpu_links.jit.emitter import Emitter, integer
from hetu_bn.kernels.ir import Expr, maximum, minimum, select

POSITIONS = 36

Transform = Callable[..., Sequence[Expr]]


def _both_ways(transform: Transform, rows: Sequence[Sequence[Expr]]) -> list[Expr]:
    columns = [transform(*column) for column in zip(*rows, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in transform(*row)]


def _tiles(code: Emitter, job: Any, first: Expr, count: Expr) -> Iterator[Sequence[Expr]]:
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
    code: Emitter, job: Any, lanes: int, own: Expr, first: Expr, count: Expr, of_result: bool
) -> None:
    """Transforms a block of tiles of the source or, for the filter's gradient, of the result."""
    transform: Transform = transforms.from_output if of_result else transforms.from_input
    if of_result:
        image, height, width, depth = job.result, job.out_height, job.out_width, job.filters
        target, plane, pitch, size = own + job.outputs, job.output_plane, job.columns * 4, 4
    else:
        image, height, width, depth = job.source, job.height, job.width, job.channels
        target, plane, pitch, size = own + job.inputs, job.input_plane, job.channels * 4, 6
    step, vector = code.let(depth * 4), 4 * lanes
    for tile, sample, y, x in _tiles(code, job, first, count):
        top, left = (y, x) if of_result else (y - job.top, x - job.left)
        corner, rows = image + ((sample * height + top) * width + left) * step, []
        for i in range(size):
            inside = (top + i).bitcast("uint64") < height.bitcast("uint64")
            rows.append(code.let(select(inside, corner + width * step * i, own + job.zeros)))
        low = code.let(minimum(maximum(-left, 0), size))
        high = code.let(maximum(minimum(width - left, size), low))
        for span in (0, low), (high, size):
            with code.loop(*span) as j:
                for i, zero in enumerate(matmul.zeros(code, 6, lanes)):
                    code.store(own + (j.index + 6 * i) * vector, zero)
        for channel in records.vectors(code, depth, lanes):
            with code.loop(low, high) as j:
                offset = code.let(j.index * step + channel * 4)
                column = [code.load(row + offset, "float32", lanes) for row in rows]
                for i, value in enumerate(transform(*column)):
                    code.store(own + j.index * vector + 6 * i * vector, value)
            with code.loop(0, 6) as each:
                at = own + each.index * (6 * vector)
                row = [code.load(at + k * vector, "float32", lanes) for k in range(size)]
                start = target + tile * pitch + channel * 4 + each.index * plane * 6
                for k, value in enumerate(transform(*row)):
                    code.store(start + plane * k, value)


def scatter(code: Emitter, job: Any, lanes: int, own: Expr, first: Expr, count: Expr) -> None:
    """Transforms a block of products back, and finishes each result."""
    vector, plane = 4 * lanes, job.output_plane
    for tile, sample, y, x in _tiles(code, job, first, count):
        corner = code.let((sample * job.out_height + y) * job.out_width + x)
        for channel in records.vectors(code, job.filters, lanes):
            with code.loop(0, 6) as j:
                start = own + job.outputs + (tile * job.columns + channel) * 4 + j.index * plane
                column = [code.load(start + plane * (6 * i), "float32", lanes) for i in range(6)]
                for i, value in enumerate(transforms.to_output(*column)):
                    code.store(own + j.index * vector + 6 * i * vector, value)
            with code.loop(0, minimum(job.out_height - y, 4)) as each:
                at = own + each.index * (6 * vector)
                row = [code.load(at + k * vector, "float32", lanes) for k in range(6)]
                for k, value in enumerate(map(code.let, transforms.to_output(*row))):
                    with code.when(x + k < job.out_width):
                        pixel = corner + each.index * job.out_width + k
                        job.writer.finish([(value, pixel)], channel)


def from_filter(job: Any, row: Expr, tap: Callable[[int, Expr], Expr]) -> Sequence[Expr]:
    """A row of the transformed filter, at each position."""
    return _both_ways(
        transforms.from_filter, [[tap(i, integer(j)) for j in range(3)] for i in range(3)]
    )


def write_gradient(code: Emitter, job: Any, row: Expr, first: Expr, sums: Sequence[Expr]) -> None:
    """Transforms a row's sums back, for one vector of filters."""
    taps = _both_ways(transforms.to_filter, [sums[i : i + 6] for i in range(0, 36, 6)])
    for lane, (tap, value) in itertools.product(range(code.width_of(sums[0])), enumerate(taps)):
        at = job.weight + ((first + lane) * job.channels + row) * 36 + 4 * tap
        code.store(at, code.lanes(value, lane))
