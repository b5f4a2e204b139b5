"""Folds a frozen batch norm into the convolution or the matrix product before it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hetu_bn.backends.steps import Step, Value, plain
from hetu_bn.core.dtypes import HALVES
from hetu_bn.graph.builtin import Builtin, present
from hetu_bn.ops.base.basic import CastOp, ConstantOp
from hetu_bn.ops.base.planned import PlannedOp
from hetu_bn.ops.base.views import ReshapeOp, TransposeOp
from hetu_bn.ops.math.matmul import MatMulOp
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
    layer, is_last = x.producer, settings.axis % len(x.shape) != 1
    if settings.training or is_last or step.needed[1] or x.dtype in HALVES:
        return
    if layer is None or layer.device != step.device or graph.sole_reader(x) is not step:
        return
    folded: Builtin
    if isinstance(layer.op, ConvolutionLayer):
        along, folded = layer.op.filter_outputs(), layer.op.variant(roles=("x", "weight", "bias"))
    elif isinstance(layer.op, MatMulOp):
        along, folded = (int(not layer.op.trans_B), 1), layer.op.variant()
        if any(bias.shape not in (x.shape[1:], (1, x.shape[1])) for bias in layer.inputs[2:]):
            return
    else:
        return
    source, old_weight, *old_bias = layer.inputs
    sources = present(weight=old_weight, layer_bias=next(iter(old_bias), None), **given)
    if not all(map(_is_stored, sources.values())):
        return
    with step.op.deriving():
        op = FoldBatchNormOp(roles=tuple(sources), eps=settings.eps, filter_outputs=along)
    shapes = old_weight.shape, x.shape[1:2]
    weight, bias = (Value(shape, x.dtype, x.device, step.op, plain(shape)) for shape in shapes)
    graph.replace(step)
    graph.replace(
        layer,
        Step(op, list(sources.values()), [weight, bias], x.device, [], preparable=True),
        Step(folded, [source, weight, bias], step.outputs[:1], x.device, layer.nodes + step.nodes),
    )


class FoldBatchNormOp(PlannedOp):
    """The weight and bias of a layer that has a frozen batch norm folded in."""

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
        np.multiply(grouped, gain.reshape(spread), out=outputs[0].reshape(grouped.shape))
        shifted = vectors.get("layer_bias", 0) - vectors["mean"]
        outputs[1][...] = shifted * gain + vectors.get("bias", 0)
