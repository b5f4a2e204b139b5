"""Ops that write variables, and those that say when such a write takes part in a run."""

from collections.abc import Mapping, Sequence
from typing import Any

from hetu_bn.core.shapes import Shape
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import VariableOp
from hetu_bn.ops.base.foreach import ForEachOp, Job, Pass
from hetu_bn.ops.base.structure import IdentityOp, NoValueOp, SameShapeOp


class EffectOp(NoValueOp):
    """A node without a value. Fetching it runs those of its inputs that write variables."""

    # The optimizers whose updates these are, and the variables of each.
    optimizers: tuple[Any, ...] = ()
    groups: tuple[tuple[VariableOp, ...], ...] = ()

    def __init__(self, *inputs: Op, **attributes: Any) -> None:
        super().__init__(*inputs, shape_inputs=tuple(range(len(inputs))), **attributes)

    @property
    def writers(self) -> list[Op]:
        """The inputs that write variables."""
        return [node for node in self.inputs if isinstance(node, Builtin) and node.writes]

    def accumulates(self, stored: Mapping[VariableOp, Any]) -> bool:
        """Whether the next run only adds to sums of gradients, given the variables' arrays."""
        return False

    def left_out(self, accumulates: bool) -> Sequence[Op]:
        """The writers that take no part in a run that only accumulates, or in one that updates."""
        return ()


class WriteOp(ForEachOp):
    """Inputs: a variable, and its new value, of that shape and any type."""

    writes, reads_variables = (0,), True

    def passes(self) -> Sequence[Pass]:
        return [Pass(lambda both: [both[1].astype(both[0].dtype)], [Job([0, 1], [], [0])])]


class ForwardWriteOp(WriteOp):
    """A write by a module's forward pass. Later updates of the variable in that run build on it."""


class WriteInModeOp(SameShapeOp):
    """Sets the first input, a variable, to the second. Runs of the other mode leave it out."""

    training: bool

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        return ForwardWriteOp(*self.inputs) if training == self.training else self.inputs[0]


class LatestOp(IdentityOp):
    """A variable, or what the last `WriteInModeOp` before this node in the run gives it."""


class KeepUpdatesOp(IdentityOp):
    """In runs of this mode, its input updates its state even if nothing reads its result."""

    training: bool
