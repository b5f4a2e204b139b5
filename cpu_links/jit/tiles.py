"""A product's columns are cut into panels of a few vectors, and a panel's rows into tiles.

A tile is summed in registers. For a convolution the columns are filters, and the rows are pixels
or, for the filter's gradient, rows of the filter.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cpu_links.jit import records, target
from cpu_links.jit.emitter import Emitter, integer
from hetu_bn.kernels.ir import Expr, constant, fma, minimum, select

_SHORT = 2  # the height of a tile for the last few rows


class Panel(NamedTuple):
    """The columns that a tile covers. The kernels are compiled once for each of these."""

    lanes: int
    vectors: int
    height: int
    written: int  # the lanes of the vectors that cover a row; the last two may overlap
    # 0 if all lanes read the same channel. Else a vector holds whole groups of so many channels,
    # and each lane reads those of its own: 1 for a depthwise convolution.
    group: int

    @classmethod
    def of(cls, columns: int, group: int = 0, most: float = math.inf) -> "Panel":
        """The panel that wastes the fewest lanes, among those of at `most` so many vectors."""
        heights, handicaps = target.current.heights, target.current.handicaps
        written = records.lanes_for(columns)
        lanes = written if group else records.lanes_for(2 * columns - 1)
        # A panel of groups reads as many channels as it is wide.
        fitting = (n for n in heights if n <= most and (n * lanes <= columns or not group))
        count = math.ceil(columns / lanes)
        vectors = min(fitting, key=lambda n: math.ceil(count / n) * (n + handicaps.get(n, 0)))
        return cls(lanes, vectors, heights[vectors], written, group)

    @property
    def least(self) -> int:
        """The columns in the last panel, which overlaps the one before it to have so many."""
        return self.width if self.group else self.written

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    def picks(self, channel: int) -> list[int]:
        """For each lane, the lane that holds this channel of its group."""
        return [lane - lane % self.group + channel for lane in range(self.lanes)]

    def columns(self, code: Emitter, index: Expr, count: Expr) -> tuple[Expr, Expr]:
        """The range of a panel, in a row of `count` columns."""
        first = code.let(minimum(index * self.width, count - self.least))
        return first, code.let(minimum(first + self.width, count))

    def copy_row(self, code: Emitter, source: Expr, target: Expr, count: Expr) -> None:
        """Copies the panel's `count` columns of one row."""
        for column in range(0, self.width, self.written):
            at = minimum(count - self.written, column) * 4
            code.store(target + at, code.load(source + at, "float32", self.written))


def strips(code: Emitter, count: Expr, height: int) -> Iterator[Sequence[Expr]]:
    """Yields in a loop over tiles: their rows.

    There is a loop for full tiles and one for short ones. Past the end, the last row is repeated.
    """
    rest = count % height
    middle = code.let(select(rest > height // 2, count, count - rest))
    for first, last, rows in (integer(0), middle, height), (middle, count, _SHORT):
        with code.loop(first, last, rows) as strip:
            yield [minimum(strip.index + i, count - 1) for i in range(rows)]


def zeros(code: Emitter, count: int, lanes: int) -> list[Expr]:
    return [code.let(constant(0, "float32"), lanes)] * count


def clear(code: Emitter, start: Expr, stop: Expr, lanes: int = 8) -> None:
    """Zeroes a range of whole vectors.

    Spare lanes need this even though their products are dropped: old bytes often read as subnormal
    numbers, which Intel's CPUs multiply some fifty times more slowly.
    """
    with code.loop(start, stop, 4 * lanes) as at:
        code.store(at.index, zeros(code, 1, lanes)[0])


def multiply_add(
    code: Emitter,
    sums: Sequence[Expr],
    factors: Sequence[Expr],
    row: Expr,
    picks: Sequence[Sequence[int]] = (),
) -> list[Expr]:
    """One step along the depth, for a tile that is given by rows.

    It takes the addresses of each row's factor and of the panel's row. With `picks` for each row,
    the factors are vectors, and each column takes the lane that is picked for it.
    """
    lanes, start, before, after = code.width_of(sums[0]), code.let(row), iter(sums), []
    offsets = range(0, 4 * lanes * len(sums) // len(factors), 4 * lanes)
    vectors = [code.load(start + offset, "float32", lanes) for offset in offsets]
    for index, at in enumerate(factors):
        shared = None if picks else code.let(code.load(at, "float32"), lanes)
        for offset, vector in zip(offsets, vectors, strict=True):
            factor = shared or code.load(at + offset, "float32", lanes)
            if picks and lanes > 1:
                factor = code.shuffle(factor, factor, picks[index])
            after.append(code.let(fma(factor, vector, next(before))))
    return after


def finish(
    code: Emitter,
    job: Any,
    panel: Panel,
    spare: Expr,
    rows: Sequence[Expr],
    columns: tuple[Expr, Expr],
    sums: Sequence[Expr],
) -> None:
    """Applies the job's epilogue to a tile, and stores it in these rows and columns of the result.

    A short epilogue is applied in registers. For a long one, and for a vector that overlaps, the
    sums go to the `spare` memory first, so that one loop can hold the epilogue's code.
    """
    (first, last), streamed = columns, job.streamed.ne(0)
    rest = first
    if panel.written == panel.lanes and job.epilogue.is_short:
        for j in range(panel.vectors):
            column = code.let(first + j * panel.lanes)
            with code.when(column + panel.lanes <= last):
                vectors = sums[j :: panel.vectors]
                job.epilogue.finish(list(zip(vectors, rows, strict=True)), column, streamed)
        if panel.group:
            return
        rest = code.let(last - (last - first) % panel.lanes)
    with code.when(rest < last):
        for place, value in enumerate(sums):
            code.store(spare + 4 * panel.lanes * place, value)
        with code.loop(rest, last, panel.written) as each:
            column = code.let(minimum(each.index, last - panel.written))
            starts = (spare + (row * panel.width + column - first) * 4 for row in range(len(rows)))
            vectors = [code.load(at, "float32", panel.written) for at in starts]
            job.epilogue.finish(list(zip(vectors, rows, strict=True)), column, streamed)
