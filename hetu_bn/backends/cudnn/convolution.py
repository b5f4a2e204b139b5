"""Convolution. Tensor cores want channels last; true float32 and float64 want them first."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from gpu_links.cudnn.convolution import Request
from gpu_links.cudnn.library import Unsupported
from hetu_bn.backends.base import require
from hetu_bn.backends.cudnn.common import BACKEND, element_of, image_layouts, image_order, rule
from hetu_bn.backends.cudnn.padding import EvenImage
from hetu_bn.backends.cupy.common import GENERATOR
from hetu_bn.backends.cupy.scratch import on_copies
from hetu_bn.backends.shared.convolution import convolution_of
from hetu_bn.backends.steps import NO_KERNEL, Offer, Options, Step
from hetu_bn.core.devices import Call
from hetu_bn.kernels.convolution import forward_roles
from hetu_bn.kernels.ir import HALVES
from hetu_bn.kernels.native import chain
from hetu_bn.ops.nn.convolution import ConvolutionPass


def _library_call(op: ConvolutionPass, step: Step, options: Options) -> Offer:
    element = element_of(step)
    tf32 = options.allow_tf32 and element == "float32"
    if tf32 or element in HALVES:
        # Some problems have only channels-first algorithms, which still beat the reference.
        with contextlib.suppress(Unsupported):
            return _in_layout(step, element, tf32, channels_last=True)
    return _in_layout(step, element, tf32, channels_last=False)


def _in_layout(step: Step, element: str, tf32: bool, channels_last: bool) -> Offer:
    problem = convolution_of(step)
    x = forward_roles(problem.direction, *step.inputs, *step.outputs)[0]
    image = EvenImage(x, problem.axes, image_order(x.shape, channels_last))
    even = dataclasses.replace(problem, axes=image.axes)
    algorithm = Request(even, element, channels_last, tf32).fastest()

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        x, weight, y = forward_roles(problem.direction, *inputs, *outputs)
        rest = scratch[image.scratch_bytes :] if image.is_copy else scratch
        if problem.direction == "data":
            x, crop = image.writing(x, scratch)
            return chain([algorithm.bind(x, weight, y, rest), *crop])
        x, pad = image.reading(x, scratch)
        return chain([*pad, algorithm.bind(x, weight, y, rest)])

    layouts, scratch_bytes = image_layouts(step, channels_last), image.scratch_bytes
    return Offer(
        bind, f"algorithm {algorithm.number}", *layouts, scratch_bytes + algorithm.scratch_bytes
    )


def _in_one_type(op: ConvolutionPass, step: Step, options: Options) -> Offer:
    """cuDNN wants all three tensors in one type, so the operands are cast to the result's."""
    dtype = step.outputs[0].dtype
    wanted = [x if x.dtype == dtype else dataclasses.replace(x, dtype=dtype) for x in step.inputs]
    return on_copies(_library_call, wanted, step, options)


@rule(ConvolutionPass)
def convolve(op: ConvolutionPass, step: Step, options: Options) -> Offer:
    """A bias and an epilogue are one generated pass over the result."""
    require(isinstance(op, ConvolutionPass), NO_KERNEL)
    return GENERATOR.after(_in_one_type, step, options)


BACKEND.fused = convolve
