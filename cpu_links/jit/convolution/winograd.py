"""3x3 convolution at stride 1 by Winograd's F(4x4, 3x3): a quarter of the multiplications.

Each thread transforms a block of tiles, multiplies it while it is in cache, and transforms the
product back. Transformed data is 36 planes of (tiles in a block, channels), and a transformed
filter is 36 packed matrices of (channels, filters). All offsets here are in bytes.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cpu_links.calls import Array, Call, address, aligned
from cpu_links.jit.convolution import matmul, records, transforms
from cpu_links.jit.convolution.records import Epilogue, round_up
from cpu_links.jit.emitter import Emitter
from cpu_links.jit.team import Team, share, team_size
from hetu_bn.kernels.ir import Expr, maximum, minimum, select

_CACHE_BYTES = 200_000  # for a block's inputs and outputs together
_SUMS_BYTES = 1 << 28  # for all threads' own filter gradients


class Lanes(NamedTuple):
    """The widths of vectors: over a pixel's channels, over its filters, and in products."""

    channels: int
    filters: int
    product: int

    @classmethod
    def of(cls, channels: int, filters: int) -> "Lanes":
        return cls(*map(records.lanes_for, (channels, filters, 2 * filters - 1)))


@dataclass(frozen=True)
class Problem:
    batch: int
    height: int
    width: int
    channels: int
    out_height: int
    out_width: int
    filters: int
    top: int  # padding
    left: int

    @property
    def tiles(self) -> int:
        return self.batch * math.ceil(self.out_height / 4) * math.ceil(self.out_width / 4)

    @property
    def lanes(self) -> Lanes:
        return Lanes.of(self.channels, self.filters)

    @property
    def columns(self) -> int:
        return int(round_up(self.filters, self.lanes.product))

    def transposed(self) -> "Problem":
        """The convolution that gives this one's gradient for its data."""
        sizes = self.out_height, self.out_width, self.filters, self.height, self.width
        return Problem(self.batch, *sizes, self.channels, 2 - self.top, 2 - self.left)

    def filter(self, for_data: bool) -> "TransformedFilter":
        return TransformedFilter(self.channels, self.filters, for_data)

    def pays(self, threads: int, gradient: bool = False) -> bool:
        """Whether this beats direct convolution. A rule, so that every run rounds alike."""
        if min(self.channels, self.filters) < 8 or max(self.channels, self.filters) < 16:
            return False
        if gradient and threads * 144 * self.channels * self.filters > _SUMS_BYTES:
            return False
        # Each thread streams the whole filter, which is four times as large once transformed.
        large = self.channels * self.filters > 128 * 128
        enough = self.tiles >= threads * (32 if gradient or large else 12)
        return enough and self.batch * self.out_height * self.out_width >= 0.55 * 16 * self.tiles

    def block(self, threads: int, gradient: bool) -> int:
        """Tiles that a thread takes at a time."""
        least = 48 if gradient or self.channels * self.filters > 64 * 64 else 12
        wanted = max(least, _CACHE_BYTES // (144 * (self.channels + self.columns)))
        each = math.ceil(self.tiles / threads)
        return int(round_up(math.ceil(each / math.ceil(each / wanted)), 6))


class _OverTiles:
    implementation = "winograd"

    def __init__(self, problem: Problem, threads: int, gradient: bool) -> None:
        self._problem, self._threads = problem, threads
        block, widest = problem.block(threads, gradient), max(problem.channels, problem.columns)
        # An odd number of cache lines keeps the 36 planes out of each other's cache sets.
        planes = [aligned(4 * block * depth) | 64 for depth in (problem.channels, problem.columns)]
        sums = 144 * problem.channels * problem.columns * gradient
        # Each worker's scratch: a half-transformed tile, six pixels of zeros, and these.
        sizes = [144 * max(problem.lanes), 24 * widest, 36 * planes[0], 36 * planes[1], sums]
        offsets = list(itertools.accumulate(map(aligned, sizes)))
        self.scratch_bytes = threads * offsets[-1]
        self._fields = {
            **dataclasses.asdict(problem),
            **dict(zip(("zeros", "inputs", "outputs", "sums", "stride"), offsets, strict=True)),
            **dict(zip(("input_plane", "output_plane"), planes, strict=True)),
            **{"tiles": problem.tiles, "columns": problem.columns, "block": block},
            "workers": threads,
        }


class Convolve(_OverTiles):
    def __init__(self, problem: Problem, threads: int, epilogue: Epilogue) -> None:
        super().__init__(problem, threads, gradient=False)
        self._epilogue = epilogue
        self.writes_once = problem.filters % problem.lanes.filters == 0

    def bind(self, arrays: Sequence[Array], scratch: Array) -> Call:
        """The source and the transformed filter come first among the epilogue's arrays."""
        places = {"source": arrays[0], "weight": arrays[1], "scratch": scratch}
        fields = self._fields | {name: address(array) for name, array in places.items()}
        lanes = self._problem.lanes
        return records.bind(_convolve, lanes, fields, self._threads, self._epilogue, arrays)


class FilterGradient(_OverTiles):
    def __init__(self, problem: Problem, threads: int) -> None:
        super().__init__(problem, threads, gradient=True)

    def bind(self, arrays: Sequence[Array], scratch: Array) -> Call:
        """Binds the source, the result's gradient, and the filter's, which is plain."""
        names = "source", "result", "weight", "scratch"
        fields = self._fields | dict(zip(names, map(address, [*arrays, scratch]), strict=True))
        return records.bind(_filter_gradient, self._problem.lanes, fields, self._threads)


@dataclass(frozen=True)
class TransformedFilter:
    """What `Convolve` reads in place of a filter of shape (out, in, 3, 3)."""

    channels: int
    filters: int
    for_data: bool  # the data's gradient is a convolution with the filter turned half a circle

    @property
    def nbytes(self) -> int:
        return 144 * self.channels * int(round_up(self.filters, self._lanes.product))

    @property
    def _lanes(self) -> Lanes:
        return Lanes.of(self.channels, self.filters)

    def bind(self, weight: Array, result: Array, threads: int) -> Call:
        source = weight.swapaxes(0, 1)[:, :, ::-1, ::-1] if self.for_data else weight
        steps = ("per_filter", "per_channel", "per_row", "per_column")
        fields = {"source": address(source), "result": address(result)}
        fields |= {"channels": self.channels, "filters": self.filters}
        fields |= dict(zip(steps, source.strides, strict=True))
        return records.bind(
            _transform_filter, self._lanes, fields, team_size(self.nbytes // 4, threads)
        )


Transform = Callable[..., Sequence[Expr]]


def _both_ways(transform: Transform, rows: Sequence[Sequence[Expr]]) -> list[Expr]:
    columns = [transform(*column) for column in zip(*rows, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in transform(*row)]


def _transform_filter(code: Emitter, team: Team, job: Any, widths: Lanes) -> None:
    lanes = widths.product
    columns = round_up(job.filters, lanes)
    with (
        code.loop(0, columns, lanes) as k,
        code.loop(*share(job.channels, team.thread, team.threads)) as c,
    ):
        start = job.source + c.index * job.per_channel
        filters = [minimum(k.index + lane, job.filters - 1) for lane in range(lanes)]
        starts = [code.let(start + each * job.per_filter) for each in filters]
        offsets = [[job.per_row * i + job.per_column * j for j in range(3)] for i in range(3)]
        taps = [
            [code.gather([at + tap for at in starts], "float32") for tap in row] for row in offsets
        ]
        target = job.result + matmul.packed(c.index, k.index, job.channels, columns, lanes)
        for position, value in enumerate(_both_ways(transforms.from_filter, taps)):
            code.store(target + job.channels * columns * (4 * position), value)


def _blocks(code: Emitter, team: Team, job: Any, clear: bool) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Yields in a loop over this thread's blocks: its scratch, first tile and count of tiles."""
    with code.loop(team.thread, job.workers, team.threads) as worker:
        own = code.let(job.scratch + worker.index * job.stride)
        for start, stop in [(job.zeros, job.inputs), (job.sums, job.stride)][: 1 + clear]:
            with code.loop(own + start, own + stop, 32) as at:
                code.store(at.index, matmul.zeros(code, 1, 8)[0])
        first, last = map(code.let, share(job.tiles, worker.index, job.workers))
        with code.loop(first, last, job.block) as block:
            yield own, block.index, code.let(minimum(last - block.index, job.block))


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


def _vectors(code: Emitter, count: Expr, lanes: int) -> Iterator[Expr]:
    """Yields in a loop: the first channel of each vector. The last may overlap the one before."""
    with code.loop(0, count, lanes) as channel:
        yield code.let(minimum(channel.index, count - lanes))


def _gather(code: Emitter, job: Any, own: Expr, first: Expr, count: Expr, of_result: bool) -> None:
    """Transforms a block of tiles of the source or, for the filter's gradient, of the result."""
    lanes = job.lanes.filters if of_result else job.lanes.channels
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
        for channel in _vectors(code, depth, lanes):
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


def _scatter(code: Emitter, job: Any, own: Expr, first: Expr, count: Expr) -> None:
    lanes, vector, plane = job.lanes.filters, 4 * job.lanes.filters, job.output_plane
    for tile, sample, y, x in _tiles(code, job, first, count):
        corner = code.let((sample * job.out_height + y) * job.out_width + x)
        for channel in _vectors(code, job.filters, lanes):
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
                        job.writer.finish(value, corner + each.index * job.out_width + k, channel)


class _Ahead(NamedTuple):
    """What is prefetched, bit by bit, while a block's products are computed."""

    code: Emitter
    ranges: Sequence[tuple[Expr, Expr]]  # each one's start, and bytes for 65,536 products
    size: Expr  # of a position's product
    position: Expr

    @classmethod
    def of(
        cls,
        code: Emitter,
        job: Any,
        images: Sequence[Sequence[Expr]],
        first: Expr,
        count: Expr,
        rows: Expr,
    ) -> "_Ahead":
        """An image is its address, bytes for each pixel, height, width, and blocks ahead."""
        ranges, size = [], code.let(rows * job.columns)
        for start, pixel, height, width, blocks in images:
            pace = job.batch * height * width * pixel // job.tiles
            start += (first + count * blocks) * pace + width * pixel * 4
            ranges.append((code.let(start), code.let((count * pace << 16) // (size * 36))))
        return cls(code, ranges, size, size)

    def fetch(self, done: Expr, count: int) -> None:
        for start, rate in self.ranges:
            at = start + ((self.position * self.size + done) * rate >> 16)
            records.fetch(self.code, at, rate * count >> 16)


def _product(
    code: Emitter,
    job: Any,
    sizes: tuple[Expr, Expr],
    left: Callable[[Expr, Expr], Expr],
    right: Callable[[Expr, Expr, int], Expr],
    result: Expr,
    adds: bool,
    ahead: "_Ahead",
) -> None:
    """For (rows, depth); `left(row, k)` and `right(k, column, panel's vectors)` give addresses."""
    lanes, (rows, depth) = job.lanes.product, sizes
    for column, vectors in matmul.panels(code, job.columns, lanes):
        for row, height in matmul.strips(code, rows, vectors):
            ahead.fetch(column * rows + row * (vectors * lanes), height * vectors * lanes)
            corner = result + (row * job.columns + column) * 4
            places = itertools.product(range(height), range(vectors))
            targets = [corner + job.columns * (4 * i) + 4 * lanes * j for i, j in places]
            sums = matmul.zeros(code, len(targets), lanes)
            if adds:
                sums = [code.load(at, "float32", lanes) for at in targets]
            sums = matmul.accumulate(
                code,
                sums,
                depth,
                lambda k, row=row, height=height: [left(row + i, k) for i in range(height)],  # type: ignore[misc]
                lambda k, column=column, vectors=vectors: right(k, column, vectors),  # type: ignore[misc]
            )
            for at, value in zip(targets, sums, strict=True):
                code.store(at, value)


def _convolve(code: Emitter, team: Team, job: Any, lanes: Lanes) -> None:
    job.lanes = lanes
    for own, first, count in _blocks(code, team, job, clear=False):
        _gather(code, job, own, first, count, of_result=False)
        images = [(*stream, job.out_height, job.out_width, 0) for stream in job.writer.streams]
        images.append((job.source, job.channels * 4, job.height, job.width, 1))
        ahead = _Ahead.of(code, job, images, first, count, count)
        with code.loop(0, 36) as position:
            _multiply(
                code, job, own, position.index, count, ahead._replace(position=position.index)
            )
        _scatter(code, job, own, first, count)


def _multiply(
    code: Emitter, job: Any, own: Expr, position: Expr, count: Expr, ahead: _Ahead
) -> None:
    inputs = own + job.inputs + position * job.input_plane
    weights = job.weight + position * job.channels * job.columns * 4
    _product(
        code,
        job,
        (count, job.channels),
        lambda tile, k: inputs + tile * job.channels * 4 + k * 4,
        lambda k, column, vectors: (
            weights + column * job.channels * 4 + k * (4 * job.lanes.product * vectors)
        ),
        own + job.outputs + position * job.output_plane,
        adds=False,
        ahead=ahead,
    )


def _add_gradient(
    code: Emitter, job: Any, own: Expr, position: Expr, count: Expr, ahead: _Ahead
) -> None:
    inputs = own + job.inputs + position * job.input_plane
    outputs = own + job.outputs + position * job.output_plane
    _product(
        code,
        job,
        (job.channels, count),
        lambda channel, tile: inputs + tile * job.channels * 4 + channel * 4,
        lambda tile, column, vectors: outputs + column * 4 + tile * job.columns * 4,
        own + job.sums + position * job.channels * job.columns * 4,
        adds=True,
        ahead=ahead,
    )


def _filter_gradient(code: Emitter, team: Team, job: Any, widths: Lanes) -> None:
    job.lanes = widths
    for own, first, count in _blocks(code, team, job, clear=True):
        for of_result in (False, True):
            _gather(code, job, own, first, count, of_result)
        images = [(job.result, job.filters * 4, job.out_height, job.out_width, 1)]
        images.append((job.source, job.channels * 4, job.height, job.width, 1))
        ahead = _Ahead.of(code, job, images, first, count, job.channels)
        with code.loop(0, 36) as position:
            _add_gradient(
                code, job, own, position.index, count, ahead._replace(position=position.index)
            )
    team.barrier()
    lanes, plane, own = (
        job.lanes.filters,
        job.channels * job.columns * 4,
        job.scratch + team.thread * job.stride,
    )
    with code.loop(*share(job.channels, team.thread, team.threads)) as c:
        for k in _vectors(code, job.filters, lanes):
            with code.loop(0, 36) as position:
                start = (
                    job.scratch
                    + job.sums
                    + (c.index * job.columns + k) * 4
                    + position.index * plane
                )
                with code.loop(0, job.workers, 1, matmul.zeros(code, 1, lanes)) as worker:
                    part = code.load(start + worker.index * job.stride, "float32", lanes)
                    worker.carried = [worker.carried[0] + part]
                code.store(own + position.index * (4 * lanes), worker.carried[0])
            sums = [code.load(own + 4 * lanes * i, "float32", lanes) for i in range(36)]
            taps = _both_ways(transforms.to_filter, [sums[i : i + 6] for i in range(0, 36, 6)])
            for lane, (tap, value) in itertools.product(range(lanes), enumerate(taps)):
                at = job.weight + ((k + lane) * job.channels + c.index) * 36 + 4 * tap
                code.store(at, code.lanes(value, lane))
