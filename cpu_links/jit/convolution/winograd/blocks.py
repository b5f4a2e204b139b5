"""When Winograd pays, and how its tiles are cut into blocks and shared among workers.

A block's transformed data has a plane of (tiles, depth) for each position in a tile. Where those
are small, each worker has planes of its own, and takes a block through all stages in one go. Where
they are large, the team shares one block: each stage is then a launch, which divides the tiles or
the products. So the scratch stays bounded, and no worker reads the whole filter.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from cpu_links.calls import aligned
from cpu_links.jit import records, target
from cpu_links.jit.convolution.winograd import grid, matmul
from cpu_links.jit.convolution.winograd.filters import TransformedFilter
from cpu_links.jit.emitter import Emitter
from cpu_links.jit.sharing import WHOLE, Split, share, split, team_size
from hetu_bn.kernels.convolution import Convolution
from hetu_bn.kernels.ir import Expr, maximum, minimum, select

GATHER, MULTIPLY, SCATTER = STAGES = range(3)
_WORKER_BYTES = 320_000  # of scratch that a large team may take for each worker
_GAINS = 1.35, 1.75  # how many times fewer products make up for the transforms, in 1-D and in 2-D


def _least_tiles(problem: Convolution) -> int:
    """How many tiles make up for streaming the filter, which is up to four times as large here."""
    nbytes = TransformedFilter.of(problem).matrices_bytes
    if problem.direction == "filter":
        # The sums are also transformed back, out of cache if they are large.
        return min(max(32, nbytes // (144 * 1024)), 64)
    side = math.sqrt(nbytes / 144)  # of a 3x3 filter with as many channels as filters
    return 32 if side > 128 else 12 if side > 48 else 8


def pays(problem: Convolution) -> bool:
    """Whether this applies, and beats direct convolution. A rule, so that all runs round alike."""
    axes, widths = grid.simplified(problem).axes, (problem.channels, problem.filters)
    if problem.groups > 1 or min(widths) < 8 or max(widths) < 16:
        return False
    # Each window must meet the image, whichever way the pass goes.
    if not all(a.stride == 1 and a.low < a.reach > a.high >= 0 for a in axes):
        return False
    if not all(a.kernel > 1 and min(a.size, a.output) >= a.dilation for a in axes):
        return False
    if min(a.kernel for a in axes[-2:]) < 3 or any(a.dilation > 1 for a in axes[:-2]):
        return False
    # Tiles that reach past the image waste products, as pieces that overlap do. And direct
    # convolution skips the padding.
    weights, tiles = TransformedFilter.of(problem), grid.fields(grid.simplified(problem))["tiles"]
    products = tiles * weights.fields["filter_pieces"] * weights.variant.tiles.POSITIONS
    met = (sum(span.stop - span.start for _, span, _ in axis.taps()) for axis in problem.axes)
    gain = problem.batch * math.prod(met) / products
    return tiles >= _least_tiles(problem) and gain >= _GAINS[len(axes) > 1]


class OverTiles:
    """What the passes share: the fields, the launches, and the layout of the scratch."""

    implementation = "winograd"

    def __init__(self, problem: Convolution, threads: int) -> None:
        self.filter = weights = TransformedFilter.of(problem)
        self._variant, self._threads = weights.variant, threads
        self._fields = fields = grid.fields(grid.simplified(problem)) | weights.fields
        if fields["gap_y"] == fields["gap_x"] == 1:
            known = *weights.variant.known, ("gap_y", 1), ("gap_x", 1)
            self._variant = weights.variant._replace(known=known)
        tiles, depth, columns = fields["tiles"], fields["depth"], fields["columns"]
        positions, is_gradient = self._variant.tiles.POSITIONS, problem.direction == "filter"
        tile_bytes = 4 * positions * (depth + columns)
        least = 48 if is_gradient or depth * columns > 64 * 64 else 12
        wanted = max(least, target.current.cache_bytes * 2 // 3 // tile_bytes)
        sums = weights.matrices_bytes if is_gradient else 0
        team = team_size(tiles * (tile_bytes + weights.matrices_bytes // 64), threads)
        workers = max(1, min(team, tiles // _least_tiles(problem)))
        images = 4 * (math.prod(problem.x_shape) + math.prod(problem.y_shape))
        budget = max(2 * (wanted * tile_bytes + sums), team * _WORKER_BYTES, images // 4)
        if is_gradient and workers * (wanted * tile_bytes + sums) > budget:
            wanted = max(least // 4, (budget // workers - sums) // tile_bytes)
        fits = workers * (min(wanted, math.ceil(tiles / workers)) * tile_bytes + sums) <= budget
        is_narrow = weights.matrices_bytes <= target.current.cache_bytes
        self.is_shared = not (fits and (is_narrow or 2 * workers > team))
        if self.is_shared:
            workers, wanted = (
                1,
                max(wanted, min(budget - sums, team * 4 * _WORKER_BYTES) // tile_bytes),
            )
        each = math.ceil(tiles / workers)
        block = records.round_up(math.ceil(each / math.ceil(each / wanted)), 6)
        self._blocks = math.ceil(each / block)
        # An odd number of cache lines keeps the planes out of each other's cache sets.
        planes = [aligned(4 * block * size) | 64 for size in (depth, columns)]
        fields |= {"input_plane": planes[0], "output_plane": planes[1], "block": block}
        fields |= {"owners": workers, "blocks": self._blocks, "stride": 0, "block_stride": 0}
        # A worker's own scratch starts with a half-transformed tile, and zeros for a row of one.
        pixels = 1 if len(weights.kernel) == 1 else 5 * fields["gap_x"] + 1
        records.reserve(fields, spare=144 * 16, zeros=4 * pixels * max(weights.channels, columns))
        fields["zeros_end"] = fields["stride"]
        records.reserve(
            fields, "block_stride", inputs=positions * planes[0], outputs=positions * planes[1]
        )

    def _lay_out(self, workers: int) -> int:
        """Puts the blocks after the workers' own scratch, and returns where they end."""
        fields = self._fields
        fields["first_block"] = workers * fields["stride"]
        return fields["first_block"] + fields["owners"] * fields["block_stride"]

    def _shared_launches(self, stages: range) -> Iterator[Split]:
        fields, positions = self._fields, self._variant.tiles.POSITIONS
        block, depth, columns = fields["block"], fields["depth"], fields["columns"]
        rows = block if SCATTER in stages else depth
        units = positions * fields["panels"] * math.ceil(rows / matmul.ROWS)
        moved = 4 * positions * block * max(depth, columns)
        for index in range(self._blocks):
            for stage in stages:
                multiplied = positions * block * depth * columns // 16, units
                work, count = multiplied if stage == MULTIPLY else (moved, block)
                yield split(work, count, self._threads, index * len(STAGES) + stage)


class Block(NamedTuple):
    """Inside a kernel: consecutive tiles of an owner's share, and where they are transformed to."""

    first: Expr
    size: Expr
    limit: Expr  # where that share ends
    scratch: Expr

    @classmethod
    def of(cls, code: Emitter, job: Any, owner: Expr, index: Expr) -> "Block":
        start, limit = map(code.let, share(job.tiles, owner, job.owners))
        first = code.let(start + index * job.block)
        size = code.let(maximum(minimum(limit - first, job.block), 0))
        own = select(is_shared(job), 0, job.thread)
        return cls(
            first, size, limit, code.let(job.scratch + job.first_block + own * job.block_stride)
        )

    @property
    def following(self) -> "Block":
        return self._replace(first=self.first + self.size)


def is_shared(job: Any) -> Expr:
    shared: Expr = job.phase.ne(WHOLE)
    return shared


def runs(job: Any, stage: int) -> Expr:
    """Whether this launch is for that stage."""
    wanted: Expr = ~is_shared(job) | (job.phase % len(STAGES)).eq(stage)
    return wanted


def own_part(job: Any) -> tuple[Expr, Expr]:
    """Which of how many parts of a stage this piece is."""
    return select(is_shared(job), job.piece, 0), select(is_shared(job), job.pieces, 1)


def own_tiles(code: Emitter, job: Any, block: Block) -> tuple[Expr, Expr]:
    """The first of this piece's tiles, and their count.

    The job gets the addresses of that tile's data: `own_inputs`, `own_outputs` and `own_peaks`.
    """
    low, high = map(code.let, share(block.size, *own_part(job)))
    job.own_inputs = code.let(block.scratch + job.inputs + low * job.depth * 4)
    job.own_outputs = code.let(block.scratch + job.outputs + low * job.columns * 4)
    job.own_peaks = code.let(block.scratch + job.peaks + low * 64)
    return code.let(block.first + low), code.let(high - low)


def first_touched(
    job: Any, block: Block, start: Expr, pixel_bytes: Expr, of_result: bool
) -> tuple[Expr, Expr]:
    """The address and size, roughly, of the part of an image that no earlier block has touched.

    It ends with the owner's share: to prefetch further would take lines from another core. For the
    same reason it is empty for a shared block.
    """
    height, width = (job.out_height, job.out_width) if of_result else (job.height, job.width)
    planes = job.batch * (job.out_slices if of_result else job.slices)
    pace = planes * height * width * pixel_bytes // job.tiles
    offset = block.first * pace + minimum(height - 1, 4) * width * pixel_bytes
    if not of_result:
        offset += (job.kernel_z - 1 - job.front) * height * width * pixel_bytes
    nbytes = maximum(minimum(block.size * pace, block.limit * pace - offset), 0)
    return start + offset, select(is_shared(job), 0, nbytes)
