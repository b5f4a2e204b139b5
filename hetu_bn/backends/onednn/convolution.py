"""Convolution, and the copies to and from the filter formats that it chooses."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from cpu_links.calls import address, chain
from cpu_links.onednn.convolution import Convolution
from cpu_links.onednn.elementwise import binary, reorder
from cpu_links.onednn.library import Algorithm, Arg
from cpu_links.onednn.memory import Desc, dense
from cpu_links.onednn.primitive import Primitive
from hetu_bn.backends import registry
from hetu_bn.backends.base import require
from hetu_bn.backends.onednn.common import described, kernel, rule
from hetu_bn.devices import Call, Host
from hetu_bn.ir import Kernel, Layout, Opaque, Options, Order, Step, Value
from hetu_bn.ops.convolution import (
    Conv2dGradientOfDataOp,
    Conv2dGradientOfFilterOp,
    Conv2dOp,
    ConvolutionPass,
    ConvTransposeOp,
)
from hetu_bn.ops.planned import ReorderOp
from hetu_bn.ops.window import channels_last


def _problem(op: ConvolutionPass, x: Value, weight: Value, y: Value) -> Convolution:
    """x and y are what the forward convolution would read and write."""
    axes = op.window.resolve(x.shape, weight.shape[2:])
    require(all(axis.high >= 0 for axis in axes), "output_padding exceeds stride and padding")
    source, result = (described(value, _images(x)) for value in (x, y))
    window = zip(*((a.stride, a.dilation, a.low, a.high) for a in axes), strict=True)
    stride, dilation, low, high = window
    return Convolution(source, result, weight.shape, stride, dilation, low, high, op.groups)


def _images(x: Value) -> Order:
    return channels_last(len(x.shape))


def _winograd(op: ConvolutionPass, options: Options, x: Value, weight: Value) -> Kernel | None:
    if not options.optimize or "numba" not in options.backends:
        return None
    if isinstance(registry.load("numba"), ImportError):
        return None
    from hetu_bn.backends.onednn import winograd

    return winograd.offer(op, options, x, weight)


def _filter_layout(problem: Convolution, primitive: Primitive, arg: Arg) -> Layout:
    desc = primitive.desc(arg)
    return Opaque("blocked", desc.nbytes, (desc, problem.grouped_filter_shape))


@rule(Conv2dOp)
def forward(op: Conv2dOp, step: Step, options: Options) -> Kernel:
    if faster := _winograd(op, options, step.inputs[0], step.inputs[1]):
        return faster
    problem = _problem(op, step.inputs[0], step.inputs[1], step.outputs[0])
    adds, images = "residual" in op.roles, _images(step.outputs[0])
    primitive = problem.forward("bias" in op.roles, adds, op.slope)
    layouts = {0: images, 1: _filter_layout(problem, primitive, Arg.WEIGHTS)}
    result = kernel(primitive, input_layouts=layouts, output_layouts={0: images})
    if not adds:
        return result

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        # The primitive adds to what its output holds, which at best is the residual's own memory.
        *operands, residual = inputs
        convolve = primitive.bind([*operands, *outputs], scratch)
        if address(residual) == address(outputs[0]):
            return convolve
        return chain([Host().copier(outputs[0], residual), convolve])

    layouts[len(step.inputs) - 1] = images
    return dataclasses.replace(result, bind=bind, overwrites={0: [len(step.inputs) - 1]}, movers={})


@rule(Conv2dGradientOfDataOp, ConvTransposeOp)
def backward_data(op: ConvolutionPass, step: Step, options: Options) -> Kernel:
    (grad, weight, *bias), out = step.inputs, step.outputs[0]
    if faster := _winograd(op, options, out, weight):
        return faster
    problem = _problem(op, out, weight, grad)
    primitive, images = problem.backward_data(), _images(out)
    layouts = {0: images, 1: _filter_layout(problem, primitive, Arg.WEIGHTS)}
    result = kernel(primitive, input_layouts=layouts, output_layouts={0: images})
    if not bias:
        return result
    channels = out.shape[1]
    rows = dense((out.size // channels, channels))
    add = binary(Algorithm.BINARY_ADD, rows, dense((1, channels)))

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        convolve = primitive.bind([*inputs[:2], *outputs], scratch)
        return chain([convolve, add.bind([outputs[0], inputs[2], outputs[0]], scratch)])

    scratch_bytes = max(primitive.scratch_bytes, add.scratch_bytes)
    return dataclasses.replace(result, bind=bind, scratch_bytes=scratch_bytes, movers={})


@rule(Conv2dGradientOfFilterOp)
def backward_filter(op: Conv2dGradientOfFilterOp, step: Step, options: Options) -> Kernel:
    x, grad = step.inputs
    if faster := _winograd(op, options, x, step.outputs[0]):
        return faster
    problem = _problem(op, x, step.outputs[0], grad)
    primitive, images = problem.backward_filter(), _images(x)
    return kernel(
        primitive,
        input_layouts={0: images, 1: images},
        output_layouts={0: _filter_layout(problem, primitive, Arg.DIFF_WEIGHTS)},
    )


def _described_like(value: Value, other: Value) -> Desc:
    if isinstance(value.layout, Opaque):
        desc: Desc = value.layout.details[0]
        return desc
    shape = other.layout.details[1] if isinstance(other.layout, Opaque) else value.shape
    if shape == value.shape:
        return described(value)
    # A grouped filter: axis 0 is two axes to oneDNN.
    return dense(shape, [new for axis in value.order for new in ((axis + 1,) if axis else (0, 1))])


@rule(ReorderOp)
def copy(op: ReorderOp, step: Step, options: Options) -> Kernel:
    source, result = step.inputs[0], step.outputs[0]
    if isinstance(result.layout, Opaque) and result.layout.name == "winograd":
        from hetu_bn.backends.onednn import winograd

        return winograd.transform_filter(source, result.layout.details, options)
    return kernel(reorder(_described_like(source, result), _described_like(result, source)))
