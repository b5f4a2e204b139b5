"""ONNX ops that rearrange a tensor, and the arithmetic on shapes that exporters put before them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hetu_bn.dtypes import Array
from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import axis_index, axis_indices, is_known
from hetu_bn.onnx.files import as_array, numpy_type
from hetu_bn.onnx.reader import Call, Size, Value, as_type, require, shape_of, sizes_of
from hetu_bn.ops.basic import ConstantOp, FillOp
from hetu_bn.ops.reshaping import array_reshape_op, transpose_op
from hetu_bn.ops.sized import ReshapeBySizesOp
from hetu_bn.ops.slicing import concatenate_op, pad_op, slice_op

# Constants up to this size are computed while loading, which bounds the memory that loading takes.
_SMALL = 64


def foldable(call: Call) -> bool:
    scope = call.scope
    values = (scope.values[name] for name in call.inputs if name)
    small = all(not isinstance(value, Op) and value.size <= _SMALL for value in values)
    return small and scope.weights.isdisjoint(call.inputs)


def _data(call: Call) -> Value:
    return call.array() if foldable(call) else call.node()


def _sizes(x: Value) -> list[Any]:
    return sizes_of(x) if isinstance(x, Op) else list(x.shape)


def reshaped(x: Op, sizes: Sequence[Any]) -> Op:
    """`sizes` holds integers, Sizes, and at most one -1."""
    unknown = sum(isinstance(size, Size) or size == -1 for size in sizes)
    if not any(isinstance(size, Size) for size in sizes) or (unknown == 1 and 0 not in sizes):
        return array_reshape_op(x, [-1 if isinstance(size, Size) else size for size in sizes])
    entries = [size if isinstance(size, Size) else Size((), size) for size in sizes]
    to = tuple(entry.factor for entry in entries)
    require(min(to) >= -1 and to.count(-1) <= 1, "a shape may hold one -1, and nothing lower")
    models = list(dict.fromkeys(node for entry in entries for node, _ in entry.axes))
    factors = tuple(tuple((1 + models.index(n), axis) for n, axis in e.axes) for e in entries)
    shape_inputs = tuple(range(1, len(models) + 1))
    return ReshapeBySizesOp(x, *models, to=to, factors=factors, shape_inputs=shape_inputs)


def _reshaped(x: Value, sizes: Sequence[Any]) -> Value:
    return reshaped(x, sizes) if isinstance(x, Op) else x.reshape(sizes)


def _reshape(call: Call) -> Value:
    x, sizes = _data(call), call.setting("shape", 1)
    if not call.get("allowzero", 0):
        sizes = [_sizes(x)[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    if call.scope.batch and isinstance(x, Op) and not is_known(shape_of(x)):
        written_for, batch = call.scope.batch
        if sizes[:1] == [written_for]:
            sizes[0] = batch
        require(sizes and (isinstance(sizes[0], Size) or sizes[0] == -1), "it fixes the batch")
    return _reshaped(x, sizes)


def flattened(x: Op, axis: int) -> Op:
    sizes = sizes_of(x)
    require(abs(axis) <= len(sizes), f"axis {axis} is out of range for rank {len(sizes)}")
    return reshaped(x, [math.prod(sizes[:axis]), math.prod(sizes[axis:])])


def _squeeze(call: Call) -> Value:
    x, axes = _data(call), call.integers("axes", 1)
    sizes = _sizes(x)
    if axes is None:
        require(not any(isinstance(size, Size) for size in sizes), "a free shape needs axes")
        axes = [axis for axis, size in enumerate(sizes) if size == 1]
    dropped = axis_indices(axes, len(sizes))
    require(all(sizes[axis] == 1 for axis in dropped), "the axes must be known to have size 1")
    return _reshaped(x, [size for axis, size in enumerate(sizes) if axis not in dropped])


def _unsqueeze(call: Call) -> Value:
    x, axes = _data(call), call.integers("axes", 1) or []
    sizes = _sizes(x)
    for axis in sorted(axis_indices(axes, len(sizes) + len(axes))):
        sizes.insert(axis, 1)
    return _reshaped(x, sizes)


def _transpose(call: Call) -> Value:
    x, perm = _data(call), call.get("perm")
    return transpose_op(x, perm) if isinstance(x, Op) else x.transpose(perm)


def _settled(shape: Array) -> Array:
    """Integers again, once no Size is left among them."""
    free = shape.dtype != object or any(isinstance(size, Size) for size in shape.flat)
    return shape if free else shape.astype(np.int64)


def _concat(call: Call) -> Value:
    if foldable(call):
        return np.concatenate([call.array(i) for i in range(len(call.inputs))], call.get("axis"))
    return concatenate_op(call.nodes(), call.get("axis"))


def _slice(call: Call) -> Value:
    x = _data(call)
    starts, ends = call.integers("starts", 1) or [], call.integers("ends", 2) or []
    sizes = _sizes(x)
    axes = axis_indices(call.integers("axes", 3) or range(len(starts)), len(sizes))
    steps = call.integers("steps", 4) or [1] * len(starts)
    box = [slice(None)] * len(sizes)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        box[axis] = slice(start, end, step)
    if not isinstance(x, Op):
        return _settled(np.asarray(x[tuple(box)], x.dtype))
    require(set(steps) <= {1}, "steps other than 1 are not supported")
    begin, lengths = [], []
    for span, size in zip(box, sizes, strict=True):
        if isinstance(size, Size):
            to_end = span.stop is None or span.stop >= 2**31 - 1
            require(to_end and (span.start or 0) >= 0, "a free axis can only be kept to its end")
            first, length = span.start or 0, -1
        else:
            first, length = range(size)[span].start, len(range(size)[span])
        begin.append(first)
        lengths.append(length)
    return slice_op(x, begin, lengths)


def _pad(call: Call) -> Op:
    x, pads, mode = call.node(), call.integers("pads", 1) or [], call.get("mode", "constant")
    require(mode == "constant", f"mode {mode!r} is not supported")
    require(min(pads, default=0) >= 0, "negative pads are not supported")
    rank = len(shape_of(x))
    axes = axis_indices(call.integers("axes", 3) or range(rank), rank)
    require(len(pads) == 2 * len(axes), f"pads must have {2 * len(axes)} entries")
    pairs = {axis: pads[i :: len(axes)] for i, axis in enumerate(axes)}
    paddings = [pairs.get(axis, (0, 0)) for axis in range(rank)]
    fill = call.number("value", 2, 0)
    return pad_op(x, paddings, constant_values=fill) if any(pads) else x


def _shape(call: Call) -> Array:
    sizes = _sizes(call.scope.values[call.inputs[0]])
    return _settled(np.array(sizes[call.get("start") : call.get("end")], object))


def _gather(call: Call) -> Array:
    require(foldable(call), "it is supported only for computing shapes")
    data = call.array()
    axis = axis_index(call.get("axis", 0), data.ndim)
    return _settled(np.asarray(data.take(call.array(1), axis), data.dtype))


def _filled(sizes: Sequence[Any], value: Array) -> Value:
    model = next((size.axes[0][0] for size in sizes if isinstance(size, Size)), None)
    if model is None:
        return np.broadcast_to(value.reshape(()), sizes)  # a view: no memory until it is planned
    require(sizes_of(model) == sizes, "a free shape must be that of another value")
    return FillOp(as_type(model, value.dtype), value=value.item())


def _constant_of_shape(call: Call) -> Value:
    value = call.get("value")
    fill = np.zeros(1, np.float32) if value is None else as_array(value)
    return _filled(call.setting("shape", 0), fill)


def _expand(call: Call) -> Op:
    x = call.node()
    ones = _filled(call.setting("shape", 1), np.ones(1, x.dtype))
    return x * (ones if isinstance(ones, Op) else ConstantOp(value=ones))


def _constant(call: Call) -> Array:
    for name, dtype in [("float", np.float32), ("int", np.int64)]:
        if (numbers := call.get(f"value_{name}", call.get(f"value_{name}s"))) is not None:
            return np.array(numbers, dtype)
    value = call.get("value")
    require(value is not None, "only dense numbers are supported")
    return as_array(value)


def _identity(call: Call) -> Value:
    # PyTorch writes equal weights once and copies them this way. They train apart.
    if call.inputs[0] in call.scope.weights:
        call.scope.weights.add(call.outputs[0])
    return call.scope.values[call.inputs[0]]


def _cast(call: Call) -> Value:
    call.ignore("saturate", "round_mode")  # for 8-bit floats, which we lack
    x, dtype = _data(call), numpy_type(call.get("to"))
    if isinstance(x, Op):
        return as_type(x, dtype)
    return x if x.dtype == object and dtype.kind == "i" else x.astype(dtype)


RULES: dict[str, Callable[[Call], Value]] = {
    "Cast": _cast,
    "Concat": _concat,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": lambda call: flattened(call.node(), call.get("axis", 1)),
    "Gather": _gather,
    "Identity": _identity,
    "Pad": _pad,
    "Reshape": _reshape,
    "Shape": _shape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
