"""A filter in the order in which direct convolution reads it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cpu_links.calls import Array, Call, address
from cpu_links.jit import records, tiles, transpose
from cpu_links.jit.emitter import Emitter, integer
from cpu_links.jit.sharing import split
from cpu_links.jit.tiles import Panel
from hetu_bn.kernels.convolution import Convolution
from hetu_bn.kernels.ir import Expr, maximum, minimum

_CHANNELS = 32  # that are packed at a time


@dataclass(frozen=True)
class PackedFilter:
    """It lies as (group, panel, tap, channel, filter in the panel).

    The sizes are those of one group. Groups that are narrower than a vector count as one, with all
    the filters and one group's channels.
    """

    taps: int
    channels: int
    filters: int
    panel: Panel
    swapped: bool  # for the data's gradient, filters and channels change places
    groups: int = 1

    @classmethod
    def of(cls, problem: Convolution) -> "PackedFilter":
        channels, filters = problem.source_shape[1], problem.result_shape[1]
        taps, groups = math.prod(problem.kernel), problem.groups
        channels, filters, swapped = (
            channels // groups,
            filters // groups,
            problem.direction == "data",
        )
        lanes = records.lanes_for(groups * filters)
        if groups == 1 or channels != filters or channels >= lanes or lanes % channels:
            return cls(taps, channels, filters, Panel.of(filters), swapped, groups)
        # Such a tile holds many taps or many channels, and so has registers for one vector of each.
        most = 1 if problem.direction == "filter" or channels > 1 else math.inf
        panel = Panel.of(groups * filters, channels, most)
        return cls(taps, channels, groups * filters, panel, swapped and channels > 1)

    @property
    def panels(self) -> int:
        """Of all groups together."""
        return self.groups * math.ceil(self.filters / self.panel.width)

    @property
    def rows(self) -> int:
        return self.taps * self.channels

    @property
    def panel_bytes(self) -> int:
        return 4 * self.rows * self.panel.width

    @property
    def nbytes(self) -> int:
        return self.panels * self.panel_bytes

    @property
    def fields(self) -> dict[str, int]:
        sizes = {"taps": self.taps, "channels": self.channels, "filters": self.filters}
        panels = {"panels": self.panels, "group_panels": self.panels // self.groups}
        return sizes | panels | {"panel_bytes": self.panel_bytes}

    def bind(self, weight: Array, result: Array, threads: int) -> Call:
        """Packs a filter whose axes lie in any order."""
        source = weight.swapaxes(0, 1) if self.swapped else weight
        taps = [np.dot(tap, source.strides[2:]) for tap in np.ndindex(source.shape[2:])]
        fields = self.fields | {"source": address(source), "result": address(result)}
        fields |= {"per_filter": source.strides[0], "per_channel": source.strides[1]}
        fields["per_group"] = (self.panel.group or len(weight) // self.groups) * weight.strides[0]
        units = self.panels * math.ceil(self.channels / _CHANNELS)
        return records.bind(
            _pack, self.panel, fields, [split(self.nbytes, units, threads)], table=taps
        )


def locate(code: Emitter, job: Any, panel: Panel, index: Expr) -> tuple[Expr, tuple[Expr, Expr]]:
    """A panel's group, and its range among the filters of all groups."""
    with code.maybe(index >= job.group_panels, [integer(0)]) as later:
        later.carried = [index // job.group_panels]
    (group,) = later.carried
    first, last = panel.columns(code, index - group * job.group_panels, job.filters)
    return group, (code.let(group * job.filters + first), code.let(group * job.filters + last))


def _pack(code: Emitter, job: Any, panel: Panel) -> None:
    bands = code.let((job.channels + (_CHANNELS - 1)) // _CHANNELS)
    with code.loop(*records.own_range(code, job, job.panels * bands)) as unit:
        index, top = code.let(unit.index // bands), code.let(unit.index % bands * _CHANNELS)
        group, (first, last) = locate(code, job, panel, index)
        source = job.source + group * job.per_group + (first - group * job.filters) * job.per_filter
        if panel.group:
            source = job.source + first // panel.group * job.per_group
        source = code.let(source + top * job.per_channel)
        result = code.let(job.result + index * job.panel_bytes + top * (4 * panel.width))
        sizes = code.let(last - first), code.let(minimum(job.channels - top, _CHANNELS))
        with code.loop(0, job.taps) as tap:
            rows = code.let(result + tap.index * job.channels * (4 * panel.width))
            start = code.let(source + code.load(job.table + tap.index * 8))
            if panel.group:
                _pack_groups(code, job, panel, start, rows)
            else:
                pack_rows(code, panel, start, (job.per_filter, job.per_channel), sizes, rows)


def _pack_groups(code: Emitter, job: Any, panel: Panel, source: Expr, result: Expr) -> None:
    with code.loop(0, panel.group) as channel, code.loop(0, panel.width, panel.lanes) as column:
        start = (
            source + channel.index * job.per_channel + column.index // panel.group * job.per_group
        )
        lanes = (divmod(lane, panel.group) for lane in range(panel.lanes))
        places = [start + job.per_group * group + job.per_filter * i for group, i in lanes]
        at = result + (channel.index * panel.width + column.index) * 4
        code.store(at, code.gather(places, "float32"))


def pack_rows(
    code: Emitter,
    panel: Panel,
    source: Expr,
    steps: tuple[Expr, Expr],
    sizes: tuple[Expr, Expr],
    result: Expr,
) -> None:
    """Fills rows of a panel. The `steps` in the source and the `sizes` are for (columns, rows)."""
    (per_column, per_row), (columns, rows), pitch = steps, sizes, 4 * panel.width
    with code.when(columns < panel.width):
        tiles.clear(code, result, result + rows * pitch, panel.lanes)
    by_row, by_column = code.let(per_column.eq(4)), code.let(per_column.ne(4) & per_row.eq(4))
    with code.when(by_row), code.loop(0, rows) as row:
        at = code.let(source + row.index * per_row)
        panel.copy_row(code, at, result + row.index * pitch, columns)
        for line in range(0, pitch, 64):
            code.prefetch(at + per_row * 16 + line, 2)
    with code.when(by_column):
        transpose.copy(code, sizes, lambda i: source + i * per_column, lambda i: result + i * pitch)
    with code.when(~(by_row | by_column)):
        for column in records.vectors(code, maximum(columns, panel.written), panel.written):
            with code.loop(0, rows) as row:
                at = source + column * per_column + row.index * per_row
                vector = code.read(at, "float32", panel.written, "strided", per_column)
                code.store(result + row.index * pitch + column * 4, vector)
