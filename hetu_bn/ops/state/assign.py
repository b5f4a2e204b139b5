"""Writes to variables, other than an optimizer's: assignment, and moving averages."""

from collections.abc import Sequence
from typing import Any

from hetu_bn.core.casting import cast_constant
from hetu_bn.core.placement import Ctx, context
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import VariableOp
from hetu_bn.kernels.ir import Expr
from hetu_bn.kernels.optimizers import moving_average
from hetu_bn.ops.base.arguments import bad_argument
from hetu_bn.ops.base.basic import ConstantOp
from hetu_bn.ops.base.foreach import ForEachOp, Job, Pass, counting
from hetu_bn.ops.base.writes import EffectOp, WriteOp
from hetu_bn.ops.math.reduction import broadcastto_op


class AssignOp(EffectOp):
    """What `assign_op` returns."""


class AverageOp(ForEachOp):
    """Inputs: some averages, the number of updates so far, and each average's variable."""

    reads_variables = True
    decay: float | None

    def passes(self) -> Sequence[Pass]:
        def formula(operands: Sequence[Expr]) -> list[Expr]:
            average, value, updates = operands
            return [moving_average(average, value, updates, self.decay)]

        counter = len(self.writes) - 1
        jobs = [Job([i, counter + 1 + i], [counter], [i]) for i in range(counter)]
        return [Pass(formula, jobs), counting(counter)]


class MovingAverageOp(EffectOp):
    """What `MovingAverage.update` is."""


def assign_op(variable: Op, value: Any, ctx: Ctx = None) -> Op:
    """A node that sets a variable in each run that fetches it. Its own result is None.

    The write comes at the end of the run, together with all others, so every node of the run reads
    the old value. A run that has a second write to the variable raises `GraphError`.

    Args:
        variable: A variable with a value, trainable or not.
        value: A node, an array or a number that broadcasts to the variable's shape. It is converted
            to the variable's type.
        ctx: The device that converts the value; by default the variable's.

    Example:
        >>> count = ht.Variable("count", [0], trainable=False, dtype=np.int64)
        >>> executor = ht.Executor([count, ht.assign_op(count, count + [1])])
        >>> [int(executor.run()[0]) for _ in range(3)]
        [0, 1, 2]
    """
    if not isinstance(variable, VariableOp):
        raise bad_argument("variable", "a variable that has a value", variable, wrong_type=True)
    with context(ctx or variable.ctx):
        if not isinstance(value, Op):
            try:
                value = ConstantOp(value=cast_constant(value, variable.dtype))
            except ValueError:
                expected = f"a node, number or array that {variable.dtype} can hold"
                raise bad_argument("value", expected, value, True) from None
        return AssignOp(WriteOp(variable, broadcastto_op(value, variable)))
