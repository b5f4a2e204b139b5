"""NumPy's indexing, gathering, and embedding tables."""

import math
import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from hetu_bn.core.errors import ShapeError
from hetu_bn.core.placement import Ctx
from hetu_bn.core.shapes import FREE, Shape, axis_index
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.arguments import bad_argument, integer
from hetu_bn.ops.base.basic import ConstantOp
from hetu_bn.ops.base.composite import CompositeOp
from hetu_bn.ops.base.views import ReshapeOp, TransposeOp
from hetu_bn.ops.shape.slicing import SliceOp
from hetu_bn.ops.shape.take import PositionsOp, TakeOp, take, with_size

ARRAY = "array"  # in a key, the place of the integer array, which is the op's second input
Entry = int | slice | EllipsisType | str | None


class Selection(NamedTuple):
    """A key, as it applies to an input of some shape."""

    slices: list[slice]  # for each axis; an integer is a slice of one, and the array takes all
    array_axis: int | None
    shape: Shape  # of the result, with the array's axes where the array stands in the key
    permutation: Shape  # from that shape to the result's
    dropped: list[int]  # the input's axes that have an integer
    added: list[int]  # the axes of `shape` that `None` makes

    @property
    def is_in_order(self) -> bool:
        """Whether the permutation leaves every axis in its place."""
        return list(self.permutation) == sorted(self.permutation)


def _length(part: slice, size: int) -> int:
    return size if size is FREE else len(range(*part.indices(size)))


def _require_choices(size: int, index: Shape, axis: int) -> None:
    if size < 1 and math.prod(index) > 0:
        raise ShapeError(f"axis {axis} is empty, so no index is in range")


def _cropped(x: Op, full: Shape, begin: Shape, size: Shape) -> Op:
    return x if size == full else SliceOp(x, begin=begin, size=size)


class IndexOp(CompositeOp):
    """`x[key]`."""

    is_linear = True
    key: tuple[Entry, ...]
    wraps = True  # whether a negative entry of the array counts from the end

    def selection(self, input_shapes: Sequence[Shape]) -> Selection:
        """What the key selects from inputs of these shapes."""
        x, key = input_shapes[0], self.key if ... in self.key else (*self.key, ...)
        used = sum(entry not in (None, ...) for entry in key)
        if used > len(x):
            raise ShapeError(f"too many indices for shape {x}: got {used}")
        slices, shape, array_axis, moved = list[slice](), list[int](), None, range(0)
        dropped, added = list[int](), list[int]()
        for entry in key:
            axis = len(slices)
            if entry is None:
                added.append(len(shape))
                shape.append(1)
            elif entry is ...:
                slices += [slice(None)] * (len(x) - used)
                shape += x[axis : len(slices)]
            elif isinstance(entry, slice):
                slices.append(entry)
                shape.append(_length(entry, x[axis]))
            elif isinstance(entry, int):
                if x[axis] < max(entry + 1, -entry):
                    raise ShapeError(f"index {entry} is out of range for axis {axis} of shape {x}")
                slices.append(slice(entry, entry + 1 or None))
                dropped.append(axis)
            else:
                _require_choices(x[axis], input_shapes[1], axis)
                array_axis, moved = axis, range(len(shape), len(shape) + len(input_shapes[1]))
                slices.append(slice(None))
                shape += input_shapes[1]
        # NumPy puts the array's axes first if anything stands between it and an integer.
        picks = [i for i, entry in enumerate(key) if isinstance(entry, int | str)]
        first = moved if picks and picks[-1] - picks[0] >= len(picks) else range(0)
        permutation = (*first, *(axis for axis in range(len(shape)) if axis not in first))
        return Selection(slices, array_axis, tuple(shape), permutation, dropped, added)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        found = self.selection(input_shapes)
        return tuple(found.shape[axis] for axis in found.permutation)

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        found, full = self.selection(input_shapes), input_shapes[0]
        spans = [range(size)[part] for part, size in zip(found.slices, full, strict=True)]
        stepped = [axis for axis, span in enumerate(spans) if span.step != 1 and len(span) > 1]
        box = [range(full[axis]) if axis in stepped else span for axis, span in enumerate(spans)]
        begin = tuple(span[0] if span else 0 for span in box)
        x = _cropped(self.inputs[0], full, begin, tuple(map(len, box)))
        for axis in stepped:
            x = take(x, axis, np.array(spans[axis]))
        if found.array_axis is not None:
            size = full[found.array_axis]
            positions = PositionsOp(self.inputs[1], size=size, wraps=self.wraps, name=self.name)
            x = TakeOp(x, ReshapeOp(positions, to=(-1,)), axis=found.array_axis)
        if not all(isinstance(entry, slice | EllipsisType) for entry in self.key):
            x = ReshapeOp(x, to=found.shape)
        return x if found.is_in_order else TransposeOp(x, perm=found.permutation)


class EmbeddingLookUpOp(IndexOp):
    """`table[index]`, where no index is negative."""

    key = (ARRAY,)
    wraps = False


class GatherOp(CompositeOp):
    """For each element of the index, the input's element with that index on axis `dim`."""

    is_linear = True
    dim: int

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        x, index = input_shapes
        axis = axis_index(self.dim, len(x))
        if len(index) != len(x) or any(index[i] > x[i] for i in range(len(x)) if i != axis):
            raise ShapeError(
                f"the index must have the rank of the input {x}, "
                f"and be no larger except on axis {axis}, got {index}"
            )
        _require_choices(x[axis], index, axis)
        return index

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        full, axis = input_shapes[0], self.dim % len(shape)
        x = _cropped(self.inputs[0], full, (0,) * len(full), with_size(shape, axis, full[axis]))
        positions = PositionsOp(self.inputs[1], size=full[axis], wraps=False, name=self.name)
        return TakeOp(x, positions, axis=axis)


def _index_node(index: Any, expected: str = "a node or an array of integers") -> Op:
    if not isinstance(index, Op):
        try:
            array = np.array(index)
        except (TypeError, ValueError):
            raise bad_argument("an index", expected, index, wrong_type=True) from None
        if array.dtype.kind not in "iu" and (array.size or isinstance(index, np.ndarray)):
            expected += "; for a mask, use where_op" if array.dtype.kind == "b" else ""
            raise bad_argument("an index", expected, index, wrong_type=True)
        index = ConstantOp(value=array if array.size else array.astype(np.int64))
    if index.dtypes and index.dtype.kind == "b":
        expected = "numbers, since a result's shape cannot depend on a mask; use where_op"
        raise bad_argument("an index", expected, index, wrong_type=True)
    node: Op = index
    return node


def _slice(part: slice) -> slice:
    bounds = part.start, part.stop, part.step
    start, stop, step = (None if n is None else integer("a slice's bound", n) for n in bounds)
    if step == 0:
        raise bad_argument("a slice's step", "other than 0", step)
    return slice(start, stop, step)


def index(node: Op, key: Any, ctx: Ctx = None) -> Op:
    """What `node[key]` builds: NumPy's indexing.

    Args:
        key: Integers, slices, `None`, `...`, and at most one array of integers or one node. A node
            may hold floats with whole values. An entry of either that is out of range raises
            `LabelError` when the graph runs.

    Example:
        mirrored = images[..., ::-1]
    """
    entries, arrays = list[Entry](), list[Op]()
    for entry in key if isinstance(key, tuple) else (key,):
        if entry is None or entry is ...:
            entries.append(entry)
        elif isinstance(entry, slice):
            entries.append(_slice(entry))
        elif isinstance(entry, int | np.integer) and not isinstance(entry, bool):
            entries.append(operator.index(entry))
        else:
            entries.append(ARRAY)
            expected = "an integer, a slice, None, ..., an array of integers or a node"
            arrays.append(_index_node(entry, expected))
    if len(arrays) > 1:
        raise bad_argument("an index", "a key with at most one array or node; see gather_op", key)
    if entries.count(...) > 1:
        raise bad_argument("an index", "a key with at most one ...", key)
    return IndexOp(node, *arrays, key=tuple(entries), ctx=ctx)


def embedding_lookup_op(embedding: Op, index: Op, ctx: Ctx = None) -> Op:
    """The rows of a table that the indices name.

    With SGD or AdaGrad, a training step touches only those rows, however long the table is.
    Momentum, `l2reg`, `accumulate`, other optimizers and data-parallel jobs go over all rows.

    Args:
        embedding: (rows, features).
        index: Any shape; integers, or floats with whole values. One that is not from 0 to
            `rows - 1` raises `LabelError`, and the run changes nothing.

    Returns:
        (*index.shape, features).

    Example:
        >>> table = ht.Variable("table", value=[[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]])
        >>> words = ht.placeholder_op("words")
        >>> rows = ht.embedding_lookup_op(table, words)
        >>> ht.Executor([rows]).run(feed_dict={words: [2, 0]})[0].asnumpy().tolist()
        [[4.0, 5.0], [0.0, 1.0]]
    """
    return EmbeddingLookUpOp(embedding, _index_node(index), ctx=ctx)


def gather_op(node: Op, dim: int, index: Op, ctx: Ctx = None) -> Op:
    """One element of `node` for each index: with `dim=1`, `out[i, j] = node[i, index[i, j]]`.

    Args:
        index: Has the rank of `node`, and is no larger on the other axes. The result has its shape.
            Integers, or floats with whole values; one out of range raises `LabelError`.

    Example:
        chosen = ht.gather_op(scores, 1, actions[:, None])  # (N, 1)
    """
    return GatherOp(node, _index_node(index), dim=integer("dim", dim), ctx=ctx)
