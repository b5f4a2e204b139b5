"""ONNX ops that make or rearrange a tensor. Small constants and shapes are rearranged by NumPy."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import FLOATS, INT64, Array, DType
from hetu_bn.core.shapes import axis_index, axis_indices
from hetu_bn.graph.node import Op
from hetu_bn.graph.sizes import Size, formula, truncated
from hetu_bn.onnx.files import as_array, numpy_type
from hetu_bn.onnx.reader import SMALL, Call, Value, known, type_of
from hetu_bn.ops.base.arguments import require
from hetu_bn.ops.shape import functions as shapes
from hetu_bn.ops.shape.functions import END, as_type, is_free, rank_of, sizes_of
from hetu_bn.ops.shape.indexing import gather_op
from hetu_bn.ops.shape.rearranging import TileOp
from hetu_bn.ops.shape.slicing import concatenate_op


def _data(call: Call) -> Value:
    return call.array() if call.is_foldable() else call.node()


def _sizes(x: Value) -> list[Any]:
    return sizes_of(x) if isinstance(x, Op) else list(x.shape)


def _require_free_batch(call: Call, size: Any, follows_it: bool = False) -> None:
    """Numbers that a model has for a fixed batch do not hold for another one."""
    require(not call.scope.batch or not isinstance(size, Size) or follows_it, "it fixes the batch")


def _reshaped(x: Value, sizes: Sequence[Any]) -> Value:
    return shapes.reshaped(x, sizes) if isinstance(x, Op) else x.reshape(sizes)


def _reshape(call: Call) -> Value:
    x, sizes = _data(call), call.sizes("shape", 1)
    if not call.get("allowzero", 0):
        sizes = [_sizes(x)[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    if call.scope.batch and is_free(_sizes(x)):
        written_for, batch = call.scope.batch
        if sizes[:1] == [written_for] and is_free(_sizes(x)[:1]):
            sizes[0] = batch
        require(is_free(sizes) or _keeps_samples_apart(_sizes(x), sizes), "it fixes the batch")
    return _reshaped(call.node() if is_free(sizes) else x, sizes)


def _keeps_samples_apart(old: Sequence[Any], new: Sequence[int]) -> bool:
    """Whether the new shape starts with -1, and its other sizes do not take in a free axis."""
    fixed = itertools.takewhile(lambda size: not isinstance(size, Size), reversed(old))
    return list(new[:1]) == [-1] and math.prod(fixed) % max(math.prod(new[1:]), 1) == 0


def _squeeze(call: Call) -> Value:
    x, axes = _data(call), call.integers("axes", 1)
    sizes = _sizes(x)
    if not axes:
        require(not is_free(sizes), "a free shape needs axes")
        axes = [axis for axis, size in enumerate(sizes) if size == 1]
    for axis in axis_indices(axes, len(sizes)):
        _require_free_batch(call, sizes[axis])
    return shapes.squeezed(x, axes) if isinstance(x, Op) else x.squeeze(tuple(axes))


def _unsqueeze(call: Call) -> Value:
    x, axes = _data(call), call.integers("axes", 1)
    return shapes.unsqueezed(x, axes) if isinstance(x, Op) else np.expand_dims(x, axes)


def _concat(call: Call) -> Value:
    if call.is_foldable():
        return known(np.concatenate(call.values(), call.get("axis")), type_of(call.array()))
    return concatenate_op(call.nodes(), call.get("axis"))


def _sliced(x: Value, axis: int, start: Any, stop: Any, step: int = 1) -> Value:
    if isinstance(x, Op):
        return shapes.sliced(x, axis, start, stop, step)
    return known(x[(*[slice(None)] * axis, slice(start, stop, step))], type_of(x))


def _slice(call: Call) -> Value:
    starts, stops = call.sizes("starts", 1), call.sizes("ends", 2)
    x = call.node() if is_free(starts + stops) else _data(call)
    axes = axis_indices(call.integers("axes", 3) or range(len(starts)), len(sizes := _sizes(x)))
    steps = call.integers("steps", 4) or [1] * len(starts)
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        _require_free_batch(call, sizes[axis], is_free([stop]) or stop >= 2**31 - 1)
        if step < 0 and (isinstance(start, Size) or start < -1):
            start = formula("Max", start, 0 - sizes[axis])  # ONNX then starts at the first element
        x = _sliced(x, axis, start, stop, step)
    return x


def _split(call: Call) -> list[Value]:
    lengths, count = call.sizes("split", 1), call.get("num_outputs", len(call.outputs))
    x = call.node() if is_free(lengths) else _data(call)
    axis = axis_index(call.get("axis", 0), len(_sizes(x)))
    size = _sizes(x)[axis]
    require(count == len(call.outputs), "num_outputs must be the number of outputs")
    if lengths:
        _require_free_batch(call, size, is_free(lengths))
        require(is_free([size, *lengths]) or sum(lengths) == size, f"split must add up to {size}")
    lengths = lengths or [(size + count - 1) // count] * count
    starts = [sum(lengths[:index]) for index in range(len(lengths))]
    return [_sliced(x, axis, *span) for span in zip(starts, [*starts[1:], END], strict=True)]


def _pad(call: Call) -> Op:
    x, pads, mode = call.node(), call.sizes("pads", 1), call.get("mode", "constant")
    axes = axis_indices(call.integers("axes", 3) or range(rank_of(x)), rank_of(x))
    require(len(pads) == 2 * len(axes), f"pads must have {2 * len(axes)} entries")
    pairs = {axis: pads[i :: len(axes)] for i, axis in enumerate(axes)}
    margins = [pairs.get(axis, (0, 0)) for axis in range(rank_of(x))]
    is_fed = call.has(2) and not call.is_known(2)
    fill = call.node(2) if is_fed else next(iter(call.sizes("value", 2)), 0)
    return shapes.cut_and_padded(x, margins, mode, fill)


def _gather(call: Call) -> Value:
    x, (_, given) = _data(call), call.values()
    axis = axis_index(call.get("axis", 0), len(_sizes(x)))
    is_constant = not isinstance(given, Op) and given.dtype != object
    if not isinstance(x, Op) and is_constant:
        return known(x.take(given, axis), type_of(x))
    _require_free_batch(call, _sizes(x)[axis])
    return shapes.taken(
        call.node(), axis, int(given) if is_constant and not given.ndim else call.node(1)
    )


def _gather_elements(call: Call) -> Op:
    (x, index), axis = call.nodes(), call.get("axis", 0)
    _require_free_batch(call, sizes_of(x)[axis])
    return gather_op(x, axis, shapes.wrapped(index, sizes_of(x)[axis]))


def _top_k(call: Call) -> list[Op]:
    x, (count,), axis = call.node(), call.sizes("k", 1), call.get("axis", -1)
    call.ignore("sorted")  # if not, any order will do
    size = sizes_of(x)[axis_index(axis, rank_of(x))]
    require(is_free([count, size]) or 0 <= count <= size, f"k must be from 0 to {size}")
    _require_free_batch(call, size, is_free([count]))
    return shapes.top(x, axis, count, bool(call.get("largest", 1)))


def _coordinates(call: Call, first_axis: int = 0) -> list[Op | None]:
    index = call.node(1)
    axes = range(shapes.fixed_size(index, -1))
    for axis in axes:
        _require_free_batch(call, sizes_of(call.node())[first_axis + axis])
    return [index[..., axis] for axis in axes]


def _gather_nd(call: Call) -> Op:
    x, index = call.nodes()
    rank, batches = rank_of(index) - 1, sizes_of(x)[: call.get("batch_dims", 0)]
    places = [shapes.along(shapes.arange(0, size), axis, rank) for axis, size in enumerate(batches)]
    return shapes.picked(x, [*places, *_coordinates(call, len(batches))])


def _scatter_nd(call: Call) -> Op:
    (x, _, values), reduction = call.nodes(), call.get("reduction", "none")
    require(reduction in ("none", "add"), f"reduction {reduction!r} is not supported")
    places = _coordinates(call)
    return shapes.written(x, values, lambda whole: shapes.picked(whole, places), reduction == "add")


def _constant_of_shape(call: Call) -> Value:
    value, sizes = call.get("value"), call.sizes("shape", 0)
    fill = (np.zeros(1, np.float32) if value is None else as_array(value)).reshape(())
    # A view takes no memory until it is planned.
    return (
        shapes.filled(sizes, fill, fill.dtype) if is_free(sizes) else np.broadcast_to(fill, sizes)
    )


def _expand(call: Call) -> Value:
    x, sizes = _data(call), call.sizes("shape", 1)
    if isinstance(x, Op) or is_free(sizes) or math.prod(sizes) * x.size > SMALL:
        return shapes.expanded(call.node(), sizes)
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(sizes)))


def _range(call: Call) -> Value:
    (start,), (stop,), (step,) = (call.sizes("the bounds", index) for index in range(3))
    call.ignore("stash_type")
    node = shapes.arange(start, stop, step, dtype := type_of(call.array()))
    (count,) = sizes_of(node)
    return (
        node if is_free([count]) or count > SMALL else known(start + step * np.arange(count), dtype)
    )


def _constant(call: Call) -> Array:
    for name, dtype in [("float", np.float32), ("int", np.int64)]:
        if (numbers := call.get(f"value_{name}", call.get(f"value_{name}s"))) is not None:
            return np.array(numbers, dtype)
    require(call.get("value") is not None, "only dense numbers are supported")
    return as_array(call.get("value"))


def _cast(call: Call, dtype: DType) -> Value:
    call.ignore("saturate", "round_mode")  # for 8-bit floats, which we lack
    x = call.scope.values[call.inputs[0]]
    if isinstance(x, Op) or x.size > SMALL or call.inputs[0] in call.scope.weights:
        return as_type(call.node(), dtype)
    if x.dtype != object:
        return x.astype(dtype)
    if dtype.kind == "b":
        x = np.frompyfunc(lambda n: 1 - formula("Equal", n, 0), 1, 1)(x)
    elif dtype.kind in "iu" and type_of(x) in FLOATS:
        x = np.frompyfunc(truncated, 1, 1)(x)
    return known(x, dtype)


def _depth_to_space(call: Call) -> Op:
    x, side, mode = call.node(), call.get("blocksize"), call.get("mode", "DCR")
    require(mode in ("DCR", "CRD"), f"mode is {mode!r}")
    n, channels, height, width = sizes_of(x)
    c = channels // side**2
    split, order = (
        ([side, side, c], (3, 4, 1, 5, 2)) if mode == "DCR" else ([c, side, side], (1, 4, 2, 5, 3))
    )
    moved = shapes.reshaped(x, [n, *split, height, width]).transpose(0, *order)
    return shapes.reshaped(moved, [n, c, height * side, width * side])


def _space_to_depth(call: Call) -> Op:
    x, side, mode = call.node(), call.get("blocksize"), call.get("mode", "DCR")
    require(mode in ("DCR", "CRD"), f"mode is {mode!r}")
    n, c, height, width = sizes_of(x)
    blocks = shapes.reshaped(x, [n, c, height // side, side, width // side, side])
    moved = blocks.transpose(0, *((3, 5, 1) if mode == "DCR" else (1, 3, 5)), 2, 4)
    return shapes.reshaped(moved, [n, c * side**2, height // side, width // side])


RULES: dict[str, Callable[[Call], Any]] = {
    "Cast": lambda call: _cast(call, numpy_type(call.get("to"))),
    "CastLike": lambda call: _cast(call, type_of(call.values()[1])),
    "Concat": _concat,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": lambda call: shapes.flattened(call.node(), call.get("axis", 1)),
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Identity": lambda call: call.values()[0],
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "ScatterND": _scatter_nd,
    "Shape": lambda c: known(_sizes(c.values()[0])[c.get("start") : c.get("end")], INT64),
    "Size": lambda call: known(math.prod(_sizes(call.values()[0])), INT64),
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda call: TileOp.of(call.sizes("repeats", 1), call.node()),
    "TopK": _top_k,
    "Transpose": lambda call: _data(call).transpose(call.get("perm")),
    "Trilu": lambda c: shapes.triangle(
        c.node(), c.optional(1) if c.has(1) else 0, c.get("upper", 1)
    ),
    "Unsqueeze": _unsqueeze,
}
