"""For direct convolution, the filters are cut into panels of a few vectors.

A tile is a few rows of one panel, and is summed in registers. Its rows are pixels or, for the
filter's gradient, rows of the filter.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cpu_links.calls import Array, Call, address
from cpu_links.jit import compiler
from cpu_links.jit.convolution import records
from cpu_links.jit.convolution.direct.patches import POINT_BYTES
from cpu_links.jit.emitter import Emitter, integer
from cpu_links.jit.team import Team, share, team_size
from hetu_bn.kernels.convolution import Convolution
from hetu_bn.kernels.ir import Expr, minimum, select

# By a panel's vectors: as many rows as leave registers for one row of the panel.
_HEIGHTS = {4: 6, 3: 8, 5: 5, 2: 8, 1: 8} if compiler.LANES == 16 else {2: 6, 3: 4, 1: 8}
# Narrow panels take more loads for each product. This is the cost, counted in extra vectors.
_HANDICAPS = {1: 0.5, 2: 0.1} if compiler.LANES == 16 else {1: 0.5}
_SHORT = 2  # the height of a tile for the last few rows


class Panel(NamedTuple):
    """The filters that a tile covers. The kernels are compiled once for each of these."""

    lanes: int
    vectors: int
    written: int  # the lanes of the vectors that cover a pixel; the last two may overlap
    depthwise: bool

    @classmethod
    def of(cls, filters: int, depthwise: bool, most: int = max(_HEIGHTS)) -> "Panel":
        """The panel that wastes the fewest lanes, among those of at `most` so many vectors."""
        written = records.lanes_for(filters)
        lanes = written if depthwise else compiler.LANES
        # A depthwise panel reads as many channels as it is wide.
        fitting = (n for n in _HEIGHTS if n <= most and (n * lanes <= filters or not depthwise))
        count = math.ceil(filters / lanes)
        vectors = min(fitting, key=lambda n: math.ceil(count / n) * (n + _HANDICAPS.get(n, 0)))
        return cls(lanes, vectors, written, depthwise)

    @property
    def least(self) -> int:
        """The filters in the last panel, which overlaps the one before it to have so many."""
        return self.width if self.depthwise else self.written

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def height(self) -> int:
        return _HEIGHTS[self.vectors]

    @property
    def starts(self) -> range:
        """Where the vectors that cover a pixel start, but for any overlap."""
        return range(
            0, self.width if self.written == self.lanes else 2 * self.written, self.written
        )

    def columns(self, code: Emitter, index: Expr, filters: Expr) -> tuple[Expr, Expr]:
        """The range of filters in the panel of this number."""
        first = code.let(minimum(index * self.width, filters - self.least))
        return first, code.let(minimum(first + self.width, filters))


def strips(code: Emitter, points: Expr, count: Expr, height: int) -> Iterator[Sequence[Expr]]:
    """Yields in a loop over tiles: the addresses of their rows' entries in the list at `points`.

    There is a loop for full tiles and one for short ones. Past the end, the last row is repeated.
    """
    rest = count % height
    middle = code.let(select(rest > height // 2, count, count - rest))
    for first, last, rows in (integer(0), middle, height), (middle, count, _SHORT):
        with code.loop(first, last, rows) as strip:
            indices = (minimum(strip.index + i, count - 1) for i in range(rows))
            yield [code.let(points + index * POINT_BYTES) for index in indices]


@dataclass(frozen=True)
class PackedFilter:
    """A filter that lies as (panel, tap, channel, filter in the panel)."""

    taps: int
    channels: int
    filters: int
    panel: Panel
    swapped: bool  # for the data's gradient, filters and channels change places

    @classmethod
    def of(cls, problem: Convolution) -> "PackedFilter":
        channels, filters = problem.source_shape[1], problem.result_shape[1]
        taps = math.prod(problem.kernel)
        if not problem.is_depthwise:
            return cls(
                taps, channels, filters, Panel.of(filters, False), problem.direction == "data"
            )
        # The gradient's tile holds many taps, and so has registers for only one vector of each.
        most = 1 if problem.direction == "filter" else max(_HEIGHTS)
        return cls(taps, 1, filters, Panel.of(filters, True, most), swapped=False)

    @property
    def panels(self) -> int:
        return math.ceil(self.filters / self.panel.width)

    @property
    def rows(self) -> int:
        return self.taps * self.channels

    @property
    def panel_bytes(self) -> int:
        return 4 * self.rows * self.panel.width

    @property
    def nbytes(self) -> int:
        return self.panels * self.panel_bytes

    def bind(self, weight: Array, result: Array, threads: int) -> Call:
        """Packs a filter whose axes lie in any order."""
        source = weight.swapaxes(0, 1) if self.swapped else weight
        taps = [np.dot(tap, source.strides[2:]) for tap in np.ndindex(source.shape[2:])]
        fields = {"source": address(source), "result": address(result), "panels": self.panels}
        fields |= {"taps": self.taps, "channels": self.channels, "filters": self.filters}
        fields |= {"per_filter": source.strides[0], "per_channel": source.strides[1]}
        threads = team_size(self.nbytes // 4, threads)
        return records.bind(_pack, self.panel, fields, threads, table=taps)


def _pack(code: Emitter, team: Team, job: Any, panel: Panel) -> None:
    lanes = panel.lanes
    with (
        code.loop(*share(job.panels, team.thread, team.threads)) as index,
        code.loop(0, panel.width, lanes) as column,
    ):
        first = panel.columns(code, index.index, job.filters)[0] + column.index
        filters = (minimum(first + lane, job.filters - 1) for lane in range(lanes))
        starts = [code.let(job.source + each * job.per_filter) for each in filters]
        is_dense = code.let(job.per_filter.eq(4) & (first + lanes <= job.filters))
        with code.loop(0, job.channels) as channel, code.loop(0, job.taps) as tap:
            row = (index.index * job.taps + tap.index) * job.channels + channel.index
            target = code.let(job.result + (row * panel.width + column.index) * 4)
            offset = code.let(
                channel.index * job.per_channel + code.load(job.table + tap.index * 8)
            )
            with code.when(is_dense):
                code.store(target, code.load(starts[0] + offset, "float32", lanes))
            with code.when(~is_dense):
                code.store(target, code.gather([at + offset for at in starts], "float32"))
