"""Convolution. Tensor cores want channels last; true float32 and float64 want them first."""

from collections.abc import Sequence
from typing import Any

from gpu_links.cuda import chain
from gpu_links.cudnn.convolution import Algorithm, Convolution
from gpu_links.kernels import batch_norm
from hetu_bn.backends.cudnn.common import element_of, image_layouts, rule
from hetu_bn.devices import Call
from hetu_bn.ir import Kernel, Options, Step
from hetu_bn.ops.convolution import (
    Conv2dGradientOfDataOp,
    Conv2dGradientOfFilterOp,
    Conv2dOp,
    ConvolutionPass,
)


def _operands(op: ConvolutionPass, inputs: Sequence[Any], out: Any) -> tuple[str, list[Any]]:
    """The pass, and what stands for the forward pass's input, filter and output."""
    first, second, *_ = inputs
    if isinstance(op, Conv2dGradientOfDataOp):
        return "BackwardData", [out, second, first]
    if isinstance(op, Conv2dGradientOfFilterOp):
        return "BackwardFilter", [first, out, second]
    return "Forward", [first, second, out]


def _algorithm(op: ConvolutionPass, step: Step, options: Options) -> Algorithm:
    direction, (x, weight, y) = _operands(op, step.inputs, step.outputs[0])
    element = element_of(step)
    tf32 = options.allow_tf32 and element == "float32"
    channels_last = tf32 or x.dtype.itemsize == 2
    window = op.window.padding, op.window.stride, op.window.dilation
    shapes = x.shape, weight.shape, y.shape
    return Convolution(
        direction, shapes, element, channels_last, *window, op.groups, tf32
    ).fastest()


@rule(Conv2dOp, Conv2dGradientOfDataOp, Conv2dGradientOfFilterOp)
def convolve(op: ConvolutionPass, step: Step, options: Options) -> Kernel:
    algorithm = _algorithm(op, step, options)
    problem, slope = algorithm.problem, getattr(op, "slope", None)
    # Bias, residual and ReLU are one more pass: a batch norm with mean 0 and variance 1.
    finishes = len(step.inputs) > 2 or slope is not None
    n, channels, height, width = step.outputs[0].shape
    outer, inner = (n * height * width, 1) if problem.channels_last else (n, height * width)
    tiling = batch_norm.tile(outer, channels, inner, problem.element)

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        _, (source, weight, result) = _operands(op, inputs, outputs[0])
        calls = [algorithm.bind(source, weight, result, scratch)]
        if finishes:
            arrays = dict(zip(op.roles[2:], inputs[2:], strict=True), x=result, y=result)
            calls.append(batch_norm.normalize(tiling, arrays, scratch, 0.0, False, slope))
        return chain(calls)

    scratch_bytes = max(algorithm.scratch_bytes, tiling.scratch_bytes * finishes)
    layouts = image_layouts(step, problem.channels_last)
    return Kernel(bind, f"algorithm {algorithm.number}", *layouts, scratch_bytes)
