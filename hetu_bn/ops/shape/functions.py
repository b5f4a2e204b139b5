"""Ops that rearrange a tensor. Wherever they take a size, it is an integer or a `Size`."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import FLOATS, INT64, DType
from hetu_bn.core.shapes import FREE, Shape, axis_index, axis_indices
from hetu_bn.graph.node import Op
from hetu_bn.graph.sizes import Size, formula
from hetu_bn.ops.base.arguments import require
from hetu_bn.ops.base.basic import ConstantOp, cast_op
from hetu_bn.ops.base.modes import OverwriteOp
from hetu_bn.ops.math.arithmetic import MinimumOp, where_op
from hetu_bn.ops.math.sorting import ArgsortOp
from hetu_bn.ops.math.unary import clamp_op
from hetu_bn.ops.shape.indexing import gather_op
from hetu_bn.ops.shape.scatter import scatter
from hetu_bn.ops.shape.sized import ExpandOp, RangeOp, ReshapeBySizesOp, SizesOp, SliceBySizesOp
from hetu_bn.ops.shape.slicing import concatenate_op, pad_op

END = 2**63 - 1  # a slice's stop that leaves nothing out


def shape_of(x: Op) -> Shape:
    """The shape, with FREE for each free axis."""
    require(x.static_shapes, "the model must declare the ranks of its inputs")
    assert x.static_shapes
    return x.static_shapes[0]


def rank_of(x: Op) -> int:
    """The number of axes."""
    return len(shape_of(x))


def sizes_of(x: Op) -> list[Any]:
    """The shape, with a Size for each free axis."""
    return [Size(node=x, axis=axis) if n is FREE else n for axis, n in enumerate(shape_of(x))]


def is_free(sizes: Sequence[Any]) -> bool:
    """Whether any of these is a Size."""
    return any(isinstance(size, Size) for size in sizes)


def fixed_size(x: Op, axis: int) -> int:
    """The length of an axis that must not be free."""
    size = shape_of(x)[axis_index(axis, rank_of(x))]
    require(size is not FREE, f"the size of axis {axis} must be fixed")
    return size


def as_type(x: Op, dtype: DType) -> Op:
    """A cast, if one is needed."""
    return x if x.dtype == dtype else cast_op(x, dtype)


def scalar(value: Any, dtype: DType) -> Op:
    """A number, a Size or a node, as a node of this type."""
    if isinstance(value, Op):
        return as_type(value, dtype)
    if isinstance(value, Size):
        return SizesOp.of([value], element_type=dtype).reshape(())
    return ConstantOp(value=np.array(value).astype(dtype))


def arange(start: Any, stop: Any, step: Any = 1, dtype: DType = INT64) -> Op:
    """NumPy's `arange`."""
    return RangeOp.of([start, stop, step], element_type=dtype)


def filled(sizes: Sequence[Any], value: Any, dtype: DType) -> Op:
    """One value in this shape. It takes no memory until a run needs it."""
    one = scalar(value, dtype)
    if isinstance(one, ConstantOp) and not is_free(sizes):
        return ConstantOp(value=np.broadcast_to(one.value, sizes))
    return expanded(one, sizes)


def expanded(x: Op, sizes: Sequence[Any]) -> Op:
    """x, broadcast with an array of this shape."""
    own = sizes_of(x)
    if len(sizes) <= len(own) and all(
        n in (1, m) for n, m in zip(sizes[::-1], own[::-1], strict=False)
    ):
        return x
    return ExpandOp.of(sizes, x)


def reshaped(x: Op, sizes: Sequence[Any]) -> Op:
    """x in this shape, where one size may be -1."""
    unknown = sum(isinstance(size, Size) or size == -1 for size in sizes)
    if not is_free(sizes) or (unknown == 1 and 0 not in sizes):
        return x.reshape([-1 if isinstance(size, Size) else size for size in sizes])
    lowest = min((size for size in sizes if not isinstance(size, Size)), default=0)
    require(lowest >= -1 and list(sizes).count(-1) <= 1, "a shape may hold one -1, and no less")
    return ReshapeBySizesOp.of(sizes, x)


def flattened(x: Op, axis: int) -> Op:
    """A matrix whose rows are the axes before `axis`, and whose columns are the others."""
    sizes = sizes_of(x)
    require(abs(axis) <= len(sizes), f"axis {axis} is out of range for rank {len(sizes)}")
    return reshaped(x, [math.prod(sizes[:axis]), math.prod(sizes[axis:])])


def squeezed(x: Op, axes: Sequence[int]) -> Op:
    """x without these axes, which have size 1."""
    sizes, dropped = sizes_of(x), axis_indices(axes, rank_of(x))
    require(all(shape_of(x)[axis] == 1 for axis in dropped), "the axes must have size 1")
    return reshaped(x, [size for axis, size in enumerate(sizes) if axis not in dropped])


def unsqueezed(x: Op, axes: Sequence[int]) -> Op:
    """x with new axes of size 1, at these places of the result."""
    sizes = sizes_of(x)
    for axis in sorted(axis_indices(axes, len(sizes) + len(axes))):
        sizes.insert(axis, 1)
    return reshaped(x, sizes)


def along(vector: Op, axis: int, rank: int) -> Op:
    """A vector, shaped to broadcast along one axis of a tensor of this rank."""
    return vector.reshape(-1, *[1] * (rank - 1 - axis_index(axis, rank)))


def interleaved(x: Op, repeats: Any, axis: int | None) -> Op:
    """NumPy's `repeat`: each element several times in a row."""
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis_index(axis, rank_of(x)))
    sizes = sizes_of(x)
    copies = expanded(unsqueezed(x, [axis + 1]), [repeats, *[1] * len(sizes[axis + 1 :])])
    return reshaped(copies, [*sizes[:axis], sizes[axis] * repeats, *sizes[axis + 1 :]])


def taken(x: Op, axis: int, key: Any) -> Op:
    """`x[:, ..., key]`, with the key on this axis."""
    return x[(*[slice(None)] * axis_index(axis, rank_of(x)), key)]


def sliced(x: Op, axis: int, start: Any, stop: Any, step: int = 1) -> Op:
    """Python's slice of one axis."""
    if is_free([start, stop]):
        require(step, "a slice's step must not be 0")
        return SliceBySizesOp.of([start, stop], x, axis=axis_index(axis, rank_of(x)), step=step)
    return x if (start, stop, step) == (0, END, 1) else taken(x, axis, slice(start, stop, step))


def flipped(x: Op, axes: Sequence[int]) -> Op:
    """x in reverse order along these axes."""
    for axis in axes:
        x = taken(x, axis, slice(None, None, -1))
    return x


def split(x: Op, axis: int, lengths: Sequence[Any]) -> list[Op]:
    """Pieces of these lengths, one after the other."""
    ends = itertools.accumulate(lengths, initial=0)
    return [sliced(x, axis, start, stop) for start, stop in itertools.pairwise(ends)]


def padded(x: Op, margins: Sequence[Sequence[Any]], mode: str, value: Any = 0) -> Op:
    """NumPy's `pad` in mode "constant", "edge", "reflect" or "wrap", with a pair for each axis.

    A negative margin cuts the axis short.
    """
    require(mode in ("constant", "edge", "reflect", "wrap"), f"mode {mode!r} is not supported")
    if is_free([n for pair in margins for n in pair]):
        return _padded_by_sizes(x, margins, mode, value)
    grown = [(max(low, 0), max(high, 0)) for low, high in margins]
    if any(map(any, grown)):
        if mode == "wrap" or (mode == "constant" and isinstance(value, Op | Size)):
            x = _padded_by_sizes(x, grown, mode, value)
        else:
            fill = value if x.dtype in FLOATS else int(np.array(value).astype(x.dtype))
            x = pad_op(x, grown, mode, fill)
    for axis, (low, high) in enumerate(margins):
        x = sliced(x, axis, max(-low, 0), high if high < 0 else END)
    return x


def cut_and_padded(x: Op, margins: Sequence[Sequence[Any]], mode: str, value: Any = 0) -> Op:
    """`padded`, but what negative margins cut off is not there to pad with."""
    for limit in ("Min", "Max") if mode != "constant" else ():
        x = padded(x, [[formula(limit, n, 0) for n in pair] for pair in margins], mode)
    return padded(x, margins, mode, value) if mode == "constant" else x


def _padded_by_sizes(x: Op, margins: Sequence[Sequence[Any]], mode: str, value: Any) -> Op:
    for axis, (low, high) in enumerate(margins):
        if low == 0 and high == 0:
            continue
        size = sizes_of(x)[axis]
        places, last = arange(0 - low, size + high), scalar(size - 1, INT64)
        inside: Op = MinimumOp(clamp_op(places, min=0), last)
        if mode == "wrap":
            inside = places % (last + 1)
        elif mode == "reflect":
            inside = last - abs(places % (2 * last) - last)
        x = taken(x, axis, inside)
        if mode == "constant":
            x = where_op(along(inside == places, axis, rank_of(x)), x, scalar(value, x.dtype))
    return x


def wrapped(index: Op, size: Any) -> Op:
    """Indices into an axis of this size, with those that count from its end made positive."""
    index = as_type(index, INT64)
    return where_op(index < 0, index + scalar(size, INT64), index)


def picked(x: Op, indices: Sequence[Op | None]) -> Op:
    """NumPy's indexing with several arrays of integers. None leaves an axis whole."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    arrays = [index for index in indices if index is not None]
    require(all(index.dtype != bool for index in arrays), "a mask gives a result of unknown size")
    if len(axes) == 1:
        return taken(x, axes[0], arrays[0])
    sizes, flat = sizes_of(x), scalar(0, INT64)
    valid = scalar(True, np.dtype(bool))
    for axis, index in zip(axes, arrays, strict=True):
        place, size = wrapped(index, sizes[axis]), scalar(sizes[axis], INT64)
        flat, valid = flat * size + place, valid & (place >= 0) & (place < size)
    # The indexed axes become one. It stays in place if they are neighbours, and else comes first.
    others = [axis for axis in range(len(sizes)) if axis not in axes]
    at = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    total, rest = math.prod(sizes[axis] for axis in axes), [sizes[axis] for axis in others]
    merged = reshaped(
        x.transpose(*others[:at], *axes, *others[at:]), [*rest[:at], total, *rest[at:]]
    )
    # An index that is out of range on its own axis must stay out of range.
    return taken(merged, at, where_op(valid, flat, scalar(total, INT64)))


def top(x: Op, axis: int, count: Any, largest: bool) -> list[Op]:
    """The `count` largest or smallest values along an axis, in order, and their positions."""
    positions = sliced(ArgsortOp(x, axis=axis, descending=largest), axis, 0, count)
    return [gather_op(x, axis, positions), positions]


def written(x: Op, values: Op, pick: Callable[[Op], Op], accumulate: bool = False) -> Op:
    """x with the values at the places from which `pick` reads, or with them added there.

    Of several values for one place the last stays. As in PyTorch, each gets that place's gradient.
    """
    sizes = sizes_of(x)
    places = pick(reshaped(arange(0, math.prod(sizes)), sizes))
    result = scatter(x, places, values, accumulate)
    if accumulate or x.dtype not in FLOATS:
        return result
    cleared = scatter(x, places, scalar(0, x.dtype))
    return OverwriteOp(result, scatter(cleared, places, values, accumulate=True))


def replaced(x: Op, axis: int, start: int, stop: int, values: Op) -> Op:
    """x with `values` in place of the slice from `start` to `stop`, which are within the axis."""
    parts = [values]
    if start:
        parts.insert(0, sliced(x, axis, 0, start))
    if stop != fixed_size(x, axis):
        parts.append(sliced(x, axis, stop, END))
    return concatenate_op(parts, axis) if parts[1:] else values


def triangle(x: Op, diagonal: Any, upper: bool) -> Op:
    """NumPy's `triu` or `tril`."""
    rows, columns = (arange(0, size) for size in sizes_of(x)[-2:])
    offsets, limit = columns - rows.reshape(-1, 1), scalar(diagonal, INT64)
    return where_op(offsets >= limit if upper else offsets <= limit, x, scalar(0, x.dtype))
