"""Transposing matrices of 4-byte elements in registers: for changes of layout, and for packing."""

from collections.abc import Callable, Sequence
from typing import Any

from cpu_links.calls import Array, address
from cpu_links.jit import records, target
from cpu_links.jit.emitter import Emitter
from cpu_links.jit.sharing import split
from cpu_links.jit.table import Table
from hetu_bn.kernels.ir import Expr, minimum

_BAND = 64  # rows and columns that go through the cache together


def _transposed(code: Emitter, vectors: Sequence[Expr], rows: int) -> Sequence[Expr]:
    """The vectors hold a matrix row after row, and one of its sides is as long as a vector.

    Riffling the elements like a deck of cards halves the rows, and the reverse halves the columns.
    Either way, each new vector comes from at most two of the old ones.
    """
    lanes = code.width_of(vectors[0])
    size = lanes * len(vectors)
    if rows == lanes:
        order = [i // 2 + i % 2 * size // 2 for i in range(size)]
    else:
        order = [*range(0, size, 2), *range(1, size, 2)]
    for _ in range(lanes.bit_length() - 1):
        shuffled = []
        for start in range(0, size, lanes):
            picks = order[start : start + lanes]
            first, second = min(picks) // lanes, max(picks) // lanes
            places = [i % lanes + lanes * (i // lanes != first) for i in picks]
            shuffled.append(code.shuffle(vectors[first], vectors[second], places))
        vectors = shuffled
    return vectors


def copy(
    code: Emitter,
    sizes: tuple[Expr, Expr],
    source: Callable[[Expr], Expr],
    result: Callable[[Expr], Expr],
) -> None:
    """Copies a matrix of (rows, columns), from `source(row)` to `result(column)`.

    It goes by squares, of which the last ones overlap, or else element by element.
    """
    (rows, columns), side = sizes, target.current.lanes
    fits = code.let((rows >= side) & (columns >= side))
    for lanes, wanted in (side, fits), (1, ~fits):
        with code.when(wanted):
            for row in records.vectors(code, rows, lanes):
                for column in records.vectors(code, columns, lanes):
                    starts = (source(row + i) + column * 4 for i in range(lanes))
                    square = [code.load(at, "float32", lanes) for at in starts]
                    for i, vector in enumerate(_transposed(code, square, lanes)):
                        code.store(result(column + i) + row * 4, vector)


def bind(shape: tuple[int, int, int], source: Array, result: Array, threads: int) -> Table:
    """Copies a dense (matrices, rows, columns) to a dense (matrices, columns, rows).

    Its rows or its columns must fill a vector.
    """
    (count, rows, columns), lanes = shape, target.current.lanes
    fields = {"source": address(source), "result": address(result), "count": count}
    fields |= {"rows": rows, "columns": columns}
    # A narrow band is made longer.
    fields["band"] = band = _BAND * max(1, _BAND // min(rows, columns))
    units = count * -(-rows // band) * -(-columns // band)
    tile = min(rows, lanes), min(columns, lanes)
    return records.bind(_bands, tile, fields, [split(2 * source.size, units, threads)])


def _bands(code: Emitter, job: Any, tile: tuple[int, int]) -> None:
    (height, width), lanes = tile, max(tile)
    down, across = (code.let((n + job.band - 1) // job.band) for n in (job.rows, job.columns))
    with code.loop(*records.own_range(code, job, job.count * down * across)) as unit:
        start = code.let(unit.index // (down * across) * job.rows * job.columns)
        top, left = unit.index // across % down * job.band, unit.index % across * job.band
        with (
            code.loop(left, minimum(left + job.band, job.columns), width) as along,
            code.loop(top, minimum(top + job.band, job.rows), height) as below,
        ):
            row = minimum(below.index, job.rows - height)
            column = minimum(along.index, job.columns - width)
            source = code.let(job.source + (start + row * job.columns + column) * 4)
            result = code.let(job.result + (start + column * job.rows + row) * 4)
            # Rows that are shorter than a vector are whole, and so follow each other.
            read = job.columns * 4 if width == lanes else 4 * lanes
            written = job.rows * 4 if height == lanes else 4 * lanes
            vectors = [code.load(source + read * i, "float32", lanes) for i in range(min(tile))]
            for i, vector in enumerate(_transposed(code, vectors, height)):
                code.store(result + written * i, vector)
