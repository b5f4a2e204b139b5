"""Winograd's tiles in one dimension: 4 results of 3 taps, from 6 products.

A longer filter is several pieces of 3 taps, which lie side by side in the depth of the products.
The last piece may overlap the one before it, and then has zeros for the taps that they share.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cpu_links.jit.convolution import records, transforms
from cpu_links.jit.emitter import Emitter
from hetu_bn.kernels.ir import Expr, minimum, select

POSITIONS = 6


def _tiles(code: Emitter, job: Any, first: Expr, count: Expr) -> Iterator[Sequence[Expr]]:
    """Yields in a loop: the tile's place in the block, its sample, and its start in the result."""
    across = (job.out_width + 3) // 4
    with code.loop(0, count, 1, [first // across, first % across * 4]) as tile:
        sample, x = tile.carried
        yield tile.index, sample, x
        goes_on = x + 4 < job.out_width
        tile.carried = [select(goes_on, sample, sample + 1), select(goes_on, x + 4, 0)]


def gather(
    code: Emitter, job: Any, lanes: int, own: Expr, first: Expr, count: Expr, of_result: bool
) -> None:
    """Transforms a block of tiles of the source or, for the filter's gradient, of the result."""
    transform: Callable[..., Sequence[Expr]]
    if of_result:
        image, width, channels, size = job.result, job.out_width, job.filters, 4
        target, plane, pitch = own + job.outputs, job.output_plane, job.columns
        transform = transforms.from_output
    else:
        image, width, channels, size = job.source, job.width, job.channels, 6
        target, plane, pitch = own + job.inputs, job.input_plane, job.depth
        transform = transforms.from_input
    for tile, sample, x in _tiles(code, job, first, count):
        with code.loop(0, 1 if of_result else job.kernel, 3, [target + tile * pitch * 4]) as piece:
            left = x if of_result else x - job.left + minimum(piece.index, job.kernel - 3)
            pixels, (start,) = [], piece.carried
            for i in range(size):
                inside = (left + i).bitcast("uint64") < width.bitcast("uint64")
                pixel = image + (sample * width + left + i) * channels * 4
                pixels.append(code.let(select(inside, pixel, own + job.zeros)))
            for channel in records.vectors(code, channels, lanes):
                values = [code.load(pixel + channel * 4, "float32", lanes) for pixel in pixels]
                for position, value in enumerate(transform(*values)):
                    code.store(start + channel * 4 + plane * position, value)
            piece.carried = [start + channels * 4]


def scatter(code: Emitter, job: Any, lanes: int, own: Expr, first: Expr, count: Expr) -> None:
    """Transforms a block of products back, and finishes each result."""
    for tile, sample, x in _tiles(code, job, first, count):
        for channel in records.vectors(code, job.filters, lanes):
            start = own + job.outputs + (tile * job.columns + channel) * 4
            values = [code.load(start + job.output_plane * i, "float32", lanes) for i in range(6)]
            for k, value in enumerate(map(code.let, transforms.to_output(*values))):
                with code.when(x + k < job.out_width):
                    job.writer.finish([(value, sample * job.out_width + x + k)], channel)


def _taps(job: Any, row: Expr) -> list[tuple[Expr, Expr]]:
    """For a row of the depth: its piece's taps, and whether each is that piece's own."""
    first = row // job.channels * 3
    taps = (minimum(first, job.kernel - 3) + j for j in range(3))
    return [(tap, tap >= first) for tap in taps]


def from_filter(job: Any, row: Expr, tap: Callable[[int, Expr], Expr]) -> Sequence[Expr]:
    """A row of the transformed filter, at each position."""
    return transforms.from_filter(*(select(own, tap(0, j), 0) for j, own in _taps(job, row)))


def write_gradient(code: Emitter, job: Any, row: Expr, first: Expr, sums: Sequence[Expr]) -> None:
    """Transforms a row's sums back, for one vector of filters."""
    for (tap, own), value in zip(_taps(job, row), transforms.to_filter(*sums), strict=True):
        with code.when(own):
            for lane in range(code.width_of(value)):
                at = ((first + lane) * job.channels + row % job.channels) * job.kernel + tap
                code.store(job.weight + at * 4, code.lanes(value, lane))
