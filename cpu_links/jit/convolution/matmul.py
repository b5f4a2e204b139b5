"""Matrix products in registers, for matrices that are in cache.

The columns are padded to whole vectors and cut into panels: two vectors wide, but for the last,
which has three or one if the count is odd. A packed matrix lies panel after panel.
"""

from collections.abc import Iterator, Sequence

from cpu_links.jit import compiler
from cpu_links.jit.emitter import Emitter, integer
from hetu_bn.kernels.ir import Expr, constant, fma, select

# By a panel's vectors: as many rows as leave registers for one row of the other matrix.
_HEIGHTS = {1: 8, 2: 12, 3: 8} if compiler.LANES == 16 else {1: 8, 2: 6, 3: 4}


def _paired(columns: Expr, lanes: int) -> Expr:
    """The columns in panels of two vectors."""
    odd = (columns // lanes & 1).ne(0)
    return select(odd, select(columns > lanes, columns - 3 * lanes, 0), columns)


def panels(code: Emitter, columns: Expr, lanes: int) -> Iterator[tuple[Expr, int]]:
    """Yields inside a loop for each kind of panel: its first column, and its vectors."""
    paired = code.let(_paired(columns, lanes))
    with code.loop(0, paired, 2 * lanes) as panel:
        yield panel.index, 2
    for vectors in (3, 1):
        with code.when((columns - paired).eq(vectors * lanes)):
            yield paired, vectors


def packed(row: Expr, column: Expr, rows: Expr, columns: Expr, lanes: int) -> Expr:
    """The offset, in bytes, of an element of a packed matrix."""
    paired = _paired(columns, lanes)
    start = select(column < paired, column & -2 * lanes, paired)
    width = select(column < paired, 2 * lanes, columns - paired)
    return (start * rows + row * width + (column - start)) * 4


def strips(code: Emitter, rows: Expr, vectors: int) -> Iterator[tuple[Expr, int]]:
    """Yields inside a loop for each height of strip: its first row, and its height."""
    start = integer(0)
    for height in sorted({_HEIGHTS[vectors], 4, 2, 1}, reverse=True):
        end = code.let(rows - (rows - start) % height)
        with code.loop(start, end, height) as strip:
            yield strip.index, height
        start = end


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
    code: Emitter, sums: Sequence[Expr], factors: Sequence[Expr], row: Expr, depthwise: bool = False
) -> list[Expr]:
    """One step along the depth, for a strip of a panel that is given by rows.

    It takes the addresses of each row's factor and of the panel's row. With `depthwise`, each
    column has a factor of its own.
    """
    lanes, start, before, after = code.width_of(sums[0]), code.let(row), iter(sums), []
    offsets = range(0, 4 * lanes * len(sums) // len(factors), 4 * lanes)
    vectors = [code.load(start + offset, "float32", lanes) for offset in offsets]
    for at in factors:
        shared = None if depthwise else code.let(code.load(at, "float32"), lanes)
        for offset, vector in zip(offsets, vectors, strict=True):
            factor = shared or code.load(at + offset, "float32", lanes)
            after.append(code.let(fma(factor, vector, next(before))))
    return after
