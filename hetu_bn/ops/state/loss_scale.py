"""Dynamic loss scaling, which keeps float16 gradients from underflowing.

The backward pass starts from the scale in place of 1, and the update's clipping factor divides by
it again. It is a power of two, so neither rounds. All of it is in the graph: no run waits for it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from hetu_bn.core.dtypes import widened
from hetu_bn.graph.autodiff import backpropagate, derivation
from hetu_bn.graph.backward import LossScale
from hetu_bn.graph.node import Op, rewired
from hetu_bn.graph.traversal import topo_sort
from hetu_bn.graph.variables import VariableOp, training_number
from hetu_bn.kernels import ir
from hetu_bn.kernels.ir import Expr
from hetu_bn.kernels.optimizers import next_loss_scale
from hetu_bn.ops.autocast import computes_in_float16
from hetu_bn.ops.base.foreach import ForEachOp, Job, Pass
from hetu_bn.ops.state.optimizer import SquaredNormsOp

_FIRST_SCALE = 2.0**16


class RescaleOp(ForEachOp):
    """Inputs: a `LossScale`'s two variables, the same again, and the value of a `ClipFactorOp`.

    Optimizers that share a scale write it in turn, so the first two inputs may have been written
    already. Each starts from the last two, as before the run, and an overflow in any has its way.
    """

    writes = (0, 1)

    def passes(self) -> Sequence[Pass]:
        def formula(operands: Sequence[Expr]) -> Sequence[Expr]:
            latest, scale, streak, factor = operands
            return next_loss_scale(scale, streak, ~ir.is_finite(factor) | (latest < scale))

        return [Pass(formula, [Job([0, 2, 3, 4], [], self.writes)])]


def loss_scale(losses: Sequence[Op]) -> LossScale | None:
    """A new scale for these losses, if a part of them is under `autocast("float16")`."""
    if not any(map(computes_in_float16, topo_sort(losses))):
        return None

    with losses[0].deriving("update"):
        scale = training_number("loss_scale", _FIRST_SCALE, scales_loss=True)
        return LossScale(scale, training_number("loss_scale_streak", 0))


def with_scaled_loss(
    grads: Mapping[VariableOp, Op],
) -> tuple[dict[VariableOp, Op], LossScale | None]:
    """The gradients that a user has built, times a new scale if they come from a float16 loss.

    What `gradients` gave the user is derived again, from the scaled loss. What the user has made of
    it is then computed from those values, unscaled.
    """
    order = topo_sort(grads.values(), lambda node: derivation(node) is not None)
    calls: defaultdict[tuple[tuple[Op, ...], ...], dict[Op, Op]] = defaultdict(dict)
    for node in order:
        if (found := derivation(node)) is not None and found.reached:
            calls[found.outputs, found.seeds][node] = found.variable
    scaling = loss_scale([output for outputs, _ in calls for output in outputs])
    if scaling is None:
        return dict(grads), None

    def wide(node: Op) -> Op:
        return node.astype(widened(node.dtype))

    scaled: dict[Op, Op] = {}
    stand_ins: dict[Op, Op] = {}
    for (outputs, seeds), variables in calls.items():
        with outputs[0].deriving("gradient"):
            larger = [seed * scaling.like(seed) for seed in seeds]
            again = backpropagate(outputs, larger, list(variables.values()))
            for node, grad in zip(variables, again, strict=True):
                assert grad is not None
                scaled[node] = grad
                stand_ins[node] = (wide(grad) / scaling.like(wide(grad))).astype(node.dtype)
    for node in sorted(order, key=lambda node: node.id):
        if derivation(node) is None and not stand_ins.keys().isdisjoint(node.inputs):
            stand_ins[node] = rewired(node, stand_ins)

    result, hidden = dict(grads), None
    for variable, grad in grads.items():
        with variable.deriving("gradient"):
            if grad in scaled:
                result[variable] = scaled[grad]
            elif (found := derivation(grad)) is None or found.reached:
                own = wide(stand_ins.get(grad, grad))
                result[variable] = own * scaling.like(own)
                if hidden is None:
                    # A clamp or a sign would hide an overflow. This is then NaN, and otherwise 0.
                    hidden = SquaredNormsOp(*scaled.values()).sum() * 0.0
                    result[variable] += hidden.astype(own.dtype)
    return result, scaling
