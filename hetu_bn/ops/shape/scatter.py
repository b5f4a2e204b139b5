"""A copy of an array with other values at some places."""

import numpy as np

from hetu_bn.core.dtypes import FLOATS, Array, summed, widened
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.structure import SameShapeOp
from hetu_bn.ops.base.views import ReshapeLikeOp
from hetu_bn.ops.math.reduction import broadcastto_op
from hetu_bn.ops.shape.slicing import concatenate_op
from hetu_bn.ops.shape.take import POSITION, ScatterAddOp, TakeOp


class SourcesOp(SameShapeOp):
    """Inputs: a vector, and positions that are written. Where each element then comes from.

    That is its own position or, after the vector's end, the number of a write to it.
    """

    element_type = POSITION
    shape_inputs = (0,)

    def evaluate(self, out: Array, positions: Array) -> None:
        numbers = np.arange(out.size + positions.size, like=positions)
        out[...] = numbers[: out.size]
        np.put(out, positions, numbers[out.size :])


def scatter(x: Op, positions: Op, values: Op, accumulate: bool = False) -> Op:
    """x with the values put, or added, at these int64 positions of the flattened x.

    Nothing checks that the positions are in range. The values broadcast to them, and take the type
    of x. Of several that are put in one place the last stays, or on a GPU any one.
    """
    flat, places = x.reshape(-1), positions.reshape(-1)
    values = broadcastto_op(values.astype(x.dtype), positions).reshape(-1)
    if not accumulate:
        both = concatenate_op([flat, values])
        return ReshapeLikeOp(TakeOp(both, SourcesOp(flat, places), axis=0), x)
    wide = values.astype(widened(x.dtype) if x.dtype in FLOATS else summed(x.dtype))
    sums = ScatterAddOp(wide, places, flat, axis=0, shape_inputs=(2,))
    return (x + ReshapeLikeOp(sums, x)).astype(x.dtype)
