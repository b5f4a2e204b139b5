"""A filter, transformed for Winograd's convolution."""

import math
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from cpu_links.calls import Array, Call, address, aligned
from cpu_links.jit import records
from cpu_links.jit.convolution.winograd import grid, guard, matmul, tiles_1d, tiles_2d
from cpu_links.jit.emitter import Emitter
from cpu_links.jit.records import round_up
from cpu_links.jit.sharing import split
from cpu_links.jit.table import Table
from hetu_bn.kernels.convolution import Convolution
from hetu_bn.kernels.ir import maximum, minimum, select


class Variant(NamedTuple):
    """All that the code depends on: the kind of tile, the vectors' widths, and some fields."""

    tiles: ModuleType
    channel_lanes: int
    filter_lanes: int
    lanes: int  # in the matrix products, whose columns are padded to whole vectors
    known: tuple[tuple[str, int], ...]  # for `grid.assume`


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
        return cls(*widths, grid.simplified(problem).kernel, problem.direction == "data")

    @property
    def variant(self) -> Variant:
        widths, known = (self.channels, self.filters, 2 * self.filters - 1), {}
        if len(self.kernel) < 3:
            known = {"kernel_z": 1, "slices": 1, "out_slices": 1, "front": 0}
        if len(self.kernel) == 1:
            known |= {"kernel_y": 1, "pieces_y": 1, "gap_y": 1, "tiles_y": 1, "out_height": 1}
        if self.kernel == (3, 3):
            known |= grid.filter_fields(self.kernel)
        tiles = tiles_1d if len(self.kernel) == 1 else tiles_2d
        channel_lanes, filter_lanes, lanes = map(records.lanes_for, widths)
        return Variant(tiles, channel_lanes, filter_lanes, lanes, tuple(known.items()))

    @property
    def fields(self) -> dict[str, int]:
        fields, (tiles, *_, lanes, _) = grid.filter_fields(self.kernel), self.variant
        depth, columns = fields["filter_pieces"] * self.channels, round_up(self.filters, lanes)
        fields |= {"channels": self.channels, "filters": self.filters, "depth": depth}
        fields |= {"columns": columns, "panels": matmul.panel_count(columns, lanes)}
        # An odd number of cache lines keeps the matrices out of each other's cache sets.
        fields["matrix_bytes"], fields["taps"] = (
            aligned(4 * depth * columns) | 64,
            math.prod(self.kernel),
        )
        fields["plain"] = tiles.POSITIONS * fields["matrix_bytes"]
        fields["tap_peaks"] = fields["plain"] + 4 * fields["taps"] * self.channels * columns
        return fields

    @property
    def matrices_bytes(self) -> int:
        return self.fields["plain"]

    @property
    def nbytes(self) -> int:
        return self.fields["tap_peaks"] + 4 * self.fields["taps"]

    def bind(self, weight: Array, result: Array, threads: int) -> Call:
        source = weight.squeeze(tuple(i for i in range(2, weight.ndim) if weight.shape[i] == 1))
        source = np.expand_dims(source, tuple(range(2, 7 - source.ndim)))
        source = np.flip(source.swapaxes(0, 1), (2, 3, 4)) if self.for_data else source
        steps = ("per_filter", "per_channel", "per_slice", "per_row", "per_column")
        fields = self.fields | {"source": address(source), "result": address(result)}
        fields |= dict(zip(steps, source.strides, strict=True))
        lanes, size = self.variant.lanes, self.matrices_bytes // 4
        rows = split(4 * size, fields["columns"] // lanes * fields["depth"], threads)
        taps = split(size // 4, fields["taps"], threads)
        transform = records.bind(_transform, self.variant, fields, [rows])
        return Table.joined([transform, records.bind(_measure_taps, lanes, fields, [taps])])


def _transform(code: Emitter, job: Any, variant: Variant) -> None:
    grid.assume(job, variant.known)
    lanes = variant.lanes
    first, last = records.own_range(code, job, job.columns // lanes * job.depth)
    with code.loop(first // job.depth, (last + job.depth - 1) // job.depth) as vector:
        column, before = code.let(vector.index * lanes), vector.index * job.depth
        filters = (minimum(column + lane, job.filters - 1) for lane in range(lanes))
        starts = [code.let(job.source + each * job.per_filter) for each in filters]
        with code.loop(maximum(first - before, 0), minimum(last - before, job.depth)) as row:
            channel, taps = code.let(row.index % job.channels), []
            for z, i, j, is_own in grid.taps(job, row.index, variant.tiles.FILTER_ROWS):
                offset = z * job.per_slice + i * job.per_row + j * job.per_column
                offset = code.let(channel * job.per_channel + offset)
                value = code.gather([at + offset for at in starts], "float32")
                place = guard.plain_row(job, column, grid.tap_number(job, z, i, j), channel, lanes)
                code.store(job.result + place, value)
                taps.append(select(is_own, value, 0))
            target = job.result + matmul.packed(row.index, column, job.depth, job.columns, lanes)
            for position, value in enumerate(variant.tiles.from_filter(*taps)):
                code.store(target + job.matrix_bytes * position, value)


def _measure_taps(code: Emitter, job: Any, lanes: int) -> None:
    with code.loop(*records.own_range(code, job, job.taps)) as each:
        with code.loop(0, job.columns, lanes, [guard.zero(code, lanes)]) as k:
            with code.loop(0, job.channels, 1, k.carried) as row:
                at = job.result + guard.plain_row(job, k.index, each.index, row.index, lanes)
                size = guard.magnitude(code.load(at, "float32", lanes))
                row.carried = [maximum(row.carried[0], size)]
            k.carried = row.carried
        code.store(job.result + job.tap_peaks + each.index * 4, code.across(k.carried[0], maximum))
