"""Folds a frozen batch norm into the convolution before it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hetu_bn.backends.steps import Step, Value, plain
from hetu_bn.core.dtypes import HALVES
from hetu_bn.graph.builtin import present
from hetu_bn.ops.base.basic import CastOp, ConstantOp
from hetu_bn.ops.base.planned import PlannedOp
from hetu_bn.ops.base.views import ReshapeOp, TransposeOp
from hetu_bn.ops.nn.convolution import ConvolutionLayer
from hetu_bn.ops.norm.batch_norm.nodes import BatchNormOp
from hetu_bn.planner.plan import Plan
from hetu_bn.planner.rewrite import Rewriter


def fold_batch_norms(plan: Plan) -> None:
    if plan.writes:  # the folded filter would have to be made again for each run
        return
    graph = Rewriter(plan)
    for step in graph.each(BatchNormOp):
        _fold(graph, step)
    graph.finish()


def _is_stored(value: Value) -> bool:
    """Whether it is a variable or a constant, in any shape or type, and so outlasts a run."""
    step = value.producer
    if step is None:
        return value.storage == "variable"
    kinds = CastOp, ConstantOp, ReshapeOp, TransposeOp
    return isinstance(step.op, kinds) and all(map(_is_stored, step.inputs))


def _fold(graph: Rewriter, step: Step) -> None:
    assert isinstance(step.op, BatchNormOp)
    given, settings = step.op.by_role(step.inputs), step.op.settings
    x = given.pop("x")
    conv = x.producer
    if settings.training or settings.axis != 1 or step.needed[1] or x.dtype in HALVES:
        return
    if (
        conv is None
        or not isinstance(conv.op, ConvolutionLayer)
        or graph.sole_reader(x) is not step
    ):
        return
    old = conv.op.by_role(conv.inputs)
    sources = present(weight=old["weight"], conv_bias=old.get("bias"), **given)
    if conv.device != step.device or not all(map(_is_stored, sources.values())):
        return
    with step.op.deriving():
        along = conv.op.filter_outputs()
        op = FoldBatchNormOp(roles=tuple(sources), eps=settings.eps, filter_outputs=along)
    shapes = old["weight"].shape, x.shape[1:2]
    weight, bias = (Value(shape, x.dtype, x.device, step.op, plain(shape)) for shape in shapes)
    folded, nodes = conv.op.variant(roles=("x", "weight", "bias")), conv.nodes + step.nodes
    graph.replace(step)
    graph.replace(
        conv,
        Step(op, list(sources.values()), [weight, bias], x.device, [], preparable=True),
        Step(folded, [old["x"], weight, bias], step.outputs[:1], x.device, nodes),
    )


class FoldBatchNormOp(PlannedOp):
    """The filter and bias of a convolution that has a frozen batch norm folded in."""

    eps: float
    filter_outputs: tuple[int, int]  # as `ConvolutionLayer.filter_outputs` gives them

    def evaluate_all(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        given = self.by_role(inputs)
        weight = given.pop("weight")
        vectors = {role: value.astype(np.float64).ravel() for role, value in given.items()}
        gain = vectors.get("scale", 1) / np.sqrt(vectors["var"] + self.eps)
        axis, groups = self.filter_outputs
        grouped = weight.reshape(groups, weight.shape[0] // groups, *weight.shape[1:])
        spread = [size if i in (0, axis + 1) else 1 for i, size in enumerate(grouped.shape)]
        outputs[0][...] = (grouped * gain.reshape(spread)).reshape(weight.shape)
        shifted = vectors.get("conv_bias", 0) - vectors["mean"]
        outputs[1][...] = shifted * gain + vectors.get("bias", 0)
