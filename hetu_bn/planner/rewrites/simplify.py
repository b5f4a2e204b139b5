"""Removes idle work: autodiff's ones and zeros, spelled-out broadcasts, and repeated steps."""

from hetu_bn.backends.steps import Step, Value
from hetu_bn.core.dtypes import FLOATS
from hetu_bn.core.shapes import broadcast
from hetu_bn.graph.builtin import Builtin, settings_of
from hetu_bn.ops.base.basic import FillOp
from hetu_bn.ops.base.views import ReshapeOp
from hetu_bn.ops.elementwise import ElementwiseOp
from hetu_bn.ops.math.arithmetic import AddOp, MulOp, ScaleShiftOp
from hetu_bn.ops.math.reduction import BroadcastToOp, SpreadOp
from hetu_bn.ops.state.collective import CollectiveOp
from hetu_bn.planner.plan import Plan
from hetu_bn.planner.rewrite import prune
from hetu_bn.planner.rewrites.pieces import join_pieces


def simplify(plan: Plan) -> None:
    same: dict[Value, Value] = {}
    seen: dict[tuple[object, ...], Step] = {}
    for step in plan.steps:
        step.inputs = [same.get(value, value) for value in step.inputs]
        step.like = step.like and same.get(step.like, step.like)
        if isinstance(step.op, ReshapeOp | BroadcastToOp | SpreadOp):
            _spread_constant(step)
        if isinstance(step.op, ElementwiseOp):
            _broadcast_implicitly(step)
        if (operand := _unchanged_operand(step)) is not None:
            equals = [operand]
        elif (key := _key(step)) is not None and seen.setdefault(key, step) is not step:
            equals = seen[key].outputs
        else:
            continue
        same.update(zip(step.outputs, equals, strict=True))
        if equals[0].producer is not None:
            equals[0].producer.nodes += step.nodes
    plan.results = [value and same.get(value, value) for value in plan.results]
    plan.steps = prune(plan.steps, plan.kept_values())
    join_pieces(plan)


def _key(step: Step) -> tuple[object, ...] | None:
    """Equal for steps that compute the same. Each random op has its own key as an input."""
    op = step.op
    if not isinstance(op, Builtin) or op.writes or op.always_runs or isinstance(op, CollectiveOp):
        return None
    settings = settings_of(op, lambda node: node.id)
    outputs = tuple((value.shape, value.dtype) for value in step.outputs)
    return type(op), settings, tuple(step.inputs), outputs, step.device


def _constant(value: Value) -> float | None:
    op = value.producer.op if value.producer else None
    return op.value if isinstance(op, FillOp) and value.dtype in FLOATS else None


def _spread_constant(step: Step) -> None:
    constant = _constant(step.inputs[0])
    if constant is None:
        return
    if isinstance(step.op, SpreadOp) and step.op.averages:
        constant /= max(step.op.count(step.outputs[0].shape), 1)
    with step.op.deriving():
        step.op, step.inputs = FillOp(step.op, value=constant), []


def _unchanged_operand(step: Step) -> Value | None:
    """The input that the step merely passes on. A product with another constant becomes a scale."""
    if not isinstance(step.op, AddOp | MulOp | ScaleShiftOp):
        return None
    (out,), op = step.outputs, step.op
    for other, filled in zip(step.inputs, step.inputs[::-1], strict=True):
        if (other.shape, other.dtype, other.device) != (out.shape, out.dtype, out.device):
            continue
        if isinstance(op, ScaleShiftOp):
            return other if op.attributes == {"scale": 1, "shift": 0} else None
        constant = _constant(filled)
        if (type(op), constant) in ((AddOp, 0), (MulOp, 1)):
            return other
        if isinstance(op, MulOp) and constant is not None:
            with op.deriving():
                step.op, step.inputs = ScaleShiftOp(op, scale=constant, shift=0.0), [other]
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
