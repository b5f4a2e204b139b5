"""Indexing, gathering, scattering, sorting, resizing and padding in ONNX's ops."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import FLOAT32, FLOAT64, FLOATS, widened
from hetu_bn.core.shapes import is_known
from hetu_bn.graph.node import Op
from hetu_bn.onnx.writer import Writer
from hetu_bn.ops.math.sorting import ArgsortOp
from hetu_bn.ops.nn.resize import CUBIC_A, InterpolateOp
from hetu_bn.ops.nn.window import per_axis
from hetu_bn.ops.shape.indexing import EmbeddingLookUpOp, GatherOp, IndexOp
from hetu_bn.ops.shape.scatter import SourcesOp
from hetu_bn.ops.shape.slicing import BorderPadOp, PadOp
from hetu_bn.ops.shape.take import POSITION, ScatterAddOp, TakeOp

_END = np.iinfo(np.int64).max


def _sliced(w: Writer, x: str, spans: Mapping[int, tuple[int, int, int]]) -> str:
    """`spans` has a start, a stop and a step for some axes."""
    if not spans:
        return x
    bounded = ([min(max(n, -_END), _END) for n in span] for span in spans.values())
    starts, stops, steps = map(w.constant, zip(*bounded, strict=True))
    return w.emit("Slice", x, starts, stops, w.constant(list(spans)), steps)


def _index(w: Writer, node: IndexOp) -> str:
    found = node.selection([w.shapes[source] for source in node.inputs])
    mirrored, spans = {}, {}
    for axis, part in enumerate(found.slices):
        start, stop, step = part.start, part.stop, part.step or 1
        if step < 0:  # ONNX clamps such a slice's bounds in another way than NumPy
            mirrored[axis] = -1, -_END - 1, -1
            start, stop = (None if bound is None else -1 - bound for bound in (start, stop))
        if (span := (start or 0, _END if stop is None else stop, abs(step))) != (0, _END, 1):
            spans[axis] = span
    x = _sliced(w, _sliced(w, w.value(node.inputs[0], node.dtype), mirrored), spans)
    if found.dropped:
        x = w.emit("Squeeze", x, w.constant(found.dropped))
    if (at := found.array_axis) is not None:
        positions = w.value(node.inputs[1], POSITION)
        x = w.emit("Gather", x, positions, axis=at - sum(axis < at for axis in found.dropped))
    if found.added:
        x = w.emit("Unsqueeze", x, w.constant(found.added))
    return x if found.is_in_order else w.emit("Transpose", x, perm=found.permutation)


def _gather(w: Writer, node: GatherOp) -> str:
    (source, index), dim = node.inputs, node.dim % w.rank(node)
    x, pairs = w.value(source, node.dtype), zip(w.shapes[source], w.shapes[index], strict=True)
    # Not every runtime takes an index that is smaller than the input.
    if axes := [a for a, p in enumerate(pairs) if a != dim and (not is_known(p) or p[0] != p[1])]:
        stops = w.emit("Gather", w.shape_of(index), w.constant(axes))
        x = w.emit("Slice", x, w.constant([0] * len(axes)), stops, w.constant(axes))
    return w.emit("GatherElements", x, w.value(index, POSITION), axis=dim)


def _count(w: Writer, vector: Op) -> str:
    return w.emit("Size", w.names[vector])


def _sources(w: Writer, node: SourcesOp) -> str:
    (vector, positions), one = node.inputs, w.constant(1)
    size = _count(w, vector)
    own = w.emit("Range", w.constant(0), size, one)
    writes = w.emit("Range", size, w.emit("Add", size, _count(w, positions)), one)
    # The largest number is the last write's. Without a reduction, ONNX allows no repeats.
    return w.emit("ScatterElements", own, w.names[positions], writes, reduction="max")


def _scatter_add(w: Writer, node: ScatterAddOp) -> str:
    values, positions, vector = node.inputs
    zeros = w.emit("Expand", w.constant(0, node.dtype), w.shape_of(vector))
    return w.emit("ScatterElements", zeros, w.names[positions], w.names[values], reduction="add")


def _argsort(w: Writer, node: ArgsortOp) -> str:
    (source,), axis = node.inputs, node.axis % w.rank(node)
    count = w.shape_of(source, start=axis, end=axis + 1)

    def order_of(keys: str) -> str:
        values = w.emit("TopK", keys, count, axis=axis, largest=int(node.descending))
        w.nodes[-1].output.append(order := w.unique(f"{values}/positions"))
        return order

    if source.dtype not in FLOATS:  # runtimes sort few integer types, and int64 lacks only uint64
        return order_of(w.value(source, source.dtype if source.dtype == np.uint64 else POSITION))
    # TopK keeps ties in order but does not say where NaN goes, so a second pass moves it.
    x = w.value(source, dtype := widened(source.dtype))
    is_nan = w.emit("IsNaN", x)
    order = order_of(w.emit("Where", is_nan, w.constant(0, dtype), x))
    flags = w.emit("GatherElements", w.cast(is_nan, np.dtype(bool), POSITION), order, axis=axis)
    return w.emit("GatherElements", order, order_of(flags), axis=axis)


def _new_sizes(w: Writer, node: InterpolateOp, old: str) -> str:
    count = w.rank(node) - 2
    if is_known(sizes := w.shapes[node][2:]):
        return w.constant(sizes)
    if not node.factors:
        return w.shape_of(node.inputs[1], start=2)
    factors = w.constant(per_axis(node.factors, count), FLOAT64)
    return w.cast(w.emit("Mul", w.cast(old, POSITION, FLOAT64), factors), FLOAT64, POSITION)


def _nearest(w: Writer, node: InterpolateOp, x: str, old: str, new: str) -> str:
    """`InterpolateOp.table` in ONNX's ops. `Resize` rounds otherwise, and picks other pixels."""
    for axis in range(w.rank(node) - 2):
        size, count = (w.emit("Gather", sizes, w.constant(axis)) for sizes in (old, new))
        if node.factors:
            spacing = w.constant(1 / node.factors[axis % len(node.factors)], FLOAT32)
        else:
            spacing = w.emit("Div", *(w.cast(n, POSITION, FLOAT32) for n in (size, count)))
        outputs = w.cast(w.emit("Range", w.constant(0), count, w.constant(1)), POSITION, FLOAT32)
        places = w.cast(w.emit("Mul", outputs, spacing), FLOAT32, POSITION)
        places = w.emit("Min", places, w.emit("Sub", size, w.constant(1)))
        x = w.emit("Gather", x, places, axis=axis + 2)
    return x


def _interpolate(w: Writer, node: InterpolateOp) -> str:
    x, count = w.operands(node)[0], w.rank(node) - 2
    factors = np.array(per_axis(node.factors or (), count))
    settings: dict[str, Any] = {"mode": "linear", "coordinate_transformation_mode": "half_pixel"}
    if node.mode == "bicubic":
        settings.update(mode="cubic", cubic_coeff_a=CUBIC_A)
    if node.align_corners:
        settings.update(coordinate_transformation_mode="align_corners")
    is_whole = node.factors and not (factors % 1).any()
    if node.mode == "nearest":
        settings.update(
            mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        )
        is_whole = is_whole and ((1 / factors).astype(FLOAT32) >= 1 / factors).all()
    if is_whole:
        return w.emit("Resize", x, "", w.constant([1, 1, *factors], FLOAT32), **settings)

    old = w.shape_of(node.inputs[0], start=2)
    new = _new_sizes(w, node, old)
    if node.mode == "nearest":
        return _nearest(w, node, x, old, new)
    if not node.factors or node.align_corners:
        sizes = w.emit("Concat", w.shape_of(node.inputs[0], end=2), new, axis=0)
        return w.emit("Resize", x, "", "", sizes, **settings)
    # ONNX's factors are float32. Rounded up, they give no pixel too few, and at most one too many.
    rounded = factors.astype(FLOAT32)
    scales = w.constant(
        np.where(rounded < factors, np.nextafter(rounded, np.inf), rounded), FLOAT32
    )
    if node.mode != "bicubic":  # an axis that keeps its size keeps its values
        scales = w.emit("Where", w.emit("Equal", old, new), w.constant(1, FLOAT32), scales)
    scales = w.emit("Concat", w.constant([1, 1], FLOAT32), scales, axis=0)
    y = w.emit("Resize", x, "", scales, **settings)
    return w.emit("Slice", y, w.constant([0] * count), new, w.constant(range(2, 2 + count)))


def _pad(w: Writer, node: PadOp | BorderPadOp) -> str:
    leading = (0,) * (w.rank(node) - len(node.begin))
    pads = w.constant(leading + node.begin + leading + node.end)
    if isinstance(node, PadOp):
        return w.emit("Pad", *w.operands(node), pads, w.constant(node.fill, node.dtype))
    return w.emit("Pad", *w.operands(node), pads, mode=node.mode)


RULES: dict[type[Op], Callable[[Writer, Any], str]] = {
    IndexOp: _index,
    EmbeddingLookUpOp: _index,
    GatherOp: _gather,
    ArgsortOp: _argsort,
    # As `scatter` uses them, on vectors. Other ops turn into these only when a run is planned.
    TakeOp: lambda w, node: w.emit("Gather", *(w.names[source] for source in node.inputs)),
    SourcesOp: _sources,
    ScatterAddOp: _scatter_add,
    InterpolateOp: _interpolate,
    PadOp: _pad,
    BorderPadOp: _pad,
}
