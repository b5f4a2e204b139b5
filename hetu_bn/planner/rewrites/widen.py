"""Gives half-precision steps float32 operands, where the CPU has only float32 kernels for them.

The operands hold the same rounded values as before, and the result is rounded again. The casts
then fuse into their neighbours.
"""

import dataclasses
from collections.abc import Sequence

from hetu_bn.backends import registry
from hetu_bn.backends.steps import Options, Step, Value, plain
from hetu_bn.core.dtypes import FLOAT32, HALVES, DType
from hetu_bn.core.placement import HOST
from hetu_bn.graph.builtin import Builtin
from hetu_bn.kernels.ir import Expr
from hetu_bn.ops.base.basic import CastOp
from hetu_bn.ops.base.described import DescribedOp
from hetu_bn.ops.base.planned import PlannedOp
from hetu_bn.planner.plan import Plan
from hetu_bn.planner.rewrite import Rewriter


def widen(plan: Plan) -> None:
    """Rewrites each step that would fall to NumPy in half precision, and not in float32."""
    steps = [step for step in plan.steps if _gains(step, plan.options)]
    if not steps:
        return
    graph, wide = Rewriter(plan), dict[Value, Value]()
    for step in steps:
        twin = _in_float32(step)
        for index, value in enumerate(step.inputs):
            if value.dtype in HALVES:
                if value not in wide:
                    cast = _widening(value, twin.inputs[index])
                    wide[value] = cast.outputs[0]
                    graph.insert_before(step, cast)
                twin.inputs[index] = wide[value]
        pairs = zip(twin.outputs, step.outputs, strict=True)
        graph.insert_before(step, twin, *(_cast(y, out) for y, out in pairs if y is not out))
        graph.replace(step)
    graph.finish()


def _gains(step: Step, options: Options) -> bool:
    def on_numpy(step: Step) -> bool:
        return registry.first_choice(step, options) is registry.load("numpy")

    if step.device != HOST or not isinstance(step.op, Builtin) or isinstance(step.op, DescribedOp):
        return False
    if step.writes or not any(value.dtype in HALVES for value in step.inputs):
        return False
    return on_numpy(step) and not on_numpy(_in_float32(step))


def _in_float32(step: Step) -> Step:
    def twin(value: Value) -> Value:
        if value.dtype not in HALVES:
            return value
        return Value(value.shape, FLOAT32, step.device, value.node, plain(value.shape))

    inputs, outputs = ([*map(twin, values)] for values in (step.inputs, step.outputs))
    return dataclasses.replace(step, inputs=inputs, outputs=outputs)


def _widening(value: Value, target: Value) -> Step:
    maker = value.producer
    if maker is None or not isinstance(maker.op, CastOp) or maker.inputs[0].dtype != FLOAT32:
        return _cast(value, target)
    # As one step, a weight's two casts can be made once for all runs of inference.
    with value.node.deriving():
        op = RoundOp(name=value.node.name, to=value.dtype)
    return Step(op, list(maker.inputs), [target], HOST, list(maker.nodes), preparable=True)


def _cast(source: Value, target: Value) -> Step:
    with source.node.deriving():
        op = CastOp(source.node, name=source.node.name, to=target.dtype)
    return Step(op, [source], [target], HOST, [])


class RoundOp(PlannedOp, DescribedOp):
    """Rounds to the nearest value of the type `to`, but stores it in the input's own type."""

    to: DType

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        return [inputs[0].astype(self.to.name)]
