"""Splits each batch norm with `sync=True` into measuring, one collective, and applying.

This runs before fusion, so each part fuses with its neighbours, and each collective stays where its
node stood: one order for all ranks.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from hetu_bn.backends.steps import Step, Value
from hetu_bn.graph.builtin import Builtin, present
from hetu_bn.ops.norm.batch_norm.nodes import (
    BatchNormDoubleGradientOp,
    BatchNormGradientOp,
    BatchNormOp,
    BatchNormPass,
)
from hetu_bn.ops.norm.batch_norm.sync import AllGatherStatisticsOp, AllReduceSecondOrderOp
from hetu_bn.ops.state.collective import AllReduceOp
from hetu_bn.planner.plan import Plan
from hetu_bn.planner.rewrite import Rewriter


def split_batch_norms(plan: Plan) -> None:
    graph = Rewriter(plan)
    for step in graph.each(BatchNormPass):
        op = step.op
        assert isinstance(op, BatchNormPass)
        if not (op.settings.sync and op.settings.training):
            continue
        with op.deriving():
            if isinstance(op, BatchNormOp):
                parts = _forward(op, step)
            elif isinstance(op, BatchNormDoubleGradientOp):
                parts = _double_backward(op, step)
            else:
                parts = _backward(op, step)
        graph.replace(step, *parts)
    graph.finish()


def _fresh(values: Sequence[Value]) -> list[Value]:
    return [value.sibling(value.layout) for value in values]


def _part(
    whole: Step,
    op: Builtin,
    given: Mapping[str, Value],
    outputs: Sequence[Value],
) -> Step:
    part = op.variant(roles=tuple(given))
    return Step(part, [*given.values()], [*outputs], whole.device, [*whole.nodes])


def _forward(op: BatchNormOp, step: Step) -> list[Step]:
    given, (y, stats) = op.by_role(step.inputs), step.outputs
    unused_y, own, unused_stats = _fresh([y, stats, stats])
    measured = present(x=given["x"], mask=given.get("mask"))
    merge = AllGatherStatisticsOp(name=op.name)
    return [
        _part(step, op, measured, [unused_y, own]),
        _part(step, merge, {"stats": own}, [stats]),
        _part(step, op, {**given, "stats": stats}, [y, unused_stats]),
    ]


def _backward(op: BatchNormPass, step: Step) -> list[Step]:
    given, (dx, *rest) = op.by_role(step.inputs), step.outputs
    unused_dx, joint = _fresh([dx, rest[-1]])
    reduce = AllReduceOp(op, name=op.name, averages=False, subject="batch norm gradient sums")
    return [
        _part(step, op, given, [unused_dx, *rest]),
        _part(step, reduce, {"sums": rest[-1]}, [joint]),
        _part(step, op, {**given, "sums": joint}, [dx, *_fresh(rest)]),
    ]


def _double_backward(op: BatchNormDoubleGradientOp, step: Step) -> list[Step]:
    given, (grad_x, grad_scale, grad_dy, own) = op.by_role(step.inputs), step.outputs
    joint, unit_stats, unit_scale, correction = _fresh([own, given["stats"], own, own])
    unit_scale.shape, correction.shape = (1, own.shape[1]), (2, own.shape[1])
    shared = present(sums=own, stats=given["stats"], ddscale=given.get("ddscale"))
    reduce = AllReduceSecondOrderOp(name=op.name, eps=op.settings.eps)
    unused_scale, unused_sums, uncorrected = _fresh([grad_scale, own, grad_x])
    applied = [uncorrected if "ddscale" in given else grad_x, unused_scale, grad_dy, unused_sums]
    parts = [
        _part(step, op, given, [*_fresh(step.outputs[:-1]), own]),
        _part(step, reduce, shared, [joint, grad_scale, unit_stats, unit_scale, correction]),
        _part(step, op, {**given, "sums": joint}, applied),
    ]
    if "ddscale" in given:
        # With a variance and a scale of 1, this kernel is dy - (s1 + (x - mean) * s2) / n.
        settings = dataclasses.replace(op.settings, eps=0.0)
        correct = BatchNormGradientOp(
            {"x": op.given["x"]}, name=op.name, settings=settings, bias_dtype=grad_scale.dtype
        )
        inputs = present(x=given["x"], dy=uncorrected, scale=unit_scale, mask=given.get("mask"))
        inputs.update(stats=unit_stats, sums=correction)
        unused = _fresh([grad_scale, grad_scale, grad_x, correction])
        parts.append(_part(step, correct, inputs, [grad_x, *unused]))
    return parts
