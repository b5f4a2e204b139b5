"""A filter, transformed for Winograd's convolution."""

import math
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

from cpu_links.calls import Array, Call, address
from cpu_links.jit import records
from cpu_links.jit.convolution.winograd import guard, matmul, tiles_1d, tiles_2d
from cpu_links.jit.emitter import Emitter
from cpu_links.jit.records import round_up
from cpu_links.jit.sharing import split
from cpu_links.jit.table import Table
from hetu_bn.kernels.convolution import Convolution
from hetu_bn.kernels.ir import Expr, maximum, minimum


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
        sizes |= {"depth": depth, "columns": columns, "taps": taps}
        return sizes | offsets | {"panels": matmul.panel_count(columns, self.variant.lanes)}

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
        lanes, size = self.variant.lanes, self.matrices_bytes // 4
        rows = split(4 * size, fields["columns"] // lanes * fields["depth"], threads)
        taps = split(size // 4, fields["taps"], threads)
        transform = records.bind(_transform, self.variant, fields, [rows])
        return Table.joined([transform, records.bind(_measure_taps, lanes, fields, [taps])])


def _transform(code: Emitter, job: Any, variant: Variant) -> None:
    lanes = variant.lanes
    first, last = records.own_range(code, job, job.columns // lanes * job.depth)
    with code.loop(first // job.depth, (last + job.depth - 1) // job.depth) as vector:
        column, before = code.let(vector.index * lanes), vector.index * job.depth
        filters = (minimum(column + lane, job.filters - 1) for lane in range(lanes))
        starts = [code.let(job.source + each * job.per_filter) for each in filters]
        with code.loop(maximum(first - before, 0), minimum(last - before, job.depth)) as row:
            channel = code.let(row.index % job.channels)

            def tap(i: int, j: Expr) -> Expr:
                offset = channel * job.per_channel + job.per_row * i + job.per_column * j
                value = code.gather([at + offset for at in starts], "float32")
                place = guard.plain_row(job, column, job.kernel * i + j, channel, lanes)
                code.store(job.result + place, value)
                return value

            target = job.result + matmul.packed(row.index, column, job.depth, job.columns, lanes)
            for position, value in enumerate(variant.tiles.from_filter(job, row.index, tap)):
                code.store(target + job.depth * job.columns * (4 * position), value)


def _measure_taps(code: Emitter, job: Any, lanes: int) -> None:
    with code.loop(*records.own_range(code, job, job.taps)) as each:
        with code.loop(0, job.columns, lanes, [guard.zero(code, lanes)]) as k:
            with code.loop(0, job.channels, 1, k.carried) as row:
                at = job.result + guard.plain_row(job, k.index, each.index, row.index, lanes)
                size = guard.magnitude(code.load(at, "float32", lanes))
                row.carried = [maximum(row.carried[0], size)]
            k.carried = row.carried
        code.store(job.result + job.tap_peaks + each.index * 4, code.across(k.carried[0], maximum))
