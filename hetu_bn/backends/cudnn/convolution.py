"""Convolution. Tensor cores want channels last; true float32 and float64 want them first."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from gpu_links.cuda import chain
from gpu_links.cudnn.convolution import Convolution
from gpu_links.cudnn.library import Unsupported
from hetu_bn.backends.base import NO_KERNEL, require
from hetu_bn.backends.cudnn.common import BACKEND, element_of, image_layouts, image_order, rule
from hetu_bn.backends.cudnn.padding import EvenImage
from hetu_bn.backends.cupy.common import GENERATOR
from hetu_bn.backends.cupy.scratch import on_copies
from hetu_bn.devices import Call
from hetu_bn.ir import Kernel, Options, Step
from hetu_bn.kernels.ir import HALVES
from hetu_bn.ops.convolution import Conv2dGradientOfFilterOp, Conv2dOp, ConvolutionPass


def _operands(op: ConvolutionPass, inputs: Sequence[Any], out: Any) -> tuple[str, list[Any]]:
    """The pass, and what stands for the forward pass's input, filter and output."""
    first, second, *_ = inputs
    if isinstance(op, Conv2dOp):
        return "Forward", [first, second, out]
    if isinstance(op, Conv2dGradientOfFilterOp):
        return "BackwardFilter", [first, out, second]
    return "BackwardData", [out, second, first]  # which a transposed convolution is too


def _library_call(op: ConvolutionPass, step: Step, options: Options) -> Kernel:
    element = element_of(step)
    tf32 = options.allow_tf32 and element == "float32"
    if tf32 or element in HALVES:
        # Some problems have only channels-first algorithms, which still beat the reference.
        with contextlib.suppress(Unsupported):
            return _in_layout(op, step, element, tf32, channels_last=True)
    return _in_layout(op, step, element, tf32, channels_last=False)


def _in_layout(
    op: ConvolutionPass, step: Step, element: str, tf32: bool, channels_last: bool
) -> Kernel:
    direction, (x, weight, y) = _operands(op, step.inputs, step.outputs[0])
    axes = op.window.resolve(x.shape, weight.shape[2:])
    image = EvenImage(x, axes, image_order(x.shape, channels_last))
    stride, dilation = zip(*((axis.stride, axis.dilation) for axis in axes), strict=True)
    shapes, window = (image.shape, weight.shape, y.shape), (image.padding, stride, dilation)
    problem = Convolution(direction, shapes, element, channels_last, *window, op.groups, tf32)
    algorithm = problem.fastest()

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        _, (source, *others) = _operands(op, inputs, outputs[0])
        rest = scratch[image.scratch_bytes :] if image.is_copy else scratch
        if direction == "BackwardData":
            source, after = image.writing(source, scratch)
            before: list[Call] = []
        else:
            (source, before), after = image.reading(source, scratch), []
        return chain([*before, algorithm.bind(source, others[0], others[1], rest), *after])

    layouts, scratch_bytes = image_layouts(step, channels_last), image.scratch_bytes
    return Kernel(
        bind, f"algorithm {algorithm.number}", *layouts, scratch_bytes + algorithm.scratch_bytes
    )


def _in_one_type(op: ConvolutionPass, step: Step, options: Options) -> Kernel:
    """cuDNN wants all three tensors in one type, so the operands are cast to the result's."""
    dtype = step.outputs[0].dtype
    wanted = [x if x.dtype == dtype else dataclasses.replace(x, dtype=dtype) for x in step.inputs]
    return on_copies(_library_call, wanted, step, options)


@rule(ConvolutionPass)
def convolve(op: ConvolutionPass, step: Step, options: Options) -> Kernel:
    """A bias and an epilogue are one generated pass over the result."""
    require(isinstance(op, ConvolutionPass), NO_KERNEL)
    return GENERATOR.after(_in_one_type, step, options)


BACKEND.fused = convolve
