"""The forward pass and the data's gradient of a Winograd convolution.

Transformed data has a plane of (tiles in a block, depth) for each position in a
tile, and a transformed filter a packed matrix of (depth, filters). All offsets here are in bytes.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

from cpu_links.calls import Array, Call, address, aligned
from cpu_links.jit.convolution import matmul, records
from cpu_links.jit.convolution.epilogue import Epilogue
from cpu_links.jit.convolution.records import round_up
from cpu_links.jit.convolution.winograd import guard, tiles_1d, tiles_2d
from cpu_links.jit.emitter import Emitter
from cpu_links.jit.team import Team, share, team_size
from hetu_bn.kernels.convolution import Convolution
from hetu_bn.kernels.ir import Expr, maximum, minimum

_CACHE_BYTES = 200_000  # for a block's inputs and outputs together
_SUMS_BYTES = 1 << 28  # for all threads' own filter gradients


class Variant(NamedTuple):
    """All that the code depends on: the kind of tile, and the widths of vectors."""

    tiles: ModuleType
    channel_lanes: int
    filter_lanes: int
    lanes: int  # in the matrix products, whose columns are padded to whole vectors


@dataclass(frozen=True)
class TransformedFilter:
    """What `Convolve` reads in place of a filter.

    After the transformed matrices come, for the guard, the `plain` filter and each tap's largest
    magnitude.
    """

    channels: int
    filters: int
    kernel: tuple[int, ...]
    for_data: bool  # the data's gradient is a convolution with the filter turned half a circle

    @classmethod
    def of(cls, problem: Convolution) -> "TransformedFilter":
        widths = problem.source_shape[1], problem.result_shape[1]
        return cls(*widths, problem.kernel, problem.direction == "data")

    @property
    def variant(self) -> Variant:
        widths = self.channels, self.filters, 2 * self.filters - 1
        return Variant(
            tiles_1d if len(self.kernel) == 1 else tiles_2d, *map(records.lanes_for, widths)
        )

    @property
    def fields(self) -> dict[str, int]:
        depth = math.ceil(self.kernel[-1] / 3) * self.channels
        columns = round_up(self.filters, self.variant.lanes)
        sizes = {"channels": self.channels, "filters": self.filters, "kernel": self.kernel[-1]}
        taps, plain = math.prod(self.kernel), 4 * self.variant.tiles.POSITIONS * depth * columns
        offsets = {"plain": plain, "tap_peaks": plain + 4 * taps * self.channels * columns}
        return sizes | {"depth": depth, "columns": columns, "taps": taps} | offsets

    @property
    def matrices_bytes(self) -> int:
        return self.fields["plain"]

    @property
    def nbytes(self) -> int:
        return self.fields["tap_peaks"] + 4 * self.fields["taps"]

    def bind(self, weight: Array, result: Array, threads: int) -> Call:
        source = weight if weight.ndim == 4 else weight[:, :, None]
        source = source.swapaxes(0, 1)[:, :, ::-1, ::-1] if self.for_data else source
        steps = ("per_filter", "per_channel", "per_row", "per_column")
        fields = self.fields | {"source": address(source), "result": address(result)}
        fields |= dict(zip(steps, source.strides, strict=True))
        threads = team_size(self.nbytes // 4, threads)
        return records.bind(_transform_filter, self.variant, fields, threads)


def _sizes(problem: Convolution) -> dict[str, int]:
    """The images' sizes and the padding, as fields. In one dimension, the heights are 1."""
    for_data = problem.direction == "data"
    padding = [axis.kernel - 1 - axis.low if for_data else axis.low for axis in problem.axes]
    height, width = (1, *problem.source_shape[2:])[-2:]
    out_height, out_width = (1, *problem.result_shape[2:])[-2:]
    top, left = (0, *padding)[-2:]
    tiles = problem.batch * math.ceil(out_height / 4) * math.ceil(out_width / 4)
    sizes = {"height": height, "width": width, "out_height": out_height, "out_width": out_width}
    return sizes | {"batch": problem.batch, "top": top, "left": left, "tiles": tiles}


def pays(problem: Convolution, threads: int) -> bool:
    """Whether this applies, and beats direct convolution. A rule, so that all runs round alike."""
    axes, widths = problem.axes, (problem.channels, problem.filters)
    if not (problem.kernel == (3, 3) or (len(axes) == 1 and problem.kernel[0] not in (1, 2, 4))):
        return False
    if not all(a.stride == a.dilation == 1 and a.low < a.kernel > a.high >= 0 for a in axes):
        return False
    if problem.groups > 1 or min(widths) < 8 or max(widths) < 16:
        return False
    nbytes, tiles = TransformedFilter.of(problem).matrices_bytes, _sizes(problem)["tiles"]
    # Each thread streams the whole filter, which is up to four times as large once transformed.
    side = math.sqrt(nbytes / 144)  # of a 3x3 filter with as many channels as filters
    least = 32 if side > 128 else 12 if side > 48 else 8
    if problem.direction == "filter":
        if threads * nbytes > _SUMS_BYTES:
            return False
        # Each thread also clears its sums and transforms them back, out of cache if they are large.
        least = min(max(32, nbytes // (144 * 1024)), 256)
    # Tiles that reach past the image waste their products.
    pixels = problem.batch * math.prod(problem.result_shape[2:])
    least_pixels = 0.85 * 4 if len(axes) == 1 else 0.55 * 16
    return tiles >= threads * least and pixels >= least_pixels * tiles


class OverTiles:
    """How a pass is shared among workers, and what each has in its scratch."""

    implementation = "winograd"

    def __init__(self, problem: Convolution, threads: int) -> None:
        self.filter = weights = TransformedFilter.of(problem)
        self._variant, self._threads, sizes = weights.variant, threads, _sizes(problem)
        depth, columns = weights.fields["depth"], weights.fields["columns"]
        positions = self._variant.tiles.POSITIONS
        # Tiles that a thread takes at a time.
        least = 48 if problem.direction == "filter" or depth * columns > 64 * 64 else 12
        wanted = max(least, _CACHE_BYTES // (4 * positions * (depth + columns)))
        each = math.ceil(sizes["tiles"] / threads)
        block = round_up(math.ceil(each / math.ceil(each / wanted)), 6)
        # An odd number of cache lines keeps the planes out of each other's cache sets.
        planes = [aligned(4 * block * size) | 64 for size in (depth, columns)]
        self._fields = {
            **sizes,
            **weights.fields,
            **dict(zip(("input_plane", "output_plane"), planes, strict=True)),
            **{"block": block, "workers": threads},
            "stride": 144 * 16,  # a worker's scratch starts with a half-transformed tile
        }
        zeros = 24 * max(weights.channels, columns)  # six pixels
        self._reserve(zeros=zeros, inputs=positions * planes[0], outputs=positions * planes[1])

    def _reserve(self, **sizes: int) -> None:
        """Adds parts to each worker's scratch. Their offsets become fields."""
        for name, nbytes in sizes.items():
            self._fields[name] = self._fields["stride"]
            self._fields["stride"] += aligned(nbytes)
        self.scratch_bytes = self._threads * self._fields["stride"]


class Convolve(OverTiles):
    def __init__(self, problem: Convolution, threads: int, epilogue: Epilogue) -> None:
        super().__init__(problem, threads)
        self._epilogue, block = epilogue, self._fields["block"]
        results = 4 * self._variant.tiles.HEIGHT * block
        self._fields["list_bytes"] = list_bytes = guard.ENTRY_BYTES * (1 + results)
        self._reserve(peaks=64 * block, redone=8 * block, lists=2 * list_bytes)
        self.writes_once = self.filter.filters % self._variant.filter_lanes == 0

    def bind(self, arrays: Sequence[Array], scratch: Array) -> Call:
        """The source and the transformed filter come first among the epilogue's arrays."""
        places = {"source": arrays[0], "weight": arrays[1], "scratch": scratch}
        fields = self._fields | {name: address(array) for name, array in places.items()}
        return records.bind(_convolve, self._variant, fields, self._threads, self._epilogue, arrays)


def _transform_filter(code: Emitter, team: Team, job: Any, variant: Variant) -> None:
    lanes = variant.lanes
    with (
        code.loop(0, job.columns, lanes) as k,
        code.loop(*share(job.depth, team.thread, team.threads)) as row,
    ):
        start = job.source + row.index % job.channels * job.per_channel
        filters = [minimum(k.index + lane, job.filters - 1) for lane in range(lanes)]
        starts = [code.let(start + each * job.per_filter) for each in filters]

        def tap(i: int, j: Expr) -> Expr:
            offset = job.per_row * i + job.per_column * j
            value = code.gather([at + offset for at in starts], "float32")
            place = k.index, job.kernel * i + j, row.index % job.channels
            code.store(job.result + guard.plain_row(job, *place, lanes), value)
            return value

        target = job.result + matmul.packed(row.index, k.index, job.depth, job.columns, lanes)
        for position, value in enumerate(variant.tiles.from_filter(job, row.index, tap)):
            code.store(target + job.depth * job.columns * (4 * position), value)
    team.barrier()
    with code.loop(*share(job.taps, team.thread, team.threads)) as each:
        with code.loop(0, job.columns, lanes, [guard.zero(code, lanes)]) as k:
            with code.loop(0, job.channels, 1, k.carried) as row:
                at = job.result + guard.plain_row(job, k.index, each.index, row.index, lanes)
                size = guard.magnitude(code.load(at, "float32", lanes))
                row.carried = [maximum(row.carried[0], size)]
            k.carried = row.carried
        code.store(job.result + job.tap_peaks + each.index * 4, guard.across(code, k.carried[0]))


class Block(NamedTuple):
    """Consecutive tiles of a worker's share."""

    first: Expr
    size: Expr
    limit: Expr  # where that share ends

    @property
    def following(self) -> "Block":
        return self._replace(first=self.first + self.size)


@contextlib.contextmanager
def blocks(code: Emitter, job: Any, worker: Expr) -> Iterator[Block]:
    """A loop over a worker's blocks."""
    first, last = map(code.let, share(job.tiles, worker, job.workers))
    with code.loop(first, last, job.block) as block:
        yield Block(block.index, code.let(minimum(last - block.index, job.block)), last)


def first_touched(
    job: Any, block: Block, start: Expr, pixel_bytes: Expr, of_result: bool
) -> tuple[Expr, Expr]:
    """The address and size, roughly, of the part of an image that no earlier block has touched.

    It ends with the worker's share: to prefetch further would take lines from another core.
    """
    height, width = (job.out_height, job.out_width) if of_result else (job.height, job.width)
    pace = job.batch * height * width * pixel_bytes // job.tiles
    offset = block.first * pace + minimum(height - 1, 4) * width * pixel_bytes
    return start + offset, maximum(minimum(block.size * pace, block.limit * pace - offset), 0)


def products(
    code: Emitter,
    job: Any,
    variant: Variant,
    sizes: tuple[Expr, Expr],
    left: Callable[[Expr, Expr, Expr], Expr],
    right: Callable[[Expr, Expr, Expr, int], Expr],
    result: Callable[[Expr], Expr],
    ahead: Sequence[tuple[Expr, Expr]],
    adds: bool,
) -> None:
    """A product of (rows, depth) for each position. Meanwhile, `ahead` is prefetched bit by bit.

    The functions give addresses: `left(position, row, k)`, `result(position)` and
    `right(position, k, column, panel's vectors)`.
    """
    lanes, positions, (rows, depth) = variant.lanes, variant.tiles.POSITIONS, sizes
    total = rows * job.columns * positions
    rates = [(code.let(start), code.let((nbytes << 16) // total)) for start, nbytes in ahead]
    with code.loop(0, positions) as position:
        at = position.index
        for column, vectors in matmul.panels(code, job.columns, lanes):
            for row, height in matmul.strips(code, rows, vectors):
                done = (at * job.columns + column) * rows + row * (vectors * lanes)
                for start, rate in rates:
                    nbytes = rate * (height * vectors * lanes) >> 16
                    records.fetch(code, start + (done * rate >> 16), nbytes)
                corner = result(at) + (row * job.columns + column) * 4
                places = itertools.product(range(height), range(vectors))
                targets = [corner + job.columns * (4 * i) + 4 * lanes * j for i, j in places]
                sums = matmul.zeros(code, len(targets), lanes)
                if adds:
                    sums = [code.load(target, "float32", lanes) for target in targets]
                with code.loop(0, depth, 1, sums) as k:
                    factors = [left(at, row + i, k.index) for i in range(height)]
                    k.carried = matmul.multiply_add(
                        code, k.carried, factors, right(at, k.index, column, vectors)
                    )
                for target, value in zip(targets, k.carried, strict=True):
                    code.store(target, value)


def _convolve(code: Emitter, team: Team, job: Any, variant: Variant) -> None:
    own = code.let(job.scratch + team.thread * job.stride)
    matmul.clear(code, own + job.zeros, own + job.inputs)
    limits, tiles, lanes = guard.Limits.of(code, job), variant.tiles, variant.channel_lanes
    for worker in records.workers(code, team, job):
        with blocks(code, job, worker) as block, team.piece():
            tiles.gather(code, job, lanes, own, block.first, block.size, peaks=True)
            guard.screen(code, job, tiles, lanes, own, limits, block.first, block.size)
            with code.when(limits.tile):
                _multiply_block(code, job, variant, own, block)
                tiles.scatter(code, job, variant.filter_lanes, own, block.first, block.size)
            guard.redo(code, job, variant.lanes, variant.filter_lanes, own, limits)


def _multiply_block(code: Emitter, job: Any, variant: Variant, own: Expr, block: Block) -> None:
    ahead = [first_touched(job, block, at, size, True) for at, size in job.epilogue.images]
    ahead.append(first_touched(job, block.following, job.source, job.channels * 4, False))
    inputs, outputs = own + job.inputs, own + job.outputs
    products(
        code,
        job,
        variant,
        (block.size, job.depth),
        lambda at, tile, k: inputs + at * job.input_plane + tile * job.depth * 4 + k * 4,
        lambda at, k, column, vectors: (
            job.weight
            + (at * job.columns + column) * job.depth * 4
            + k * (4 * variant.lanes * vectors)
        ),
        lambda at: outputs + at * job.output_plane,
        ahead,
        adds=False,
    )
