"""Sorting. It gives positions: gathering at them gives the values, and their gradient."""

from collections.abc import Sequence

import numpy as np

from hetu_bn.core.dtypes import Array
from hetu_bn.core.shapes import Shape, axis_index
from hetu_bn.graph.builtin import Builtin
from hetu_bn.ops.shape.take import POSITION


class ArgsortOp(Builtin):
    """The positions that sort the input along `axis`.

    Equal values keep their order, also if it is `descending`. NaN counts as the largest value.
    """

    element_type = POSITION
    axis: int
    descending: bool

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        axis_index(self.axis, len(input_shapes[0]))
        return input_shapes[0]

    def evaluate(self, out: Array, x: Array) -> None:
        if not self.descending:
            out[...] = np.argsort(x, self.axis, kind="stable")
            return
        # Negating could overflow, and would leave NaN last. Mirroring twice keeps ties in order.
        mirrored = np.argsort(np.flip(x, self.axis), self.axis, kind="stable")
        out[...] = x.shape[self.axis] - 1 - np.flip(mirrored, self.axis)
