"""The matrix products at a tile's positions, for matrices that are in cache.

The columns are padded to whole vectors and cut into panels: two vectors wide, but for the last,
which has three or one if the count is odd. A packed matrix lies panel after panel.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from cpu_links.jit import records, target, tiles
from cpu_links.jit.emitter import Emitter
from hetu_bn.kernels.ir import Expr, maximum, minimum, select

ROWS = 24  # in a unit of work: a multiple of every tile's height


class Products(NamedTuple):
    """`result[position] = left[position] @ right[position]`. The functions give addresses."""

    rows: Expr
    depth: Expr
    left: Callable[[Expr, Expr, Expr], Expr]  # of (position, row, k)
    right: Callable[[Expr, Expr, Expr, int], Expr]  # of (position, k, column, panel's vectors)
    result: Callable[[Expr], Expr]  # of a position
    adds: Expr | None = None  # whether the result is added to


def panel_count(columns: int, lanes: int) -> int:
    return max(1, columns // (2 * lanes))


def _paired(columns: Expr, lanes: int) -> Expr:
    """The columns in panels of two vectors."""
    odd = (columns // lanes & 1).ne(0)
    return select(odd, select(columns > lanes, columns - 3 * lanes, 0), columns)


def packed(row: Expr, column: Expr, rows: Expr, columns: Expr, lanes: int) -> Expr:
    """The offset, in bytes, of an element of a packed matrix."""
    paired = _paired(columns, lanes)
    start = select(column < paired, column & -2 * lanes, paired)
    width = select(column < paired, 2 * lanes, columns - paired)
    return (start * rows + row * width + (column - start)) * 4


def _strips(code: Emitter, start: Expr, stop: Expr, vectors: int) -> Iterator[tuple[Expr, int]]:
    """Yields inside a loop for each height of strip: its first row, and its height."""
    for height in sorted({target.current.winograd_heights[vectors], 4, 2, 1}, reverse=True):
        end = code.let(stop - (stop - start) % height)
        with code.loop(start, end, height) as strip:
            yield strip.index, height
        start = end


def multiply(
    code: Emitter,
    job: Any,
    sizes: tuple[int, int],
    products: Products,
    part: tuple[Expr, Expr],
    ahead: Sequence[tuple[Expr, Expr]],
) -> None:
    """Computes one of so many parts, which go by position, then by panel, then by rows.

    `sizes` are the positions and the lanes. Meanwhile, the ranges `ahead` are prefetched.
    """
    (positions, lanes), (number, parts), rows = sizes, part, products.rows
    paired, bands = code.let(_paired(job.columns, lanes)), code.let((rows + (ROWS - 1)) // ROWS)
    units, total = job.panels * bands * positions, rows * job.columns * positions
    first, last = (code.let(units * end // parts) for end in (number, number + 1))
    rates = [(code.let(start), code.let((nbytes << 16) // total)) for start, nbytes in ahead]
    start = code.let(first // bands)
    carried = [start // job.panels, start % job.panels * (2 * lanes)]
    with code.loop(start, (last + bands - 1) // bands, 1, carried) as panel:
        (at, column), before = panel.carried, panel.index * bands
        top = code.let(maximum(first - before, 0) * ROWS)
        bottom = code.let(minimum((last - before) * ROWS, rows))
        width = code.let(select(column < paired, 2 * lanes, job.columns - paired))
        for vectors in (2, 3, 1):
            with code.when(width.eq(vectors * lanes)):
                for row, height in _strips(code, top, bottom, vectors):
                    done = (at * job.columns + column) * rows + row * (vectors * lanes)
                    for origin, rate in rates:
                        nbytes = rate * (height * vectors * lanes) >> 16
                        records.fetch(code, origin + (done * rate >> 16), nbytes)
                    _tile(code, job, products, (at, row, column), (height, vectors, lanes))
        goes_on = column + width < job.columns
        panel.carried = [select(goes_on, at, at + 1), select(goes_on, column + width, 0)]


def _tile(
    code: Emitter, job: Any, products: Products, corner: Sequence[Expr], sizes: Sequence[int]
) -> None:
    (at, row, column), (height, vectors, lanes) = corner, sizes
    start = products.result(at) + (row * job.columns + column) * 4
    places = itertools.product(range(height), range(vectors))
    targets = [start + job.columns * (4 * i) + 4 * lanes * j for i, j in places]
    sums = tiles.zeros(code, len(targets), lanes)
    if products.adds is not None:
        with code.maybe(products.adds, sums) as earlier:
            earlier.carried = [code.load(each, "float32", lanes) for each in targets]
        sums = earlier.carried
    with code.loop(0, products.depth, 1, sums) as k:
        factors = [products.left(at, row + i, k.index) for i in range(height)]
        right = products.right(at, k.index, column, vectors)
        k.carried = tiles.multiply_add(code, k.carried, factors, right)
    for each, value in zip(targets, k.carried, strict=True):
        code.store(each, value)
