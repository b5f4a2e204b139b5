"""ATen's ops that rearrange, index or make tensors."""

import functools
from collections.abc import Sequence
from typing import Any

from hetu_bn.core.dtypes import FLOATS, INT64
from hetu_bn.core.shapes import axis_index
from hetu_bn.graph.node import Op
from hetu_bn.graph.sizes import Size
from hetu_bn.interop.pytorch.aten.rules import Result, Rule, WithResults, along_axis, shaped
from hetu_bn.ops.base.basic import stop_gradient_op
from hetu_bn.ops.base.modes import OverwriteOp
from hetu_bn.ops.math.arithmetic import where_op
from hetu_bn.ops.math.functions import reduced_axes
from hetu_bn.ops.shape import functions as shapes
from hetu_bn.ops.shape.functions import END, as_type, filled, rank_of, reshaped, scalar, sizes_of
from hetu_bn.ops.shape.indexing import gather_op
from hetu_bn.ops.shape.rearranging import RollOp, TileOp
from hetu_bn.ops.shape.slicing import concatenate_op


@shaped
def _reshape(out: Result, x: Op, *_: Any) -> Op:
    return reshaped(x, out.sizes)


def _swapped(x: Op, first: int, second: int) -> Op:
    order = list(range(rank_of(x)))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.transpose(order)


def _slice(x: Op, axis: int, start: Any, stop: Any, step: int) -> Op:
    return shapes.sliced(x, axis, start or 0, END if stop is None else stop, step)


def _select(x: Op, axis: int, index: Any) -> Op:
    return shapes.taken(x, axis, scalar(index, INT64) if isinstance(index, Size) else index)


def _split(results: Sequence[Result], x: Op, _: Any, axis: int) -> list[Op]:
    return shapes.split(x, axis, [result.sizes[axis] for result in results])


def _concatenate(out: Result, parts: Sequence[Op], axis: int) -> Op:
    parts = [part for part in parts if rank_of(part) == len(out.sizes)]  # (0,) joins any shape
    if len({part.dtype in FLOATS for part in parts}) > 1:
        parts = [as_type(part, out.dtype) for part in parts]
    return concatenate_op(parts, axis)


def _pad(x: Op, amounts: Sequence[Any], mode: str = "constant", value: Any = None) -> Op:
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    pad = shapes.cut_and_padded if mode == "wrap" else shapes.padded
    return pad(x, [(0, 0)] * (rank_of(x) - len(pairs)) + pairs, mode, value or 0)


def _roll(x: Op, shifts: Sequence[int], axes: Sequence[int]) -> Op:
    if not axes:
        return reshaped(_roll(x.reshape(-1), shifts, [0]), sizes_of(x))
    for shift, axis in zip(shifts, axes, strict=True):
        x = RollOp.of([shift], x, axis=axis)
    return x


def _windows(x: Op, axis: int, size: int, step: int) -> Op:
    axis = axis_index(axis, rank_of(x))
    starts = shapes.arange(0, sizes_of(x)[axis] - size + 1, step)
    y = shapes.taken(x, axis, starts[:, None] + shapes.arange(0, size))
    return y.transpose(*range(axis + 1), *range(axis + 2, rank_of(y)), axis + 1)


def _diagonal(out: Result, x: Op, offset: int, *axes: int) -> Op:
    pair = reduced_axes(x, axes)
    others = [axis for axis in range(rank_of(x)) if axis not in pair]
    places = [
        shapes.arange(start, start + out.sizes[-1]) for start in (max(-offset, 0), max(offset, 0))
    ]
    return shapes.picked(x.transpose(*others, *pair), [*[None] * len(others), *places])


def _take_along(out: Result, x: Op, index: Op, axis: int | None) -> Op:
    if axis is None:
        return x.reshape(-1)[index.reshape(-1)]
    index = shapes.wrapped(index, sizes_of(x)[axis])
    others = [1 if each == axis % rank_of(x) else size for each, size in enumerate(out.sizes)]
    return gather_op(shapes.expanded(x, others), axis, shapes.expanded(index, others))


def _index_put(x: Op, indices: Sequence[Any], values: Op, accumulate: bool) -> Op:
    masks = [index for index in indices if index is not None and index.dtype == bool]
    if (
        masks
        and masks[0] is indices[-1]
        and not any(i is not None for i in indices[:-1])
        and set(sizes_of(values)) <= {1}
    ):
        covered = len(indices) - 1 + rank_of(masks[0])
        mask = masks[0][(..., *[None] * (rank_of(x) - covered))]
        value = as_type(values, x.dtype).reshape(())
        return where_op(mask, x + value if accumulate else value, x)
    return shapes.written(x, values, lambda whole: shapes.picked(whole, indices), accumulate)


def _scatter(accumulate: bool) -> Rule:
    def rule(x: Op, axis: int, index: Op, source: Any) -> Op:
        values = scalar(source, x.dtype)
        for each, size in enumerate(sizes_of(index) if rank_of(values) else ()):
            values = shapes.sliced(values, each, 0, size)
        return shapes.written(x, values, lambda whole: gather_op(whole, axis, index), accumulate)

    return rule


def _filling(value: Any) -> WithResults:
    """`value` is a number, or None for the op's last argument."""
    return shaped(
        lambda out, *args: filled(out.sizes, args[-1] if value is None else value, out.dtype)
    )


def _arange(out: Result, *bounds: Any) -> Op:
    start, stop, step, *_ = (*bounds, 1) if bounds[1:] else (0, *bounds, 1)
    return shapes.arange(start, stop, step, out.dtype)


RULES: dict[str, Rule | WithResults] = {
    "alias clone contiguous lift_fresh lift_fresh_copy to _to_copy type_as": lambda x, *_: x,
    "detach": stop_gradient_op,
    "overwrite": OverwriteOp,
    "view.default _unsafe_view view_as reshape reshape_as ravel": _reshape,
    "flatten unflatten squeeze unsqueeze": _reshape,
    "expand expand_as broadcast_to": shaped(lambda out, x, *_: shapes.expanded(x, out.sizes)),
    "copy fill.Tensor": shaped(lambda out, _, x, *rest: shapes.expanded(x, out.sizes)),
    "permute": Op.transpose,
    "transpose swapaxes swapdims": _swapped,
    "t numpy_T": Op.transpose,
    "slice": _slice,
    "select": _select,
    "split split_with_sizes chunk unsafe_split unsafe_chunk": WithResults(_split),
    "unbind": lambda x, axis: [_select(x, axis, i) for i in range(shapes.fixed_size(x, axis))],
    "cat concat concatenate": shaped(_concatenate),
    "stack": shaped(
        lambda out, parts, axis: _concatenate(
            out, [shapes.unsqueezed(x, [axis]) for x in parts], axis
        )
    ),
    "pad": _pad,
    "constant_pad_nd": lambda x, amounts, value: _pad(x, amounts, "constant", value),
    **{f"reflection_pad{n}d": functools.partial(_pad, mode="reflect") for n in (1, 2, 3)},
    **{f"replication_pad{n}d": functools.partial(_pad, mode="edge") for n in (1, 2, 3)},
    "repeat": lambda x, counts: TileOp.of(counts, x),
    "repeat_interleave.self_int": lambda x, count, axis, _: shapes.interleaved(x, count, axis),
    "roll": _roll,
    "flip": shapes.flipped,
    "unfold": along_axis(_windows),
    "diagonal": shaped(_diagonal),
    "tril": lambda x, diagonal: shapes.triangle(x, diagonal, upper=False),
    "triu": lambda x, diagonal: shapes.triangle(x, diagonal, upper=True),
    "index _unsafe_index": shapes.picked,
    "index_select": along_axis(lambda x, axis, index: shapes.taken(x, axis, index.reshape(-1))),
    "gather": along_axis(lambda x, axis, index, _: gather_op(x, axis, index)),
    "take_along_dim": shaped(_take_along),
    "index_put _unsafe_index_put": _index_put,
    "scatter.src scatter.value": along_axis(_scatter(accumulate=False)),
    "scatter_add": along_axis(_scatter(accumulate=True)),
    "where.self where.ScalarSelf where.ScalarOther where.Scalar": shaped(
        lambda out, mask, a, b: where_op(mask, scalar(a, out.dtype), scalar(b, out.dtype))
    ),
    "masked_fill": lambda x, mask, value: where_op(mask, scalar(value, x.dtype), x),
    "zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided": _filling(0),
    "ones ones_like new_ones": _filling(1),
    "full full_like new_full fill.Scalar scalar_tensor": _filling(None),
    "arange": shaped(_arange),
}
