"""Ghost batch norm's statistics. Its passes over the data are in `norm/blocks.py`."""

from typing import Any

from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.ops.norm import blocks
from hetu_bn.ops.shape.slicing import concatenate_op


class GhostMomentsOp(blocks.PlaneMomentsOp):
    """The moments of a `BatchNormOp`'s input. Computing them moves its running statistics."""

    layer: Any

    def averaged(self) -> Op:
        """Rows of mean, biased variance and count: each the average over the runs of samples."""
        mean, var = blocks.statistics(self)
        count = blocks.PlaneSizeOp(self.inputs[0], blocks=self.blocks) * self.blocks.samples
        return concatenate_op([row.mean(0).reshape(1, -1) for row in (mean, var, count)])

    def updates(self) -> Builtin:
        update: Builtin = self.layer.running_update(self.averaged())
        return update
