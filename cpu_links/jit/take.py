"""The CPU's kernels for `hetu_bn.kernels.take`.

Each piece owns a range of the rows that are written, so the number of threads changes no result.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from cpu_links.calls import Array, Call, address
from cpu_links.jit import records, target
from cpu_links.jit.emitter import Emitter, integer
from cpu_links.jit.sharing import split
from hetu_bn.kernels import ir
from hetu_bn.kernels.ir import Expr
from hetu_bn.kernels.take import Extents, Move

_CACHED_BYTES = 2**21  # the rows of a larger table are prefetched
_AHEAD = 12  # by so many rows


class _Kernel:
    """Methods that yield write a loop, around what the caller writes for each item."""

    def __init__(self, code: Emitter, job: Any, move: Move) -> None:
        self.code, self.job, self.move, self.dtype = code, job, move, move.element
        self.table, self.rows, self.positions = job.lookup, job.rows, job.positions
        self.outer, self.size, self.picks, self.inner = job.outer, job.size, job.picks, job.inner
        self.itemsize = ir.size_of(self.dtype)
        self.row_bytes = code.let(self.inner * self.itemsize)

    def own_rows(self, height: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
        """This piece's share of (outer, height): each outer index, with a range of the second."""
        code, elements = self.code, self.outer * height
        first, last = records.own_range(code, self.job, elements)
        with code.loop(first // height, (last + height - 1) // height) as loop:
            start = loop.index * height
            low, high = ir.maximum(first - start, 0), ir.minimum(last - start, height)
            yield loop.index, code.let(low), code.let(high)

    def vectors(self, nbytes: Expr) -> Iterator[tuple[Expr, int]]:
        """The offset and width of each vector in a run of bytes."""
        done = integer(0)
        for width in (max(target.current.lanes, 8), 4, 1):
            step = width * self.itemsize
            stop = self.code.let(nbytes & -step)
            with self.code.loop(done, stop, step) as loop:
                yield loop.index, width
            done = stop

    def places(self, outer: Expr, pick: Expr) -> Iterator[tuple[Expr, Expr]]:
        """For one row with a position for each element: the element's offset, and its position."""
        start = self.code.let(self.positions + (outer * self.picks + pick) * self.inner * 8)
        with self.code.loop(0, self.inner) as loop:
            yield loop.index * self.itemsize, self.code.load(start + loop.index * 8)

    def taps(self, pick: Expr) -> list[tuple[Expr, Expr | None]]:
        """For one whole row: its positions, each with its weight."""
        code, count, real = self.code, self.move.taps, ir.arithmetic_type(self.dtype)
        if not count:
            return [(code.load(self.positions + pick * 8), None)]
        return [
            (
                code.load(self.positions + i * 8),
                code.load(self.job.weights + i * ir.size_of(real), real),
            )
            for i in (pick * count + tap for tap in range(count))
        ]

    def read(self, at: Expr, width: int, weight: Expr | None) -> Expr:
        value = self.code.load(at, self.dtype, width)
        return value if weight is None else value.real * weight

    def prefetch(self, table: Expr, pick: Expr) -> None:
        """The start of a later row of a large table, which the processor could not foresee."""
        code = self.code
        with code.when(self.size * self.row_bytes > _CACHED_BYTES):
            position = code.load(self.positions + ir.minimum(pick + _AHEAD, self.picks - 1) * 8)
            start = code.let(table + position * self.row_bytes)
            with code.loop(0, ir.minimum(self.row_bytes, 512), 64) as line:
                code.prefetch(start + line.index, 2)

    def take(self) -> None:
        code, row_bytes = self.code, self.row_bytes
        for outer, low, high in self.own_rows(self.picks):
            table = code.let(self.table + outer * self.size * row_bytes)
            with code.loop(low, high) as loop:
                row = code.let(self.rows + (outer * self.picks + loop.index) * row_bytes)
                if self.move.per_element:
                    for at, position in self.places(outer, loop.index):
                        code.store(row + at, self.read(table + position * row_bytes + at, 1, None))
                else:
                    if not self.move.taps:
                        self.prefetch(table, loop.index)
                    taps = [(code.let(table + p * row_bytes), w) for p, w in self.taps(loop.index)]
                    for at, width in self.vectors(row_bytes):
                        first, *others = (self.read(start + at, width, w) for start, w in taps)
                        code.store(row + at, sum(others, first).astype(self.dtype))

    def write(self, target: Expr, value: Expr, width: int) -> None:
        if self.move.action == "add":
            value = self.code.load(target, self.dtype, width) + value
        self.code.store(target, value)

    def put_or_add(self) -> None:
        code, row_bytes = self.code, self.row_bytes
        for outer, low, high in self.own_rows(self.size):
            table = code.let(self.table + outer * self.size * row_bytes)
            if self.move.action == "add":
                start = code.let(table + low * row_bytes)
                for at, width in self.vectors((high - low) * row_bytes):
                    code.store(start + at, ir.constant(0, self.dtype), width)
            with code.loop(0, self.picks) as loop:
                row = code.let(self.rows + (outer * self.picks + loop.index) * row_bytes)
                if self.move.per_element:
                    for at, position in self.places(outer, loop.index):
                        with code.when((position >= low) & (position < high)):
                            target = table + position * row_bytes + at
                            self.write(target, self.read(row + at, 1, None), 1)
                else:
                    for position, weight in self.taps(loop.index):
                        with code.when((position >= low) & (position < high)):
                            target = code.let(table + position * row_bytes)
                            for at, width in self.vectors(row_bytes):
                                self.write(target + at, self.read(row + at, width, weight), width)


def _move(code: Emitter, job: Any, move: Move) -> None:
    kernel = _Kernel(code, job, move)
    (kernel.take if move.action == "take" else kernel.put_or_add)()


def bind(move: Move, extents: Extents, arrays: Sequence[Array], threads: int) -> Call:
    """`arrays` are the table, the rows, the positions and any weights.

    What is written must not be empty. Adding takes float32, float64 or a 64-bit integer.
    """
    names = "lookup", "rows", "positions", "weights"
    fields = dict(zip(names, [*map(address, arrays), 0], strict=False)) | extents._asdict()
    outer, size, picks, inner = extents
    work = outer * (picks * max(move.taps, 1) + size * (move.action == "add")) * inner
    if move.action == "take":
        return records.bind(_move, move, fields, [split(work, outer * picks, threads)])
    # Each piece of one table reads all positions, which takes as long as moving short rows.
    units = outer * min(size, 2 if move.per_element else max(2, inner // 4))
    cut = split(work, min(units, max(outer, threads)), threads)
    return records.bind(_move, move, fields, [cut])
