"""The position of the first largest value in each row of a dense matrix. NaN wins."""

from typing import Any

from cpu_links.calls import Array, address
from cpu_links.jit import records, target
from cpu_links.jit.emitter import Emitter
from cpu_links.jit.sharing import split
from cpu_links.jit.table import Table
from hetu_bn.kernels import ir

LONGEST = 2**31 - 1


def bind(source: Array, result: Array, threads: int) -> Table:
    rows, size = result.size, source.size // result.size
    fields = {"source": address(source), "result": address(result), "rows": rows, "size": size}
    # Several registers at a time, since each comparison waits for the one before.
    lanes = 4 * target.current.lanes if size >= 256 else records.lanes_for(size)
    variant = source.dtype.name, result.dtype.name, lanes
    return records.bind(_argmax, variant, fields, [split(source.size + 64 * rows, rows, threads)])


def _argmax(code: Emitter, job: Any, variant: tuple[str, str, int]) -> None:
    dtype, index_type, lanes = variant
    places = code.vector([ir.constant(lane, "int32") for lane in range(lanes)])
    with code.loop(*records.own_range(code, job, job.rows)) as row:
        start = code.let(job.source + row.index * job.size * ir.size_of(dtype))

        def load(column: ir.Operand) -> ir.Expr:
            value = code.load(start + column * ir.size_of(dtype), dtype, lanes)
            return value.astype(ir.arithmetic_type(dtype))

        first = [load(0), code.let(ir.constant(0, "int32"), lanes)]
        with code.loop(lanes, job.size, lanes, first) as each:
            column, (best, found) = ir.minimum(each.index, job.size - lanes), each.carried
            value = load(column)
            wins = ~(value <= best) & best.eq(best)
            each.carried = [
                ir.select(wins, value, best),
                ir.select(wins, column.astype("int32"), found),
            ]
        best, found = each.carried
        is_top = best.eq(code.across(best, ir.maximum)) | best.ne(best)
        position = code.across(ir.select(is_top, found + places, LONGEST), ir.minimum)
        code.store(job.result + row.index * ir.size_of(index_type), position.astype(index_type))
