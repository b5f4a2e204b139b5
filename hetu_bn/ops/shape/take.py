"""Reading and writing at positions along one axis: what indexing and resizing come down to.

Positions are int64 and in range: `PositionsOp` has checked them, or they follow from shapes.
They have one of three forms:

- `(n,)`: whole slices across the axis, as in `np.take`;
- `(n, taps)`, with weights of that shape: each slice is a weighted sum of several;
- the shape of the values that are taken: one for each element, as in `np.take_along_axis`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import FLOATS, Array, DType, is_bfloat16, widened
from hetu_bn.core.errors import LabelError
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.basic import ConstantOp, cast_op
from hetu_bn.ops.base.planned import PlannedOp
from hetu_bn.ops.base.structure import SameShapeOp

POSITION: DType = np.dtype(np.int64)


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    """The shape with another size on one axis."""
    return (*shape[:axis], size, *shape[axis + 1 :])


class PositionsOp(SameShapeOp):
    """A user's indices of any type, checked, as positions on an axis of `size` elements."""

    element_type = POSITION
    size: int
    wraps: bool  # whether a negative index counts from the end

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest and the highest index. A float that may have been rounded is none."""
        dtype, exact = self.inputs[0].dtype, self.size
        if dtype in FLOATS:
            exact = 2 ** (8 if is_bfloat16(dtype) else np.finfo(dtype).nmant + 1) - 1
        return -min(self.size, exact) * self.wraps, min(self.size - 1, exact)

    def bad_index(self, index: float) -> LabelError:
        """The error that names this index."""
        low, high = self.bounds
        problem = f"indices must be integers from {low} to {high}, got {index:.17g}"
        if high < self.size - 1:
            problem += f"; {self.inputs[0].dtype} rounds larger ones, so use an integer type"
        return self.error(LabelError, problem)

    def evaluate(self, out: Array, index: Array) -> None:
        (low, high), values = self.bounds, index.astype(np.float64)
        valid = (values >= low) & (values <= high) & (values == np.floor(values))
        if not valid.all():
            raise self.bad_index(float(values[~valid].max()))
        out[...] = np.where(values < 0, values + self.size, values)


class AtPositionsOp(Builtin):
    """Inputs: values, positions and, optionally, weights."""

    axis: int

    def output_dtypes(self) -> tuple[DType, ...]:
        return (self.inputs[0].dtype,)

    def _places(self, positions: Array) -> tuple[Any, ...]:
        """NumPy's index for positions without weights."""
        if positions.ndim == 1:
            return (*[slice(None)] * self.axis, positions)
        grid = np.indices(positions.shape, sparse=True)
        return (*grid[: self.axis], positions, *grid[self.axis + 1 :])

    def _taps(self, rank: int, positions: Array, weights: Array) -> list[tuple[Any, Array]]:
        shape = with_size((1,) * rank, self.axis, len(weights))
        columns = zip(positions.T, weights.T, strict=True)
        return [(self._places(column), factors.reshape(shape)) for column, factors in columns]


class TakeOp(AtPositionsOp):
    """The values at the positions."""

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        x, positions, *weights = input_shapes
        return (
            with_size(x, self.axis, positions[0]) if weights or len(positions) == 1 else positions
        )

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        x, *table = self.inputs
        wide = widened(x.dtype)  # a long sum in half precision would stall
        grad = output_grad if output_grad.dtype == wide else cast_op(output_grad, wide)
        summed = ScatterAddOp(grad, *table, x, axis=self.axis, shape_inputs=(len(self.inputs),))
        return [summed, *[None] * len(table)]

    def evaluate(self, out: Array, x: Array, positions: Array, weights: Any = None) -> None:
        if weights is None:
            out[...] = x[self._places(positions)]
        else:
            first, *others = (x[at] * f for at, f in self._taps(x.ndim, positions, weights))
            out[...] = sum(others, first)


class ScatterAddOp(AtPositionsOp):
    """The transpose of `TakeOp`: zeros in the last input's shape, plus each value at its place."""

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[-1]

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        table = self.inputs[1:-1]
        return [TakeOp(output_grad, *table, axis=self.axis), *[None] * (len(table) + 1)]

    def evaluate(self, out: Array, x: Array, positions: Array, weights: Any = None) -> None:
        out[...] = 0
        if weights is None:
            np.add.at(out, self._places(positions), x)
        else:
            for at, factors in self._taps(x.ndim, positions, weights):
                np.add.at(out, at, x * factors)


class MergeRowsOp(SameShapeOp):
    """Inputs: rows, and a position for each. A row becomes the sum of all with its position."""

    size: int  # the positions are below this

    def output_dtypes(self) -> tuple[DType, ...]:
        return (self.inputs[0].dtype,)

    def evaluate(self, out: Array, rows: Array, positions: Array) -> None:
        _, groups = np.unique(positions, return_inverse=True)
        sums = np.zeros_like(out)
        np.add.at(sums, groups, rows)
        out[...] = sums[groups]


class PutRowsOp(PlannedOp):
    """Inputs: a variable, new rows for it, and their positions. Rows with one position agree."""

    writes = (0,)

    def evaluate(self, out: Array, table: Array, rows: Array, positions: Array) -> None:
        out[...] = table
        out[positions] = rows


def take(x: Op, axis: int, positions: Array, weights: Array | None = None) -> Op:
    """`TakeOp` for a table that follows from shapes alone, and so is known to be in range."""
    table = [positions.astype(POSITION)]
    if weights is not None:
        table.append(weights.astype(widened(x.dtype)))
    return TakeOp(x, *(ConstantOp(value=array) for array in table), axis=axis)
