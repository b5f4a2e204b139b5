"""Splits each batch norm with `sync=True` into measuring, one collective, and applying.

This runs after fusion, so the parts keep their fused kernels. Ranks with different shapes may fuse
differently, so each collective stands where its node stood before fusion: one order for all.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from hetu_bn.graph.builtin import Builtin, present
from hetu_bn.ir import Step, Value
from hetu_bn.ops.batch_norm.nodes import (
    BatchNormDoubleGradientOp,
    BatchNormGradientOp,
    BatchNormOp,
    BatchNormPass,
)
from hetu_bn.ops.batch_norm.sync import AllGatherStatisticsOp, AllReduceSecondOrderOp
from hetu_bn.ops.collective import AllReduceOp
from hetu_bn.planner.plan import Plan
from hetu_bn.planner.rewrite import Rewriter

_TICK = 0.01  # the parts fit between the positions that other passes use


def split_batch_norms(plan: Plan, unfused: Mapping[int, float]) -> None:
    """`unfused` gives the positions before fusion, by node id."""
    graph = Rewriter(plan)
    for step in graph.each(BatchNormPass):
        op = step.op
        assert isinstance(op, BatchNormPass)
        if not (op.settings.sync and op.settings.training):
            continue
        with op.deriving():
            if isinstance(op, BatchNormOp):
                parts = _forward(op, step, unfused[op.id])
            elif isinstance(op, BatchNormDoubleGradientOp):
                parts = _double_backward(op, step)
            else:
                readers = (reader.position - 0.5 for reader in graph.readers[step.outputs[0]])
                parts = _backward(op, step, min([unfused[op.id], *readers]))
        graph.remove(step)
        for part in parts:
            graph.add(part)
    graph.finish()


def _fresh(values: Sequence[Value]) -> list[Value]:
    return [value.sibling(value.layout) for value in values]


def _part(
    whole: Step,
    op: Builtin,
    given: Mapping[str, Value],
    outputs: Sequence[Value],
    position: float,
    **attributes: Any,
) -> Step:
    part = op.variant(roles=tuple(given), **attributes)
    return Step(part, [*given.values()], [*outputs], whole.device, [*whole.nodes], position)


def _forward(op: BatchNormOp, step: Step, position: float) -> list[Step]:
    given, (y, stats) = op.by_role(step.inputs), step.outputs
    unused_y, own, unused_stats = _fresh([y, stats, stats])
    measured = present(x=given["x"], mask=given.get("mask"))
    merge = AllGatherStatisticsOp(name=op.name)
    return [
        _part(step, op, measured, [unused_y, own], position - 2 * _TICK, slope=None),
        _part(step, merge, {"stats": own}, [stats], position - _TICK),
        _part(step, op, {**given, "stats": stats}, [y, unused_stats], step.position),
    ]


def _backward(op: BatchNormPass, step: Step, position: float) -> list[Step]:
    assert isinstance(op, BatchNormGradientOp)
    given, (dx, *rest) = op.by_role(step.inputs), step.outputs
    *_, gated, own = rest
    unused_dx, joint = _fresh([dx, own])
    applied, slope = given, op.slope
    if step.needed[step.outputs.index(gated)] and not op.inverted:
        # The first part stores the gated dy anyway, and reading that beats deriving it again.
        applied = {role: v for role, v in given.items() if role not in ("dy2", "y", "bias")}
        applied["dy"], slope = gated, None
    reduce = AllReduceOp(op, name=op.name, mean=False, subject="batch norm gradient sums")
    return [
        _part(step, op, given, [unused_dx, *rest], step.position - 2 * _TICK),
        _part(step, reduce, {"sums": own}, [joint], position - _TICK),
        _part(step, op, {**applied, "sums": joint}, [dx, *_fresh(rest)], position, slope=slope),
    ]


def _double_backward(op: BatchNormDoubleGradientOp, step: Step) -> list[Step]:
    given, (grad_x, grad_scale, grad_dy, own) = op.by_role(step.inputs), step.outputs
    joint, unit_stats, correction = _fresh([own, given["stats"], own])
    correction.shape = (2, own.shape[1])
    shared = present(sums=own, stats=given["stats"], ddscale=given.get("ddscale"))
    reduce = AllReduceSecondOrderOp(name=op.name, eps=op.settings.eps)
    unused_scale, unused_sums, uncorrected = _fresh([grad_scale, own, grad_x])
    applied = [uncorrected if "ddscale" in given else grad_x, unused_scale, grad_dy, unused_sums]
    at = step.position
    parts = [
        _part(step, op, given, [*_fresh(step.outputs[:-1]), own], at - 3 * _TICK),
        _part(step, reduce, shared, [joint, grad_scale, unit_stats, correction], at - 2 * _TICK),
        _part(step, op, {**given, "sums": joint}, applied, at - _TICK),
    ]
    if "ddscale" in given:
        # With a variance of 1 and no scale, this kernel is dy - (s1 + (x - mean) * s2) / n.
        settings = dataclasses.replace(op.settings, eps=0.0)
        correct = BatchNormGradientOp(
            {"x": op.given["x"]}, name=op.name, settings=settings, bias_dtype=grad_scale.dtype
        )
        inputs = present(
            x=given["x"], dy=uncorrected, stats=unit_stats, sums=correction, mask=given.get("mask")
        )
        unused = _fresh([grad_scale, grad_scale, grad_x, correction])
        parts.append(_part(step, correct, inputs, [grad_x, *unused], at))
    return parts
