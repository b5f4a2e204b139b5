"""The forward pass and the data's gradient of a Winograd convolution."""

import math
from collections.abc import Sequence
from typing import Any

from cpu_links.calls import Array, Call, address
from cpu_links.jit import records, tiles
from cpu_links.jit.convolution.winograd import blocks, grid, guard, matmul
from cpu_links.jit.convolution.winograd.blocks import GATHER, MULTIPLY, SCATTER, STAGES, Block
from cpu_links.jit.convolution.winograd.filters import Variant
from cpu_links.jit.emitter import Emitter
from cpu_links.jit.epilogue import Epilogue
from cpu_links.jit.sharing import Split
from hetu_bn.kernels.convolution import Convolution
from hetu_bn.kernels.ir import select


class Convolve(blocks.OverTiles):
    def __init__(self, problem: Convolution, threads: int, epilogue: Epilogue) -> None:
        super().__init__(problem, threads)
        self._epilogue, fields = epilogue, self._fields
        self.writes_once = self.filter.filters % self._variant.filter_lanes == 0
        self._splits = [Split(fields["owners"], fields["owners"] * self._blocks)]
        most = fields["block"]  # tiles that one piece finishes
        if self.is_shared:
            self._splits = list(self._shared_launches(STAGES))
            most = math.ceil(most / self._splits[SCATTER].pieces)
        fields["list_bytes"] = guard.ENTRY_BYTES * (1 + 4 * self._variant.tiles.HEIGHT * most)
        records.reserve(fields, redone=8 * most, lists=2 * fields["list_bytes"])
        records.reserve(fields, direct=4 * guard.ROWS * fields["columns"])
        records.reserve(fields, "block_stride", peaks=64 * fields["block"])
        self.scratch_bytes = self._lay_out(max(split.workers for split in self._splits))

    def bind(self, arrays: Sequence[Array], scratch: Array) -> Call:
        """The source and the transformed filter come first among the epilogue's arrays."""
        places = {"source": arrays[0], "weight": arrays[1], "scratch": scratch}
        fields = self._fields | {name: address(array) for name, array in places.items()}
        return records.bind(_convolve, self._variant, fields, self._splits, self._epilogue, arrays)


def _convolve(code: Emitter, job: Any, variant: Variant) -> None:
    grid.assume(job, variant.known)
    own = code.let(job.scratch + job.thread * job.stride)
    tiles.clear(code, own + job.zeros, own + job.zeros_end)
    limits, kind, lanes = guard.Limits.of(code, job), variant.tiles, variant.channel_lanes
    number = code.let(select(blocks.is_shared(job), job.phase // len(STAGES), job.piece))
    block = Block.of(code, job, number // job.blocks, number % job.blocks)
    span = blocks.own_tiles(code, job, block)
    with code.when(blocks.runs(job, GATHER)):
        kind.gather(code, job, lanes, own, *span, peaks=True)
    with code.when(blocks.runs(job, SCATTER)):
        guard.screen(code, job, kind, lanes, own, limits, *span)
    with code.when(limits.tile.ne(0) & block.size.ne(0)):
        with code.when(blocks.runs(job, MULTIPLY)):
            _multiply(code, job, variant, block)
        with code.when(blocks.runs(job, SCATTER)):
            kind.scatter(code, job, variant.filter_lanes, own, *span)
    with code.when(blocks.runs(job, SCATTER)):
        guard.redo(code, job, variant.lanes, variant.filter_lanes, own, limits)


def _multiply(code: Emitter, job: Any, variant: Variant, block: Block) -> None:
    ahead = [blocks.first_touched(job, block, at, size, True) for at, size in job.epilogue.images]
    ahead.append(blocks.first_touched(job, block.following, job.source, job.channels * 4, False))
    inputs, outputs = block.scratch + job.inputs, block.scratch + job.outputs
    products = matmul.Products(
        block.size,
        job.depth,
        lambda at, tile, k: inputs + at * job.input_plane + tile * job.depth * 4 + k * 4,
        lambda at, k, column, vectors: (
            job.weight
            + at * job.matrix_bytes
            + column * job.depth * 4
            + k * (4 * variant.lanes * vectors)
        ),
        lambda at: outputs + at * job.output_plane,
    )
    sizes = variant.tiles.POSITIONS, variant.lanes
    matmul.multiply(code, job, sizes, products, blocks.own_part(job), ahead)
