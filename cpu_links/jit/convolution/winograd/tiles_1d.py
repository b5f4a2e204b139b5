"""Winograd's tiles in one dimension: 4 results of 3 taps, from 6 products.

A longer filter is several pieces of 3 taps, which lie side by side in the depth of the products.
The last piece may overlap the one before it, and then has zeros for the taps that they share.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cpu_links.jit import records
from cpu_links.jit.convolution.winograd import guard, transforms
from cpu_links.jit.emitter import Emitter, integer
from hetu_bn.kernels.ir import Expr, minimum, select

POSITIONS = 6
HEIGHT, FILTER_ROWS = 1, 1  # the rows of a tile's results, and of the filter
CENTRAL_ROWS = (0,)  # of a tile's pixels: each result's window has one of them


def each(code: Emitter, job: Any, first: Expr, count: Expr) -> Iterator[Sequence[Expr]]:
    """Yields in a loop: the tile's place in the block, its sample, and its corner in the result."""
    across = (job.out_width + 3) // 4
    with code.loop(0, count, 1, [first // across, first % across * 4]) as tile:
        sample, x = tile.carried
        yield tile.index, sample, integer(0), x
        goes_on = x + 4 < job.out_width
        tile.carried = [select(goes_on, sample, sample + 1), select(goes_on, x + 4, 0)]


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
    for tile, sample, _, x in each(code, job, *block):
        carried = [target + tile * pitch * 4, guard.zero(code, lanes)]
        with code.loop(0, 1 if of_result else job.kernel, 3, carried) as piece:
            left = x if of_result else x - job.left + minimum(piece.index, job.kernel - 3)
            pixels, (start, peak) = [], piece.carried
            for i in range(size):
                inside = records.within(left + i, width)
                pixel = image + (sample * width + left + i) * channels * 4
                pixels.append(code.let(select(inside, pixel, own + job.zeros)))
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
    for tile, sample, _, x in each(code, job, first, count):
        beyond = integer(15) << minimum(job.out_width - x, 4)
        skipped = code.let(code.load(own + job.redone + tile * 8) | beyond)
        for channel in records.vectors(code, job.filters, lanes):
            start = job.own_outputs + (tile * job.columns + channel) * 4
            values = [code.load(start + job.output_plane * i, "float32", lanes) for i in range(6)]
            for k, value in enumerate(map(code.let, transforms.to_output(*values))):
                with code.when((skipped & 1 << k).eq(0)):
                    job.epilogue.finish([(value, sample * job.out_width + x + k)], channel)


def _taps(job: Any, row: Expr) -> list[tuple[Expr, Expr]]:
    """For a row of the depth: its piece's taps, and whether each is that piece's own."""
    first = row // job.channels * 3
    taps = (minimum(first, job.kernel - 3) + j for j in range(3))
    return [(tap, tap >= first) for tap in taps]


def from_filter(job: Any, row: Expr, tap: Callable[[int, Expr], Expr]) -> Sequence[Expr]:
    """A row of the transformed filter, at each position."""
    return transforms.from_filter(*(select(own, tap(0, j), 0) for j, own in _taps(job, row)))


def to_filter(sums: Sequence[Expr]) -> Sequence[Expr]:
    """The taps' gradients, from a row's sums at each position."""
    return transforms.to_filter(*sums)


def write_gradient(code: Emitter, job: Any, row: Expr, first: Expr, taps: Sequence[Expr]) -> None:
    """Stores a row's taps, for one vector of filters."""
    for (tap, own), value in zip(_taps(job, row), taps, strict=True):
        with code.when(own):
            for lane in range(code.width_of(value)):
                at = ((first + lane) * job.channels + row % job.channels) * job.kernel + tap
                code.store(job.weight + at * 4, code.lanes(value, lane))
