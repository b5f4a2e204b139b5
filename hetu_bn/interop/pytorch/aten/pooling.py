"""ATen's pooling. What our pooling ops lack is done axis by axis, with a table of each window.

That is indices, adaptive maxima and integers. A table has a row of places for each window.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from hetu_bn.core.dtypes import FLOATS, INT64
from hetu_bn.graph.node import Op
from hetu_bn.interop.pytorch.aten.rules import Result, Rule, WithResults, batched
from hetu_bn.ops.math.arithmetic import MinimumOp, where_op
from hetu_bn.ops.math.division import TruncDivideOp
from hetu_bn.ops.math.unary import clamp_op
from hetu_bn.ops.nn.pooling import adaptive_avg_pool_op, avg_pool_op, max_pool_op
from hetu_bn.ops.shape import functions as shapes
from hetu_bn.ops.shape.functions import along, arange, rank_of, scalar, sizes_of
from hetu_bn.ops.shape.indexing import gather_op


def _tables(x: Op, out: Result, axes: int, *window: Any) -> Iterator[tuple[int, Op, Op]]:
    """From the last axis on: the axis, its length, and its table, which reaches into the padding.

    The window is a kernel, a stride, a padding and a dilation.
    """
    kernel, stride, *rest = window
    for axis in reversed(range(rank_of(x) - axes, rank_of(x))):
        size, step, margin, gap = (_entry(n, axis, x) for n in (kernel, stride or kernel, *rest))
        starts = arange(0 - margin, out.sizes[axis] * step - margin, step)
        yield axis, scalar(sizes_of(x)[axis], INT64), starts[:, None] + arange(0, size * gap, gap)


def _entry(setting: Any, axis: int, x: Op) -> Any:
    if not isinstance(setting, list | tuple):
        return setting
    return setting[axis - rank_of(x) if setting[1:] else 0]


def _maxima(x: Op, tables: Sequence[tuple[int, Op]]) -> list[Op]:
    """Each window's first largest value, and its place among the pooled axes as one."""
    index, stride = None, 1
    for axis, table in tables:
        (count, width), length = sizes_of(table), sizes_of(x)[axis]
        best = shapes.taken(x, axis, table).argmax(axis + 1)
        place = table.reshape(-1)[along(arange(0, count * width, width), axis, rank_of(x)) + best]
        inner = 0 if index is None else gather_op(index, axis, place)
        x, index = gather_op(x, axis, place), place * scalar(stride, INT64) + inner
        stride *= length
    assert index is not None
    return [x, index]


def _max_pool(axes: int) -> WithResults:
    def rule(results: Sequence[Result], x: Op, *settings: Any) -> list[Op]:
        kernel, stride, padding, gaps, ceil_mode = settings
        found = []
        if x.dtype not in FLOATS or results[1:]:
            tables = []
            for axis, length, places in _tables(x, results[0], axes, *settings[:4]):
                # Padding gives way to the window's first real place, which changes no maximum.
                first = where_op(places < 0, length - 1, places).min(1, True)
                tables.append((axis, where_op((places < 0) | (places >= length), first, places)))
            found = _maxima(x, tables)
        if x.dtype in FLOATS:
            window = {"stride": stride or None, "padding": padding, "dilation": gaps}
            pool = batched(lambda x: max_pool_op(x, kernel, ceil_mode=ceil_mode, **window), axes)
            found[:1] = [pool(x)]
        return found[: len(results)]

    return WithResults(rule)


def _adaptive_max_pool(x: Op, counts: Sequence[Any]) -> list[Op]:
    tables = []
    for axis, count in enumerate(counts, rank_of(x) - len(counts)):
        length, windows = sizes_of(x)[axis], arange(0, count)[:, None]
        old, new = scalar(length, INT64), scalar(count, INT64)
        starts, lasts = windows * old // new, ((windows + 1) * old - 1) // new
        widest = (length + count - 2) // count + 1
        tables.append((axis, MinimumOp(starts + arange(0, widest), lasts)))
    return _maxima(x, tables[::-1])


def _avg_pool(axes: int) -> WithResults:
    def rule(results: Sequence[Result], x: Op, *settings: Any) -> Any:
        kernel, stride, padding, ceil_mode, counts_padding, *rest = settings
        divisor = rest[0] if rest else None  # 1-D pooling has none
        if x.dtype in FLOATS and (divisor is None or not ceil_mode):
            window = {"stride": stride or None, "padding": padding, "ceil_mode": ceil_mode}
            window["count_include_pad"] = counts_padding or divisor is not None
            y = batched(lambda x: avg_pool_op(x, kernel, **window), axes)(x)
            area = math.prod(kernel) if kernel[1:] else kernel[0] ** axes
            return y if divisor is None else y * (area / divisor)
        total, count, rank = x, scalar(1, INT64), rank_of(x)
        for axis, length, places in _tables(x, results[0], axes, kernel, stride, padding, 1):
            is_real = (places >= 0) & (places < length)
            terms = shapes.taken(total, axis, MinimumOp(clamp_op(places, min=0), length - 1))
            mask = is_real[(..., *[None] * (rank - 1 - axis))]
            total = where_op(mask, terms, scalar(0, terms.dtype)).sum(axis + 1)
            counted = places < length + _entry(padding, axis, x) if counts_padding else is_real
            count *= along(counted.sum(1), axis, rank)
        count = count if divisor is None else scalar(divisor, INT64)
        return total / count if x.dtype in FLOATS else TruncDivideOp(total, count)

    return WithResults(rule)


def _rules(n: int) -> dict[str, Rule | WithResults]:
    return {
        f"max_pool{n}d max_pool{n}d_with_indices": _max_pool(n),
        f"avg_pool{n}d": _avg_pool(n),
        f"adaptive_max_pool{n}d": _adaptive_max_pool,
        f"adaptive_avg_pool{n}d _adaptive_avg_pool{n}d": batched(adaptive_avg_pool_op, n),
    }


RULES = _rules(1) | _rules(2) | _rules(3)
