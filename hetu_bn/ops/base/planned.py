"""Ops that only the planner makes, and the exception by which a step asks for another plan."""

from __future__ import annotations

from hetu_bn.core.dtypes import Array
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.structure import NoValueOp


class PlannedOp(NoValueOp):
    """It has no input nodes: the step that holds it says what it reads and writes."""


class ReorderOp(PlannedOp):
    """A copy, usually into another layout."""

    def evaluate(self, out: Array, x: Array) -> None:
        out[...] = x


class TransferOp(PlannedOp):
    """A copy of a plain array to another device."""


class NotInvertible(Exception):
    """Asks the executor to run again, with a plan in which this layer keeps its input."""

    def __init__(self, layer: Op, channel: int) -> None:
        super().__init__(
            f"the scale of channel {channel} is too close to 0 to recover x from y, "
            "so inplace=True is ignored for this layer from now on"
        )
        self.layer = layer
