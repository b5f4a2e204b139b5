"""Removes idle work: autodiff's ones and zeros, and spelled-out broadcasts."""

from hetu_bn.dtypes import FLOATS
from hetu_bn.graph.shapes import broadcast
from hetu_bn.ir import Step, Value
from hetu_bn.ops.arithmetic import AddOp, BinaryOp, MulOp, ScaleShiftOp
from hetu_bn.ops.basic import FillOp
from hetu_bn.ops.reduction import BroadcastToOp, SpreadOp
from hetu_bn.ops.reshaping import ReshapeOp
from hetu_bn.planner.plan import Plan
from hetu_bn.planner.rewrite import prune


def simplify(plan: Plan) -> None:
    same: dict[Value, Value] = {}
    for step in plan.steps:
        step.inputs = [same.get(value, value) for value in step.inputs]
        if isinstance(step.op, ReshapeOp | BroadcastToOp | SpreadOp):
            _spread_constant(step)
        elif isinstance(step.op, BinaryOp):
            if (operand := _apply_constant(step)) is None:
                _broadcast_implicitly(step)
            else:
                same[step.outputs[0]] = operand
                if operand.producer is not None:
                    operand.producer.nodes += step.nodes
    plan.results = [value and same.get(value, value) for value in plan.results]
    plan.steps = prune(plan.steps, plan.kept_values())


def _constant(value: Value) -> float | None:
    op = value.producer.op if value.producer else None
    return op.value if isinstance(op, FillOp) and value.dtype in FLOATS else None


def _spread_constant(step: Step) -> None:
    constant = _constant(step.inputs[0])
    if constant is None:
        return
    if isinstance(step.op, SpreadOp) and step.op.mean:
        constant /= max(step.op.count(step.outputs[0].shape), 1)
    with step.op.deriving():
        step.op, step.inputs = FillOp(step.op, value=constant), []


def _apply_constant(step: Step) -> Value | None:
    """Returns the other operand where the constant changes nothing."""
    out = step.outputs[0]
    for filled, other in (step.inputs, step.inputs[::-1]):
        constant = _constant(filled)
        if constant is None or (other.shape, other.dtype) != (out.shape, out.dtype):
            continue
        if (type(step.op), constant) in ((AddOp, 0), (MulOp, 1)) and other.device == out.device:
            return other
        if isinstance(step.op, MulOp):
            with step.op.deriving():
                step.op, step.inputs = ScaleShiftOp(step.op, scale=constant), [other]
            break
    return None


def _broadcast_implicitly(step: Step) -> None:
    for index, value in enumerate(step.inputs):
        if value.producer is not None and isinstance(value.producer.op, BroadcastToOp):
            inputs = list(step.inputs)
            inputs[index] = value.producer.inputs[0]
            if broadcast(*(operand.shape for operand in inputs)) == step.outputs[0].shape:
                step.inputs = inputs
                step.nodes = [*value.producer.nodes, *step.nodes]
