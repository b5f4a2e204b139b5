"""Plain batch norm and its training gradient. By default our own kernels take these first."""

from collections.abc import Callable, Sequence
from typing import Any

from gpu_links.cudnn.batch_norm import BatchNorm
from hetu_bn.backends.base import require
from hetu_bn.backends.cudnn.common import rule
from hetu_bn.backends.shared.channels import alike_layouts, around_axes
from hetu_bn.backends.steps import Offer, Options, Step
from hetu_bn.core.devices import Call
from hetu_bn.ops.norm.batch_norm.nodes import BatchNormGradientOp, BatchNormOp, BatchNormPass


def _kernel(
    op: BatchNormPass, step: Step, method: Callable[..., Call], roles: str, outputs: Sequence[str]
) -> Offer:
    x = step.inputs[0]
    others = sorted(set(op.roles) - set(roles.split()))
    require(not others, f"it has no input for {', '.join(others)}")
    require(len(x.shape) > 2, "rank 2 is left to our own kernel")
    require(step.needed[0] and not any(step.needed[len(outputs) :]), "other outputs are needed")
    outer, channels, inner = around_axes(x, [op.settings.axis % len(x.shape)])
    require(x.size, "the tensor is empty")
    channels_last = inner == 1
    samples = x.shape[0] if channels_last else outer
    positions = outer * inner // samples
    problem = BatchNorm(samples, channels, positions, x.dtype.name, channels_last)

    def bind(inputs: Sequence[Any], results: Sequence[Any], scratch: Any) -> Call:
        arrays = {**op.by_role(inputs), **dict(zip(outputs, results, strict=False))}
        return method(problem, arrays, scratch, op.settings.eps)

    layouts = alike_layouts(op, step, x.order)
    return Offer(bind, "NHWC" if channels_last else "NCHW", *layouts, problem.scratch_bytes)


@rule(BatchNormOp)
def forward(op: BatchNormOp, step: Step, options: Options) -> Offer:
    """Batch norm without a mask, in training or in inference."""
    method = BatchNorm.training if op.settings.training else BatchNorm.inference
    return _kernel(op, step, method, "x scale bias mean var", ("y", "stats"))


@rule(BatchNormGradientOp)
def backward(op: BatchNormGradientOp, step: Step, options: Options) -> Offer:
    """The gradient of batch norm on the batch's own statistics."""
    require(op.settings.training, "it has no gradient for frozen statistics")
    require(not op.inverted, "it cannot recover x from y")
    return _kernel(op, step, BatchNorm.backward, "x dy scale stats", ("dx", "dscale", "dbias"))
